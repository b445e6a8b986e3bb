//! What the layer asks about a device, without starting the engine.

use std::ptr::null_mut;

use clferry::DeviceKind;
use clferry::untyped::layer::{self, Quirks};
use opencl_sys::*;

use crate::Raw;

pub fn platform(device: Raw) -> Option<Raw> {
    info!(clGetDeviceInfo(device, CL_DEVICE_PLATFORM) -> usize).map(|platform| platform as Raw)
}

fn kind(device: Raw) -> Option<DeviceKind> {
    info!(clGetDeviceInfo(device, CL_DEVICE_TYPE) -> u64).map(layer::kind_of)
}

/// A device that does not answer counts as one, which leaves its calls to the driver.
pub fn is_cpu(device: Raw) -> bool {
    kind(device).is_none_or(|kind| kind == DeviceKind::Cpu)
}

/// They are those of the driver's oldest version.
pub fn quirks(device: Raw) -> Option<&'static Quirks> {
    let mut name = [0u8; 256];
    let (platform, room, to) = (platform(device)?, name.len(), name.as_mut_ptr().cast());
    if next!(clGetPlatformInfo(platform, CL_PLATFORM_NAME, room, to, null_mut())) != CL_SUCCESS {
        return None;
    }
    Some(Quirks::of(&String::from_utf8_lossy(&name), kind(device)?, ""))
}
