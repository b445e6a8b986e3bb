//! The operations and element types of reductions, and the kernel for each pair of them.

use std::sync::Arc;

use bytemuck::Pod;

use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::core::flow::{Reducer, Scratch};
use crate::driver::opencl::Context;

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
}

pub(crate) trait Sealed {
    /// Its name in OpenCL C.
    const NAME: &str;
    /// Its number in `clferry.h`.
    const DATA_TYPE: u32;
}

/// An element type that reductions take: `i32`, `u32`, `i64`, `u64`, `f32` or `f64`.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Number: Pod + Sealed {}

macro_rules! numbers {
    ($($type:ty: $name:literal $data_type:literal),*) => {$(
        impl Sealed for $type {
            const NAME: &str = $name;
            const DATA_TYPE: u32 = $data_type;
        }
        impl Number for $type {}
    )*};
}

numbers!(i32: "int" 1, u32: "uint" 2, i64: "long" 3, u64: "ulong" 4, f32: "float" 5, f64: "double" 6);

/// An operation on an element type that is known only at run time.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Arithmetic {
    pub reduction: Reduction,
    pub element: usize,
    pub data_type: u32,
    reducer: fn(Reduction, &Arc<Core>, &Arc<Scratch>) -> Result<Reducer>,
}

#[doc(hidden)]
impl Arithmetic {
    pub fn of<T: Number>(reduction: Reduction) -> Self {
        Self {
            reduction,
            element: size_of::<T>(),
            data_type: T::DATA_TYPE,
            reducer: Reduction::reducer::<T>,
        }
    }

    /// Its number in `clferry.h`.
    pub fn operation(self) -> u32 {
        11 + self.reduction as u32
    }

    pub fn reducer_on(self, core: &Arc<Core>, context: &Arc<Context>) -> Result<Reducer> {
        (self.reducer)(self.reduction, core, &core.recent_contexts.touch(context))
    }
}

impl Reduction {
    /// What reduces elements of type `T` on the device that has `scratch`.
    pub(crate) fn reducer<T: Number>(
        self,
        core: &Arc<Core>,
        scratch: &Arc<Scratch>,
    ) -> Result<Reducer> {
        let info = scratch.context.info();
        if T::NAME == "double" && !info.has_extension("cl_khr_fp64") {
            return Err(Error::Invalid(format!(
                "{info} cannot reduce f64: it has no double precision"
            )));
        }
        // Signed overflow is undefined in C, and the unsigned result has the same bits.
        let wrapping = match T::NAME {
            "int" => "uint",
            "long" => "ulong",
            other => other,
        };
        let (operation, element) = match self {
            Self::Sum => ("SUM", wrapping),
            Self::Product => ("PRODUCT", wrapping),
            Self::Min => ("LEAST", T::NAME),
            Self::Max => ("GREATEST", T::NAME),
        };
        let defines = format!("-DT={element} -DOPERATION={operation}");
        let kernel = scratch.context.kernel(
            include_str!("../../../kernels/reduce.cl"),
            &defines,
            c"reduce",
        )?;
        Ok(Reducer {
            core: core.clone(),
            scratch: scratch.clone(),
            kernel,
            element: size_of::<T>(),
        })
    }
}
