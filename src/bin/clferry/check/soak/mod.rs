//! `clferry check --soak`: random work from several threads, compared with a model on the host.

mod compressed;
mod footprint;
mod shapes;
mod time_loop;
mod worker;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use clferry::{Buffer, Device, DeviceInfo, Engine};
use serde::Serialize;

use self::footprint::Footprint;
use self::time_loop::TimeLoop;
use self::worker::{STRIPE, Worker};
use crate::location::Location;
use crate::pattern::mix;
use crate::size::KIB;
use crate::{output, size};

const THREADS: usize = 8;

/// The run is reported in this many equal periods, so that a leak or a slowdown shows.
const PERIODS: usize = 5;

#[derive(Serialize)]
struct Period {
    transfers: u64,
    /// The median time of a short copy with nothing else running.
    latency_s: f64,
    #[serde(flatten)]
    footprint: Footprint,
}

pub fn run(infos: &[&DeviceInfo], time: Duration, seed: u64, json: bool) -> Result<()> {
    let engine = Engine::new()?;
    // A single device gets two contexts.
    let to_open = infos.iter().cycle().take(infos.len().max(2));
    let devices: Vec<_> =
        to_open.map(|info| engine.open(&info.index.to_string())).collect::<Result<_, _>>()?;
    let mut periods = Vec::new();
    let outcome = soak(&engine, &devices, time, seed, &mut periods);

    let transfers: u64 = periods.iter().map(|period| period.transfers).sum();
    if json {
        let devices: Vec<_> = infos.iter().map(|info| Location::of(info)).collect();
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let result = serde_json::json!({
            "case": "soak", "devices": devices, "seed": seed, "transfers": transfers,
            "periods": periods, "verified": outcome.is_ok(), "error": error,
        });
        output::json(&serde_json::json!({ "results": [result] }))?;
    } else {
        infos.iter().try_for_each(output::data)?;
        let header = ["transfers", "latency", "resident", "heap", "open files"];
        let table = output::table(&header, 0, periods.iter().map(Period::cells));
        output::data(format_args!("\n{table}"))?;
        if outcome.is_ok() {
            output::data(format_args!("{transfers} transfers, and no wrong byte."))?;
        }
    }
    outcome.with_context(|| format!("the soak with seed {seed} failed"))
}

/// Stops at the first wrong byte or unexpected error. `periods` keeps those that ended before it.
fn soak(
    engine: &Engine,
    devices: &[Device],
    time: Duration,
    seed: u64,
    periods: &mut Vec<Period>,
) -> Result<()> {
    let progress = output::progress(PERIODS);
    let shared = devices.iter().flat_map(|device| [device; 2]);
    let shared: Vec<_> =
        shared.map(|device| device.alloc(THREADS * STRIPE)).collect::<Result<_, _>>()?;
    let mut workers: Vec<_> = (0..THREADS)
        .map(|index| Worker::new(engine, &shared, index, mix(seed) ^ index as u64))
        .collect::<Result<_>>()?;
    let (src, dst) = (devices[0].alloc(KIB)?, devices[devices.len() - 1].alloc(KIB)?);

    let mut compressed = compressed::CompressedCopies::between(devices, seed)?;
    let mut time_loop = TimeLoop::between(engine, devices, seed)?;
    for _ in 0..PERIODS {
        let before = engine.counters();
        run_workers(&mut workers, &mut compressed, time_loop.as_mut(), time / PERIODS as u32)?;
        let after = engine.counters();
        periods.push(Period {
            transfers: after.completed + after.failed - before.completed - before.failed,
            latency_s: median_latency(engine, &src, &dst)?,
            footprint: Footprint::now(),
        });
        progress.inc(1);
    }
    workers.iter().try_for_each(Worker::compare_all)
}

/// Runs each worker on a thread of its own, until the time is up or one of them fails.
fn run_workers(
    workers: &mut [Worker<'_>],
    compressed: &mut compressed::CompressedCopies,
    time_loop: Option<&mut TimeLoop<'_>>,
    time: Duration,
) -> Result<()> {
    let (began, failed) = (Instant::now(), AtomicBool::new(false));
    let repeat = &|work: &mut dyn FnMut() -> Result<()>| loop {
        work().inspect_err(|_| failed.store(true, Ordering::Relaxed))?;
        if failed.load(Ordering::Relaxed) || began.elapsed() > time {
            return Ok(());
        }
    };
    std::thread::scope(|scope| {
        let mut threads: Vec<_> = workers
            .iter_mut()
            .map(|worker| scope.spawn(move || repeat(&mut || worker.burst())))
            .collect();
        threads.push(scope.spawn(|| repeat(&mut || compressed.copy())));
        let looped = time_loop.map_or(Ok(()), |app| repeat(&mut || app.run()));
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or(Err(anyhow!("a thread panicked"))))
            .and(looped)
    })
}

fn median_latency(engine: &Engine, src: &Buffer<u8>, dst: &Buffer<u8>) -> Result<f64> {
    let mut times =
        (0..101).map(|_| Ok(engine.copy(src, dst)?.wait()?.elapsed)).collect::<Result<Vec<_>>>()?;
    Ok(times.select_nth_unstable(50).1.as_secs_f64())
}

impl Period {
    fn cells(&self) -> Vec<String> {
        let Footprint { resident_bytes, heap_bytes, open_files } = self.footprint;
        vec![
            self.transfers.to_string(),
            size::show_time(self.latency_s),
            output::or_unknown(resident_bytes.map(size::show)),
            output::or_unknown(heap_bytes.map(size::show)),
            output::or_unknown(open_files),
        ]
    }
}
