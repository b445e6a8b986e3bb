//! The Rust types that reductions take.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::planner::arithmetic::DataType;

pub(crate) trait Sealed {
    const DATA_TYPE: DataType;
}

/// An element type that reductions take: `i32`, `u32`, `i64`, `u64`, `f32`, `f64`, or `f16` or `bf16` of the
/// crate `half`. Those two are combined in single precision, and rounded once.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Number: Pod + Sealed {}

macro_rules! numbers {
    ($($type:ty: $data_type:ident),*) => {$(
        impl Sealed for $type {
            const DATA_TYPE: DataType = DataType::$data_type;
        }
        impl Number for $type {}
    )*};
}

numbers!(i32: I32, u32: U32, i64: I64, u64: U64, f32: F32, f64: F64, f16: F16, bf16: Bf16);
