//! Two sides of an app that swap faces at every step, and the ways in which an expert does that by hand.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};

use anyhow::Result;
use clferry::{DeviceKind, Engine, Exchange};

use crate::bench::app::device::AppDevice;
use crate::pattern::Pattern;
use crate::raw::{Kernel, Mem, Pinned};

/// The app's own work. It is short, so that the exchange is most of a step.
const WORK: &str = "kernel void work(global uint *cells) { cells[get_global_id(0)] += 1; }";
const WORK_ITEMS: usize = 64;

/// All lengths count words. The faces lie as `Faces::offset` says.
const PACK: &str = "
kernel void pack(global WORD *faces, global WORD *packed, uint len, uint skew, uint unpack) {
    size_t index = get_global_id(0), face = index / len;
    size_t place = face * (2 * len + 8 * skew) + face * face % 7 * skew + index % len;
    if (unpack) faces[place + len] = packed[index]; else packed[index] = faces[place];
}";

/// Uneven faces are moved by multiples of this from where even faces would lie.
const SKEW: usize = 256;

/// How the faces of one side lie in its buffer.
#[derive(Clone, Copy, PartialEq)]
pub enum Spacing {
    /// Like the components of a field, so that one rectangle command can move them all.
    Even,
    Uneven,
}

/// How the faces go through pinned memory.
#[derive(Clone, Copy, PartialEq)]
pub enum ByHand {
    /// A command for each face, and the host waits for the writes.
    Waits,
    /// A command for each face, and the writes are left queued.
    Queued,
    /// A kernel packs the faces and another unpacks them, which is left queued.
    Packed,
}

/// One side's buffer, in which each face that it sends is followed by one that it receives.
struct Side<'a> {
    device: &'a AppDevice,
    mem: Mem,
    cells: Mem,
    /// The packed faces that it sends, and those that it receives.
    packed: [Mem; 2],
    work: Kernel,
    pack: Kernel,
    pageable: RefCell<Vec<u8>>,
    /// Steps use these in turn, since a step's writes may be queued while the next step reads.
    pinned: [RefCell<Pinned>; 2],
}

pub struct Faces<'a> {
    sides: [Side<'a>; 2],
    count: usize,
    len: usize,
    skew: usize,
    /// The widest word that the pack kernel can use.
    word: usize,
    turn: Cell<usize>,
}

impl<'a> Faces<'a> {
    pub fn new(
        devices: [&'a AppDevice; 2],
        count: usize,
        len: usize,
        spacing: Spacing,
    ) -> Result<Self> {
        let (bytes, skew) =
            (len.saturating_mul(count), if spacing == Spacing::Even { 0 } else { SKEW });
        let (word, word_type) = if len.is_multiple_of(16) { (16, "uint4") } else { (1, "uchar") };
        // The memory is pinned by a GPU if there is one, which is the best that the baseline can do.
        let [a, b] = [0, 1].map(|side| {
            let (device, other) = (devices[side], devices[1 - side]);
            let pinner = if device.device.info().kind == DeviceKind::Cpu { other } else { device };
            let pinned = || pinner.queue.alloc_pinned(bytes).map(RefCell::new);
            anyhow::Ok(Side {
                device,
                mem: device
                    .queue
                    .alloc(bytes.saturating_mul(2).saturating_add(8 * skew * count))?,
                cells: device.queue.alloc(WORK_ITEMS * size_of::<u32>())?,
                packed: [device.queue.alloc(bytes)?, device.queue.alloc(bytes)?],
                work: Kernel::build(&device.device, WORK, c"work")?,
                pack: Kernel::build(&device.device, &PACK.replace("WORD", word_type), c"pack")?,
                pageable: vec![1; len].into(),
                pinned: [pinned()?, pinned()?],
            })
        });
        Ok(Self { sides: [a?, b?], count, len, skew, word, turn: Cell::new(0) })
    }

    /// Where a face that is sent starts. The face that it becomes starts `len` bytes later.
    fn offset(&self, face: usize) -> usize {
        face * (2 * self.len + 8 * self.skew) + face * face % 7 * self.skew
    }

    fn offsets(&self) -> impl Iterator<Item = usize> {
        (0..self.count).map(|face| self.offset(face))
    }

    fn buffer_len(&self) -> usize {
        self.count * (2 * self.len + 8 * self.skew)
    }

    /// Each side, and the one that it sends to.
    fn directions(&self) -> [(&Side<'a>, &Side<'a>); 2] {
        [(&self.sides[0], &self.sides[1]), (&self.sides[1], &self.sides[0])]
    }

    pub fn exchange(&self, engine: &Engine) -> Result<Exchange> {
        // SAFETY: the handles are live, and each buffer is used in its own queue alone.
        let adopt = |side: &Side<'_>| unsafe {
            engine.adopt_queue(side.device.queue.handle)?.adopt_buffer::<u8>(side.mem.0)
        };
        let (mut exchange, len) = (engine.exchange(), self.len);
        for (from, to) in self.directions() {
            let (src, dst) = (adopt(from)?, adopt(to)?);
            for at in self.offsets() {
                exchange.add(&src.slice(at..at + len)?, &dst.slice(at + len..at + 2 * len)?)?;
            }
        }
        Ok(exchange)
    }

