//! Takes a reference to an app's handles, and wraps them as our own types.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use cl3::error_codes::{CL_INVALID_COMMAND_QUEUE, CL_INVALID_CONTEXT, CL_INVALID_MEM_OBJECT};

use crate::backend::opencl::{self, Context, Mem};
use crate::backend::span::Span;
use crate::buffer::Buffer;
use crate::device::Device;
use crate::engine::Engine;
use crate::error::{Error, Result};

use crate::storage::{OnDevice, Place, Storage, View, registry};
use crate::sync::lock;
use crate::units::bytes_of;

/// Each keeps an app's context alive, with its device memory, so there are few.
const MOST_IDLE_CONTEXTS: usize = 8;

/// The app's contexts that were used last, kept so that the next call finds our queues there.
#[derive(Default)]
pub struct IdleContexts(Mutex<VecDeque<Arc<Context>>>);

impl IdleContexts {
    fn touch(&self, context: &Arc<Context>) {
        let mut idle = lock(&self.0);
        idle.retain(|known| known.id != context.id);
        idle.push_front(context.clone());
        // One of the app's contexts has an entry for each device used in it.
        let is_first = |&at: &usize| idle.range(..at).all(|newer| newer.raw() != idle[at].raw());
        let oldest =
            (0..idle.len()).filter(is_first).nth(MOST_IDLE_CONTEXTS).map(|at| idle[at].raw());
        drop(idle);
        oldest.into_iter().for_each(|context| self.forget(context));
    }

    fn forget(&self, context: *mut c_void) {
        let mut idle = lock(&self.0);
        let (forgotten, kept): (VecDeque<_>, _) =
            idle.drain(..).partition(|known| known.raw() == context);
        *idle = kept;
        drop(idle);
        drop(forgotten);
    }
}

/// An app's command queue, from [`Engine::adopt_queue`].
pub struct Queue {
    pub(crate) queue: opencl::Queue,
    device: Device,
}

impl Queue {
    /// The queue's context and device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Blocks until all work that the app has put in the queue so far has ended.
    pub fn finish(&self) -> Result<()> {
        let finished = match self.device.info().quirks.finish_waits {
            true => self.queue.finish(),
            false => self.queue.marker().and_then(|marker| marker.wait()),
        };
        finished.map_err(|error| error.during("waiting for the app's queue"))
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("device", &self.device).finish()
    }
}

pub(super) fn refused(code: i32, problem: &'static str) -> Error {
    Error::BadHandle { code, problem }
}

impl Engine {
    /// One device of an app's `cl_context`, which may hold several.
    ///
    /// The context is retained. The engine keeps the last eight for a while after their last use;
    /// [`forget_context`](Self::forget_context) lets one go sooner.
    ///
    /// # Errors
    /// [`Error::BadHandle`] for a null handle, or a device that is not in the context.
    ///
    /// # Safety
    /// `context` and `device` are each null, or a live handle of that type.
    pub unsafe fn adopt_device(&self, context: *mut c_void, device: *mut c_void) -> Result<Device> {
        // SAFETY: the caller's promise.
        let adopted =
            self.context_for(context, device, || unsafe { Context::adopt(context, device) })?;
        self.0.idle_contexts.touch(&adopted);
        Ok(Device { context: adopted, engine: self.clone() })
    }

    /// An app's `cl_command_queue`, in order or not. It is retained.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let queue = |on: &clferry::Device| unsafe { cl_sys::clCreateCommandQueue(on.raw_context(), on.raw_device(), 0, &mut 0) };
    /// # let raw_queue = queue(&device);
    /// // SAFETY: the queue is live.
    /// let queue = unsafe { engine.adopt_queue(raw_queue) }?;
    /// queue.finish()?;
    /// let x = queue.device().upload(&[1u8])?; // in the app's context
    /// engine.forget_context(queue.device().raw_context());
    /// assert_eq!(x.to_vec()?, [1]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Safety
    /// `queue` is null or a live queue.
    pub unsafe fn adopt_queue(&self, queue: *mut c_void) -> Result<Queue> {
        // SAFETY: the caller's promise.
        unsafe { self.wrap_queue(queue, true) }
    }

    /// A blocking call does not `retain`, since each release of a queue costs a flush.
    ///
    /// # Safety
    /// `queue` is null or a live queue, and without `retain` outlives the result.
    pub(crate) unsafe fn wrap_queue(&self, queue: *mut c_void, retain: bool) -> Result<Queue> {
        // SAFETY: the caller's promise; a live queue keeps its context and device alive.
        unsafe {
            let (context, device) = opencl::Queue::owners(queue)
                .map_err(|_| refused(CL_INVALID_COMMAND_QUEUE, "a command queue is not valid"))?;
            let device = self.adopt_device(context, device)?;
            Ok(Queue { queue: opencl::Queue::adopt(queue, device.info(), retain)?, device })
        }
    }

    /// Lets go of what the engine keeps of an app's context. Devices, buffers and transfers that
    /// still use it keep it until they end. It can be adopted again later.
    pub fn forget_context(&self, context: *mut c_void) {
        self.0.idle_contexts.forget(context);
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
        let (mem, origin) = unsafe { Mem::adopt(mem, self.info()) }
            .map_err(|_| refused(CL_INVALID_MEM_OBJECT, "a memory object is not a valid buffer"))?;
        if origin.context != self.raw_context() {
            return Err(refused(
                CL_INVALID_CONTEXT,
                "a buffer is not of its queue's or device's context",
            ));
        }
        let (len, handle) = (mem.len() / size_of::<T>().max(1), origin.root as usize);
        let own = registry::own(handle);
        let (root, backing) = match own.as_ref().map(|own| (own, own.on_device())) {
            Some((own, Some(device))) => (own.root.clone(), device.backing.clone()),
            _ => (registry::app_root(handle), registry::given(handle)),
        };
        let place =
            Place::Device(OnDevice { mem, context: self.context.clone(), backing, _whole: own });
        let storage = Arc::new(Storage::within(place, root, origin.offset));
        Ok(Buffer::new(self, View::whole(storage, len * size_of::<T>()), len))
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
        let bytes = bytes_of::<T>(len)?;
        if start.is_null() {
            return Err(refused(CL_INVALID_MEM_OBJECT, "an SVM pointer is null"));
        }
        // SAFETY: the caller keeps the allocation. OpenCL defines a `USE_HOST_PTR` buffer over an
        // SVM pointer to be that same storage.
        let mem = unsafe { Mem::over_host(&self.context, Span::new(start.cast(), bytes)) }?;
        let place = Place::Device(OnDevice::new(mem.never_mapped(), &self.context, None));
        let storage = Arc::new(Storage::within(place, registry::pointer_root(start as usize), 0));
        Ok(Buffer::new(self, View::whole(storage, bytes), len))
    }
}
