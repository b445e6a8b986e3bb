//! Plain OpenCL, as an app without clferry writes it. The baselines and all verification use this,
//! so that they share no transfer code with the library.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;

use anyhow::{Result, bail};
use cl3::memory::*;
use clferry::{Buffer, Device};

pub type Handle = *mut c_void;

/// Calls a function that returns a code.
macro_rules! cl {
    ($name:ident($($arg:expr),* $(,)?)) => {
        $crate::raw::call(stringify!($name), |api| api.$name($($arg),*))
    };
}

/// Calls a function that returns a pointer and leaves its code in a last argument.
macro_rules! create {
    ($name:ident($($arg:expr),* $(,)?)) => {{
        let (mut code, mut made) = (0, std::ptr::null_mut());
        $crate::raw::call(stringify!($name), |api| {
            made = api.$name($($arg,)* &raw mut code)?;
            Some(code)
        })
        .map(|()| made)
    }};
}

mod image;
mod kernel;

pub use self::kernel::Kernel;

pub fn call(name: &str, function: impl FnOnce(&cl3::OpenClRuntime) -> Option<i32>) -> Result<()> {
    match cl3::load_library().as_ref().ok().and_then(function) {
        Some(0) => Ok(()),
        Some(code) => bail!("{name} gave {} ({code})", cl3::error_codes::error_text(code)),
        None => bail!("the OpenCL loader has no {name}"),
    }
}

/// The variable that lists the drivers, for child processes. It must be read before the first OpenCL
/// call, since the Khronos loader cuts it at its first colon.
pub static DRIVER_LIST: LazyLock<Option<(&str, std::ffi::OsString)>> =
    LazyLock::new(|| std::env::var_os("OCL_ICD_FILENAMES").map(|list| ("OCL_ICD_FILENAMES", list)));

/// The devices of all platforms that answer, in the order in which clferry numbers them.
pub fn device_ids() -> Result<Vec<Handle>> {
    let platforms = cl3::platform::get_platform_ids().map_err(cl3::error_codes::ClError)?;
    let devices_of = |platform| {
        cl3::device::get_device_ids(platform, cl3::device::CL_DEVICE_TYPE_ALL).unwrap_or_default()
    };
    Ok(platforms.into_iter().flat_map(devices_of).collect())
}

/// One reference to a `cl_mem`.
pub struct Mem(pub Handle);

impl Mem {
    /// The same memory as a buffer of the engine, which must outlive it.
    pub fn of<T: bytemuck::Pod>(buffer: &Buffer<T>) -> Result<Self> {
        cl!(clRetainMemObject(buffer.raw())).map(|()| Self(buffer.raw()))
    }

    /// `origin` must be a multiple of the device's base address alignment.
    pub fn sub_buffer(&self, origin: usize, len: usize) -> Result<Self> {
        let (kind, region) = (CL_BUFFER_CREATE_TYPE_REGION, [origin, len]);
        create!(clCreateSubBuffer(self.0, 0, kind, region.as_ptr().cast())).map(Self)
    }
}

impl Drop for Mem {
    fn drop(&mut self) {
        let _ = cl!(clReleaseMemObject(self.0));
    }
}

/// One context over two devices of a platform, or over one.
pub struct Context(pub Handle);

impl Context {
    pub fn over(ids: &[Handle]) -> Result<Self> {
        let mut ids = ids.to_vec();
        ids.dedup();
        create!(clCreateContext(null(), ids.len() as u32, ids.as_ptr(), None, null_mut())).map(Self)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = cl!(clReleaseContext(self.0));
    }
}

/// An in-order queue.
pub struct Queue {
    pub handle: Handle,
    context: Handle,
}

impl Queue {
    pub fn on(device: &Device) -> Result<Self> {
        Self::within(device.raw_context(), device.raw_device())
    }

    pub fn within(context: Handle, device: Handle) -> Result<Self> {
        Ok(Self { handle: create!(clCreateCommandQueue(context, device, 0))?, context })
    }

    /// # Safety
    /// `host` outlives the buffer, and is not used directly meanwhile.
    pub unsafe fn wrap(&self, host: *mut [u8]) -> Result<Mem> {
        let flags = CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR;
        create!(clCreateBuffer(self.context, flags, host.len(), host.cast())).map(Mem)
    }

    /// Maps and unmaps, which brings a wrapped buffer's host memory up to date or, with `inward`,
    /// the buffer.
    pub fn synchronise(&self, mem: &Mem, len: usize, inward: bool) -> Result<()> {
        let (queue, access) =
            (self.handle, if inward { CL_MAP_WRITE_INVALIDATE_REGION } else { CL_MAP_READ });
        let start: Handle =
            create!(clEnqueueMapBuffer(queue, mem.0, 1, access, 0, len, 0, null(), null_mut()))?;
        cl!(clEnqueueUnmapMemObject(queue, mem.0, start, 0, null(), null_mut()))
    }

    pub fn enqueue_copy(&self, src: &Mem, dst: &Mem, len: usize) -> Result<()> {
        cl!(clEnqueueCopyBuffer(self.handle, src.0, dst.0, 0, 0, len, 0, null(), null_mut()))
    }

