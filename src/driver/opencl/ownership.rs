//! Keeps an imported buffer acquired by OpenCL, from its import until it is freed.

use cl3::memory::CL_MEM_REFERENCE_COUNT;

use super::call::{Handle, Kind, command_failed};
use super::extensions::HandOver;
use super::{Context, Mem, Queue, QueueRole, Raw};
use crate::base::error::Result;

/// Holds a reference to the buffer, so that it can be released first. If one is destroyed while
/// acquired, NVIDIA's `clReleaseContext` never returns.
pub struct Ownership {
    // Fields drop in this order, and the context must go last.
    mem: Handle,
    context: Handle,
    device: usize,
    is_acquired: bool,
    hand_over: HandOver,
}

impl Ownership {
    /// `mem` is a fresh import into `context`.
    pub fn acquire(context: &Context, mem: &Mem) -> Result<Self> {
        // SAFETY: both handles are live.
        let mut ownership = unsafe {
            Self {
                mem: Handle::retain(mem.raw(), Kind::Mem, context.info())?,
                context: Handle::retain(context.raw(), Kind::Context, context.info())?,
                device: context.raw_device() as usize,
                is_acquired: false,
                hand_over: HandOver::find(context.info())?,
            }
        };
        ownership.change_hands(&*context.queue(QueueRole::Write)?).map(|()| ownership)
    }

    /// Acquires the buffer or, if it is acquired, releases it. It blocks until that has happened.
    fn change_hands(&mut self, queue: &Queue) -> Result<()> {
        let acquire = !self.is_acquired;
        let event = self.hand_over.enqueue(queue, self.mem.raw(), acquire)?;
        let waited = event.wait();
        if waited.is_err() {
            queue.mark_failed();
            // It may be only the wait that failed.
            let _ = queue.finish();
            if let Some(error) = event.own_failure(HandOver::NAMES[usize::from(acquire)]) {
                return Err(error);
            }
        }
        if !command_failed(&waited) {
            self.is_acquired = acquire;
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

    fn release(&mut self) -> Result<()> {
        if !self.is_acquired {
            return Ok(());
        }
        let queue = Queue::create_on(0, self.context.raw(), self.device as Raw, self.mem.device)?;
        self.change_hands(&queue)
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        if let Err(error) = self.release().or_else(|_| self.release()) {
            error.log_cleanup("freeing a shared buffer");
        }
    }
}
