//! An open device: allocating on it, and running the caller's kernels in the engine's order.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;

use super::buffer::{AnyBuffer, Buffer, HostBuffer};
use crate::base::direction::Direction;
use crate::base::error::{BoxError, Error, Result};
use crate::base::units::bytes_of;
use crate::core::Core;
use crate::core::alloc::MemoryKind;
use crate::driver::info::DeviceInfo;
use crate::driver::opencl::{self, Context};
use crate::memory::access::Access;
use crate::memory::region::Region;
use crate::planner::route::Route;
use crate::route::launch;
use crate::schedule::transfer::Transfer;
use crate::schedule::{Caller, JobClass, JobSpec, Launch};

/// A context on one device. Clones are the same context.
#[derive(Clone)]
pub struct Device {
    pub(crate) context: Arc<Context>,
    /// The app's queue that it was adopted with, if any. Collectives on the device follow that queue.
    pub(crate) app_queue: Option<Arc<opencl::Queue>>,
    pub(crate) core: Arc<Core>,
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
    pub(crate) fn open(core: &Arc<Core>, info: &'static DeviceInfo) -> Result<Self> {
        Ok(Self { context: core.open(info)?, app_queue: None, core: core.clone() })
    }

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
        let region = self.core.alloc(&self.context, size_of_val(data), MemoryKind::Shareable)?;
        let buffer = Buffer::new(self, region, data.len());
        buffer.write(data)?;
        Ok(buffer)
    }

    /// `len` zeroed elements of host memory, pinned for this device and all others open now.
    pub fn alloc_host<T: Pod>(&self, len: usize) -> Result<HostBuffer<T>> {
        HostBuffer::zeroed(self, len)
    }

    pub(crate) fn zeroed(&self, bytes: usize, placement: Placement<'_>) -> Result<Region> {
        let kind = match placement {
            Placement::Default => MemoryKind::Shareable,
            Placement::Plain => MemoryKind::Plain,
            Placement::PinnedFor(other) => {
                self.core.check_owns(&other.core).map(|()| MemoryKind::PinnedFor(&other.context))?
            }
        };
        self.core.alloc_zeroed(&self.context, bytes, kind)
    }

    /// Submits the caller's own commands, such as kernels, and returns at once.
    ///
    /// `commands` is called with an in-order `cl_command_queue` of this device once all earlier work
    /// on `reads` and `writes` has ended: now, or later on another thread. It should enqueue and
    /// return, without waiting. Later work on those bytes waits for what it enqueued. The closures
    /// of one device run one at a time, so they can share a kernel and set its arguments.
    ///
    /// A buffer that is updated in place belongs in both lists. [`Kernel`](crate::Kernel) does all this
    /// for a kernel that needs no more than buffers and values.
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
        let regions = |buffers: &[&dyn AnyBuffer]| -> Result<Vec<Region>> {
            buffers.iter().map(|buffer| self.own_region(*buffer).cloned()).collect()
        };
        let (reads, writes, context) = (regions(reads)?, regions(writes)?, self.context.clone());
        // On some drivers a kernel needs whole buffers to itself. A copy then waits for it in the
        // order, before it takes any slot, and not at the buffer's lock while it holds one.
        let widen =
            |access: Access| if context.concurrent_ranges { access } else { access.widened() };
        let accesses = reads.iter().map(|region| region.access(Direction::Read));
        let accesses = accesses
            .chain(writes.iter().map(|region| region.access(Direction::Write)))
            .map(widen)
            .collect();
        let class = JobClass::Kernel(context.id);
        let spec = JobSpec { operation: "kernel", route: Route::Kernel, bytes: 0, class, accesses };
        let app_queues: Vec<_> = reads
            .iter()
            .chain(&writes)
            .filter_map(|region| region.storage.app_queue())
            .cloned()
            .collect();
        let caller = if app_queues.is_empty() { Caller::Returns } else { Caller::Waits };
        let launch = Launch::after(&[], &app_queues, caller)?;
        let transfer = self.core.scheduler.submit(spec, launch, |task| async move {
            launch::launch(&task, &context, &reads, &writes, commands).await
        })?;
        if app_queues.is_empty() { Ok(transfer) } else { transfer.wait().map(|_| transfer) }
    }

    fn own_region<'a>(&self, buffer: &'a dyn AnyBuffer) -> Result<&'a Region> {
        let extent = buffer.extent();
        self.core.check_owns(&extent.core)?;
        if extent.region.storage.context_id() != self.context.id {
            let device = self.info();
            return Err(Error::Invalid(format!(
                "a kernel on {device} names a buffer of another context"
            )));
        }
        Ok(&extent.region)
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
