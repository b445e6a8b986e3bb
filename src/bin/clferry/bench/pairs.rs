//! `--all-pairs`: bandwidth and latency between all devices and the host, one way and both at once.

use anyhow::Result;
use clferry::{Buffer, Engine, HostBuffer, Transfer};

use super::measure::measure;
use super::results::Work;
use super::shape::Shape;
use super::{Bench, Method, Site};
use crate::pair;
use crate::pattern::Pattern;
use crate::raw::Mem;

pub const CASE: &str = "all-pairs";
pub const ONE_WAY: &str = "clferry";
pub const BOTH_WAYS: &str = "clferry-both-ways";

/// The length of a copy whose time is its latency.
const SHORT: usize = 4;

/// A buffer on a device, or in pinned host memory.
enum End<'a> {
    Device(&'a Site, Mem, Buffer<u8>),
    Host(HostBuffer<u8>),
}

impl<'a> End<'a> {
    /// Host memory is pinned for `other`.
    fn new(site: Option<&'a Site>, other: &Site, len: usize) -> Result<Self> {
        let Some(site) = site else { return Ok(Self::Host(other.device.alloc_host(len)?)) };
        let buffer = site.device.alloc(len)?;
        Ok(Self::Device(site, Mem::of(&buffer)?, buffer))
    }

    fn fill(&self, pattern: Pattern) -> Result<()> {
        match self {
            Self::Device(site, mem, buffer) => site.fill(mem, buffer.len(), pattern),
            Self::Host(host) => Ok(host.write_with(|bytes| pattern.fill(0, bytes))?),
        }
    }

    fn holds(&self, pattern: Pattern) -> Result<bool> {
        match self {
            Self::Device(site, mem, buffer) => site.holds(mem, buffer.len(), pattern),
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
    let infos = pair::members(&pairs);
    let sites: Vec<_> =
        infos.iter().map(|info| Site::open(bench.engine, info)).collect::<Result<_>>()?;
    let len =
        infos.iter().fold(len, |len, info| len.min(info.max_allocation.try_into().unwrap_or(len)));
    let fits = |from: usize, to: usize| {
        pairs.iter().any(|pair| pair.map(|info| info.index) == [infos[from].index, infos[to].index])
    };
    for (index, site) in sites.iter().enumerate() {
        between(bench, site, None, [true; 2], len)?;
        if fits(index, index) {
            // A device meets itself as a second context.
            let second = Site::open(bench.engine, infos[index])?;
            between(bench, site, Some(&second), [true, false], len)?;
        }
        for (later, other) in sites.iter().enumerate().skip(index + 1) {
            let wanted = [fits(index, later), fits(later, index)];
            if wanted.contains(&true) {
                between(bench, site, Some(other), wanted, len)?;
            }
        }
    }
    Ok(())
}

/// `None` is the host. `wanted` says which of the ways, from `site` and to it, get rows.
fn between(
    bench: &mut Bench<'_>,
    site: &Site,
    other: Option<&Site>,
    wanted: [bool; 2],
    len: usize,
) -> Result<()> {
    let (engine, names) = (bench.engine, [site.name(), other.map_or("host".into(), Site::name)]);
    if let (Some(other), false) = (other, bench.options.no_calibration) {
        engine.calibrate(&site.device, &other.device)?;
        engine.calibrate(&other.device, &site.device)?;
    }
    for (shape, len) in [(Shape::Bandwidth, len), (Shape::Latency, SHORT)] {
        let end = |at| End::new(at, site, len);
        let ends = [[end(Some(site))?, end(other)?], [end(other)?, end(Some(site))?]];
        let copies = ends.each_ref().map(<[_; 2]>::each_ref);
        let methods = [
            method(ONE_WAY, engine, &copies[..1]),
            method(ONE_WAY, engine, &copies[1..]),
            method(BOTH_WAYS, engine, &copies),
        ];
        let timings = measure(&methods)?;
        for way in (0..2).filter(|&way| wanted[way]) {
            let work = Work::between(CASE, site, other.unwrap_or(site), len, ONE_WAY);
            let (from, to, same_gpu) =
                (names[way].clone(), names[1 - way].clone(), work.same_gpu && other.is_some());
            let work = Work { shape: Some(shape), from, to, same_gpu, baseline: None, ..work };
            bench.results.add(&work, &timings[way..=way]);
            bench.results.add(&Work { bytes: 2 * len, ..work }, &timings[2..]);
        }
    }
    Ok(())
}
