//! Cuts a copy into chunks, and says how many to keep in flight.

use std::ops::Range;

use crate::base::units::{KIB, MIB, PAGE};

/// The longest chunk, and how many are in flight at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Chunking {
    pub chunk: usize,
    pub depth: usize,
}

/// Below this, a second pair of commands costs more than overlapping saves.
const WORTH_SPLITTING: usize = 768 * KIB;

/// What a link moves in the time that one more chunk costs.
const CHUNK_OVERHEAD: usize = 256 * KIB;

impl Chunking {
    /// Two legs through the pool. Hosts differ in their best chunk, from 1 to 8 MiB; this one is
    /// within a few percent on all that were measured.
    pub const STAGED: Self = Self { chunk: 4 * MIB, depth: 3 };

    /// A leg through the pool, with a host copy and perhaps a map and an unmap to hide.
    pub const THREADED: Self = Self { chunk: 4 * MIB, depth: 6 };

    /// One leg and no pool. Chunks only bound how long a cancel or another transfer waits.
    pub const ONE_LEG: Self = Self { chunk: 16 * MIB, depth: 3 };

    /// A copy within a device's own memory, which is far quicker than a link.
    pub const ON_DEVICE: Self = Self { chunk: 256 * MIB, depth: 2 };

    /// Through bounce buffers in device memory, one at each end for each chunk in flight.
    pub const BOUNCED: Self = Self { chunk: 64 * MIB, depth: 4 };

    /// The chunking for two overlapped legs of `len` bytes, in slots of at most `slot` bytes.
    ///
    /// The first read and the last write overlap nothing, which favours short chunks; each chunk
    /// costs two commands, which favours long ones. The sum is least at the geometric mean.
    pub fn overlapped(self, len: usize, slot: usize) -> Self {
        let ideal = match len {
            ..WORTH_SPLITTING => len,
            _ => len.div_ceil((len / CHUNK_OVERHEAD).isqrt().max(2)),
        };
        let chunk = ideal.max(1).next_multiple_of(PAGE).min(self.chunk).min(slot);
        // Short chunks need more in flight to cover the same delay in relaying one.
        let depth = if chunk < self.chunk { self.depth.max(4) } else { self.depth };
        Self { chunk, depth }
    }

    pub fn cut(self, len: usize) -> impl Iterator<Item = Range<usize>> + Send {
        (0..self.count(len)).map(move |index| self.nth(len, index))
    }

    pub fn count(self, len: usize) -> usize {
        len.div_ceil(self.chunk)
    }

    pub fn nth(self, len: usize, index: usize) -> Range<usize> {
        let start = index * self.chunk;
        start..start + self.chunk.min(len - start)
    }
}

/// The part of `0..len` that falls to `rank` when it is shared out evenly among `count` ranks.
pub fn share(len: usize, rank: usize, count: usize) -> Range<usize> {
    let start = |rank: usize| rank.min(count) * (len / count) + rank.min(len % count);
    start(rank)..start(rank.saturating_add(1))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn chunks_grow_with_the_copy_up_to_the_limit() {
        let table = [
            (64, PAGE),
            (512 * KIB, 512 * KIB),
            (MIB, 512 * KIB),
            (4 * MIB, MIB),
            (16 * MIB, 2 * MIB),
            (4096 * MIB, 4 * MIB),
        ];
        for (len, chunk) in table {
            assert_eq!(Chunking::STAGED.overlapped(len, 8 * MIB).chunk, chunk, "{len}");
        }
    }

    proptest! {
        #[test]
        fn chunks_tile_the_copy_and_fit_a_slot(len in 0..64 * MIB, pages in 1..4096usize) {
            let mut next = 0;
            for chunk in Chunking::STAGED.overlapped(len, pages * PAGE).cut(len) {
                prop_assert_eq!(chunk.start, next);
                prop_assert!(!chunk.is_empty() && chunk.len() <= pages * PAGE);
                next = chunk.end;
            }
            prop_assert_eq!(next, len);
        }
    }
}
