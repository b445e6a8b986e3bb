//! CUDA's driver API, loaded at run time.
//!
//! Every call goes through `cu!`, whose arguments are live handles and valid places for results.
#![allow(unsafe_code)]

/// Calls the driver, and turns its code into an error that names the call and the device.
macro_rules! cu {
    ($gpu:expr, $name:ident($($arg:expr),* $(,)?)) => {{
        // SAFETY: see the module's comment.
        let call = || unsafe { cudarc::driver::sys::$name($($arg),*) };
        $crate::driver::cuda::call($gpu, stringify!($name), call)
    }};
}

mod commands;
mod context;
mod contexts;
mod kernel;
mod memory;
mod pointer;
mod shared;
mod stream;

use std::ffi::{CStr, c_char};

use cudarc::driver::sys::{self, CUresult};

pub use self::commands::Commands;
pub use self::context::Context;
pub use self::contexts::Contexts;
pub use self::kernel::Kernel;
pub use self::memory::{Memory, Range};
pub use self::pointer::{PointerKind, describe};
pub use self::shared::{Imported, Shared};
pub use self::stream::{AppStream, Mark, Stream};
use super::info::{DeviceInfo, DeviceKind, format_uuid};
use crate::base::error::{Error, Result};

#[inline]
fn call(gpu: &DeviceInfo, name: &'static str, function: impl FnOnce() -> CUresult) -> Result<()> {
    crate::base::process::refuse_if_forked().and_then(|()| check(gpu, name, relaxed(function)))
}

/// Makes a call in the relaxed capture mode, and then restores the thread's own. In the default mode,
/// a query or an allocation on any thread breaks a graph that the app is capturing.
#[inline]
fn relaxed(function: impl FnOnce() -> CUresult) -> CUresult {
    let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the driver swaps the value with the thread's.
    let mut swap = || unsafe { sys::cuThreadExchangeStreamCaptureMode(&raw mut mode) };
    let has_swapped = swap() == CUresult::CUDA_SUCCESS;
    let code = function();
    has_swapped.then(swap);
    code
}

#[inline]
fn check(gpu: &DeviceInfo, call: &'static str, code: CUresult) -> Result<()> {
    if code as u32 == 0 { Ok(()) } else { Err(failure(gpu, call, code)) }
}

#[cold]
fn failure(gpu: &DeviceInfo, call: &'static str, code: CUresult) -> Error {
    let mut name = c"CUDA_ERROR_UNKNOWN".as_ptr();
    // SAFETY: the driver leaves a static string in `name`, or null.
    let name = unsafe {
        sys::cuGetErrorName(code, &raw mut name);
        if name.is_null() { c"an unknown code" } else { CStr::from_ptr(name) }
    };
    let (device, name) = (gpu.to_string(), name.to_string_lossy().into_owned());
    Error::Driver { operation: "a driver call", device, call, code: code as i32, name }
}

fn has_code<T>(outcome: &Result<T>, wanted: CUresult) -> bool {
    matches!(outcome, Err(Error::Driver { code, .. }) if *code == wanted as i32)
}

/// For releases, whose failure nobody could act on.
fn warn(outcome: Result<()>) {
    if let Err(error) = &outcome
        && !has_code(&outcome, CUresult::CUDA_ERROR_DEINITIALIZED)
    {
        error.clone().log_cleanup("releasing an object");
    }
}

fn ordinal(gpu: &DeviceInfo) -> i32 {
    gpu.cuda_ordinal.map_or(-1, u32::cast_signed)
}

/// The first CUDA version that has every function that we call. Calling a missing one would panic.
const OLDEST_DRIVER: i32 = 11040;

fn version_text(version: i32) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

/// The GPUs that CUDA knows; none if it is not installed.
pub fn enumerate() -> Vec<DeviceInfo> {
    // SAFETY: it only tries to load the library. Without one, any other call would panic.
    if !unsafe { sys::is_culib_present() } {
        return Vec::new();
    }
    let (asking, mut count, mut version) = (&DeviceInfo::named("CUDA", DeviceKind::Gpu), 0, 0);
    // SAFETY: every driver has this function, which is not true of those that `cu!` calls.
    let asked = unsafe { sys::cuDriverGetVersion(&raw mut version) };
    if asked == CUresult::CUDA_SUCCESS && version < OLDEST_DRIVER {
        let [found, needed] = [version, OLDEST_DRIVER].map(version_text);
        log::warn!("carrying on without CUDA: the driver is for {found}, and {needed} is needed");
        return Vec::new();
    }
    if let Err(error) =
        cu!(asking, cuInit(0)).and_then(|()| cu!(asking, cuDeviceGetCount(&raw mut count)))
    {
        log::debug!("carrying on without CUDA: {error}");
    }
    let described = (0..count).map(|ordinal| describe_gpu(asking, ordinal, version));
    described
        .filter_map(|gpu| gpu.inspect_err(|error| log::warn!("leaving out a GPU: {error}")).ok())
        .collect()
}

fn describe_gpu(asking: &DeviceInfo, ordinal: i32, version: i32) -> Result<DeviceInfo> {
    let (mut name, mut address): ([c_char; 256], [c_char; 32]) = ([0; 256], [0; 32]);
    let (mut uuid, mut memory) = (sys::CUuuid { bytes: [0; 16] }, 0);
    cu!(asking, cuDeviceGetName(name.as_mut_ptr(), 255, ordinal))?;
    cu!(asking, cuDeviceGetPCIBusId(address.as_mut_ptr(), 31, ordinal))?;
    cu!(asking, cuDeviceGetUuid_v2(&raw mut uuid, ordinal))?;
    cu!(asking, cuDeviceTotalMem_v2(&raw mut memory, ordinal))?;
    let text = |text: &[c_char]| {
        CStr::from_bytes_until_nul(bytemuck::cast_slice(text))
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    Ok(DeviceInfo {
        vendor: "NVIDIA Corporation".into(),
        vendor_id: 0x10de,
        platform: "CUDA only".into(),
        driver: version_text(version),
        memory: memory as u64,
        max_allocation: memory as u64,
        uuid: format_uuid(bytemuck::cast_slice(&uuid.bytes)),
        pci_address: Some(text(&address).to_lowercase()),
        cuda_ordinal: Some(ordinal.cast_unsigned()),
        ..DeviceInfo::named(&text(&name), DeviceKind::Gpu)
    })
}

/// Whether `from` can write the memory of `to`, another GPU. The other way may differ.
pub fn can_access(from: &DeviceInfo, to: &DeviceInfo) -> bool {
    let mut can = 0;
    cu!(from, cuDeviceCanAccessPeer(&raw mut can, ordinal(from), ordinal(to))).is_ok() && can != 0
}
