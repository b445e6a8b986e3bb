//! An engine, with the pinned memory that the app has from it.

use std::ffi::c_void;
use std::sync::Arc;

use super::places::{PinnedMemory, Places};
use crate::api::buffer::HostBuffer;
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::core::plan::Plan;
use crate::interop::Queue;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::schedule::Report;

#[derive(Clone)]
pub struct Engine {
    pub(crate) typed: crate::api::engine::Engine,
    pub(crate) pinned: Arc<PinnedMemory>,
}

/// A plan, and the app's queues whose earlier work it follows.
pub struct BlockingCall {
    pub(crate) plan: Plan,
    pub(crate) queues: Vec<Queue>,
}

impl Engine {
    pub fn new(typed: crate::api::engine::Engine) -> Self {
        Self { typed, pinned: Arc::default() }
    }

    pub unsafe fn alloc_host(&self, queue: *mut c_void, size: usize) -> Result<*mut c_void> {
        let queue = unsafe { self.typed.adopt_queue(queue) }?;
        let buffer = HostBuffer::for_app(queue.device(), size.max(1))?;
        let start = buffer.start();
        lock(&self.pinned.0).insert(start.addr(), buffer);
        Ok(start.cast())
    }

    pub fn free_host(&self, address: usize) -> Result<()> {
        process::refuse_if_forked()?;
        let freed = lock(&self.pinned.0).remove(&address);
        match freed {
            None if address != 0 => {
                Err(Error::Invalid("this pointer is not from clferry_alloc_host".into()))
            }
            _ => Ok(()),
        }
    }

    /// Waits for the earlier work that conflicts with this use of the app's own memory.
    pub fn wait_for_host(&self, address: usize, len: usize, direction: Direction) -> Result<()> {
        let region = Region { storage: Storage::address_space(), offset: address, len };
        self.typed.0.scheduler.hold(region.access(direction), || ())
    }

    /// For the places of one blocking call.
    pub(crate) fn places(&self) -> Places {
        Places::borrowing(self)
    }

    pub fn run(&self, call: BlockingCall) -> Result<Report> {
        call.queues.iter().try_for_each(Queue::finish)?;
        self.typed.0.run(call.plan)?.wait()
    }
}
