//! An engine, with the pinned memory that the app has from it.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::header::clferry_place;
use super::places::{PinnedMemory, Places};
use crate::api::buffer::HostBuffer;
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::core::plan::Plan;
use crate::driver::span::Span;
use crate::interop::Queue;
use crate::schedule::Report;

/// A marker in a queue that has no work ends within this time.
const IDLE_QUEUE_ANSWERS: Duration = Duration::from_micros(100);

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

    /// Whether the caller may make a copy itself: it could overtake no work, and no setting would apply to it.
    pub fn is_quiet(&self) -> bool {
        let core = &self.typed.0;
        let has_settings = core.forced.is_some() || core.has_short_timeout;
        !process::is_forked() && !has_settings && core.scheduler.is_quiet()
    }

    /// Whether `wait_for` would have to wait for a job, which may itself be waiting for the caller.
    pub unsafe fn is_in_use(
        &self,
        place: &clferry_place,
        len: usize,
        direction: Direction,
    ) -> Result<bool> {
        let region = unsafe { self.places().extent(place, len) }?.region;
        Ok(self.typed.0.scheduler.has_job_on(&region.access(direction)))
    }

    /// Waits for the earlier work that conflicts with the caller's own use of `len` bytes from the place on.
    pub unsafe fn wait_for(
        &self,
        place: &clferry_place,
        len: usize,
        direction: Direction,
    ) -> Result<()> {
        let region = unsafe { self.places().extent(place, len) }?.region;
        self.typed.0.scheduler.hold(region.access(direction), || ())
    }

    /// Reads `len` bytes of an OpenCL place into `host`, or writes them from there, by one blocking command.
    /// It is `None` if that needs a job, as waiting interruptibly for the earlier work in the place's queue
    /// does. A buffer that `is_new` has no such work.
    pub unsafe fn copy_host_inline(
        &self,
        (place, is_new): (&clferry_place, bool),
        host: *mut c_void,
        len: usize,
        direction: Direction,
    ) -> Result<Option<Report>> {
        let mut places = self.places();
        let region = unsafe { places.extent(place, len) }?.region;
        let queue = &unsafe { places.queue(place.queue) }?.queue;
        // Such a driver's flush may never return.
        if queue.info().quirks.single_threaded
            || !is_new && !queue.drains_within(IDLE_QUEUE_ANSWERS)?
        {
            return Ok(None);
        }
        let (span, addresses) =
            (unsafe { Span::new(host.cast(), len) }, host.addr()..host.addr() + len);
        self.typed.0.copy_host_inline("copy", &region, span, Some(addresses), direction).transpose()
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
