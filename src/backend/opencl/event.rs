//! Events: of our commands, and those that cross between an app and us.

use cl3::event::{
    CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, CL_EVENT_COMMAND_QUEUE, CL_QUEUED,
};

use super::call::{COMMAND_FAILED, Handle, Kind, failure};
use super::{Context, Raw};
use crate::backend::info::DeviceInfo;
use crate::error::{Error, Result};

/// Unlike `Commands`, it can be dropped unfinished.
#[derive(Debug)]
pub struct Event(pub(super) Handle);

impl Event {
    /// # Safety
    /// `raw` is null or a live event.
    pub unsafe fn adopt(raw: Raw, device: &'static DeviceInfo) -> Result<Self> {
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
                Err(Error::BadHandle { code: COMMAND_FAILED, problem })
            }
        }
    }

    pub fn wait(&self) -> Result<()> {
        let event = self.0.raw();
        cl!(self.0.device, clWaitForEvents(1, &raw const event))
    }

    /// How its command, which `call` enqueued, failed, if it did.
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
pub struct Latch(pub(super) Handle);

impl Latch {
    pub fn new(context: &Context) -> Result<Self> {
        let raw = cl_create!(context.info(), clCreateUserEvent(context.raw()))?;
        // SAFETY: the driver has just handed us this reference.
        Ok(Self(unsafe { Handle::own(raw, Kind::Event, context.info()) }))
    }
}

impl Drop for Latch {
    fn drop(&mut self) {
        if let Err(error) = cl!(self.0.device, clSetUserEventStatus(self.0.raw(), CL_COMPLETE)) {
            log::error!("{}", error.during("opening an app's queue"));
        }
    }
}
