//! The case `exchange`: a time loop, in which two sides run a kernel and then swap faces.

use anyhow::Result;
use clferry::{Engine, Route};

use crate::bench::app::device::AppDevice;
use crate::bench::app::faces::{ByHand, Faces, Spacing};
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, Timing, measure};
use crate::bench::model::results::Work;
use crate::bench::model::shape::{Loop, Shape};
use crate::raw::Queue;
use crate::size::{self, MIB};

/// The steps of one sample. Longer steps are fewer, so that a sample moves about this much each way.
const MAX_STEPS: usize = 20;
const MIN_STEPS: usize = 4;
const SAMPLE_BYTES: usize = 64 * MIB;

/// The faces of a 3D stencil with its edges and corners. Few codes have so many that are long.
const MANY_FACES: usize = 26;
const MAX_LEN_OF_MANY: usize = MIB;

const BASELINE: &str = "by-hand-best";

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    // These wait for the peer probes, which would otherwise run beside the first measurements.
    for [from, to] in [[bench.from, bench.to], [bench.to, bench.from]] {
        bench.engine.estimate(&from.device, &to.device, len.saturating_mul(3))?;
    }
    let mut counts = vec![1, 3, MANY_FACES];
    if len > MAX_LEN_OF_MANY {
        counts.pop();
        let limit = size::show(MAX_LEN_OF_MANY);
        bench.results.note(format!("{MANY_FACES} faces are timed only up to {limit} each."));
    }
    let (from, staging_engine) = (bench.from, Engine::builder().route(Route::Staged).build()?);
    let second_queue = AppDevice::new(Queue::on(&from.device)?, from.device.clone());
    let loops = [Loop::TwoContexts, Loop::OneContext].into_iter();
    let rows = loops.flat_map(|kind| counts.iter().map(move |&count| (kind, count)));
    for (kind, count) in rows.chain((len <= MAX_LEN_OF_MANY).then_some((Loop::Uneven, MANY_FACES)))
    {
        let (engine, to) = match kind {
            Loop::TwoContexts => (bench.engine, bench.to),
            Loop::OneContext | Loop::Uneven => (&staging_engine, &second_queue),
        };
        let spacing = if kind == Loop::Uneven { Spacing::Uneven } else { Spacing::Even };
        let faces = Faces::new([from, to], count, len, spacing)?;
        let timings =
            time_steps(&faces, engine, (SAMPLE_BYTES / (count * len)).clamp(MIN_STEPS, MAX_STEPS))?;
        let work = Work::between("exchange", from, to, 2 * count * len, BASELINE);
        bench
            .results
            .add(&Work { shape: Some(Shape::Faces { count, len, kind }), ..work }, &timings);
    }
    Ok(())
}

/// The time of one step by each method, and by the best of those by hand.
fn time_steps(faces: &Faces<'_>, engine: &Engine, steps: usize) -> Result<Vec<Timing>> {
    let exchange = &faces.exchange(engine)?;
    let joined = || Ok(exchange.start().and_then(|()| exchange.join())?);
    let waited = || Ok(exchange.start().and_then(|()| exchange.wait()).map(drop)?);
    let route = || Ok(Some(exchange.wait()?.route));
    let by_hand = |name, way| time_loop(name, faces, steps, move || faces.swap(way), || Ok(None));
    let mut timings = measure(&[
        time_loop("clferry", faces, steps, joined, route),
        time_loop("clferry-start-wait", faces, steps, waited, route),
        time_loop("by-hand-pageable", faces, steps, || faces.swap_pageable(), || Ok(None)),
        by_hand("by-hand-pinned", ByHand::Waits),
        by_hand("by-hand-queued", ByHand::Queued),
        by_hand("by-hand-packed", ByHand::Packed),
    ])?;
    for timing in &mut timings {
        timing.samples.iter_mut().for_each(|sample| *sample /= steps as f64);
    }
    let by_hand = timings.iter().filter(|timing| timing.route.is_none());
    let best = by_hand.min_by(|a, b| a.quantile(0.5).total_cmp(&b.quantile(0.5))).cloned();
    timings.extend(best.map(|best| Timing { method: BASELINE, ..best }));
    Ok(timings)
}

/// `route` is called after the last step.
fn time_loop<'a>(
    name: &'static str,
    faces: &'a Faces<'_>,
    steps: usize,
    swap: impl Fn() -> Result<()> + 'a,
    route: impl Fn() -> Result<Option<Route>> + 'a,
) -> Method<'a> {
    let run = move || {
        (0..steps).try_for_each(|_| faces.work().and_then(|()| swap()))?;
        faces.finish()?;
        route()
    };
    Method {
        name,
        prepare: Box::new(|pattern| faces.fill(pattern)),
        run: Box::new(run),
        verify: Box::new(|pattern| faces.have_arrived(pattern)),
    }
}
