//! The format of compressed chunks, and a model of it in plain Rust.
//!
//! The kernels in `kernels/codec.cl` do the real work. The model estimates ratios from samples, and
//! the tests compare the kernels with it. The format is never stored. Ranks refuse each other unless
//! they have the same `protocol::VERSION`, which must change with it.
//!
//! A stream is made of little-endian 32-bit words:
//!
//! | Words | Meaning |
//! |---|---|
//! | 1 | how many words the blocks take |
//! | 1 | zero, until the decoder finds damage |
//! | 2 for each block | the word at which it starts, and its checksum |
//! | the rest | the blocks, in any order |
//!
//! A block stands for 64 rows of 128 plain bytes, and the last is padded with zeros. It has one byte
//! for the length of each row, and then the rows. A row of length 0 is all zeros, and one of length 128
//! is raw. Any other is a string of bits, lowest first, that starts with a 3-bit code:
//!
//! | Code | Suits | Then come |
//! |---|---|---|
//! | 1 to 4 | smooth values, with that many interleaved channels | For each group of 8 elements, a width, and the signed difference of each element from the one that many places earlier. The row's first elements have none before them, and are whole. |
//! | 5 | many zeros | For each element, a bit that says whether it follows or is zero. |
//! | 6 | floats with noisy mantissas | The row's highest exponent. For each element, 3 bits of distance below that, and then its sign and mantissa. After a distance of 7 the exponent follows too. |

#[cfg(test)]
pub mod model;

pub const ROW_LEN: usize = 128;
pub const ROWS_PER_BLOCK: usize = 64;
pub const BLOCK_LEN: usize = ROWS_PER_BLOCK * ROW_LEN;
pub const HEADER_LEN: usize = 8;
const TABLE_ENTRY_LEN: usize = 8;

const GROUP: usize = 8;
const CODE_BITS: u32 = 3;
const MAX_STRIDE: u64 = 4;
const SPARSE: u64 = 5;
const EXPONENT: u64 = 6;
const ESCAPE: u64 = 7;

/// The size of the elements that a chunk is compressed as.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Element {
    pub bytes: usize,
}

impl Element {
    pub const ALL: [Self; 4] =
        [Self { bytes: 1 }, Self { bytes: 2 }, Self { bytes: 4 }, Self { bytes: 8 }];

    /// The `known` size, or else all of them.
    pub fn candidates(known: Option<Self>) -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(move |&one| known.is_none_or(|known| known == one))
    }

    pub fn bits(self) -> u32 {
        8 * self.bytes as u32
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits())
    }

    fn width_bits(self) -> u32 {
        self.bits().ilog2() + 1
    }

    /// As in `bf16`, `f32` and `f64`.
    fn exponent_bits(self) -> u32 {
        if self.bytes == 8 { 11 } else { 8 }
    }

    /// The bits of the sign and the mantissa.
    fn rest_bits(self) -> u32 {
        self.bits() - self.exponent_bits()
    }

    fn codes(self) -> std::ops::RangeInclusive<u64> {
        1..=if self.bytes == 1 { SPARSE } else { EXPONENT }
    }

    fn values(self, row: &[u8]) -> Vec<u64> {
        let value = |bytes: &[u8]| bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte));
        row.chunks(self.bytes).map(value).collect()
    }

    /// Calls `put` with each field of a row in this code: a value, and how many of its low bits count.
    fn fields(self, values: &[u64], code: u64, mut put: impl FnMut(u64, u32)) {
        put(code, CODE_BITS);
        match code {
            ..=MAX_STRIDE => {
                let difference = |at: usize| {
                    Some(values[at].wrapping_sub(values[at.checked_sub(code as usize)?]))
                };
                for first in (0..values.len()).step_by(GROUP) {
                    let differences = (first..first + GROUP).filter_map(difference);
                    let used =
                        differences.fold(0, |used, one| used | (one ^ one << 1)) & self.mask();
                    let width = u64::BITS - used.leading_zeros();
                    put(width.into(), self.width_bits());
                    for (at, &value) in values.iter().enumerate().skip(first).take(GROUP) {
                        let (value, bits) =
                            difference(at).map_or((value, self.bits()), |one| (one, width));
                        put(value, bits);
                    }
                }
            }
            SPARSE => values.iter().for_each(|&value| {
                put((value != 0).into(), 1);
                put(value, if value == 0 { 0 } else { self.bits() });
            }),
            _ => {
                // This moves the sign to the lowest bit, which leaves the exponent at the top.
                let rotated = |value: &u64| (value << 1 | value >> (self.bits() - 1)) & self.mask();
                let top = values.iter().map(rotated).max().unwrap_or(0) >> self.rest_bits();
                put(top, self.exponent_bits());
                for value in values.iter().map(rotated) {
                    let distance = (top - (value >> self.rest_bits())).min(ESCAPE);
                    put(distance, CODE_BITS);
                    put(value, if distance == ESCAPE { self.bits() } else { self.rest_bits() });
                }
            }
        }
    }

    /// A row's compressed length in bytes, and the code that gives it.
    fn shortest(self, values: &[u64]) -> (usize, u64) {
        let with_bits = |code| {
            let mut total = 0;
            self.fields(values, code, |_, bits| total += bits as usize);
            (total, code)
        };
        let is_zero = values.iter().all(|&value| value == 0);
        let best = self.codes().filter(|_| !is_zero).map(with_bits).min();
        best.map_or((0, 0), |(bits, code)| (bits.div_ceil(8).min(ROW_LEN), code))
    }

    /// By how much data would shrink of which `sample` holds some whole rows.
    pub fn ratio(self, sample: &[u8]) -> f64 {
        const OVERHEAD_PER_ROW: f64 = 1.0 + TABLE_ENTRY_LEN as f64 / ROWS_PER_BLOCK as f64;
        let len = |row| self.shortest(&self.values(row)).0 as f64 + OVERHEAD_PER_ROW;
        sample.len() as f64 / sample.chunks(ROW_LEN).map(len).sum::<f64>()
    }
}

/// The length of a stream for `plain_len` bytes, whose first word is `payload_words`.
pub fn stream_len(plain_len: usize, payload_words: u32) -> usize {
    HEADER_LEN + plain_len.div_ceil(BLOCK_LEN) * TABLE_ENTRY_LEN + 4 * payload_words as usize
}
