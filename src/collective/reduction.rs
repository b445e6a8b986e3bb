//! The operations and element types of reductions, and the kernel for each pair of them.

use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::opencl::Kernel;
use crate::device::Device;
use crate::error::{Error, Result};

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
}

/// An element type that reductions take: `i32`, `u32`, `i64`, `u64`, `f32` or `f64`.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Number: Pod + Sealed {}

macro_rules! numbers {
    ($($type:ty: $name:literal),*) => {$(
        impl Sealed for $type {
            const NAME: &str = $name;
        }
        impl Number for $type {}
    )*};
}

numbers!(i32: "int", u32: "uint", i64: "long", u64: "ulong", f32: "float", f64: "double");

impl Reduction {
    pub(super) fn kernel<T: Number>(self, device: &Device) -> Result<Arc<Kernel>> {
        if T::NAME == "double" && !device.info().has_extension("cl_khr_fp64") {
            return Err(Error::Invalid(format!(
                "{} cannot reduce f64: it has no double precision",
                device.info()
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
        device.context.kernel(include_str!("../../kernels/reduce.cl"), &defines, c"reduce")
    }
}
