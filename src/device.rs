//! An open device: allocating on it, and running the caller's kernels in the engine's order.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::info::DeviceInfo;
use crate::backend::opencl::{Context, Mem};
use crate::buffer::{AnyBuffer, Buffer, HostBuffer};
use crate::engine::Engine;
use crate::error::{BoxError, Error, Result};
use crate::plan::route::Route;
use crate::route;
use crate::schedule::{Class, Spec};
use crate::storage::{Access, Backing, OnDevice, Place, Storage, View, registry};
use crate::transfer::Transfer;
use crate::units::bytes_of;

/// A context on one device. Clones are the same context.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: Arc<Context>,
    pub(crate) engine: Engine,
}

/// Where [`Device::alloc_with`] puts a buffer.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub enum Placement<'a> {
    /// Wherever [`Device::alloc`] would.
    #[default]
    Default,
    /// In an ordinary `cl_mem`, even where `Default` would share the memory with CUDA.
    Plain,
    /// On a device that shares the host's memory: in memory that is pinned for this other device,
    /// which then copies to and from it in one hop at the link's speed. The memory is counted
    /// apart from the staging budget. On any other device it is the same as `Default`.
    PinnedFor(&'a Device),
}

impl Device {
    /// What the driver says of the device.
    pub fn info(&self) -> &'static DeviceInfo {
        self.context.info()
    }

    /// The `cl_context`, to build programs in. Retain it to keep it longer than this device.
    pub fn raw_context(&self) -> *mut c_void {
        self.context.raw()
    }

    /// The `cl_device_id`.
    pub fn raw_device(&self) -> *mut c_void {
        self.context.raw_device()
    }

    /// A buffer of `len` zeroed elements.
    ///
    /// # Errors
    /// [`Error::TooLarge`] or [`Error::Overflow`]; [`Error::Driver`] if the device is full.
    pub fn alloc<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        self.alloc_with(len, Placement::Default)
    }

    /// As [`alloc`](Self::alloc), in a chosen place.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (gpu, cpu) = (engine.open("0")?, engine.open("cpu:0")?);
    /// let results = cpu.alloc_with::<f32>(1 << 20, clferry::Placement::PinnedFor(&gpu))?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn alloc_with<T: Pod>(&self, len: usize, placement: Placement<'_>) -> Result<Buffer<T>> {
        Ok(Buffer::new(self, self.zeroed(bytes_of::<T>(len)?, placement)?, len))
    }

    /// A new buffer that holds a copy of `data`. It returns when the bytes have arrived.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let view = self.unfilled(size_of_val(data), Placement::Default)?;
        let buffer = Buffer::new(self, view, data.len());
        buffer.write(data)?;
        Ok(buffer)
    }

    /// `len` zeroed elements of host memory, pinned for this device and all others open now.
    pub fn alloc_host<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        let users = self.engine.users(&self.context);
        HostBuffer::zeroed(&self.engine, len, &users)
    }

    /// Zeroing also finds out a driver that allocates only at first use, and then fails.
    pub(crate) fn zeroed(&self, bytes: usize, placement: Placement<'_>) -> Result<View> {
        let view = self.unfilled(bytes, placement)?;
        let class = Class::copy(0, self.context.id, bytes);
        let accesses = [view.access(true)].into_iter().collect();
        let spec = Spec { operation: "allocation", route: Route::Local, bytes: 0, class, accesses };
        let filled = view.clone();
        self.engine
            .submit(spec, |task| async move { route::zero(&task, &filled).await })?
            .wait()?;
        Ok(view)
    }

    pub(crate) fn unfilled(&self, bytes: usize, placement: Placement<'_>) -> Result<View> {
        let (info, context) = (self.info(), &self.context);
        if bytes as u64 > info.max_allocation {
            return Err(Error::TooLarge {
                bytes,
                limit: info.max_allocation,
                device: info.to_string(),
            });
        }
        let made = self.place(bytes, placement);
        let (mem, backing) = made.map_err(|error| error.during("allocation"))?;
        let handle = mem.raw() as usize;
        let storage = Storage::new(Place::Device(OnDevice::new(mem, context, backing)));
        registry::note_own(handle, &storage);
        Ok(View::whole(storage, bytes))
    }

    fn place(&self, bytes: usize, placement: Placement<'_>) -> Result<(Mem, Option<Backing>)> {
        if let Placement::PinnedFor(other) = placement {
            self.engine.check_owns(&other.engine)?;
            if self.info().shares_host_memory && bytes > 0 {
                let block = self
                    .engine
                    .pool()
                    .pinner
                    .allocate(bytes, &self.engine.users(&other.context))?;
                // SAFETY: `OnDevice` will own both, and drops the buffer first.
                #[allow(unsafe_code)]
                let mem = unsafe { Mem::over_host(&self.context, block.span()) }?;
                return Ok((mem, Some(Backing::Pinned(block))));
            }
        }
        #[cfg(feature = "cuda")]
        if !matches!(placement, Placement::Plain)
            && let Some(imported) = self.engine.0.peers.share(&self.context, bytes)
        {
            return Ok((imported.mem, Some(Backing::Shared(imported.shared))));
        }
        Ok((Mem::create(&self.context, bytes)?, None))
    }

    /// Submits the caller's own commands, such as kernels, and returns at once.
    ///
    /// `commands` is called with an in-order `cl_command_queue` of this device once all earlier work
    /// on `reads` and `writes` has ended: now, or later on another thread. It should enqueue and
    /// return, without waiting. Later work on those bytes waits for what it enqueued. The closures
    /// of one device run one at a time, so they can share a kernel and set its arguments.
    ///
    /// A buffer that is updated in place belongs in both lists. `examples/kernel.rs` shows a whole
    /// program.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let x = device.alloc::<u8>(4)?;
    /// let target = x.clone();
    /// // SAFETY: the command writes `x` and nothing else.
    /// unsafe {
    ///     device.enqueue(&[], &[&x], move |queue| {
    ///         let (seven, none) = ([7u8].as_ptr().cast(), std::ptr::null_mut());
    ///         match cl_sys::clEnqueueFillBuffer(queue, target.raw(), seven, 1, 0, 4, 0, none, none) {
    ///             0 => Ok(()),
    ///             code => Err(format!("OpenCL error {code}").into()),
    ///         }
    ///     })?;
    /// }
    /// assert_eq!(x.to_vec()?, [7; 4]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for a buffer of another device. The transfer ends with [`Error::Closure`]
    /// or [`Error::Panic`] if the closure fails. A command that fails later shows only if the driver
    /// then fails the marker that we put behind it; to be sure, keep and check its own event.
    ///
    /// # Safety
    /// - Of the engine's buffers, the commands read only `reads` and `writes`, and write only `writes`.
    /// - They go to the given queue alone, which is neither released nor used after the closure.
    /// - Any other memory that they use stays valid until the transfer ends.
    #[allow(unsafe_code)]
    pub unsafe fn enqueue(
        &self,
        reads: &[&dyn AnyBuffer],
        writes: &[&dyn AnyBuffer],
        commands: impl FnOnce(*mut c_void) -> Result<(), BoxError> + Send + 'static,
    ) -> Result<Transfer> {
        let views = |buffers: &[&dyn AnyBuffer]| -> Result<Vec<View>> {
            buffers.iter().map(|buffer| self.own_view(*buffer).cloned()).collect()
        };
        let (reads, writes, context) = (views(reads)?, views(writes)?, self.context.clone());
        // Where a kernel has whole buffers to itself, copies wait for it in the order, holding
        // nothing, and not for a turn, holding slots.
        let widen =
            |access: Access| if context.concurrent_ranges { access } else { access.widened() };
        let accesses = reads.iter().map(|view| view.access(false));
        let accesses =
            accesses.chain(writes.iter().map(|view| view.access(true))).map(widen).collect();
        let class = Class::Kernel(context.id);
        let spec = Spec { operation: "kernel", route: Route::Kernel, bytes: 0, class, accesses };
        self.engine.submit(spec, |task| async move {
            route::launch(&task, &context, &reads, &writes, commands).await
        })
    }

    fn own_view<'a>(&self, buffer: &'a dyn AnyBuffer) -> Result<&'a View> {
        let extent = buffer.extent();
        self.engine.check_owns(&extent.engine)?;
        if extent.view.storage.site() != self.context.id {
            let device = self.info();
            return Err(Error::Invalid(format!(
                "a kernel on {device} names a buffer of another context"
            )));
        }
        Ok(&extent.view)
    }
}

/// Two devices are equal if they are the same context.
impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        self.context.id == other.context.id
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("name", &self.info().name)
            .field("context", &self.context.id)
            .finish()
    }
}
