//! Events: of our commands, and those that cross between an app and us.

use std::thread;
use std::time::{Duration, Instant};

use cl3::context::CL_CONTEXT_DEVICES;
use cl3::event::{
    CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, CL_EVENT_COMMAND_QUEUE, CL_EVENT_CONTEXT,
    CL_QUEUED,
};
use smallvec::SmallVec;

use super::call::{COMMAND_FAILED, Handle, Kind, UNKNOWN, failure};
use super::discover::info_of;
use super::{Context, Raw};
use crate::base::error::{Error, Result};

/// An OpenCL event. Unlike `Commands`, it can be dropped before it has completed.
#[derive(Debug)]
pub struct Event(pub(super) Handle);

impl Event {
    /// # Safety
    /// `raw` is null or a live event.
    pub unsafe fn adopt(raw: Raw) -> Result<Self> {
        // The event may be of any driver, and it is that driver's quirks which apply to it.
        let context: usize = cl_value!(&UNKNOWN, clGetEventInfo(raw, CL_EVENT_CONTEXT))?;
        let devices = cl_bytes!(&UNKNOWN, clGetContextInfo(context as Raw, CL_CONTEXT_DEVICES))?;
        let device =
            info_of(devices.first_chunk().map_or(0, |first| usize::from_ne_bytes(*first)) as Raw)?;
        // SAFETY: the caller's promise.
        let event = Self(unsafe { Handle::retain(raw, Kind::Event, device) }?);
        // A command that is still only queued proves its queue alive, since releasing one flushes it.
        if event.status()? == CL_QUEUED {
            let queue: usize = cl_value!(device, clGetEventInfo(raw, CL_EVENT_COMMAND_QUEUE))?;
            if queue != 0 {
                cl!(device, clFlush(queue as Raw))?;
            }
        }
        Ok(event)
    }

    /// A second reference to the event.
    pub fn retained(&self) -> Result<Self> {
        // SAFETY: our own reference keeps it alive.
        unsafe { Handle::retain(self.0.raw(), Kind::Event, self.0.device) }.map(Self)
    }

    pub(super) fn status(&self) -> Result<i32> {
        cl_value!(self.0.device, clGetEventInfo(self.0.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS))
    }

    /// Whether an app's event has completed. One that ended in failure is an error.
    pub fn is_complete(&self) -> Result<bool> {
        match self.status()? {
            CL_COMPLETE => self.wait().map(|()| true),
            1.. => Ok(false),
            _ => {
                let problem =
                    "one of the app's events or commands that came before the copy failed";
                Err(Error::bad_handle(COMMAND_FAILED, problem))
            }
        }
    }

    /// Blocks until the event has ended. Its queue must have been flushed.
    pub fn wait(&self) -> Result<()> {
        Self::wait_all([self])
    }

    /// As `wait`, for events of one queue in the order enqueued.
    pub(super) fn wait_all<'a>(events: impl IntoIterator<Item = &'a Self>) -> Result<()> {
        let events: SmallVec<[&Self; 4]> = events.into_iter().collect();
        let Some(last) = events.last() else { return Ok(()) };
        // A wait inside a driver that takes one thread at a time would lock out the very thread
        // that the event may depend on. So there we poll, and call the driver's wait only at the end.
        if last.0.device.quirks.single_threaded {
            let began = Instant::now();
            while matches!(last.status(), Ok(1..)) {
                thread::sleep((began.elapsed() / 16).min(Duration::from_millis(1)));
            }
        }
        let handles: SmallVec<[Raw; 4]> = events.iter().map(|event| event.0.raw()).collect();
        cl!(last.0.device, clWaitForEvents(handles.len() as u32, handles.as_ptr()))
    }

    /// The error of the event's own command, if that failed. `call` is the function that enqueued it.
    pub(super) fn own_failure(&self, call: &'static str) -> Option<Error> {
        self.status().ok().filter(|&code| code < 0).map(|code| failure(self.0.device, call, code))
    }

    /// Hands our reference over to the caller.
    pub fn into_raw(self) -> Raw {
        std::mem::ManuallyDrop::new(self).0.raw()
    }
}

/// A user event that completes when it drops. It never fails, since that can ruin a context.
#[derive(Debug)]
pub struct UserEvent(pub(super) Handle);

impl UserEvent {
    pub fn new(context: &Context) -> Result<Self> {
        let raw = cl_create!(context.info(), clCreateUserEvent(context.raw()))?;
        // SAFETY: the driver has just handed us this reference.
        Ok(Self(unsafe { Handle::own(raw, Kind::Event, context.info()) }))
    }
}

impl Drop for UserEvent {
    fn drop(&mut self) {
        if let Err(error) = cl!(self.0.device, clSetUserEventStatus(self.0.raw(), CL_COMPLETE)) {
            error.log_cleanup("opening an app's queue");
        }
    }
}
