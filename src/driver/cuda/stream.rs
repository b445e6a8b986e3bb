//! Streams, the copies that go on them, and the events that tell when those have ended.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{
    self, CUevent, CUevent_flags, CUresult, CUstream, CUstream_flags, CUstreamCaptureStatus,
};

use super::context::Handle;
use super::{Context, Memory, Range, check, ordinal, relaxed, warn};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::driver::cache::Cached;
use crate::driver::info::DeviceInfo;
use crate::driver::span::Span;
use crate::driver::{Pending, Step};

/// One of our streams. It does not wait for the app's default stream.
pub struct Stream(usize, Handle);

impl Drop for Stream {
    fn drop(&mut self) {
        warn(self.1.within(|| cu!(self.1.1, cuStreamDestroy_v2(self.0 as CUstream))));
    }
}

pub struct Event(usize, Handle);

impl Event {
    fn create(context: Handle) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        context.within(|| cu!(context.1, cuEventCreate(&raw mut raw, flags)))?;
        Ok(Self(raw as usize, context))
    }

    fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        let query = || unsafe { sys::cuEventQuery(self.0 as CUevent) };
        self.1.within(|| match relaxed(query) {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            code => check(self.1.1, "cuEventQuery", code).map(|()| true),
        })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        warn(self.1.within(|| cu!(self.1.1, cuEventDestroy_v2(self.0 as CUevent))));
    }
}

/// A copy in flight, which may use host memory that lives for `'a`.
pub struct Copying<'a> {
    event: Cached<'a, Event>,
    step: (u64, Step),
    stream: Cached<'a, Stream>,
    ended: bool,
    host: PhantomData<Span<'a>>,
}

impl Memory {
    /// Copies between the bytes from `at` on and `host`.
    pub fn start_host_copy<'a>(
        &'a self,
        at: usize,
        host: Span<'a>,
        direction: Direction,
    ) -> Result<Copying<'a>> {
        let (own, gpu, start) = (self.part(at, host.len()), self.context.gpu, host.start().cast());
        let step = if direction.is_write() { Step::Write } else { Step::Read };
        self.context.enqueue(step, &[own], |stream| match direction {
            Direction::Write => cu!(gpu, cuMemcpyHtoDAsync_v2(own.address, start, own.len, stream)),
            Direction::Read => cu!(gpu, cuMemcpyDtoHAsync_v2(start, own.address, own.len, stream)),
        })
    }
}

impl Context {
    /// A stream that nobody else holds.
    fn stream(&self) -> Result<Cached<'_, Stream>> {
        self.streams.take(1, |_| {
            let (mut raw, flags) = (null_mut(), CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
            self.handle.within(|| cu!(self.gpu, cuStreamCreate(&raw mut raw, flags)))?;
            Ok(Stream(raw as usize, self.handle))
        })
    }

    /// Copies from this context's memory to any context's.
    pub fn push<'a>(&'a self, src: Range<'a>, dst: Range<'a>) -> Result<Copying<'a>> {
        assert_eq!(src.len, dst.len);
        let (from, to) = (self.handle.raw(), dst.context.handle.raw());
        self.enqueue(
            Step::Copy,
            &[src, dst], // A peer copy would stage through the host unless peer access is on between the two contexts.
            // Memory that has been granted to this GPU needs none, and takes an ordinary copy.
            |stream| match from == to || dst.granted {
                true => {
                    cu!(self.gpu, cuMemcpyDtoDAsync_v2(dst.address, src.address, src.len, stream))
                }
                false => cu!(
                    self.gpu,
                    cuMemcpyPeerAsync(dst.address, to, src.address, from, src.len, stream)
                ),
            },
        )
    }

    fn enqueue<'a>(
        &'a self,
        step: Step,
        ranges: &[Range<'_>],
        copy: impl FnOnce(CUstream) -> Result<()>,
    ) -> Result<Copying<'a>> {
        let stream = self.stream()?;
        let (event, raw) =
            (self.events.take(1, |_| Event::create(self.handle))?, stream.0 as CUstream);
        // Made first, so that an error below still waits for whatever was enqueued.
        let copying =
            Copying { event, step: (self.id, step), stream, ended: false, host: PhantomData };
        self.handle.within(|| {
            for range in ranges.iter().filter(|range| range.managed) {
                // In bulk, not page fault by page fault. It is only a hint, and some systems refuse.
                let _ = cu!(
                    self.gpu,
                    cuMemPrefetchAsync(range.address, range.len, ordinal(range.context.gpu), raw)
                );
            }
            copy(raw)?;
            cu!(self.gpu, cuEventRecord(copying.event.0 as CUevent, raw))
        })?;
        Ok(copying)
    }
}

impl Pending for Copying<'_> {
    fn poll(&mut self) -> Option<Result<()>> {
        let passed = self.event.has_passed();
        self.ended = matches!(passed, Ok(true));
        passed.map(|passed| passed.then_some(())).transpose()
    }

    fn device(&self) -> &'static DeviceInfo {
        self.stream.1.1
    }

    fn step(&self) -> (u64, Step) {
        self.step
    }
}

impl Drop for Copying<'_> {
    fn drop(&mut self) {
        let Stream(stream, context) = *self.stream;
        if !self.ended {
            let _ = context.within(|| cu!(context.1, cuStreamSynchronize(stream as CUstream)));
        }
    }
}

/// A stream of the app's.
pub struct AppStream {
    pub(super) raw: usize,
    pub(super) context: Arc<Context>,
}

/// A point in an app's stream.
#[derive(Clone)]
pub struct Mark(Arc<Event>, #[allow(dead_code, reason = "it outlives the event")] Arc<Context>);

impl AppStream {
    /// The end of the work that is in the stream now. Only the thread that made the app's call may
    /// ask, since the handle of the per-thread stream names the caller's own.
    pub fn mark(&self) -> Result<Mark> {
        let (context, event) = (&self.context, Event::create(self.context.handle)?);
        let (stream, idle) =
            (self.raw as CUstream, CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE);
        context.handle.within(|| {
            let mut status = idle;
            cu!(context.gpu, cuStreamIsCapturing(stream, &raw mut status))?;
            if status != idle {
                let problem =
                    "the CUDA stream is being captured, and a graph cannot hold a transfer";
                return Err(Error::Invalid(problem.into()));
            }
            cu!(context.gpu, cuEventRecord(event.0 as CUevent, stream))
        })?;
        Ok(Mark(event.into(), context.clone()))
    }
}

impl Mark {
    pub fn has_passed(&self) -> Result<bool> {
        self.0.has_passed()
    }
}
