//! Reads DLPack's capsules.
//!
//! A capsule keeps its name, and with that its duty to call the producer's deleter. So the memory stays for as
//! long as the package holds the capsule.

use std::slice;

use dlpark::ffi::{
    DLManagedTensor, DLManagedTensorVersioned, DLPACK_FLAG_BITMASK_IS_COPIED,
    DLPACK_FLAG_BITMASK_READ_ONLY, DLPACK_MAJOR_VERSION, DLTensor,
};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

#[pyclass(frozen, get_all, module = "clferry._native")]
pub struct DLPackTensor {
    /// That of the first element.
    address: usize,
    shape: Vec<i64>,
    /// In elements. They are `None` for a contiguous array in C order.
    strides: Option<Vec<i64>>,
    /// The type's code, its bits and its lanes.
    dtype: (u8, u8, u16),
    /// Whether a write would change the producer's array. A capsule from before DLPack 1.0 does not say.
    is_writable: Option<bool>,
}

#[pymethods]
impl DLPackTensor {
    #[new]
    fn new(capsule: &Bound<'_, PyCapsule>) -> PyResult<Self> {
        let Ok(pointer) = capsule.pointer_checked(Some(c"dltensor_versioned")) else {
            let managed = capsule.pointer_checked(Some(c"dltensor"))?.cast::<DLManagedTensor>();
            return unsafe { Self::of(&managed.as_ref().dl_tensor, None) };
        };
        // Every version begins with its number, and may differ in all that follows.
        let major = unsafe { pointer.cast::<u32>().read() };
        if major != DLPACK_MAJOR_VERSION {
            return Err(PyBufferError::new_err(format!("version {major} of DLPack is unknown")));
        }
        let managed = unsafe { pointer.cast::<DLManagedTensorVersioned>().as_ref() };
        let forbidding = DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED;
        let is_writable = managed.flags.bits() & u64::from(forbidding) == 0;
        unsafe { Self::of(&managed.dl_tensor, Some(is_writable)) }
    }
}

impl DLPackTensor {
    unsafe fn of(tensor: &DLTensor, is_writable: Option<bool>) -> PyResult<Self> {
        let axes = usize::try_from(tensor.ndim)?;
        let list = |first: *mut i64| {
            (!first.is_null()).then(|| unsafe { slice::from_raw_parts(first, axes) }.to_vec())
        };
        Ok(Self {
            address: tensor.data.expose_provenance() + tensor.byte_offset as usize,
            shape: list(tensor.shape).unwrap_or_default(),
            strides: list(tensor.strides),
            dtype: (tensor.dtype.code.0, tensor.dtype.bits, tensor.dtype.lanes),
            is_writable,
        })
    }
}
