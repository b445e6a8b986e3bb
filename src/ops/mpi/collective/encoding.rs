//! What MPI is given in place of a reduction's elements, where it would not get their result right.
//!
//! MPI has no halves and no mean, so it sums floats of single precision. It also leaves open what a NaN does
//! in a minimum or a maximum, and its implementations then lose numbers. So there it is given integer keys
//! that have the floats' order, and in which a NaN loses.

use half::{bf16, f16};

use crate::planner::arithmetic::{Arithmetic, DataType, Reduction};

/// Rewrites each element of a slice of bytes, as a number of that type.
macro_rules! rewrite {
    ($bytes:expr, $number:ty, $change:expr) => {
        for element in $bytes.as_chunks_mut().0 {
            *element = <$number>::to_ne_bytes($change(<$number>::from_ne_bytes(*element)));
        }
    };
}

/// The reduction that MPI makes in place of this one.
pub fn for_mpi(Arithmetic { reduction, data_type }: Arithmetic) -> Arithmetic {
    let is_comparison = matches!(reduction, Reduction::Min | Reduction::Max);
    let data_type = match data_type {
        DataType::F16 | DataType::Bf16 | DataType::F32 if is_comparison => DataType::I32,
        DataType::F16 | DataType::Bf16 => DataType::F32,
        DataType::F64 if is_comparison => DataType::I64,
        other => other,
    };
    let reduction = if reduction == Reduction::Mean { Reduction::Sum } else { reduction };
    Arithmetic { reduction, data_type }
}

/// `bytes` are as long as MPI's elements, and begin with the reduction's own.
pub fn encode(arithmetic: Arithmetic, bytes: &mut [u8]) {
    match arithmetic.data_type {
        DataType::F16 => widen(bytes, |bits| f16::from_bits(bits).to_f32()),
        DataType::Bf16 => widen(bytes, |bits| bf16::from_bits(bits).to_f32()),
        _ => {}
    }
    // The key of a NaN is the integer that always loses, which decodes to a NaN again.
    let loser = if arithmetic.reduction == Reduction::Min { i64::MAX } else { i64::MIN };
    match keys(arithmetic) {
        Some(DataType::I32) => rewrite!(bytes, i32, |bits| {
            if f32::from_bits(bits as u32).is_nan() {
                (loser >> 32) as i32
            } else {
                mirror_32(bits)
            }
        }),
        Some(_) => rewrite!(bytes, i64, |bits| {
            if f64::from_bits(bits as u64).is_nan() { loser } else { mirror_64(bits) }
        }),
        None => {}
    }
}

/// Turns MPI's result among `ranks` into the reduction's, at the start of the same bytes.
pub fn decode(arithmetic: Arithmetic, ranks: usize, bytes: &mut [u8]) {
    match (keys(arithmetic), arithmetic.reduction, arithmetic.data_type) {
        (Some(DataType::I32), ..) => rewrite!(bytes, i32, mirror_32),
        (Some(_), ..) => rewrite!(bytes, i64, mirror_64),
        (_, Reduction::Mean, DataType::F64) => rewrite!(bytes, f64, |sum| sum / ranks as f64),
        (_, Reduction::Mean, _) => rewrite!(bytes, f32, |sum| sum / ranks as f32),
        _ => {}
    }
    match arithmetic.data_type {
        DataType::F16 => narrow(bytes, |value| f16::from_f32(value).to_bits()),
        DataType::Bf16 => narrow(bytes, |value| bf16::from_f32(value).to_bits()),
        _ => {}
    }
}

/// The type of the keys, if MPI compares keys.
fn keys(arithmetic: Arithmetic) -> Option<DataType> {
    let given = for_mpi(arithmetic).data_type;
    (given != arithmetic.data_type && given != DataType::F32).then_some(given)
}

fn widen(bytes: &mut [u8], to_float: impl Fn(u16) -> f32) {
    for index in (0..bytes.len() / 4).rev() {
        let value = to_float(u16::from_ne_bytes(bytes.as_chunks().0[index]));
        bytes.as_chunks_mut().0[index] = value.to_ne_bytes();
    }
}

fn narrow(bytes: &mut [u8], to_half: impl Fn(f32) -> u16) {
    for index in 0..bytes.len() / 4 {
        let bits = to_half(f32::from_ne_bytes(bytes.as_chunks().0[index]));
        bytes.as_chunks_mut().0[index] = bits.to_ne_bytes();
    }
}

/// Reverses the order of the negative numbers, whose bits are a sign and a magnitude.
fn mirror_32(bits: i32) -> i32 {
    bits ^ (bits >> 31 & i32::MAX)
}

fn mirror_64(bits: i64) -> i64 {
    bits ^ (bits >> 63 & i64::MAX)
}
