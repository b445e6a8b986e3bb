//! The case `feed`: preparation, upload and kernel are made to take equally long, and the feed's
//! rate is set beside each stage's own.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clferry::{Buffer, Route, Transfer};

use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure, median_seconds};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::raw::Kernel;

/// One run is this many batches of a feed that is already flowing.
const BATCHES: usize = 32;

/// The preparation writes the batch's number once in each stretch of this many words.
const STRIDE: usize = 16 << 10;

/// Counts the batches that it sees and the stamps that are wrong, and then spends time.
const SOURCE: &str = "
    kernel void consume(global const uint *batch, global uint *tally, uint stride, uint number, uint turns) {
        uint stamp = batch[get_global_id(0) * stride], churn = stamp;
        for (uint i = 0; i < turns; i++) churn = (churn ^ churn >> 7) * 2654435761u + i;
        if (get_global_id(0) == 0) tally[0]++;
        if (stamp != number) atomic_inc(tally + 1);
        if (churn == 1) tally[2] = churn;
    }";

fn prepare(batch: &mut [u32], number: u32, time: Duration) {
    let began = Instant::now();
    batch.iter_mut().step_by(STRIDE).for_each(|word| *word = number);
    while began.elapsed() < time {
        std::hint::spin_loop();
    }
}

pub fn run(bench: &mut Bench<'_>, bytes: usize) -> Result<()> {
    let (engine, side, len) = (bench.engine, bench.from, bytes.div_ceil(4));
    let (device, kernel) =
        (&side.device, Arc::new(Kernel::build(&side.device, SOURCE, c"consume")?));
    let (host, still, tally) =
        (device.alloc_host::<u32>(len)?, device.alloc::<u32>(len)?, device.alloc::<u32>(3)?);
    let launched = Cell::new(0);
    let consume = |batch: &Buffer<u32>, number: u32, turns: u32| -> Result<Transfer> {
        let (kernel, input, output) = (kernel.clone(), batch.clone(), tally.clone());
        launched.set(launched.get() + 1);
        // SAFETY: the kernel reads one word of each stretch of the batch, and updates the tally.
        Ok(unsafe {
            device.enqueue(&[batch, &tally], &[&tally], move |queue| {
                Ok(kernel.launch(
                    queue,
                    &[input.raw(), output.raw()],
                    &[STRIDE as u32, number, turns],
                    len.div_ceil(STRIDE),
                )?)
            })
        }?)
    };

    let upload = || Ok(engine.copy(&host, &still)?.wait()?);
    let stage = median_seconds(upload)?;
    let mut turns = 1000;
    for _ in 0..5 {
        let time = median_seconds(|| Ok(consume(&still, 0, turns)?.wait()?))?;
        turns = (f64::from(turns) * stage / time).clamp(1.0, 1e9) as u32;
    }
    let (stage, mut made) = (Duration::from_secs_f64(stage), 0);
    let feed = device.feed(len, 2, move |batch: &mut [u32]| {
        made += 1;
        prepare(batch, made, stage);
        Ok(batch.len())
    })?;
    let feed = RefCell::new(feed.zip(1..));

    let fed = || {
        let mut last = None;
        for (batch, number) in feed.borrow_mut().by_ref().take(BATCHES) {
            last = Some(consume(&batch?, number, turns)?);
        }
        Ok(last.context("the feed ended")?.wait()?)
    };
    let repeat =
        |step: &dyn Fn() -> Result<()>| (0..BATCHES).try_for_each(|_| step()).map(|()| None);
    let runs: [(_, &dyn Fn() -> Result<Option<Route>>); 4] = [
        ("clferry", &|| fed().map(|_| None)),
        ("preparation", &|| repeat(&|| Ok(host.write_with(|batch| prepare(batch, 0, stage))?))),
        ("upload", &|| repeat(&|| upload().map(drop))),
        ("kernel", &|| repeat(&|| Ok(consume(&still, 0, turns)?.wait().map(drop)?))),
    ];
    // Each batch has a number of its own, so there is no pattern to prepare.
    let verify = |_| Ok(tally.to_vec()?[..2] == [launched.get(), 0]);
    let timings = measure(&runs.map(|(name, run)| Method {
        name,
        prepare: Box::new(|_| Ok(())),
        run: Box::new(run),
        verify: Box::new(verify),
    }))?;
    let slowest = timings[1..].iter().max_by(|a, b| a.quantile(0.5).total_cmp(&b.quantile(0.5)));
    let work = Work::between(
        "feed",
        side,
        side,
        4 * len * BATCHES,
        slowest.map_or("upload", |stage| stage.method),
    );
    bench.results.add(
        &Work {
            shape: Some(Shape::Batches(BATCHES)),
            from: "host".into(),
            same_gpu: false,
            ..work
        },
        &timings,
    );
    Ok(())
}
