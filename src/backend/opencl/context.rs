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
use crate::backend::info::DeviceInfo;
use crate::backend::quirks::PinScope;
use crate::backend::spares::{Lent, Spares};
use crate::error::{Error, Result};
use crate::sync::{lock, unique_id};
use crate::units::{KIB, MIB};

/// What a queue is used for. Work of different lanes never waits in one queue.
#[derive(Debug, Clone, Copy)]
pub enum Lane {
    Read,
    Write,
    Compute,
    /// For passing shared memory to and from CUDA. These queues hold nothing else.
    #[cfg(feature = "cuda")]
    HandOver,
}

/// Past this many busy queues in a lane, work shares them.
const QUEUES_PER_LANE: usize = 16;

/// The contexts to which one pinning of host memory applies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Platform(usize),
    Device(usize),
    Context(u64),
    #[cfg(feature = "cuda")]
    Cuda,
}

pub struct Context {
    // Fields drop in this order, and the context must go last.
    pins: Mutex<Vec<SharedPin>>,
    spares: Spares<Mem>,
    pub(super) kernels: Mutex<Kernels>,
    #[cfg(feature = "cuda")]
    pub windows: Spares<crate::backend::cuda::Imported>,
    lanes: [Mutex<Vec<Arc<Queue>>>; 4],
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
        let refused = |code, problem| Error::BadHandle { code, problem };
        let members = cl_bytes!(&UNKNOWN, clGetContextInfo(context, CL_CONTEXT_DEVICES))
            .map_err(|_| refused(CL_INVALID_CONTEXT, "a context is not valid"))?;
        let members = members.as_chunks().0;
        // PoCL lists the root device in place of its sub-devices.
        let mut lineage = std::iter::successors(Some(device), |&device| parent_of(device));
        if !lineage.any(|device| members.contains(&(device as usize).to_ne_bytes())) {
            return Err(refused(CL_INVALID_DEVICE, "a device is not in its context"));
        }
        // SAFETY: the driver has just answered for it.
        let handle = unsafe { Handle::retain(context, Kind::Context, info_of(device)?) }?;
        Ok(Self::over(handle, device, members.len() == 1))
    }

    fn over(handle: Handle, device: Raw, single_device: bool) -> Self {
        Self {
            pins: Mutex::default(),
            kernels: Mutex::default(),
            spares: Spares::keeping(64 * MIB),
            #[cfg(feature = "cuda")]
            windows: Spares::keeping(256 * MIB),
            lanes: Default::default(),
            launching: Mutex::default(),
            // A context of several devices migrates whole buffers between them.
            concurrent_ranges: single_device && handle.device.quirks.concurrent_ranges,
            takes_rectangles: handle.device.quirks.rectangles_work.into(),
            handle,
            device: device as usize,
            id: unique_id(),
            single_device,
        }
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.handle.device
    }

    pub fn raw(&self) -> Raw {
        self.handle.raw()
    }

    pub fn raw_device(&self) -> Raw {
        self.device as Raw
    }

    /// `None` if the device gains nothing from pinned memory.
    pub fn reach(&self) -> Option<Reach> {
        let info = self.info();
        match info.quirks.pin_scope {
            _ if info.shares_host_memory => None,
            PinScope::Platform => Some(Reach::Platform(info.platform_handle)),
            PinScope::Device => Some(Reach::Device(info.handle)),
            PinScope::Context => Some(Reach::Context(self.id)),
            PinScope::Nowhere => None,
        }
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
    pub fn scratch(&self, len: usize) -> Result<Lent<'_, Mem>> {
        self.spares.take(len.max(64 * KIB), |len| Mem::create(self, len))
    }

    /// An in-order queue that nobody else holds, if the lane has room for one.
    pub fn queue(&self, lane: Lane) -> Result<Arc<Queue>> {
        let (lane, room) =
            if self.info().quirks.one_queue { (0, 1) } else { (lane as usize, QUEUES_PER_LANE) };
        let mut queues = lock(&self.lanes[lane]);
        // The only queue that a context may have cannot be replaced while it is in use.
        queues.retain(|queue| !queue.has_failed() || room == 1 && Arc::strong_count(queue) > 1);
        if let Some(idlest) = queues.iter().min_by_key(|queue| Arc::strong_count(queue))
            && (Arc::strong_count(idlest) == 1 || queues.len() >= room)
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
