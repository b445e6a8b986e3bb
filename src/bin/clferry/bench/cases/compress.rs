//! The case `compress`: a staged copy of some data, plain and with each setting of compression.
#![allow(unsafe_code)]

use std::cell::Cell;

use anyhow::Result;
use bytemuck::Pod;
use clferry::{Compression, Engine, Route};

use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::input::Data;
use crate::bench::model::measure::{Method, measure};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;

const METHODS: [(&str, Compression); 3] =
    [("plain", Compression::Off), ("always", Compression::Always), ("auto", Compression::Auto)];

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    if bench.options.input.is_none() {
        bench
            .results
            .note("The data to compress is made up. Try your own with --input FILE.".into());
    }
    bench.data.iter().try_for_each(|data| match data.element_size {
        1 => time::<u8>(bench, data, len),
        2 => time::<u16>(bench, data, len),
        4 => time::<u32>(bench, data, len),
        _ => time::<u64>(bench, data, len),
    })
}

fn time<T: Pod>(bench: &mut Bench<'_>, data: &Data, len: usize) -> Result<()> {
    let (from, to, len) = (bench.from, bench.to, len.next_multiple_of(size_of::<T>()));
    let (pair, bytes) = (&Pair::plain(from, to, len)?, &data.repeated_to(len));
    from.queue.write(&pair.src, 0, bytes).and(from.queue.drain())?;
    // For each method, the bytes that all its runs have moved, and those that crossed the link.
    let totals = METHODS.map(|_| Cell::new([0; 2]));
    let methods = METHODS.iter().zip(&totals).map(|(&(name, compression), total)| {
        let engine = Engine::builder().route(Route::Staged).compression(compression).build()?;
        // SAFETY: the handles are live, and each buffer is used in its device's queue alone.
        let (x, y) = unsafe {
            (
                engine.adopt_queue(from.queue.handle)?.adopt_buffer::<T>(pair.src.0)?,
                engine.adopt_queue(to.queue.handle)?.adopt_buffer::<T>(pair.dst.0)?,
            )
        };
        let run = move || {
            let report = engine.copy(&x, &y)?.wait()?;
            total.update(|[moved, sent]| [moved + report.bytes, sent + report.link_bytes]);
            Ok(Some(report.route))
        };
        Ok(Method {
            name,
            // The source must keep the data, so the pattern only wipes out the last copy.
            prepare: Box::new(move |pattern| to.fill(&pair.dst, len, pattern)),
            run: Box::new(run),
            verify: Box::new(move |_| {
                to.all(&pair.dst, len, |at, found| bytes[at..].starts_with(found))
            }),
        })
    });
    let timings = measure(&methods.collect::<Result<Vec<_>>>()?)?;
    let work = Work {
        shape: Some(Shape::Data(data.kind)),
        ..Work::between("compress", from, to, len, "plain")
    };
    bench.results.add(&work, &timings);
    for (row, total) in bench.results.results.iter_mut().rev().zip(totals.iter().rev()) {
        let [moved, sent] = total.get();
        row.compression_ratio = Some(moved as f64 / sent as f64);
    }
    Ok(())
}
