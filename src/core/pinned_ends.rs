//! Pins the pageable host ends of an exchange where they lie.
//!
//! The app keeps such memory allocated for as long as the exchange lasts, so a pin cannot go stale.

use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use itertools::Itertools;

use crate::base::mappings;
use crate::base::sync::lock;
use crate::base::units::{MIB, PAGE};
use crate::core::Core;
use crate::core::moves::Moves;
use crate::driver::span::Span;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::{PinTarget, Purpose};
use crate::memory::storage::Storage;
use crate::planner::batch::{LONG_PINNED_PIECE, Piece};

/// The most that all exchanges of the process pin in place, and the most ranges that one exchange pins.
const MAX_BYTES: usize = 1024 * MIB;
const MAX_RANGES: usize = 64;

/// The ranges that are pinned in place. A driver ignores a second pin over any of their bytes.
static PINNED: Mutex<Vec<(Range<usize>, Weak<Storage>)>> = Mutex::new(Vec::new());

/// A pin takes as much of the device's memory too, so a small card allows less than `MAX_BYTES`.
fn max_bytes(moves: &Moves) -> usize {
    let memories = moves.buffers.iter().filter_map(|buffer| buffer.device()).map(|gpu| gpu.memory);
    memories.map(|memory| (memory / 32) as usize).fold(MAX_BYTES, usize::min)
}

/// Which end of the piece is pageable memory that gains from a pin, and the context to pin it for.
fn pageable_end(moves: &Moves, piece: &Piece) -> Option<(usize, PinTarget)> {
    let end = piece.buffers.iter().position(|&at| moves.buffers[at as usize].is_address_space())?;
    let device = &moves.buffers[piece.buffers[1 - end] as usize];
    // CUDA refuses the app's own copies of a range of which only a part is registered.
    let is_safe = device.opencl()?.context.info().quirks.pins_parts_safely;
    device.pin_target().filter(|_| is_safe && piece.len >= LONG_PINNED_PIECE).map(|to| (end, to))
}

/// The process's private, writable memory. Any other may be a driver's own, or a file that can shrink.
fn ordinary_memory() -> Vec<Range<usize>> {
    let join = |a: Range<usize>, b: Range<usize>| {
        if a.end == b.start { Ok(a.start..b.end) } else { Err((a, b)) }
    };
    mappings::private_and_writable().map(|mapping| mapping.bytes).coalesce(join).collect()
}

impl Core {
    /// The same moves with their pageable ends pinned, until the result drops. It is `None` if no end
    /// could be pinned. Ends that are not pinned go on being staged.
    pub(super) fn pin_ends(&self, moves: &Moves) -> Option<Moves> {
        let ends = moves.pieces.iter().filter_map(|piece| {
            let (end, target) = pageable_end(moves, piece)?;
            Some((piece.offsets[end]..piece.offsets[end] + piece.len, vec![target]))
        });
        // A gap of less than a page lies in pages that the ends on either side of it keep mapped.
        let mut ranges = ends.sorted_by_key(|(range, _)| range.start).coalesce(|a, b| {
            if b.0.start >= a.0.end.saturating_add(PAGE) {
                return Err((a, b));
            }
            let (bytes, mut targets) = (a.0.start..a.0.end.max(b.0.end), a.1);
            let is_new = targets.iter().all(|known| known.scope != b.1[0].scope);
            targets.extend(b.1.into_iter().filter(|_| is_new));
            Ok((bytes, targets))
        });
        let first = ranges.next()?;
        let ordinary = ordinary_memory();
        let is_ordinary = |bytes: &Range<usize>| {
            ordinary.iter().any(|range| range.start <= bytes.start && bytes.end <= range.end)
        };
        let ranges = std::iter::once(first).chain(ranges).filter(|(bytes, _)| is_ordinary(bytes));
        let limit = max_bytes(moves);
        let pin = |(bytes, targets): (Range<usize>, Vec<_>)| {
            Some((bytes.clone(), self.pin_range(bytes, &targets, limit)?))
        };
        let pinned = ranges.take(MAX_RANGES).filter_map(pin).collect_vec();
        (!pinned.is_empty()).then(|| relocated(moves, &pinned))
    }

    /// Exchanges share the pin of an equal range. That of a wider range would outlast its owner's promise.
    fn pin_range(
        &self,
        bytes: Range<usize>,
        targets: &[PinTarget],
        limit: usize,
    ) -> Option<Arc<Storage>> {
        let mut pinned = lock(&PINNED);
        pinned.retain(|(_, storage)| storage.strong_count() > 0);
        let overlaps = |range: &Range<usize>| range.start < bytes.end && bytes.start < range.end;
        if let Some((range, storage)) = pinned.iter().find(|(range, _)| overlaps(range)) {
            return storage.upgrade().filter(|_| *range == bytes);
        }
        if pinned.iter().map(|(range, _)| range.len()).sum::<usize>() + bytes.len() > limit {
            return None;
        }
        let start = std::ptr::with_exposed_provenance_mut(bytes.start);
        // SAFETY: the app keeps the memory for as long as each exchange that shares the result.
        #[allow(unsafe_code)]
        let block = unsafe { Block::over(Span::new(start, bytes.len()), ()) }.in_use();
        self.pool().pinner.register(&block, targets, Purpose::Slab);
        if targets.iter().all(|target| block.pinned_for(target.scope) != Some(true)) {
            return None;
        }
        let storage: Arc<Storage> = Arc::new(Storage::of_app(block));
        pinned.push((bytes, Arc::downgrade(&storage)));
        Some(storage)
    }
}

/// The moves, with each end that lies in a pinned range named by that range's storage.
fn relocated(moves: &Moves, pinned: &[(Range<usize>, Arc<Storage>)]) -> Moves {
    let mut relocated = moves.clone();
    for (index, piece) in moves.pieces.iter().enumerate() {
        let Some((end, _)) = pageable_end(moves, piece) else { continue };
        let address = piece.offsets[end];
        if let Some((bytes, storage)) = pinned.iter().find(|(bytes, _)| bytes.contains(&address)) {
            let position = relocated.position(storage, address - bytes.start);
            let piece = &mut relocated.pieces[index];
            (piece.buffers[end], piece.offsets[end]) = (position.buffer, position.offset);
        }
    }
    relocated
}
