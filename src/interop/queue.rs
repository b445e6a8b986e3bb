//! An app's command queue, and the memory that the app works on in it.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use cl3::error_codes::CL_INVALID_COMMAND_QUEUE;

use crate::api::buffer::Buffer;
use crate::api::buffer::extent::Extent;
use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::api::image::Image;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::driver::opencl;

/// An app's command queue, from [`Engine::adopt_queue`].
///
/// A transfer that names memory which was adopted through it acts like a command in the queue. It
/// starts after the queue's earlier work, and the call returns when the transfer has ended, even a
/// call that otherwise returns at once. Only an [`Exchange`](crate::Exchange) runs in the background.
pub struct Queue {
    pub(crate) queue: Arc<opencl::Queue>,
    device: Device,
}

impl Queue {
    /// A blocking call does not `retain`, since each release of a queue costs a flush.
    ///
    /// # Safety
    /// `queue` is null or a live queue, and without `retain` outlives the result.
    pub(crate) unsafe fn wrap(engine: &Engine, queue: *mut c_void, retain: bool) -> Result<Self> {
        process::refuse_if_forked()?;
        // SAFETY: the caller's promise; a live queue keeps its context and device alive.
        unsafe {
            let (context, device) = opencl::Queue::owners(queue).map_err(|_| {
                Error::bad_handle(CL_INVALID_COMMAND_QUEUE, "a command queue is not valid")
            })?;
            let device = engine.adopt_device(context, device)?;
            let queue = Arc::new(opencl::Queue::adopt(queue, &device.context, retain)?);
            Ok(Self {
                device: Device { app_queue: retain.then(|| queue.clone()), ..device },
                queue,
            })
        }
    }

    /// The queue's context and device. The collectives of a [`Group`](crate::Group) that it joins act
    /// like commands in this queue.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Blocks until all work that the app has put in the queue so far has ended.
    pub fn finish(&self) -> Result<()> {
        self.queue.drain()
    }

    /// An app's `cl_mem` that it works on in this queue.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (own, y) = (a.upload(&[1u32, 2])?, b.alloc::<u32>(2)?);
    /// # let (raw_queue, mem) = (unsafe { cl_sys::clCreateCommandQueue(a.raw_context(), a.raw_device(), 0, &mut 0) }, own.raw());
    /// // SAFETY: the handles are live, and the app uses the buffer in this queue alone.
    /// let x = unsafe { engine.adopt_queue(raw_queue)?.adopt_buffer::<u32>(mem) }?;
    /// let mut exchange = engine.exchange();
    /// exchange.add(&x, &y)?;
    /// exchange.run()?;
    /// # assert_eq!(y.to_vec()?, [1, 2]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Safety
    /// - `mem` is null or a live memory object, and any host memory behind it outlives the buffer.
    /// - Work in the app's other queues leaves it alone during a transfer. During an exchange, commands in
    ///   this queue use only the bytes that [`Exchange::start`](crate::Exchange::start) allows.
    pub unsafe fn adopt_buffer<T: Pod>(&self, mem: *mut c_void) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.device.wrap_buffer(mem, Some(self.queue.clone())) }
    }

    /// An app's image that it works on in this queue; see [`Engine::copy_image`].
    ///
    /// # Safety
    /// As for [`adopt_buffer`](Self::adopt_buffer).
    pub unsafe fn adopt_image(&self, mem: *mut c_void) -> Result<Image> {
        // SAFETY: the caller's promise.
        let region = unsafe { self.device.wrap_object(mem, Some(self.queue.clone())) }?;
        Image::new(Extent::of_bytes(&self.device.core, region))
    }

    /// An app's SVM allocation that it works on in this queue.
    ///
    /// # Safety
    /// As for [`Device::adopt_svm`], but commands in this queue are as for [`adopt_buffer`](Self::adopt_buffer).
    pub unsafe fn adopt_svm<T: Pod>(&self, start: *mut T, len: usize) -> Result<Buffer<T>> {
        // SAFETY: the caller's promise.
        unsafe { self.device.wrap_svm(start, len, Some(self.queue.clone())) }
    }
}

impl fmt::Debug for Queue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queue").field("device", &self.device).finish()
    }
}

impl Engine {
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
        unsafe { Queue::wrap(self, queue, true) }
    }
}
