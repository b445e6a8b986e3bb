//! Tracks whether OpenCL or CUDA has acquired an imported buffer.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use cl3::memory::CL_MEM_REFERENCE_COUNT;

use super::call::{Handle, Kind, command_failed};
use super::extensions::HandOver;
use super::{Context, Mem, Queue, Raw};
use crate::base::error::Result;

static LEAKED: AtomicUsize = AtomicUsize::new(0);

/// Keeps an imported buffer until OpenCL has handed it back. If one is destroyed while acquired,
/// NVIDIA's `clReleaseContext` never returns.
pub struct Ownership {
    // Fields drop in this order, and the context must go last.
    mem: Handle,
    context: Handle,
    device: usize,
    acquired: AtomicBool,
    hand_over: HandOver,
}

impl Ownership {
    /// `mem` is a fresh import into `context`, which OpenCL has not acquired.
    pub fn new(context: &Context, mem: &Mem) -> Result<Self> {
        // SAFETY: both handles are live.
        unsafe {
            Ok(Self {
                mem: Handle::retain(mem.raw(), Kind::Mem, context.info())?,
                context: Handle::retain(context.raw(), Kind::Context, context.info())?,
                device: context.raw_device() as usize,
                acquired: AtomicBool::new(false),
                hand_over: HandOver::find(context.info())?,
            })
        }
    }

    /// The bytes that this process has lost to hand-overs, going by the quirk table.
    pub fn leaked() -> usize {
        LEAKED.load(Relaxed)
    }

    /// Acquires the memory for OpenCL or, if `acquire` is false, releases it to CUDA. It does nothing
    /// if that side has it already. The queue must be idle, and no other thread may be handing this
    /// buffer over. It blocks for about 1 µs, which `clFinish` or a flush would double.
    pub fn hand_over(&self, queue: &Queue, acquire: bool) -> Result<()> {
        if self.acquired.load(Relaxed) == acquire {
            return Ok(());
        }
        let event = self.hand_over.enqueue(queue, self.mem.raw(), acquire)?;
        LEAKED.fetch_add(self.mem.device.quirks.hand_over_leak, Relaxed);
        let waited = event.wait();
        if waited.is_err() {
            queue.mark_failed();
            // It may be only the wait that failed, and the next hand-over takes another queue.
            let _ = queue.finish();
            if let Some(error) = event.own_failure(HandOver::NAMES[usize::from(acquire)]) {
                return Err(error);
            }
        }
        if !command_failed(&waited) {
            self.acquired.store(acquire, Relaxed);
        }
        waited
    }

    /// Whether every other reference to the buffer has been released. NVIDIA's count leaves out
    /// sub-buffers; OpenCL's own import keeps the memory for those.
    pub fn is_last(&self) -> bool {
        let count: Result<u32> =
            cl_value!(self.mem.device, clGetMemObjectInfo(self.mem.raw(), CL_MEM_REFERENCE_COUNT));
        matches!(count, Ok(1))
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let release = || {
            let queue =
                Queue::create_on(0, self.context.raw(), self.device as Raw, self.mem.device)?;
            self.hand_over(&queue, false)
        };
        if self.acquired.load(Relaxed)
            && let Err(error) = release().or_else(|_| release())
        {
            error.log_cleanup("freeing a shared buffer");
        }
    }
}
