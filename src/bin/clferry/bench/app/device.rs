//! One device of a benchmark, with the plain OpenCL means to fill and verify its buffers.

use std::cell::RefCell;

use anyhow::Result;
use clferry::{Device, DeviceInfo, Engine};

use crate::pattern::Pattern;
use crate::raw::{Mem, Pinned, Queue};
use crate::size::MIB;

/// Buffers are filled and verified through this much host memory at a time.
const PIECE: usize = 16 * MIB;

pub struct AppDevice {
    /// Kept, since pinning it takes longer than filling most buffers.
    pinned: RefCell<Option<Pinned>>,
    pub queue: Queue,
    pub device: Device,
}

impl AppDevice {
    pub fn open(engine: &Engine, info: &DeviceInfo) -> Result<Self> {
        let device = engine.open(&info.index.to_string())?;
        Ok(Self::new(Queue::on(&device)?, device))
    }

    pub fn new(queue: Queue, device: Device) -> Self {
        Self { pinned: RefCell::default(), queue, device }
    }

    pub fn name(&self) -> String {
        self.device.info().index.to_string()
    }

    /// Waits for the queue in the quickest way that is right on this driver.
    pub fn wait(&self) -> Result<()> {
        let finish_returns_early = self.device.info().platform.contains("rusticl");
        if finish_returns_early { self.queue.drain() } else { self.queue.finish() }
    }

    /// Hands `visit` each piece of `0..len`, with room for that many bytes.
    fn each_piece(
        &self,
        len: usize,
        mut visit: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let mut kept = self.pinned.borrow_mut();
        let pinned = match &mut *kept {
            Some(pinned) => pinned,
            none => none.insert(self.queue.alloc_pinned(PIECE)?),
        };
        // So that a read which does nothing cannot show the last fill.
        pinned[..PIECE.min(len)].fill(0);
        (0..len).step_by(PIECE).try_for_each(|at| visit(at, &mut pinned[..PIECE.min(len - at)]))
    }

    pub fn fill(&self, mem: &Mem, len: usize, pattern: Pattern) -> Result<()> {
        self.each_piece(len, |at, bytes| {
            pattern.fill(at, bytes);
            self.queue.write(mem, at, bytes)
        })?;
        // A blocking write may return before the device has the bytes.
        self.queue.drain()
    }

    /// Whether `right` accepts every piece of the first `len` bytes, given with its offset.
    pub fn all(&self, mem: &Mem, len: usize, right: impl Fn(usize, &[u8]) -> bool) -> Result<bool> {
        let mut all = true;
        self.each_piece(len, |at, bytes| {
            self.queue.read(mem, at, bytes).map(|()| all &= right(at, bytes))
        })?;
        Ok(all)
    }

    pub fn holds(&self, mem: &Mem, len: usize, pattern: Pattern) -> Result<bool> {
        self.all(mem, len, |at, bytes| pattern.matches(at, bytes))
    }
}
