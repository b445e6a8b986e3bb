//! Our streams and the app's, and the events that mark points in them.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
};

use super::context::Handle;
use super::{Context, check, relaxed, warn};
use crate::base::error::{Error, Result};

pub(super) struct RawStream(usize, Handle);

impl RawStream {
    /// It does not wait for the app's default stream. Its kernels are short, and go ahead of the blocks
    /// of the app's kernels that have not begun.
    fn create(context: Handle) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        context.within(|| {
            let (mut least, mut greatest) = (0, 0);
            cu!(context.1, cuCtxGetStreamPriorityRange(&raw mut least, &raw mut greatest))?;
            cu!(context.1, cuStreamCreateWithPriority(&raw mut raw, flags, greatest))
        })?;
        Ok(Self(raw as usize, context))
    }
}

impl Drop for RawStream {
    fn drop(&mut self) {
        warn(self.1.within(|| cu!(self.1.1, cuStreamDestroy_v2(self.0 as CUstream))));
    }
}

pub(super) struct RawEvent(usize, Handle);

impl RawEvent {
    fn create(context: Handle) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        context.within(|| cu!(context.1, cuEventCreate(&raw mut raw, flags)))?;
        Ok(Self(raw as usize, context))
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        warn(self.1.within(|| cu!(self.1.1, cuEventDestroy_v2(self.0 as CUevent))));
    }
}

/// One of our streams, which nobody else holds. It returns to its context on drop.
pub struct Stream {
    stream: Option<RawStream>,
    pub context: Arc<Context>,
}

impl Stream {
    pub fn take(context: &Arc<Context>) -> Result<Self> {
        let stream = context.streams.take(1, |_| RawStream::create(context.handle))?.keep();
        Ok(Self { stream: Some(stream), context: context.clone() })
    }

    pub(super) fn raw(&self) -> CUstream {
        self.stream.as_ref().expect("only the drop takes it").0 as CUstream
    }

    /// The end of the work that is in the stream now.
    pub fn mark(&self) -> Result<Mark> {
        self.context.handle.within(|| Mark::record(&self.context, self.raw()))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.stream.take().into_iter().for_each(|stream| self.context.streams.put(1, stream));
    }
}

/// A stream of the app's. Only the thread that made the app's call may use it, since the handle of the
/// per-thread stream names the caller's own.
#[derive(Clone)]
pub struct AppStream {
    pub(super) raw: usize,
    pub(super) context: Arc<Context>,
}

impl AppStream {
    /// A value that is equal for two adoptions of one stream.
    pub fn identity(&self) -> (u64, usize) {
        (self.context.id, self.raw)
    }

    /// The end of the work that is in the stream now.
    pub fn mark(&self) -> Result<Mark> {
        self.unless_captured(|stream| Mark::record(&self.context, stream))
    }

    /// Makes the stream's later work wait for the marks, which may be of any contexts.
    pub fn follow(&self, marks: &[Mark]) -> Result<()> {
        self.unless_captured(|stream| marks.iter().try_for_each(|mark| mark.hold(stream)))
    }

    fn unless_captured<T>(&self, calls: impl FnOnce(CUstream) -> Result<T>) -> Result<T> {
        let (stream, idle) =
            (self.raw as CUstream, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        self.context.handle.within(|| {
            let mut status = idle;
            cu!(self.context.gpu, cuStreamIsCapturing(stream, &raw mut status))?;
            if status != idle {
                let problem =
                    "the CUDA stream is being captured, and a graph cannot hold a transfer";
                return Err(Error::Invalid(problem.into()));
            }
            calls(stream)
        })
    }
}

/// A point in a stream. Its event returns to its context on drop, which leaves earlier waits for it as they are.
pub struct Mark {
    event: Option<RawEvent>,
    context: Arc<Context>,
}

impl Mark {
    /// The context is current.
    pub(super) fn record(context: &Arc<Context>, stream: CUstream) -> Result<Self> {
        let event = context.events.take(1, |_| RawEvent::create(context.handle))?.keep();
        let mark = Self { event: Some(event), context: context.clone() };
        cu!(context.gpu, cuEventRecord(mark.raw(), stream)).map(|()| mark)
    }

    fn raw(&self) -> CUevent {
        self.event.as_ref().expect("only the drop takes it").0 as CUevent
    }

    /// Makes a stream of the current context wait for the mark.
    pub(super) fn hold(&self, stream: CUstream) -> Result<()> {
        cu!(self.context.gpu, cuStreamWaitEvent(stream, self.raw(), 0))
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        let query = || unsafe { sys::cuEventQuery(self.raw()) };
        self.context.handle.within(|| match relaxed(query) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check(self.context.gpu, "cuEventQuery", code).map(|()| true),
        })
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        self.event.take().into_iter().for_each(|event| self.context.events.put(1, event));
    }
}
