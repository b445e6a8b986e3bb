//! The case `cold`: the first copy of a process, with all that it has to set up.
//!
//! Each sample comes from a fresh process, which is this program with the hidden command
//! `first-copy`. That sets up its contexts as an app does, before it first calls clferry.

use std::process::Command;

use anyhow::{Result, ensure};
use clferry::Route;

use crate::bench::app::c_api::CEngine;
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Timing, seconds};
use crate::bench::model::results::Work;
use crate::pattern::Pattern;
use crate::raw::{Context, Queue};
use crate::{output, raw};

const METHODS: [&str; 2] = ["clferry", "by-hand-pageable"];
const PROCESSES: usize = 5;

#[derive(clap::Args)]
pub struct FirstCopy {
    #[arg(value_parser = METHODS)]
    method: String,
    from: usize,
    to: usize,
    len: usize,
}

/// Prints the seconds, whether the bytes were right, and clferry's route.
pub fn first_copy(&FirstCopy { ref method, from, to, len }: &FirstCopy) -> Result<()> {
    let (devices, pattern) = (raw::device_ids()?, Pattern::fresh());
    let set_up = |index: usize, data: &[u8]| {
        let id =
            *devices.get(index).ok_or_else(|| anyhow::anyhow!("OpenCL has no device {index}"))?;
        let context = Context::over(&[id])?;
        let queue = Queue::within(context.0, id)?;
        let mem = queue.alloc(len)?;
        queue.write(&mem, 0, data).and(queue.drain()).map(|()| (mem, queue, context))
    };
    let mut data = pattern.bytes(0, len);
    let (src, from, _context) = set_up(from, &data)?;
    data.fill(0);
    let (dst, to, _context) = set_up(to, &data)?;

    let (mut engine, mut route) = (None, None);
    let time = seconds(|| {
        if method == "clferry" {
            route =
                Some(engine.insert(CEngine::new(None)?).copy((&from, &src), (&to, &dst), len)?);
            return Ok(());
        }
        let mut host = vec![0; len];
        from.read(&src, 0, &mut host).and_then(|()| to.write(&dst, 0, &host)).and(to.drain())
    })?;
    to.read(&dst, 0, &mut data)?;
    output::data(format_args!(
        "{time} {} {}",
        pattern.matches(0, &data),
        route.map_or("", Route::name)
    ))
}

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    let mut timings =
        METHODS.map(|method| Timing { method, route: None, samples: Vec::new(), verified: true });
    for _ in 0..PROCESSES {
        for timing in &mut timings {
            let mut child = Command::new(std::env::current_exe()?);
            child.args([
                "first-copy",
                timing.method,
                &bench.from.name(),
                &bench.to.name(),
                &len.to_string(),
            ]);
            child.envs(bench.options.route.map(|route| ("CLFERRY_ROUTE", route.name())));
            let output = child.envs(raw::DRIVER_LIST.clone()).output()?;
            ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
            let printed = String::from_utf8(output.stdout)?;
            let mut words = printed.split_whitespace();
            timing.samples.push(words.next().unwrap_or_default().parse()?);
            timing.verified &= words.next() == Some("true");
            timing.route = words.next().map(str::parse).transpose()?;
            timing.samples.sort_by(f64::total_cmp);
        }
    }
    bench.results.add(&Work::between("cold", bench.from, bench.to, len, METHODS[1]), &timings);
    Ok(())
}
