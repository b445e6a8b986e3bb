//! What an app's pointer turns out to be.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::{CUcontext, CUmemorytype};

use super::{AppStream, Context, ordinal};
use crate::base::error::{Error, Result};
use crate::driver::list::devices;

/// What a pointer of a CUDA program points at.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum PointerKind {
    /// A GPU's own memory.
    Device,
    /// Memory that migrates. It moves by prefetch and device copies; the host never touches it.
    Managed,
    /// Host memory that CUDA has pinned.
    Pinned,
    /// Ordinary host memory.
    Pageable,
}

pub struct Described {
    pub kind: PointerKind,
    /// The start and length of the allocation, if CUDA made it.
    pub allocation: Option<(u64, usize)>,
    /// The memory's context; pageable memory has none.
    pub context: Option<Arc<Context>>,
    pub streams: Vec<AppStream>,
    /// See [`Memory::pooled`](super::Memory::pooled).
    pub pooled: bool,
}

/// # Safety
/// `stream` is null or a live stream.
pub unsafe fn describe(address: u64, stream: *mut c_void) -> Result<Described> {
    let gpus = || devices().unwrap_or_default().iter().filter(|info| info.cuda_ordinal.is_some());
    let no_cuda = || Error::Invalid("a CUDA pointer was given, but CUDA finds no GPU".into());
    let (any, gpu) = (gpus().next().ok_or_else(no_cuda)?, |number| {
        gpus().find(|gpu| ordinal(gpu) == number).ok_or_else(no_cuda)
    });

    let (mut managed, mut place, mut number) = (0u32, 0u32, 0i32);
    let (mut owner, mut start, mut len): (CUcontext, _, _) = (null_mut(), 0u64, 0usize);
    let mut pool: *mut c_void = null_mut();
    let mut asked = [
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
        CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
    ];
    let mut answers: [*mut c_void; 7] = [
        (&raw mut managed).cast(),
        (&raw mut place).cast(),
        (&raw mut number).cast(),
        (&raw mut owner).cast(),
        (&raw mut start).cast(),
        (&raw mut len).cast(),
        (&raw mut pool).cast(),
    ];
    cu!(any, cuPointerGetAttributes(7, asked.as_mut_ptr(), answers.as_mut_ptr(), address))?;
    // Managed memory also calls itself device memory, so that comes first.
    let kind = match place {
        _ if managed != 0 => PointerKind::Managed,
        _ if place == CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 => PointerKind::Device,
        _ if place == CUmemorytype::CU_MEMORYTYPE_HOST as u32 => PointerKind::Pinned,
        _ => PointerKind::Pageable,
    };
    let known = kind != PointerKind::Pageable;
    let own = known.then(|| Context::adopt(owner, gpu(number)?)).transpose()?;

    // The default streams have handles below 3, and mean the current context's. Work on the
    // memory is as likely to be in its own context's, so a copy waits for both.
    let (default, mut of_stream) = ((stream as usize) < 3, null_mut());
    match default {
        true => cu!(any, cuCtxGetCurrent(&raw mut of_stream)),
        false => cu!(any, cuStreamGetCtx(stream.cast(), &raw mut of_stream)),
    }?;
    let mut contexts: Vec<_> =
        own.iter().filter(|_| default || of_stream == owner).cloned().collect();
    if !of_stream.is_null() && of_stream != owner {
        cu!(any, cuCtxPushCurrent_v2(of_stream))?;
        cu!(any, cuCtxGetDevice(&raw mut number))
            .and(cu!(any, cuCtxPopCurrent_v2(&mut null_mut())))?;
        contexts.push(Context::adopt(of_stream, gpu(number)?)?);
    }
    let streams =
        contexts.into_iter().map(|context| AppStream { raw: stream as usize, context }).collect();
    Ok(Described {
        kind,
        allocation: (known && len > 0).then_some((start, len)),
        context: own,
        pooled: kind == PointerKind::Device && (!pool.is_null() || owner.is_null()),
        streams,
    })
}
