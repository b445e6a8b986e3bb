//! Copies between two ends at awkward sizes and offsets, and compares every byte of both.

use std::cmp::Reverse;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use clferry::{Buffer, Device, Engine, HostBuffer, Placement, Report, Route};

use crate::pattern::Pattern;
use crate::raw::{Mem, Queue};
use crate::size::{KIB, MIB};

/// Source offset, destination offset and length: around words, pages, chunks and slabs.
const COPIES: [(usize, usize, usize); 14] = [
    (0, 0, 1),
    (1, 2, 3),
    (7, 0, 64),
    (0, 4095, 2),
    (4093, 1, 4 * KIB + 1),
    (64, 128, 64 * KIB),
    (3, 5, 768 * KIB - 1),
    (5, 3, 768 * KIB + 1),
    (0, 0, MIB),
    (4097, 33, 3 * MIB + 17),
    (0, 1, 4 * MIB),
    (MIB + 1, 4096, 8 * MIB + 4095),
    (13, MIB - 1, 16 * MIB + 1),
    (255, 257, 29 * MIB + 12_345),
];

/// How far past the range the bytes are compared. Those before it all are.
const MARGIN: usize = 64 * KIB;

/// Within the 32 MiB that every device can allocate.
const CAPACITY: usize = 30 * MIB;

pub enum End {
    Device { mem: Mem, queue: Queue, buffer: Buffer<u8> },
    Pinned(HostBuffer<u8>),
    Pageable(Vec<u8>),
}

impl End {
    pub fn device(device: &Device, placement: Placement<'_>) -> Result<Self> {
        let buffer = device.alloc_with(CAPACITY, placement)?;
        Ok(Self::Device { mem: Mem::of(&buffer)?, queue: Queue::on(device)?, buffer })
    }

    pub fn host(device: &Device, pinned: bool) -> Result<Self> {
        Ok(match pinned {
            true => Self::Pinned(device.alloc_host(CAPACITY)?),
            false => Self::Pageable(vec![0; CAPACITY]),
        })
    }

    /// Sets the first bytes, with no help from the code under test.
    fn set(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Device { mem, queue, .. } => queue.write(mem, 0, bytes).and(queue.drain())?,
            Self::Pinned(host) => {
                host.write_with(|all| all[..bytes.len()].copy_from_slice(bytes))?
            }
            Self::Pageable(all) => all[..bytes.len()].copy_from_slice(bytes),
        }
        Ok(())
    }

    fn compare(&self, expected: &[u8]) -> Result<()> {
        let mut found = vec![0; expected.len()];
        match self {
            Self::Device { mem, queue, .. } => queue.read(mem, 0, &mut found)?,
            Self::Pinned(host) => {
                host.read_with(|all| found.copy_from_slice(&all[..expected.len()]))?
            }
            Self::Pageable(all) => found.copy_from_slice(&all[..expected.len()]),
        }
        if found != expected
            && let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b)
        {
            bail!("wrong byte at {at}: {:#04x} in place of {:#04x}", found[at], expected[at]);
        }
        Ok(())
    }
}

/// Whether the engine's forced route can serve these ends.
pub fn applies(engine: &Engine, src: &End, dst: &End) -> Result<bool> {
    let (End::Device { buffer: src, .. }, End::Device { buffer: dst, .. }) = (src, dst) else {
        return Ok(true);
    };
    Ok(engine.explain(src, dst)?.iter().any(|candidate| candidate.chosen))
}

#[derive(Default)]
pub struct Tally {
    /// The route of each copy.
    pub routes: Vec<Route>,
    pub bytes: usize,
    pub error: Option<anyhow::Error>,
}

impl Tally {
    pub fn failed(error: anyhow::Error) -> Self {
        Self { error: Some(error), ..Self::default() }
    }

    /// Each route once, from the one that most copies took. Ties go by name.
    pub fn route_names(&self) -> Vec<&'static str> {
        let mut routes = self.routes.clone();
        let copies = |route: &Route| self.routes.iter().filter(|&taken| taken == route).count();
        routes.sort_by_key(|route| (Reverse(copies(route)), route.name()));
        routes.dedup();
        routes.into_iter().map(Route::name).collect()
    }
}

pub fn sweep(engine: &Engine, mut src: End, mut dst: End) -> Tally {
    let mut tally = Tally::default();
    let swept = COPIES.into_iter().try_for_each(|(from, to, len)| {
        let (from, to) = (from..from + len, to..to + len);
        let before = Pattern::fresh().bytes(0, from.end + MARGIN);
        let mut expected = Pattern::fresh().bytes(0, to.end + MARGIN);
        src.set(&before)?;
        dst.set(&expected)?;
        let route = copy(engine, &src, from.clone(), &mut dst, to.clone())?.route;
        tally.routes.push(route);
        tally.bytes += len;
        expected[to.clone()].copy_from_slice(&before[from.clone()]);
        dst.compare(&expected).with_context(|| format!("destination of {from:?} to {to:?}"))?;
        src.compare(&before).with_context(|| format!("source of {from:?} to {to:?}"))
    });
    Tally { error: swept.err(), ..tally }
}

fn copy(
    engine: &Engine,
    src: &End,
    from: Range<usize>,
    dst: &mut End,
    to: Range<usize>,
) -> clferry::Result<Report> {
    use End::{Device, Pageable, Pinned};
    match (src, dst) {
        (Device { buffer: x, .. }, Device { buffer: y, .. }) => {
            engine.copy(&x.slice(from)?, &y.slice(to)?)?.wait()
        }
        (Device { buffer: x, .. }, Pinned(y)) => {
            engine.copy(&x.slice(from)?, &y.slice(to)?)?.wait()
        }
        (Pinned(x), Device { buffer: y, .. }) => {
            engine.copy(&x.slice(from)?, &y.slice(to)?)?.wait()
        }
        (Device { buffer: x, .. }, Pageable(y)) => x.slice(from)?.read(&mut y[to]),
        (Pageable(x), Device { buffer: y, .. }) => y.slice(to)?.write(&x[from]),
        _ => unreachable!("one end of a sweep is a device"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_are_named_once_each_from_the_one_taken_most() {
        use Route::{Direct, Mapped, Staged};
        let tally = Tally { routes: vec![Mapped, Staged, Direct, Staged], ..Tally::default() };
        assert_eq!(tally.route_names(), ["staged", "direct", "mapped"]);
    }
}
