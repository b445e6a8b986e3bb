//! A command queue.

use std::ptr::{null, null_mut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use cl3::command_queue::{CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE};

use super::call::{Handle, Kind, UNKNOWN};
use super::{Context, Event, Latch, Raw};
use crate::backend::info::DeviceInfo;
use crate::error::Result;
use crate::sync::{lock, unique_id};

#[derive(Debug)]
pub struct Queue {
    /// The events of the last commands, the newest last. They must drop before the queue.
    spent: Mutex<[Option<Event>; 2]>,
    untidy: AtomicBool,
    handle: Handle,
    failed: AtomicBool,
    pub id: u64,
    /// Its context's id, if it carries transfers.
    pub site: u64,
}

impl Queue {
    pub fn create(context: &Context) -> Result<Self> {
        Self::create_on(context.id, context.raw(), context.raw_device(), context.info())
    }

    pub(super) fn create_on(
        site: u64,
        context: Raw,
        device: Raw,
        info: &'static DeviceInfo,
    ) -> Result<Self> {
        let raw = cl_create!(info, clCreateCommandQueue(context, device, 0))?;
        // SAFETY: the driver has just handed us this reference.
        Ok(Self { site, ..Self::over(unsafe { Handle::own(raw, Kind::Queue, info) }) })
    }

    /// The context and device of an app's queue.
    ///
    /// # Safety
    /// `raw` is null or a live queue.
    pub unsafe fn owners(raw: Raw) -> Result<(Raw, Raw)> {
        let ask =
            |what| cl_value!(&UNKNOWN, clGetCommandQueueInfo(raw, what)).map(|at: usize| at as Raw);
        Ok((ask(CL_QUEUE_CONTEXT)?, ask(CL_QUEUE_DEVICE)?))
    }

    /// # Safety
    /// `raw` is a live queue and, unless we `retain` it, stays one.
    pub unsafe fn adopt(raw: Raw, info: &'static DeviceInfo, retain: bool) -> Result<Self> {
        let kind = if retain { Kind::Queue } else { Kind::Borrowed };
        // SAFETY: the caller's promise.
        unsafe { Handle::retain(raw, kind, info) }.map(Self::over)
    }

    fn over(handle: Handle) -> Self {
        let (spent, untidy, failed) = Default::default();
        Self { spent, untidy, handle, failed, id: unique_id(), site: 0 }
    }

    pub fn raw(&self) -> Raw {
        self.handle.raw()
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.handle.device
    }

    /// An event that completes when all earlier work of the queue has.
    pub fn marker(&self) -> Result<Event> {
        self.flushed(|event| {
            cl!(self.info(), clEnqueueMarkerWithWaitList(self.raw(), 0, null(), event))
        })
    }

    /// Holds all later work of the queue until the latch drops.
    pub fn barrier(&self, latch: &Latch) -> Result<Event> {
        let latch = latch.0.raw();
        self.flushed(|event| {
            cl!(self.info(), clEnqueueBarrierWithWaitList(self.raw(), 1, &raw const latch, event))
        })
    }

    fn flushed(&self, enqueue: impl FnOnce(*mut Raw) -> Result<()>) -> Result<Event> {
        let event = self.with_event(enqueue)?;
        cl!(self.info(), clFlush(self.raw())).map(|()| event)
    }

    pub(super) fn with_event(&self, enqueue: impl FnOnce(*mut Raw) -> Result<()>) -> Result<Event> {
        let mut event = null_mut();
        enqueue(&raw mut event)?;
        // SAFETY: a successful enqueue hands us one reference to its event.
        Ok(Event(unsafe { Handle::own(event, Kind::Event, self.info()) }))
    }

    /// Releases the event of a command that has succeeded. That takes 0.4 µs on NVIDIA, so where
    /// it is harmless it is left to [`tidy`](Self::tidy).
    pub(super) fn discard(&self, event: Event) {
        if self.info().quirks.events_let_go {
            let [older, newer] = &mut *lock(&self.spent);
            *older = newer.replace(event);
            self.untidy.store(true, Ordering::Relaxed);
        }
    }

    /// For a thread that has to wait for a device anyway.
    pub fn tidy(&self) {
        if self.untidy.load(Ordering::Relaxed) {
            self.untidy.store(false, Ordering::Relaxed);
            *lock(&self.spent) = Default::default();
        }
    }

    /// Blocks until the queue is empty. It does not report commands that failed.
    pub fn finish(&self) -> Result<()> {
        cl!(self.info(), clFinish(self.raw()))
    }

    /// Keeps new work off this queue: on some drivers one error fails it for good.
    pub fn mark_failed(&self) {
        self.failed.store(true, Ordering::Relaxed);
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }
}
