//! Safe calls on an app's own `opencl3` objects, and `opencl3` views of ours.
//!
//! These take concrete types, because `ClMem` is a safe trait that may return any pointer.

use bytemuck::Pod;
use opencl3::command_queue::CommandQueue;
use opencl3::memory::ClMem;

use super::Queue;
use super::exported::export;
use crate::api::buffer::Buffer;
use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::api::image::Image;
use crate::base::error::Result;

impl Engine {
    /// An app's `opencl3` queue, through which its buffers and images are then taken in.
    ///
    /// ```
    /// use opencl3::command_queue::CommandQueue;
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (context, y) = (a.cl_context()?, b.alloc::<u32>(2)?);
    /// # let cl_buffer = a.upload(&[1u32, 2])?.cl_buffer()?;
    /// let cl_queue = CommandQueue::create_default(&context, 0)?;
    /// let x = engine.queue(&cl_queue)?.buffer(&cl_buffer)?;
    /// engine.copy(&x, &y)?; // after the earlier work in `cl_queue`
    /// assert_eq!(y.to_vec()?, [1, 2]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn queue(&self, queue: &CommandQueue) -> Result<Queue> {
        // SAFETY: the wrapper owns a reference to its handle.
        unsafe { self.adopt_queue(queue.get()) }
    }
}

impl Queue {
    /// An `opencl3` buffer that the app works on in this queue; see [`adopt_buffer`](Self::adopt_buffer).
    ///
    /// The result keeps the buffer alive, so memory that was given to it with `CL_MEM_USE_HOST_PTR` must
    /// last as long.
    pub fn buffer<T: Pod>(&self, buffer: &opencl3::memory::Buffer<T>) -> Result<Buffer<T>> {
        // SAFETY: the wrapper owns a reference to its handle. Every command that could meet a transfer
        // is enqueued by an unsafe call of the app's, and so is a buffer over host memory made.
        unsafe { self.adopt_buffer(buffer.get()) }
    }

    /// As [`buffer`](Self::buffer), for an image.
    pub fn image(&self, image: &opencl3::memory::Image) -> Result<Image> {
        // SAFETY: as in `buffer`.
        unsafe { self.adopt_image(image.get()) }
    }
}

impl Device {
    /// The device's context, for `opencl3`. It may outlive the device.
    pub fn cl_context(&self) -> Result<opencl3::context::Context> {
        Ok(opencl3::context::Context::new(self.context.give_reference()?, &[self.raw_device()]))
    }
}

impl<T: Pod> Buffer<T> {
    /// The buffer, for `opencl3`. It keeps the memory alive.
    ///
    /// A slice gives the whole buffer; [`offset`](Self::offset) says where it starts in that. The engine
    /// does not know of commands on the result, unless they are enqueued within [`Device::enqueue`].
    pub fn cl_buffer(&self) -> Result<opencl3::memory::Buffer<T>> {
        export(&self.extent.region.storage).map(opencl3::memory::Buffer::new)
    }
}
