//! The method `ceiling`: both legs of a staged copy at once, with no dependency between them.
//!
//! It is no copy. The source is read into one ring of pinned slots while the destination is
//! written from another, so it shows what the links and the host can carry.
#![allow(unsafe_code)]

use std::cell::RefCell;

use anyhow::Result;

use crate::bench::app::pair::Pair;
use crate::bench::model::measure::{Method, seconds};
use crate::pattern::Pattern;
use crate::raw::Pinned;
use crate::size::{KIB, MIB};

const CHUNKS: [usize; 7] = [256 * KIB, 512 * KIB, MIB, 2 * MIB, 4 * MIB, 8 * MIB, 16 * MIB];

/// Slots in each ring. Two keep a leg busy, and more only crowd the host's cache.
const SLOTS: usize = 2;

/// The best chunk size shows within this many bytes.
const TRIAL: usize = 256 * MIB;

pub struct Ceiling<'a> {
    pair: &'a Pair<'a>,
    /// The ring that is read into, and the ring that is written from.
    rings: RefCell<[Pinned; 2]>,
    chunk: usize,
}

impl<'a> Ceiling<'a> {
    /// Tries every chunk size, and keeps the best.
    pub fn find(pair: &'a Pair<'a>) -> Result<Self> {
        let ring = pair.len.min(SLOTS * CHUNKS[CHUNKS.len() - 1]);
        let rings = [pair.from.queue.alloc_pinned(ring)?, pair.to.queue.alloc_pinned(ring)?];
        let mut ceiling = Self { pair, rings: RefCell::new(rings), chunk: 0 };
        let len = pair.len.min(TRIAL);
        let mut trials: Vec<_> = CHUNKS.map(|chunk| (chunk.min(len), Vec::new())).into();
        trials.dedup();
        pair.from.fill(&pair.src, len, Pattern::fresh())?;
        for _ in 0..5 {
            for (chunk, times) in &mut trials {
                times.push(seconds(|| ceiling.both_legs(len, *chunk))?);
                times.sort_by(f64::total_cmp);
            }
        }
        log::debug!("ceiling of {len} bytes, seconds by chunk size: {trials:?}");
        ceiling.chunk =
            trials.iter().min_by(|a, b| a.1[2].total_cmp(&b.1[2])).map_or(len, |best| best.0);
        Ok(ceiling)
    }

    fn both_legs(&self, len: usize, chunk: usize) -> Result<()> {
        let (Pair { from, to, src, dst, .. }, [inward, outward]) =
            (self.pair, &mut *self.rings.borrow_mut());
        let (inward, outward) = (inward.as_mut_ptr(), outward.as_ptr());
        let enqueued = (0..len).step_by(chunk).try_for_each(|at| {
            let (slot, size) = (at % (SLOTS * chunk), chunk.min(len - at));
            // SAFETY: the slots lie in their rings, which stay borrowed until both queues finish.
            unsafe {
                let into = std::ptr::slice_from_raw_parts_mut(inward.add(slot), size);
                from.queue.enqueue_read(false, src, at, into).and(from.queue.flush())?;
                let out_of = std::ptr::slice_from_raw_parts(outward.add(slot), size);
                to.queue.enqueue_write(false, dst, at, out_of).and(to.queue.flush())
            }
        });
        enqueued.and(from.wait()).and(to.wait())
    }

    pub fn method(&self) -> Method<'_> {
        let (Pair { from, to, src, dst, len }, ring) = (self.pair, SLOTS * self.chunk);
        let prepare = move |pattern: Pattern| {
            pattern.fill(0, &mut self.rings.borrow_mut()[1]);
            from.fill(src, *len, pattern)
        };
        let verify = move |pattern: Pattern| {
            let last = (len - 1) / self.chunk * self.chunk;
            let was_read =
                pattern.matches(last, &self.rings.borrow()[0][last % ring..][..len - last]);
            let repeats_ring = |at: usize, bytes: &[u8]| {
                let mut chunks = (at..).step_by(self.chunk).zip(bytes.chunks(self.chunk));
                chunks.all(|(at, chunk)| pattern.matches(at % ring, chunk))
            };
            Ok(was_read && to.all(dst, *len, repeats_ring)?)
        };
        let run = move || self.both_legs(*len, self.chunk).map(|()| None);
        Method {
            name: "ceiling",
            prepare: Box::new(prepare),
            run: Box::new(run),
            verify: Box::new(verify),
        }
    }
}
