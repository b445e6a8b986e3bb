//! The one list of devices, over all APIs.

use std::sync::OnceLock;

use super::info::DeviceInfo;
use super::opencl;
use crate::base::error::{Error, Result};

/// Every device of every OpenCL platform, in the loader's order.
///
/// A platform or device that does not answer is left out, with a warning in the log. With the
/// feature `cuda`, GPUs that only CUDA knows come last; no GPU is listed twice.
///
/// ```
/// for device in clferry::devices()? {
///     println!("{device}: {} bytes", device.memory);
/// }
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// # Errors
/// [`Error::NoLoader`] or [`Error::NoDriver`]; both say what to install.
pub fn devices() -> Result<&'static [DeviceInfo]> {
    // Once, because PoCL loses devices when its first enumeration runs on several threads.
    static DEVICES: OnceLock<Result<Vec<DeviceInfo>>> = OnceLock::new();
    let list = || with_cuda(opencl::enumerate(), super::cuda::enumerate());
    DEVICES.get_or_init(list).as_deref().map_err(Error::clone)
}

/// The two APIs order GPUs differently, and only the UUID is the same in both.
fn with_cuda(opencl: Result<Vec<DeviceInfo>>, gpus: Vec<DeviceInfo>) -> Result<Vec<DeviceInfo>> {
    if gpus.is_empty() {
        return opencl;
    }
    let mut all = opencl.unwrap_or_default();
    for gpu in gpus {
        match all.iter_mut().find(|known| known.uuid.is_some() && known.uuid == gpu.uuid) {
            Some(known) => known.cuda_ordinal = gpu.cuda_ordinal,
            None => all.push(DeviceInfo { index: all.len(), ..gpu }),
        }
    }
    Ok(all)
}