    pub fn enqueue_migration(&self, mem: &Mem) -> Result<()> {
        cl!(clEnqueueMigrateMemObjects(self.handle, 1, &raw const mem.0, 0, 0, null(), null_mut()))
    }

    pub fn alloc(&self, len: usize) -> Result<Mem> {
        create!(clCreateBuffer(self.context, CL_MEM_READ_WRITE, len, null_mut())).map(Mem)
    }

    pub fn alloc_pinned(&self, len: usize) -> Result<Pinned> {
        cl!(clRetainCommandQueue(self.handle))?;
        let queue = Self { ..*self };
        let flags = CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR;
        let mem = Mem(create!(clCreateBuffer(self.context, flags, len, null_mut()))?);
        let access = CL_MAP_READ | CL_MAP_WRITE;
        let start: Handle = create!(clEnqueueMapBuffer(
            self.handle,
            mem.0,
            1,
            access,
            0,
            len,
            0,
            null(),
            null_mut()
        ))?;
        // SAFETY: the driver has mapped `len` bytes there.
        unsafe { start.cast::<u8>().write_bytes(0, len) };
        Ok(Pinned { mem, queue, start: start.cast(), len })
    }

    pub fn read(&self, mem: &Mem, offset: usize, to: &mut [u8]) -> Result<()> {
        // SAFETY: the call blocks, so the borrow outlasts the command.
        unsafe { self.enqueue_read(true, mem, offset, to) }
    }

    pub fn write(&self, mem: &Mem, offset: usize, from: &[u8]) -> Result<()> {
        // SAFETY: the call blocks, so the borrow outlasts the command.
        unsafe { self.enqueue_write(true, mem, offset, from) }
    }

    /// # Safety
    /// `to` stays valid, and unused by the host, until the command has ended.
    pub unsafe fn enqueue_read(
        &self,
        block: bool,
        mem: &Mem,
        offset: usize,
        to: *mut [u8],
    ) -> Result<()> {
        let (queue, block, len) = (self.handle, block.into(), to.len());
        cl!(clEnqueueReadBuffer(queue, mem.0, block, offset, len, to.cast(), 0, null(), null_mut()))
    }

    /// # Safety
    /// `from` stays valid and unchanged until the command has ended.
    pub unsafe fn enqueue_write(
        &self,
        block: bool,
        mem: &Mem,
        offset: usize,
        from: *const [u8],
    ) -> Result<()> {
        let (queue, block, len) = (self.handle, block.into(), from.len());
        cl!(clEnqueueWriteBuffer(
            queue,
            mem.0,
            block,
            offset,
            len,
            from.cast(),
            0,
            null(),
            null_mut()
        ))
    }

    /// A blocking read of a rectangle into packed bytes or, with `write`, a write of it.
    pub fn copy_rect_host(
        &self,
        mem: &Mem,
        origin: [usize; 3],
        size: [usize; 3],
        [row, slice]: [usize; 2],
        host: &mut [u8],
        write: bool,
    ) -> Result<()> {
        assert_eq!(size.iter().product::<usize>(), host.len());
        let (queue, mem, host, zero) = (self.handle, mem.0, host.as_mut_ptr().cast(), [0; 3]);
        let (at, zero, size) = (origin.as_ptr(), zero.as_ptr(), size.as_ptr());
        match write {
            true => cl!(clEnqueueWriteBufferRect(
                queue,
                mem,
                1,
                at,
                zero,
                size,
                row,
                slice,
                0,
                0,
                host,
                0,
                null(),
                null_mut()
            )),
            false => cl!(clEnqueueReadBufferRect(
                queue,
                mem,
                1,
                at,
                zero,
                size,
                row,
                slice,
                0,
                0,
                host,
                0,
                null(),
                null_mut()
            )),
        }
    }

    pub fn flush(&self) -> Result<()> {
        cl!(clFlush(self.handle))
    }

    /// Waits by a marker, since one driver's `clFinish` returns early after a flush.
    pub fn drain(&self) -> Result<()> {
        let mut event = null_mut();
        cl!(clEnqueueMarkerWithWaitList(self.handle, 0, null(), &raw mut event))?;
        cl!(clWaitForEvents(1, &raw const event)).and(cl!(clReleaseEvent(event)))
    }

    pub fn finish(&self) -> Result<()> {
        cl!(clFinish(self.handle))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _ = cl!(clReleaseCommandQueue(self.handle));
    }
}

/// `CL_MEM_ALLOC_HOST_PTR` memory, mapped for as long as it lives.
pub struct Pinned {
    mem: Mem,
    queue: Queue,
    start: *mut u8,
    len: usize,
}

impl std::ops::Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped and initialised.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl std::ops::DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and `self` is the only way to them.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let (queue, start) = (self.queue.handle, self.start.cast());
        let _ = cl!(clEnqueueUnmapMemObject(queue, self.mem.0, start, 0, null(), null_mut()));
        let _ = self.queue.drain();
    }
}
