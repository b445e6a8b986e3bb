//! Turns a list of linear moves, called pieces, into few commands. It merges neighbours, and packs
//! short pieces into chunks. All of it takes O(n log n).

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::base::units::{KIB, MIB};

/// From this length on, a piece's own commands cost less than packing it.
pub const LONG_PIECE: usize = MIB;

/// The same for a piece in pinned host memory, which the host would have to copy in order to pack it.
pub const LONG_PINNED_PIECE: usize = 256 * KIB;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Piece {
    /// The source's and the destination's index in the plan's list of buffers.
    pub buffers: [u32; 2],
    pub offsets: [usize; 2],
    pub len: usize,
    /// Its place in the caller's list, for error messages.
    pub index: u32,
}

/// Merges the pieces that continue each other at both ends, and sorts them by destination.
pub fn merge(pieces: &mut Vec<Piece>) {
    pieces.sort_unstable_by_key(|piece| (piece.buffers[1], piece.offsets[1]));
    pieces.dedup_by(|next, last| {
        let continues =
            last.buffers == next.buffers && last.offsets.map(|at| at + last.len) == next.offsets;
        last.len += if continues { next.len } else { 0 };
        continues
    });
}

/// Whether a kernel moves `count` pieces of `bytes` in all sooner than a command for each. A kernel
/// needs a table to be uploaded, a launch, and one more pass over the bytes.
pub fn is_worth_a_kernel(count: usize, bytes: usize) -> bool {
    count > 16 && bytes / count < 64 * KIB
}

/// Contiguous bytes of one buffer, and where they lie in a packed chunk.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    pub buffer: u32,
    pub offset: usize,
    pub packed: usize,
    pub len: usize,
}

/// One row of the table that `move_pieces` in `kernels/pack.cl` reads.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// The top byte is the buffer's index in its launch, and the rest is the offset in that buffer.
    place: u64,
    packed: u32,
    len: u32,
}

impl Entry {
    /// The entries of a run whose first byte is at `place`.
    pub fn of_run(run: &Run, place: u64) -> impl Iterator<Item = Self> {
        (0..run.len).step_by(MAX_ENTRY_LEN).map(move |done| Self {
            place: place + done as u64,
            packed: (run.packed + done) as u32,
            len: MAX_ENTRY_LEN.min(run.len - done) as u32,
        })
    }
}

/// How many buffers one launch of that kernel takes.
pub const BUFFERS_PER_LAUNCH: usize = 16;

/// The most bytes that a kernel's work-item loops over. Longer pieces and rows are split. That
/// spreads the work over the device, and llvmpipe silently ends a loop after 65,535 iterations.
pub const MAX_ENTRY_LEN: usize = 8 * KIB;

/// Keeps a table within about a MiB.
pub const MAX_ENTRIES: usize = 64 * KIB;

/// The entries of one launch, and the buffers that they name.
#[derive(Debug)]
pub struct Launch {
    pub buffers: Vec<u32>,
    pub entries: Range<usize>,
}

/// Where the bytes of a packed chunk belong at one end.
#[derive(Debug, Default)]
pub struct Layout {
    /// Sorted by buffer.
    pub runs: Vec<Run>,
    /// The same for a kernel. Both are empty if a command for each run is quicker.
    pub entries: Vec<Entry>,
    pub launches: Vec<Launch>,
}

/// Short pieces that travel together, from one context or the host to another.
#[derive(Debug)]
pub struct PackedChunk {
    pub ends: [Layout; 2],
    /// With the padding between pieces.
    pub len: usize,
    /// Without it.
    pub payload: usize,
}

