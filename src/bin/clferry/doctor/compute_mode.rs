//! NVIDIA's compute mode, which limits who may create a context on a GPU. Only CUDA reports it.

use clferry::DeviceInfo;

/// The modes other than the default one.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only CUDA reports a mode"))]
pub enum ComputeMode {
    ExclusiveProcess,
    Prohibited,
}

/// `None` if the GPU is in the default mode, or CUDA does not know it.
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
pub fn restriction(gpu: &DeviceInfo) -> Option<ComputeMode> {
    use cudarc::driver::sys::CUcomputemode::{
        CU_COMPUTEMODE_EXCLUSIVE_PROCESS, CU_COMPUTEMODE_PROHIBITED,
    };
    use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_MODE;
    use cudarc::driver::sys::cuDeviceGetAttribute;

    let (ordinal, mut mode) = (gpu.cuda_ordinal?.cast_signed(), 0);
    // SAFETY: a GPU has an ordinal only once the library has loaded and initialised CUDA.
    unsafe { cuDeviceGetAttribute(&raw mut mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, ordinal) }
        .result()
        .ok()?;
    match mode {
        _ if mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS as i32 => Some(ComputeMode::ExclusiveProcess),
        _ if mode == CU_COMPUTEMODE_PROHIBITED as i32 => Some(ComputeMode::Prohibited),
        _ => None,
    }
}

#[cfg(not(feature = "cuda"))]
pub fn restriction(_: &DeviceInfo) -> Option<ComputeMode> {
    None
}
