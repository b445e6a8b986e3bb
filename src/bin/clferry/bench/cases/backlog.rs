//! The case `backlog`: very many copies of one byte, all pending before the first can run.

use std::sync::Barrier;

use anyhow::Result;

use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure_each_afresh};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::raw::Mem;

/// Times `count` copies beside a tenth as many, which it repeats ten times.
pub fn run(bench: &mut Bench<'_>, count: usize) -> Result<()> {
    let (engine, from, to) = (bench.engine, bench.from, bench.to);
    let (host, x, y) = (
        from.device.alloc_host::<u8>(count)?,
        from.device.alloc::<u8>(count)?,
        to.device.alloc::<u8>(count)?,
    );
    let pile_up = |range: std::ops::Range<usize>| -> Result<_> {
        // The upload, and so every copy, waits while another thread holds the host's bytes.
        let (gate, mut last) = (Barrier::new(2), Vec::with_capacity(range.len()));
        std::thread::scope(|scope| {
            scope.spawn(|| host.write_with(|_| [gate.wait(), gate.wait()]));
            gate.wait();
            let submitted = engine.copy(&host, &x).and_then(|_| {
                range.into_iter().try_for_each(|at| {
                    engine.copy(&x.slice(at..=at)?, &y.slice(at..=at)?).map(|copy| last.push(copy))
                })
            });
            gate.wait();
            submitted
        })?;
        Ok(last
            .into_iter()
            .try_fold(None, |_, copy| copy.wait().map(|report| Some(report.route)))?)
    };
    let (tenth, dst) = (count.div_ceil(10), Mem::of(&y)?);
    let in_tenths =
        || (0..count).step_by(tenth).try_fold(None, |_, at| pile_up(at..count.min(at + tenth)));
    let runs: [(_, &dyn Fn() -> Result<_>); 2] =
        [("clferry", &|| pile_up(0..count)), ("clferry-in-tenths", &in_tenths)];
    let timings = measure_each_afresh(&runs.map(|(name, run)| Method {
        name,
        prepare: Box::new(|pattern| Ok(host.write_with(|bytes| pattern.fill(0, bytes))?)),
        run: Box::new(run),
        verify: Box::new(|pattern| to.holds(&dst, count, pattern)),
    }))?;
    let work = Work::between("backlog", from, to, count, "clferry-in-tenths");
    bench.results.add(&Work { shape: Some(Shape::Pending(count)), ..work }, &timings);
    Ok(())
}