/// Packs pieces of at most `max` bytes into chunks of at most that. `allocation` gives the ID of the
/// allocation that a buffer lies in.
pub fn pack(mut rest: &[Piece], allocation: impl Fn(u32) -> u64, max: usize) -> Vec<PackedChunk> {
    let mut chunks = Vec::new();
    while !rest.is_empty() {
        let (mut places, mut len) = (Vec::with_capacity(rest.len().min(MAX_ENTRIES)), 0usize);
        for piece in rest.iter().take(MAX_ENTRIES) {
            // Aligning a piece allows wide accesses. A very short one is not worth the padding, and
            // neither is one that continues the previous piece at either end.
            let last = places.len().checked_sub(1).map(|last| rest[last]);
            let continues = last.is_some_and(|last| {
                (0..2).any(|end| last.offsets[end] + last.len == piece.offsets[end])
            });
            let at = if piece.len < 64 || continues { len } else { len.next_multiple_of(16) };
            if at + piece.len > max {
                break;
            }
            places.push(at);
            len = at + piece.len;
        }
        let (taken, left) = rest.split_at(places.len());
        let ends = [0, 1].map(|end| {
            let run = |(piece, &packed): (&Piece, _)| Run {
                buffer: piece.buffers[end],
                offset: piece.offsets[end],
                packed,
                len: piece.len,
            };
            layout(taken.iter().zip(&places).map(run).collect(), &allocation, len)
        });
        chunks.push(PackedChunk { ends, len, payload: taken.iter().map(|piece| piece.len).sum() });
        rest = left;
    }
    chunks
}

/// The layout of runs that fill a chunk of `bytes`.
pub fn layout(mut runs: Vec<Run>, allocation: impl Fn(u32) -> u64, bytes: usize) -> Layout {
    runs.dedup_by(|next, last| {
        let continues = (last.buffer, last.offset + last.len, last.packed + last.len)
            == (next.buffer, next.offset, next.packed);
        last.len += if continues { next.len } else { 0 };
        continues
    });
    runs.sort_by_key(|run| run.buffer);
    if !is_worth_a_kernel(runs.len(), bytes) {
        return Layout { runs, ..Layout::default() };
    }
    let (mut entries, mut launches) = (Vec::with_capacity(runs.len()), Vec::<Launch>::new());
    for of_buffer in runs.chunk_by(|a, b| a.buffer == b.buffer) {
        let buffer = of_buffer[0].buffer;
        // A kernel must not be given both a buffer and a sub-buffer of it.
        let has_room = |launch: &mut Launch| {
            launch.buffers.len() < BUFFERS_PER_LAUNCH
                && launch.buffers.iter().all(|&other| allocation(other) != allocation(buffer))
        };
        let mut launch = launches
            .pop_if(has_room)
            .unwrap_or(Launch { buffers: Vec::new(), entries: entries.len()..0 });
        for run in of_buffer {
            let place = (launch.buffers.len() as u64) << 56 | run.offset as u64;
            entries.extend(Entry::of_run(run, place));
        }
        launch.buffers.push(buffer);
        launch.entries.end = entries.len();
        launches.push(launch);
    }
    Layout { runs, entries, launches }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn piece(from: usize, to: usize) -> Piece {
        Piece { buffers: [0, 1], offsets: [from, to], len: 100, index: 0 }
    }

    #[test]
    fn neighbours_merge_in_any_order() {
        let mut pieces = vec![piece(207, 200), piece(7, 0), piece(107, 100), piece(900, 300)];
        merge(&mut pieces);
        assert_eq!(pieces, [Piece { len: 300, ..piece(7, 0) }, piece(900, 300)]);
    }

    #[test]
    fn only_an_end_of_many_short_runs_gets_a_table() {
        for (count, entries) in [(3, 0), (16, 0), (17, 17)] {
            let pieces: Vec<_> = (0..count).map(|i| piece(200 * i, 100 * i)).collect();
            let [src, dst] = &pack(&pieces, u64::from, 4096)[0].ends;
            assert_eq!((src.runs.len(), src.entries.len()), (count, entries));
            assert_eq!((dst.runs.len(), dst.entries.len()), (1, 0));
        }
    }
}
