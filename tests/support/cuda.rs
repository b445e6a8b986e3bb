//! A CUDA app on the driver API, and the stand-in driver that it and the library load in tests.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "plain CUDA calls on handles that this file owns"
)]

use std::ffi::{CString, c_char, c_void};
use std::process::Command;
use std::ptr::null_mut;

use clferry::{CudaBuffer, DeviceInfo, Engine};
use cudarc::driver::sys::*;

use super::layer::stand_in;
use super::places::Place;

/// Makes a command load the stand-in as `libcuda`, with these settings.
pub fn with_stand_in<'a>(command: &'a mut Command, settings: &str) -> &'a mut Command {
    let folder = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("cuda");
    std::fs::create_dir_all(&folder).unwrap();
    let _ = std::os::unix::fs::symlink(stand_in("test_cuda"), folder.join("libcuda.so"));
    command.env("LD_LIBRARY_PATH", folder).env("TEST_CUDA", settings)
}

/// Whether this process has loaded the stand-in, and not a real driver.
pub fn on_stand_in() -> bool {
    std::env::var_os("TEST_CUDA").is_some()
}

fn ask_stand_in(function: &str, name: &str) -> i64 {
    let name = CString::new(name).unwrap();
    unsafe {
        culib().get::<unsafe extern "C" fn(*const c_char) -> i64>(function).unwrap()(name.as_ptr())
    }
}

pub fn cuda_count(name: &str) -> i64 {
    ask_stand_in("cuda_count", name)
}

pub fn cuda_refuse(function: &str) {
    ask_stand_in("cuda_refuse", function);
}

pub fn cuda_tell(order: &str) {
    ask_stand_in("cuda_tell", order);
}

pub fn ok(code: CUresult) {
    code.result().unwrap();
}

/// A context, a stream and one allocation.
pub struct CudaApp {
    pub context: CUcontext,
    pub stream: *mut c_void,
    pub address: u64,
    len: usize,
    primary_of: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    Primary,
    OwnContext,
    Managed,
    Pooled,
}

impl CudaApp {
    pub fn new(gpu: &DeviceInfo, style: Style, len: usize) -> Self {
        let (gpu, mut context, mut stream, mut address) =
            (gpu.cuda_ordinal.unwrap() as i32, null_mut(), null_mut(), 0);
        unsafe {
            if style == Style::OwnContext {
                ok(cuCtxCreate_v2(&raw mut context, 0, gpu));
            } else {
                ok(cuDevicePrimaryCtxRetain(&raw mut context, gpu));
                ok(cuCtxPushCurrent_v2(context));
            }
            ok(cuStreamCreate(&raw mut stream, 1));
            ok(match style {
                Style::Managed => cuMemAllocManaged(&raw mut address, len, 1),
                Style::Pooled => cuMemAllocAsync(&raw mut address, len, stream),
                _ => cuMemAlloc_v2(&raw mut address, len),
            });
            ok(cuCtxPopCurrent_v2(&mut null_mut()));
        }
        Self {
            context,
            stream: stream.cast(),
            address,
            len,
            primary_of: (style != Style::OwnContext).then_some(gpu),
        }
    }

    pub fn within(&self, calls: impl FnOnce(CUstream) -> CUresult) {
        ok(unsafe { cuCtxPushCurrent_v2(self.context) });
        ok(calls(self.stream.cast()));
        ok(unsafe { cuCtxPopCurrent_v2(&mut null_mut()) });
    }

    /// Enqueues an upload, and does not wait for it.
    pub fn begin_upload(&self, data: &[u8]) {
        self.within(|stream| unsafe {
            cuMemcpyHtoDAsync_v2(self.address, data.as_ptr().cast(), data.len(), stream)
        });
    }

    /// Enqueues an upload to byte `at`, which the stand-in holds back until it is told `clear`.
    pub fn begin_held_upload(&self, at: usize, data: &[u8]) {
        cuda_tell("hold nth=1");
        self.within(|stream| unsafe {
            cuMemcpyHtoDAsync_v2(self.address + at as u64, data.as_ptr().cast(), data.len(), stream)
        });
    }

    pub fn download(&self) -> Vec<u8> {
        let mut data = vec![0; self.len];
        self.within(|stream| unsafe {
            cuMemcpyDtoHAsync_v2(data.as_mut_ptr().cast(), self.address, self.len, stream)
        });
        self.within(|stream| unsafe { cuStreamSynchronize(stream) });
        data
    }

    /// A byte of it, as the C API names that.
    pub fn at(&self, offset: usize) -> Place {
        Place(self.stream, std::ptr::without_provenance_mut(2), self.address as *const u8, offset)
    }

    pub fn adopt(&self, engine: &Engine) -> CudaBuffer<u8> {
        unsafe { engine.adopt_cuda(self.address, self.len, self.stream) }.unwrap()
    }
}

impl Drop for CudaApp {
    fn drop(&mut self) {
        self.within(|stream| unsafe { cuStreamDestroy_v2(stream) });
        self.within(|_| unsafe { cuMemFree_v2(self.address) });
        ok(unsafe {
            self.primary_of.map_or_else(
                || cuCtxDestroy_v2(self.context),
                |gpu| cuDevicePrimaryCtxRelease_v2(gpu),
            )
        });
    }
}
