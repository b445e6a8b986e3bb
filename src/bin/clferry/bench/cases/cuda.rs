//! The methods that start from CUDA pointers: `cuda-driver`, and `clferry-cuda`.
#![allow(unsafe_code)]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "plain CUDA calls on handles that this file owns"
)]

use std::ptr::null_mut;

use anyhow::Result;
use clferry::{CudaBuffer, Engine};
use cudarc::driver::sys::*;

use crate::bench::app::device::AppDevice;
use crate::bench::cases::buffers::EngineBuffers;
use crate::bench::model::measure::Method;
use crate::pattern::Pattern;

/// An allocation and a stream in a GPU's primary context.
pub struct Pointer {
    gpu: i32,
    context: CUcontext,
    stream: CUstream,
    address: u64,
    len: usize,
}

impl Pointer {
    /// `None` if CUDA does not know the device.
    pub fn on(side: &AppDevice, len: usize) -> Result<Option<Self>> {
        let Some(gpu) = side.device.info().cuda_ordinal else { return Ok(None) };
        let mut made = Self {
            gpu: gpu.cast_signed(),
            context: null_mut(),
            stream: null_mut(),
            address: 0,
            len,
        };
        unsafe {
            cuDevicePrimaryCtxRetain(&raw mut made.context, made.gpu).result()?;
            cuCtxSetCurrent(made.context).result()?;
            cuStreamCreate(&raw mut made.stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32)
                .result()?;
            cuMemAlloc_v2(&raw mut made.address, len).result()?;
        }
        Ok(Some(made))
    }

    /// Enqueues something on the stream, and waits for it.
    fn run(&self, enqueue: impl FnOnce() -> CUresult) -> Result<()> {
        unsafe { cuCtxSetCurrent(self.context) }.result()?;
        enqueue().result()?;
        Ok(unsafe { cuStreamSynchronize(self.stream) }.result()?)
    }

    fn fill(&self, pattern: Pattern) -> Result<()> {
        let bytes = pattern.bytes(0, self.len);
        self.run(|| unsafe {
            cuMemcpyHtoDAsync_v2(self.address, bytes.as_ptr().cast(), self.len, self.stream)
        })
    }

    fn holds(&self, pattern: Pattern) -> Result<bool> {
        let mut bytes = vec![0u8; self.len];
        self.run(|| unsafe {
            cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), self.address, self.len, self.stream)
        })?;
        Ok(pattern.matches(0, &bytes))
    }

    fn adopt(&self, engine: &Engine) -> Result<CudaBuffer<u8>> {
        Ok(unsafe { engine.adopt_cuda(self.address, self.len, self.stream.cast()) }?)
    }
}

impl Drop for Pointer {
    fn drop(&mut self) {
        unsafe {
            cuCtxSetCurrent(self.context);
            cuMemFree_v2(self.address);
            cuStreamDestroy_v2(self.stream);
            cuCtxSetCurrent(null_mut());
            cuDevicePrimaryCtxRelease_v2(self.gpu);
        }
    }
}

/// With CUDA at both ends, the driver's own peer copy. With CUDA at one, clferry between a pointer
/// there and the other end of `ours`.
pub fn method<'a>(
    engine: &'a Engine,
    ours: &'a EngineBuffers<'_>,
    pointers: &'a [Option<Pointer>; 2],
) -> Result<Option<Method<'a>>> {
    let waited = |copy: clferry::Result<clferry::Transfer>| Ok(Some(copy?.wait()?.route));
    let mut method = match pointers {
        [None, None] => return Ok(None),
        [Some(src), Some(dst)] => ours.pair.method("cuda-driver", || {
            src.run(|| unsafe {
                cuMemcpyPeerAsync(
                    dst.address,
                    dst.context,
                    src.address,
                    src.context,
                    src.len,
                    src.stream,
                )
            })
            .map(|()| None)
        }),
        [Some(src), None] => {
            let src = src.adopt(engine)?;
            ours.pair.method("clferry-cuda", move || waited(engine.copy(&src, &ours.y)))
        }
        [None, Some(dst)] => {
            let dst = dst.adopt(engine)?;
            ours.pair.method("clferry-cuda", move || waited(engine.copy(&ours.x, &dst)))
        }
    };
    if let Some(src) = &pointers[0] {
        method.prepare = Box::new(|pattern| src.fill(pattern));
    }
    if let Some(dst) = &pointers[1] {
        method.verify = Box::new(|pattern| dst.holds(pattern));
    }
    Ok(Some(method))
}
