//! MPI leaves open what a NaN does in a minimum or a maximum, and its implementations then lose
//! numbers. So MPI is given integer keys that have the floats' order, and in which a NaN loses.

use crate::ops::collective::{Arithmetic, Reduction};

/// The keys for one reduction.
#[derive(Clone, Copy)]
pub struct FloatKeys {
    /// The same reduction of signed integers as wide as the floats.
    integers: Arithmetic,
}

/// Rewrites each element of a slice of bytes, as an integer of that type.
macro_rules! rewrite {
    ($bytes:expr, $integer:ty, $change:expr) => {
        for element in $bytes.as_chunks_mut().0 {
            *element = <$integer>::to_ne_bytes($change(<$integer>::from_ne_bytes(*element)));
        }
    };
}

impl FloatKeys {
    /// It is `None` for a reduction that MPI gets right as it is.
    pub fn of(arithmetic: Arithmetic) -> Option<Self> {
        let reduction = arithmetic.reduction;
        let integers = match arithmetic.data_type {
            _ if !matches!(reduction, Reduction::Min | Reduction::Max) => return None,
            own if own == Arithmetic::of::<f32>(reduction).data_type => Arithmetic::of::<i32>,
            own if own == Arithmetic::of::<f64>(reduction).data_type => Arithmetic::of::<i64>,
            _ => return None,
        };
        Some(Self { integers: integers(reduction) })
    }

    pub fn data_type(self) -> u32 {
        self.integers.data_type
    }

    /// The key of a NaN is the integer that always loses, which decodes to a NaN again.
    pub fn encode(self, bytes: &mut [u8]) {
        let loser = if self.integers.reduction == Reduction::Min { i64::MAX } else { i64::MIN };
        match self.integers.element {
            4 => rewrite!(bytes, i32, |bits| match f32::from_bits(bits as u32).is_nan() {
                true => (loser >> 32) as i32,
                false => mirror_32(bits),
            }),
            _ => rewrite!(bytes, i64, |bits| match f64::from_bits(bits as u64).is_nan() {
                true => loser,
                false => mirror_64(bits),
            }),
        }
    }

    pub fn decode(self, bytes: &mut [u8]) {
        match self.integers.element {
            4 => rewrite!(bytes, i32, mirror_32),
            _ => rewrite!(bytes, i64, mirror_64),
        }
    }
}

/// Reverses the order of the negative numbers, whose bits are a sign and a magnitude.
fn mirror_32(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

fn mirror_64(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}
