//! The operations and element types of reductions.

use crate::base::error::{Error, Result};
use crate::driver::argument::Argument;

/// How a reduction combines elements, from the group's first device to its last.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// Integers wrap around.
    Sum,
    /// Integers wrap around.
    Product,
    /// A NaN loses to any number.
    Min,
    /// A NaN loses to any number.
    Max,
    /// The sum, divided by the number of sources. It refuses integers.
    Mean,
}

impl Reduction {
    pub(crate) const ALL: [Self; 5] = [Self::Sum, Self::Product, Self::Min, Self::Max, Self::Mean];

    /// Its number in `clferry.h`, in `kernels/reduce.cl` and in `libclferry_mpi`.
    pub(crate) fn number(self) -> u32 {
        11 + self as u32
    }
}

/// They have their numbers from `clferry.h`, as in `kernels/reduce.cl` and in `libclferry_mpi`.
#[derive(Debug, Clone, Copy, PartialEq)]
#[doc(hidden)]
pub enum DataType {
    I32 = 1,
    U32,
    I64,
    U64,
    F32,
    F64,
    F16,
    Bf16,
}

#[doc(hidden)]
impl DataType {
    pub const ALL: [Self; 8] =
        [Self::I32, Self::U32, Self::I64, Self::U64, Self::F32, Self::F64, Self::F16, Self::Bf16];

    pub fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    fn is_integer(self) -> bool {
        matches!(self, Self::I32 | Self::U32 | Self::I64 | Self::U64)
    }
}

/// An operation on an element type that is known only at run time.
#[derive(Debug, Clone, Copy)]
#[doc(hidden)]
pub struct Arithmetic {
    pub reduction: Reduction,
    pub data_type: DataType,
}

#[doc(hidden)]
impl Arithmetic {
    pub fn new(reduction: Reduction, data_type: DataType) -> Result<Self> {
        if reduction == Reduction::Mean && data_type.is_integer() {
            return Err(Error::Invalid(
                "a mean needs floating-point elements; sum integers instead".into(),
            ));
        }
        Ok(Self { reduction, data_type })
    }

    /// The bytes of an element.
    pub fn element(self) -> usize {
        self.data_type.size()
    }
}

/// One launch of `reduce` in `kernels/reduce.cl`. It counts elements.
#[derive(Clone, Copy)]
pub struct ReduceLaunch {
    pub reduction: Reduction,
    pub count: usize,
    pub parts: usize,
    pub stride: usize,
}

impl ReduceLaunch {
    pub fn arguments<M>(self, values: M) -> [Argument<M>; 5] {
        [
            Argument::Mem(values),
            Argument::U32(self.count),
            Argument::U32(self.parts),
            Argument::U64(self.stride),
            Argument::U32(self.reduction.number() as usize),
        ]
    }
}
