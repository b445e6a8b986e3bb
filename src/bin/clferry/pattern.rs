//! Test data that depends on the absolute offset and on a seed, so that a chunk which is moved,
//! repeated or left from an earlier round never matches.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, bail};
use rayon::prelude::*;

const PIECE: usize = 64 << 10;

#[derive(Debug, Clone, Copy)]
pub struct Pattern(u64);

impl Pattern {
    /// One that this process has not used.
    pub fn fresh() -> Self {
        static ROUND: AtomicU64 = AtomicU64::new(1);
        Self(mix(ROUND.fetch_add(1, Ordering::Relaxed)))
    }

    /// One that depends only on the generator's seed, so that a run can be repeated.
    pub fn random(random: &mut Random) -> Self {
        Self(random.next())
    }

    /// A second pattern that follows from this one.
    pub fn other(self) -> Self {
        Self(mix(self.0))
    }

    fn word(self, index: usize) -> [u8; 8] {
        mix(self.0.wrapping_add(index as u64)).to_le_bytes()
    }

    fn fill_piece(self, offset: usize, bytes: &mut [u8]) {
        let (head, rest) = bytes.split_at_mut((offset.wrapping_neg() % 8).min(bytes.len()));
        head.copy_from_slice(&self.word(offset / 8)[offset % 8..][..head.len()]);
        let (first, (words, tail)) = (offset.div_ceil(8), rest.as_chunks_mut::<8>());
        for (i, word) in words.iter_mut().enumerate() {
            *word = self.word(first + i);
        }
        tail.copy_from_slice(&self.word(first + words.len())[..tail.len()]);
    }

    /// Writes the bytes that belong from `offset` on.
    pub fn fill(self, offset: usize, bytes: &mut [u8]) {
        let pieces = bytes.par_chunks_mut(PIECE).enumerate();
        pieces.for_each(|(i, piece)| self.fill_piece(offset + i * PIECE, piece));
    }

    pub fn bytes(self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.fill(offset, &mut bytes);
        bytes
    }

    /// Whether `bytes` are those that belong from `offset` on.
    pub fn matches(self, offset: usize, bytes: &[u8]) -> bool {
        bytes.par_chunks(PIECE).enumerate().all(|(i, piece)| {
            let expected = &mut [0; PIECE][..piece.len()];
            self.fill_piece(offset + i * PIECE, expected);
            piece == expected
        })
    }
}

/// Turns noise into rows that suit each of the library's codes, for elements of `size` bytes.
pub fn make_compressible(bytes: &mut [u8], size: usize) {
    for (index, row) in bytes.chunks_mut(128).enumerate() {
        for element in row.chunks_exact_mut(size) {
            match index % 4 {
                // Values that lie close together.
                0 | 1 => {
                    element[0] &= 7;
                    element[1..].fill(0x5a);
                }
                2 if element[0] > 50 => element.fill(0),
                // Floats of one magnitude.
                3 => element[size - 1] = element[size - 1] & 0x80 | 0x3f,
                _ => {}
            }
        }
    }
}

/// Fails with the first difference. `offset` is where both slices start in their buffer.
pub fn compare(found: &[u8], expected: &[u8], offset: usize) -> Result<()> {
    // Comparing the slices whole is much faster than searching them.
    if found != expected
        && let Some(at) = found.iter().zip(expected).position(|(a, b)| a != b)
    {
        bail!(
            "wrong byte at {}: {:#04x} in place of {:#04x}",
            offset + at,
            found[at],
            expected[at]
        );
    }
    Ok(())
}

/// A small, seeded generator of random numbers.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(mix(seed))
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.0)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        (self.next() % limit as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }
}

/// A bijection that scatters neighbouring numbers.
pub fn mix(number: u64) -> u64 {
    let number = (number ^ (number >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let number = (number ^ (number >> 29)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    number ^ (number >> 32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_part_matches_at_its_own_offset_and_in_its_own_round_only() {
        let (pattern, later) = (Pattern::fresh(), Pattern::fresh());
        let whole = pattern.bytes(0, 3 * PIECE);
        for (offset, len) in [(0, 9), (3, 4), (7, 2 * PIECE + 3), (PIECE, PIECE)] {
            let part = &whole[offset..offset + len];
            assert!(pattern.matches(offset, part));
            assert!(!pattern.matches(offset + (2 << 20), part) && !later.matches(offset, part));
        }
    }

    #[test]
    fn one_wrong_bit_at_the_very_end_shows() {
        let pattern = Pattern::fresh();
        let mut bytes = pattern.bytes(5, PIECE + 1);
        bytes[PIECE] ^= 1;
        assert!(!pattern.matches(5, &bytes));
    }
}
