//! Takes a reference to an app's handles, and wraps them as our own types.

use std::ffi::c_void;
use std::sync::Arc;

use bytemuck::Pod;
use cl3::error_codes::{CL_INVALID_CONTEXT, CL_INVALID_MEM_OBJECT};

use crate::api::buffer::Buffer;
use crate::api::buffer::extent::Extent;
use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::api::image::{Image, refuse_image};
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::units::bytes_of;
use crate::driver::opencl;
use crate::driver::opencl::{Context, Mem};
use crate::driver::span::Span;
#[cfg(doc)]
use crate::interop::Queue;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::region::Region;
use crate::memory::registry;
use crate::memory::storage::Storage;

impl Engine {
    /// One device of an app's `cl_context`, which may hold several.
    ///
    /// The context is retained. The engine keeps the eight that it used last, or two for each device;
    /// [`forget_context`](Self::forget_context) lets one go sooner.
    ///
    /// # Errors
    /// [`Error::BadHandle`] for a null handle, or a device that is not in the context.
    ///
    /// # Safety
    /// `context` and `device` are each null, or a live handle of that type.
    pub unsafe fn adopt_device(&self, context: *mut c_void, device: *mut c_void) -> Result<Device> {
        process::refuse_if_forked()?;
        // SAFETY: the caller's promise.
        let adopted =
            self.0.context_for(context, device, || unsafe { Context::adopt(context, device) })?;
        self.0.recent_contexts.touch(&adopted);
        Ok(Device { context: adopted, app_queue: None, core: self.0.clone() })
    }

    /// Lets go of what the engine keeps of an app's context. Devices, buffers and transfers that
    /// still use it keep it until they end. It can be adopted again later.
    pub fn forget_context(&self, context: *mut c_void) {
        self.0.recent_contexts.forget(context);
        registry::free_orphans();
    }
}

