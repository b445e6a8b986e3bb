//! A source and a destination that the engine has allocated.

use anyhow::Result;
use clferry::{Buffer, Placement};

use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::model::measure::Method;
use crate::raw::Mem;

/// Short copies are slices of buffers this long, which are large enough to be shared with CUDA.
const ROOM: usize = 4 * crate::size::MIB;

/// Two of the engine's buffers.
pub struct EngineBuffers<'a> {
    pub pair: Pair<'a>,
    pub x: Buffer<u8>,
    pub y: Buffer<u8>,
}

impl<'a> EngineBuffers<'a> {
    pub fn new(
        bench: &Bench<'a>,
        len: usize,
        [at_src, at_dst]: [Placement<'_>; 2],
    ) -> Result<Self> {
        let (from, to) = (bench.from, bench.to);
        let room = len.max(ROOM);
        let (x, y) = (from.device.alloc_with(room, at_src)?, to.device.alloc_with(room, at_dst)?);
        let (x, y) = (x.slice(..len)?, y.slice(..len)?);
        Ok(Self { pair: Pair { from, to, src: Mem::of(&x)?, dst: Mem::of(&y)?, len }, x, y })
    }

    pub fn copy<'m>(&'m self, name: &'static str, engine: &'m clferry::Engine) -> Method<'m> {
        self.pair.method(name, || Ok(Some(engine.copy(&self.x, &self.y)?.wait()?.route)))
    }
}
