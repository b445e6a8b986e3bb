//! A context on one device, with the queues and pinned mappings that we keep in it.

use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use cl3::context::{CL_CONTEXT_DEVICES, CL_CONTEXT_PLATFORM};
use cl3::error_codes::{CL_INVALID_CONTEXT, CL_INVALID_DEVICE};

use super::call::{Handle, Kind, UNKNOWN};
use super::discover::{info_of, parent_of};
use super::kernel::Kernels;
use super::{Mem, Pin, Queue, Raw, SharedPin};
use crate::base::error::{Error, Result};
use crate::base::sync::{lock, unique_id};
use crate::base::units::{KIB, MIB};
use crate::driver::cache::{Cache, Cached};
use crate::driver::info::{DeviceInfo, DeviceKind};
use crate::driver::quirks::PinSharing;

/// What a queue is used for. Commands of different roles never share a queue.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum QueueRole {
    Read,
    Write,
    Compute,
    /// Reads that wait on the device for the app's work, and so must share their queue with nothing.
    Gated,
}

/// When this many queues of one role are busy, further work shares them.
const QUEUES_PER_ROLE: usize = 16;

/// The contexts to which one pinning of host memory applies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinScope {
    Platform(usize),
    Device(usize),
    Context(u64),

    Cuda,
}

pub struct Context {
    // Fields drop in this order, and the context must go last.
    pins: Mutex<Vec<SharedPin>>,
    scratch: Cache<Mem>,
    /// Scratch memory for compressed chunks.
    pub streams: Cache<Mem>,
    pub(super) kernels: Mutex<Kernels>,

    pub bounce_buffers: Cache<crate::driver::cuda::Imported>,
    queues: [Mutex<Vec<Arc<Queue>>>; 4],
    /// Held while callers' closures set kernel arguments, which is not thread-safe.
    pub launching: Mutex<()>,
    handle: Handle,
    device: usize,
    pub id: u64,
    pub single_device: bool,
    /// Whether several queues may work on disjoint ranges of one buffer at once.
    pub concurrent_ranges: bool,
    /// Whether to use the driver's rectangle commands. Its first refusal of one ends that.
    pub takes_rectangles: AtomicBool,
    /// Whether our kernels can be used. The first one that the compiler rejects ends that.
    pub builds_kernels: AtomicBool,
    /// The same for the kernels that compress, which ask more of a compiler.
    pub builds_codec: AtomicBool,
}

impl Context {
    pub fn create(info: &'static DeviceInfo) -> Result<Self> {
        let device = info.handle as Raw;
        let properties = [CL_CONTEXT_PLATFORM, info.platform_handle as isize, 0];
        let raw = cl_create!(
            info,
            clCreateContext(properties.as_ptr(), 1, &raw const device, None, null_mut())
        )?;
        // SAFETY: the driver has just handed us this reference.
        Ok(Self::over(unsafe { Handle::own(raw, Kind::Context, info) }, device, true))
    }

    /// # Safety
    /// Each handle is null, or live and of its type.
    pub unsafe fn adopt(context: Raw, device: Raw) -> Result<Self> {
        let members = cl_bytes!(&UNKNOWN, clGetContextInfo(context, CL_CONTEXT_DEVICES))
            .map_err(|_| Error::bad_handle(CL_INVALID_CONTEXT, "a context is not valid"))?;
        let members = members.as_chunks().0;
        // PoCL lists the root device in place of its sub-devices.
        let mut lineage = std::iter::successors(Some(device), |&device| parent_of(device));
        if !lineage.any(|device| members.contains(&(device as usize).to_ne_bytes())) {
            return Err(Error::bad_handle(CL_INVALID_DEVICE, "a device is not in its context"));
        }
        // SAFETY: the driver has just answered for it.
        let handle = unsafe { Handle::retain(context, Kind::Context, info_of(device)?) }?;
        Ok(Self::over(handle, device, members.len() == 1))
    }

    fn over(handle: Handle, device: Raw, single_device: bool) -> Self {
        Self {
            pins: Mutex::default(),
            kernels: Mutex::default(),
            scratch: Cache::keeping(64 * MIB),

            bounce_buffers: Cache::keeping(256 * MIB),
            queues: Default::default(),
            launching: Mutex::default(),
            // A context of several devices migrates whole buffers between them.
            concurrent_ranges: single_device && handle.device.quirks.concurrent_ranges,
            takes_rectangles: handle.device.quirks.rectangles_work.into(),
            builds_kernels: true.into(),
            builds_codec: true.into(),
            streams: Cache::keeping(256 * MIB),
            handle,
            device: device as usize,
            id: unique_id(),
            single_device,
        }
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.handle.device
    }

    /// The work-items to launch for a kernel that would like `items`, but can make do with any number.
    pub fn grid_for(&self, items: usize) -> usize {
        self.info().quirks.fixed_grid.unwrap_or(items)
    }

    pub fn raw(&self) -> Raw {
        self.handle.raw()
    }

    pub fn raw_device(&self) -> Raw {
        self.device as Raw
    }

    /// `None` if the device gains nothing from pinned memory.
    pub fn pin_scope(&self) -> Option<PinScope> {
        let info = self.info();
        match info.quirks.pin_sharing {
            _ if info.kind == DeviceKind::Cpu => None,
            PinSharing::Platform => Some(PinScope::Platform(info.platform_handle)),
            PinSharing::Device => Some(PinScope::Device(info.handle)),
            PinSharing::Context => Some(PinScope::Context(self.id)),
            PinSharing::Nowhere => None,
        }
    }

    /// A reference for the caller to release.
    #[cfg(feature = "opencl3")]
    pub fn give_reference(&self) -> Result<Raw> {
        cl!(self.info(), clRetainContext(self.raw())).map(|()| self.raw())
    }

    /// Ends the pin when this context drops, so that it does not keep the driver's context alive.
    pub fn share_pin(&self, pin: Pin) -> SharedPin {
        let shared = SharedPin::new(pin);
        let mut pins = lock(&self.pins);
        pins.retain(SharedPin::is_held);
        pins.push(shared.clone());
        shared
    }

    /// A device buffer of at least `len` bytes, with unspecified contents.
    pub fn scratch(&self, len: usize) -> Result<Cached<'_, Mem>> {
        self.scratch.take(len.max(64 * KIB), |len| Mem::create(self, len))
    }

    /// An in-order queue for this role. It is shared with other work only if the role is at its limit.
    pub fn queue(&self, role: QueueRole) -> Result<Arc<Queue>> {
        let (role, max) = match role {
            _ if self.info().quirks.single_queue => (0, 1),
            QueueRole::Gated => (role as usize, usize::MAX),
            _ => (role as usize, QUEUES_PER_ROLE),
        };
        let mut queues = lock(&self.queues[role]);
        // The only queue that a context may have cannot be replaced while it is in use.
        queues.retain(|queue| !queue.has_failed() || max == 1 && Arc::strong_count(queue) > 1);
        if let Some(idlest) = queues.iter().min_by_key(|queue| Arc::strong_count(queue))
            && (Arc::strong_count(idlest) == 1 || queues.len() >= max)
        {
            return Ok(Arc::clone(idlest));
        }
        let queue = Arc::new(Queue::create(self)?);
        queues.push(Arc::clone(&queue));
        Ok(queue)
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        lock(&self.pins).iter().for_each(SharedPin::end);
    }
}
