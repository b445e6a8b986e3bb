//! `--all-pairs`: bandwidth and latency between all devices and the host, one way and both at once.

use anyhow::Result;
use clferry::{Buffer, Engine, HostBuffer, Transfer};

use crate::bench::app::device::AppDevice;
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure};
use crate::bench::model::names::{ALL_PAIRS, BOTH_WAYS, ONE_WAY};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::pattern::Pattern;
use crate::raw::Mem;
use crate::selection;

/// The length of a copy whose time is its latency.
const SHORT: usize = 4;

/// A buffer on a device, or in pinned host memory.
enum End<'a> {
    Device(&'a AppDevice, Mem, Buffer<u8>),
    Host(HostBuffer<u8>),
}

impl<'a> End<'a> {
    /// Host memory is pinned for `other`.
    fn new(side: Option<&'a AppDevice>, other: &AppDevice, len: usize) -> Result<Self> {
        let Some(side) = side else { return Ok(Self::Host(other.device.alloc_host(len)?)) };
        let buffer = side.device.alloc(len)?;
        Ok(Self::Device(side, Mem::of(&buffer)?, buffer))
    }

    fn fill(&self, pattern: Pattern) -> Result<()> {
        match self {
            Self::Device(side, mem, buffer) => side.fill(mem, buffer.len(), pattern),
            Self::Host(host) => Ok(host.write_with(|bytes| pattern.fill(0, bytes))?),
        }
    }

    fn holds(&self, pattern: Pattern) -> Result<bool> {
        match self {
            Self::Device(side, mem, buffer) => side.holds(mem, buffer.len(), pattern),
            Self::Host(host) => Ok(host.read_with(|bytes| pattern.matches(0, bytes))?),
        }
    }

    fn copy_to(&self, engine: &Engine, other: &Self) -> clferry::Result<Transfer> {
        match (self, other) {
            (Self::Device(.., x), Self::Device(.., y)) => engine.copy(x, y),
            (Self::Device(.., x), Self::Host(y)) => engine.copy(x, y),
            (Self::Host(x), Self::Device(.., y)) => engine.copy(x, y),
            (Self::Host(x), Self::Host(y)) => engine.copy(x, y),
        }
    }
}

/// Each of `copies` is a source and a destination, and all run at once.
fn method<'a>(name: &'static str, engine: &'a Engine, copies: &'a [[&End<'_>; 2]]) -> Method<'a> {
    let run = move || {
        let started: Vec<_> =
            copies.iter().map(|[src, dst]| src.copy_to(engine, dst)).collect::<Result<_, _>>()?;
        Ok(started
            .iter()
            .rev()
            .try_fold(None, |_, copy| copy.wait().map(|report| Some(report.route)))?)
    };
    Method {
        name,
        prepare: Box::new(|pattern| copies.iter().try_for_each(|copy| copy[0].fill(pattern))),
        run: Box::new(run),
        verify: Box::new(|pattern| {
            copies.iter().try_fold(true, |right, copy| Ok(copy[1].holds(pattern)? && right))
        }),
    }
}

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    let pairs = bench.options.ends.all_pairs()?;
    let infos = selection::members(&pairs);
    let sides: Vec<_> =
        infos.iter().map(|info| AppDevice::open(bench.engine, info)).collect::<Result<_>>()?;
    let len =
        infos.iter().fold(len, |len, info| len.min(info.max_allocation.try_into().unwrap_or(len)));
    let fits = |from: usize, to: usize| {
        pairs.iter().any(|pair| pair.map(|info| info.index) == [infos[from].index, infos[to].index])
    };
    for (index, side) in sides.iter().enumerate() {
        between(bench, side, None, [true; 2], len)?;
        if fits(index, index) {
            // A device meets itself as a second context.
            let second = AppDevice::open(bench.engine, infos[index])?;
            between(bench, side, Some(&second), [true, false], len)?;
        }
        for (later, other) in sides.iter().enumerate().skip(index + 1) {
            let wanted = [fits(index, later), fits(later, index)];
            if wanted.contains(&true) {
                between(bench, side, Some(other), wanted, len)?;
            }
        }
    }
    Ok(())
}

/// `None` is the host. `wanted` says which of the ways, from `side` and to it, get rows.
fn between(
    bench: &mut Bench<'_>,
    side: &AppDevice,
    other: Option<&AppDevice>,
    wanted: [bool; 2],
    len: usize,
) -> Result<()> {
    let (engine, names) =
        (bench.engine, [side.name(), other.map_or("host".into(), AppDevice::name)]);
    if let (Some(other), false) = (other, bench.options.no_calibration) {
        engine.calibrate(&side.device, &other.device)?;
        engine.calibrate(&other.device, &side.device)?;
    }
    for (shape, len) in [(Shape::Bandwidth, len), (Shape::Latency, SHORT)] {
        let end = |at| End::new(at, side, len);
        let ends = [[end(Some(side))?, end(other)?], [end(other)?, end(Some(side))?]];
        let copies = ends.each_ref().map(<[_; 2]>::each_ref);
        let methods = [
            method(ONE_WAY, engine, &copies[..1]),
            method(ONE_WAY, engine, &copies[1..]),
            method(BOTH_WAYS, engine, &copies),
        ];
        let timings = measure(&methods)?;
        for way in (0..2).filter(|&way| wanted[way]) {
            let work = Work::between(ALL_PAIRS, side, other.unwrap_or(side), len, ONE_WAY);
            let (from, to, same_gpu) =
                (names[way].clone(), names[1 - way].clone(), work.same_gpu && other.is_some());
            let work = Work { shape: Some(shape), from, to, same_gpu, baseline: None, ..work };
            bench.results.add(&work, &timings[way..=way]);
            bench.results.add(&Work { bytes: 2 * len, ..work }, &timings[2..]);
        }
    }
    Ok(())
}