impl Device {
    /// An app's `cl_mem`, a sub-buffer too, as the whole elements that it holds. It is retained,
    /// and may have any access flags.
    ///
    /// A failed transfer leaves its range unspecified, but not unreadable, since the engine cannot
    /// know when the app writes it again.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let own = engine.open("0")?;
    /// # let (context, id) = (own.raw_context(), own.raw_device());
    /// # let mem = unsafe { cl_sys::clCreateBuffer(context, 0, 8, std::ptr::null_mut(), &mut 0) };
    /// // SAFETY: the app's handles are live, and it has no commands on the buffer.
    /// let x = unsafe { engine.adopt_device(context, id)?.adopt_buffer::<u32>(mem) }?;
    /// x.write(&[1, 2])?;
    /// assert_eq!(x.to_vec()?, [1, 2]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::BadHandle`] for null, an image, or a buffer of another context.
    ///
    /// # Safety
    /// - `mem` is null or a live memory object, and any host memory behind it outlives the buffer.
    /// - The app's own commands on it have ended before a transfer begins ([`Queue::finish`]), and
    ///   no new ones begin until that has ended. [`Engine::copy_raw`] sees to both.
    pub unsafe fn adopt_buffer<T: Pod>(&self, mem: *mut c_void) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.wrap_buffer(mem, None) }
    }

    /// An app's image, of any type and format. It is retained, and may have any access flags.
    ///
    /// # Errors
    /// [`Error::BadHandle`] for null, a buffer, or an image of another context.
    ///
    /// # Safety
    /// As for [`Self::adopt_buffer`].
    pub unsafe fn adopt_image(&self, mem: *mut c_void) -> Result<Image> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.wrap_object(mem, None) }?;
        Image::new(Extent::of_bytes(&self.core, region))
    }

    /// `app_queue` is where the app may run kernels on other bytes of the buffer during a transfer.
    ///
    /// # Safety
    /// As for [`Self::adopt_buffer`], apart from such kernels.
    pub(super) unsafe fn wrap_buffer<T: Pod>(
        &self,
        mem: *mut c_void,
        app_queue: Option<Arc<opencl::Queue>>,
    ) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        let whole = unsafe { self.wrap_object(mem, app_queue) }?;
        refuse_image(&whole)?;
        let len = whole.len / size_of::<T>().max(1);
        Ok(Buffer::new(self, Region { len: len * size_of::<T>(), ..whole }, len))
    }

    /// All the bytes of a buffer or an image.
    ///
    /// # Safety
    /// As for [`Self::wrap_buffer`].
    pub(crate) unsafe fn wrap_object(
        &self,
        mem: *mut c_void,
        app_queue: Option<Arc<opencl::Queue>>,
    ) -> Result<Region> {
        process::refuse_if_forked()?;
        // SAFETY: the caller's promise.
        let (mem, origin) = unsafe { Mem::adopt(mem, self.info()) }.map_err(|_| {
            Error::bad_handle(
                CL_INVALID_MEM_OBJECT,
                "a memory object is not a valid buffer or image",
            )
        })?;
        if origin.context != self.raw_context() {
            return Err(Error::bad_handle(
                CL_INVALID_CONTEXT,
                "a buffer is not of its queue's or device's context",
            ));
        }
        let (len, handle) = (mem.len(), origin.allocation as usize);
        let own = registry::own(handle);
        let (allocation, backing) = match own.as_ref().map(|own| (own, own.opencl())) {
            Some((own, Some(device))) => (own.allocation.clone(), device.backing.clone()),
            _ => (registry::app_allocation(handle), registry::exported(handle)),
        };
        let memory =
            OpenClMemory { mem, context: self.context.clone(), app_queue, backing, _original: own };
        Ok(Region::whole(Arc::new(Storage::within(memory, allocation, origin.offset)), len))
    }

    /// The first `len` elements of an app's coarse-grained SVM allocation. Only the device touches
    /// them; the host never maps them. A command on them never times out.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// use cl3::memory::{CL_MEM_READ_WRITE, svm_alloc};
    /// // SAFETY: the context is live, and the allocation is never freed.
    /// let x = unsafe {
    ///     let start = svm_alloc(device.raw_context(), CL_MEM_READ_WRITE, 8, 0).expect("it has SVM");
    ///     device.adopt_svm::<u32>(start.cast(), 2)
    /// }?;
    /// x.write(&[1, 2])?;
    /// assert_eq!(x.to_vec()?, [1, 2]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Safety
    /// - `start` came from `clSVMAlloc` in this context, for `len` elements or more.
    /// - It is not freed until the buffer, its slices and its transfers have gone.
    /// - The app neither has it mapped nor runs commands on it while a transfer does.
    pub unsafe fn adopt_svm<T: Pod>(&self, start: *mut T, len: usize) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.wrap_svm(start, len, None) }
    }

    /// # Safety
    /// As for [`Self::adopt_svm`], apart from kernels on other bytes in `app_queue`.
    pub(crate) unsafe fn wrap_svm<T: Pod>(
        &self,
        start: *mut T,
        len: usize,
        app_queue: Option<Arc<opencl::Queue>>,
    ) -> Result<Buffer<T>> {
        let bytes = bytes_of::<T>(len)?;
        if start.is_null() {
            return Err(Error::bad_handle(CL_INVALID_MEM_OBJECT, "an SVM pointer is null"));
        }
        // SAFETY: the caller keeps the allocation. OpenCL defines a `USE_HOST_PTR` buffer over an
        // SVM pointer to be that same storage.
        let mem = unsafe { Mem::over_host(&self.context, Span::new(start.cast(), bytes)) }?;
        let memory = OpenClMemory {
            app_queue,
            ..OpenClMemory::new(mem.never_mapped(), &self.context, None)
        };
        let storage =
            Arc::new(Storage::within(memory, registry::pointer_allocation(start as usize), 0));
        Ok(Buffer::new(self, Region::whole(storage, bytes), len))
    }
}