    /// Enqueues the app's kernel on each side.
    pub fn work(&self) -> Result<()> {
        self.sides.iter().try_for_each(|Side { device, cells, work, .. }| {
            // SAFETY: the buffer has a word for each work-item.
            unsafe { work.launch(device.queue.handle, &[cells.0], &[], WORK_ITEMS) }
        })
    }

    pub fn finish(&self) -> Result<()> {
        self.sides.iter().try_for_each(|side| side.device.queue.flush())?;
        self.sides.iter().try_for_each(|side| side.device.wait())
    }

    pub fn swap_pageable(&self) -> Result<()> {
        for (from, to) in self.directions() {
            let host = &mut from.pageable.borrow_mut();
            for at in self.offsets() {
                from.device.queue.read(&from.mem, at, host)?;
                to.device.queue.write(&to.mem, at + self.len, host)?;
            }
        }
        Ok(())
    }

    pub fn swap(&self, way: ByHand) -> Result<()> {
        let turn = self.turn.replace(1 - self.turn.get());
        // SAFETY: the host never touches the pinned memory, and each step waits for the writes of the step
        // before it, so a set of that memory is idle when its turn comes again.
        unsafe {
            for side @ Side { device, mem, packed, pinned, .. } in &self.sides {
                let host = &mut pinned[turn].borrow_mut()[..];
                if way == ByHand::Packed {
                    self.pack(side, 0)?;
                    device.queue.enqueue_read(false, &packed[0], 0, host)?;
                } else {
                    for (at, face) in self.offsets().zip(host.chunks_mut(self.len)) {
                        device.queue.enqueue_read(false, mem, at, face)?;
                    }
                }
                device.queue.flush()?;
            }
            self.sides.iter().try_for_each(|side| side.device.wait())?;
            for (from, to @ Side { device, mem, packed, .. }) in self.directions() {
                let host = &from.pinned[turn].borrow()[..];
                if way == ByHand::Packed {
                    device.queue.enqueue_write(false, &packed[1], 0, host)?;
                    self.pack(to, 1)?;
                } else {
                    for (at, face) in self.offsets().zip(host.chunks(self.len)) {
                        device.queue.enqueue_write(false, mem, at + self.len, face)?;
                    }
                }
                device.queue.flush()?;
            }
        }
        if way == ByHand::Waits { self.finish() } else { Ok(()) }
    }

    /// Packs the faces that a side sends into its packed buffer 0, or unpacks its packed buffer 1.
    fn pack(&self, side: &Side<'_>, buffer: usize) -> Result<()> {
        let [len, skew] = [self.len, self.skew].map(|bytes| bytes / self.word);
        let numbers = [u32::try_from(len)?, skew as u32, buffer as u32];
        let buffers = [side.mem.0, side.packed[buffer].0];
        // SAFETY: there is a work-item for each word of the packed buffer, and each face lies in `mem`.
        unsafe { side.pack.launch(side.device.queue.handle, &buffers, &numbers, self.count * len) }
    }

    pub fn fill(&self, pattern: Pattern) -> Result<()> {
        let mut sides = self.sides.iter().zip([pattern, pattern.other()]);
        sides.try_for_each(|(side, own)| side.device.fill(&side.mem, self.buffer_len(), own))
    }

    /// Whether each side has received what `fill` gave the other.
    pub fn have_arrived(&self, pattern: Pattern) -> Result<bool> {
        let (mut found, mut right, len) = (vec![0; self.buffer_len()], true, self.len);
        for ((_, to), sent) in self.directions().into_iter().zip([pattern, pattern.other()]) {
            to.device.queue.read(&to.mem, 0, &mut found)?;
            right &= self.offsets().all(|at| sent.matches(at, &found[at + len..][..len]));
        }
        Ok(right)
    }
}
