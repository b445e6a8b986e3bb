//! A command queue.

use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cl3::command_queue::{
    CL_QUEUE_CONTEXT, CL_QUEUE_DEVICE, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CL_QUEUE_PROPERTIES,
};
use smallvec::SmallVec;

use super::call::{Handle, Kind, UNKNOWN};
use super::{Context, Event, Raw, UserEvent};
use crate::base::error::Result;
use crate::base::sync::unique_id;
use crate::driver::info::DeviceInfo;

#[derive(Debug)]
pub struct Queue {
    handle: Handle,
    failed: AtomicBool,
    /// All adoptions of one of the app's queues have the same ID.
    pub id: u64,
    pub context_id: u64,
    pub is_app_owned: bool,
    /// Only an app's queue can be out of order.
    pub(super) is_out_of_order: bool,
}

impl Queue {
    pub fn create(context: &Context) -> Result<Self> {
        Self::create_on(context.id, context.raw(), context.raw_device(), context.info())
    }

    pub(super) fn create_on(
        context_id: u64,
        context: Raw,
        device: Raw,
        info: &'static DeviceInfo,
    ) -> Result<Self> {
        let raw = cl_create!(info, clCreateCommandQueue(context, device, 0))?;
        // SAFETY: the driver has just handed us this reference.
        Ok(Self::over(unsafe { Handle::own(raw, Kind::Queue, info) }, context_id))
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
    /// `raw` is a live queue of `context` and, unless we `retain` it, stays one.
    pub unsafe fn adopt(raw: Raw, context: &Context, retain: bool) -> Result<Self> {
        let (info, kind) = (context.info(), if retain { Kind::Queue } else { Kind::Borrowed });
        let properties: u64 = cl_value!(info, clGetCommandQueueInfo(raw, CL_QUEUE_PROPERTIES))?;
        let is_out_of_order = properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0;
        // SAFETY: the caller's promise.
        let handle = unsafe { Handle::retain(raw, kind, info) }?;
        // No number from `unique_id` has the top bit.
        let id = 1 << 63 | raw.addr() as u64;
        Ok(Self { id, is_app_owned: true, is_out_of_order, ..Self::over(handle, context.id) })
    }

    fn over(handle: Handle, context_id: u64) -> Self {
        Self {
            handle,
            failed: false.into(),
            id: unique_id(),
            context_id,
            is_app_owned: false,
            is_out_of_order: false,
        }
    }

    pub fn raw(&self) -> Raw {
        self.handle.raw()
    }

    pub fn info(&self) -> &'static DeviceInfo {
        self.handle.device
    }

    /// An event that completes when all earlier work of the queue has.
    pub fn marker(&self) -> Result<Event> {
        // In an in-order queue the two calls mean the same.
        self.flushed(|event| match self.info().quirks.markers_are_slow && !self.is_out_of_order {
            true => cl!(self.info(), clEnqueueBarrierWithWaitList(self.raw(), 0, null(), event)),
            false => cl!(self.info(), clEnqueueMarkerWithWaitList(self.raw(), 0, null(), event)),
        })
    }

    /// Holds all later work of the queue until the user event drops.
    pub fn barrier(&self, user_event: &UserEvent) -> Result<Event> {
        let user_event = user_event.0.raw();
        self.flushed(|event| {
            cl!(
                self.info(),
                clEnqueueBarrierWithWaitList(self.raw(), 1, &raw const user_event, event)
            )
        })
    }

    /// Puts the queue's later work behind its earlier work, and behind flushed events of its context.
    pub fn follow<'a>(&self, events: impl IntoIterator<Item = &'a Event>) -> Result<()> {
        let (info, queue) = (self.info(), self.raw());
        let handles: SmallVec<[Raw; 4]> = events.into_iter().map(|event| event.0.raw()).collect();
        if !handles.is_empty() {
            let count = handles.len() as u32;
            cl!(info, clEnqueueBarrierWithWaitList(queue, count, handles.as_ptr(), null_mut()))?;
        }
        // This comes last, since PoCL holds later commands only behind a queue's latest barrier.
        if self.is_out_of_order {
            cl!(info, clEnqueueBarrierWithWaitList(queue, 0, null(), null_mut()))?;
        }
        Ok(())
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

    /// Blocks until the queue is empty. It does not report commands that failed.
    pub fn finish(&self) -> Result<()> {
        // Waiting for a marker does not hold the lock of a driver that needs one, as `clFinish` would.
        if self.info().quirks.single_threaded
            && let Ok(marker) = self.marker()
        {
            let _ = marker.wait();
            return Ok(());
        }
        cl!(self.info(), clFinish(self.raw()))
    }

    /// As `finish` for an app's queue, which may have been flushed. Some drivers' `clFinish` then
    /// returns early.
    pub fn drain(&self) -> Result<()> {
        let finished = match self.info().quirks.finish_waits {
            true => self.finish(),
            false => self.marker().and_then(|marker| marker.wait()),
        };
        finished.map_err(|error| error.during("waiting for the app's queue"))
    }

    /// Whether the queue's earlier work ends within a time that is short enough to spin for.
    pub fn drains_within(&self, time: Duration) -> Result<bool> {
        let (marker, began) = (self.marker()?, Instant::now());
        while !marker.is_complete()? {
            if began.elapsed() > time {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Keeps new work off this queue: on some drivers one error fails it for good.
    pub fn mark_failed(&self) {
        self.failed.store(true, Ordering::Relaxed);
    }

    pub fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Relaxed)
    }
}
