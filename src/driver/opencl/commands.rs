//! Enqueues commands without blocking, and finds out how they ended.

use std::ptr::{null, null_mut};

use cl3::event::CL_COMPLETE;
use cl3::memory::{CL_MAP_READ, CL_MAP_WRITE, CL_MAP_WRITE_INVALIDATE_REGION};
use smallvec::SmallVec;

use super::call::{COMMAND_FAILED, Handle, Kind, command_failed, failure};
use super::{Event, Mem, Queue, Raw};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::KIB;
use crate::driver::info::DeviceInfo;
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::driver::{Pending, Step};

/// The longest blocking read or write whose end is left to the driver's own wait.
const MAX_WAITED: usize = 768 * KIB;

static ORIGIN: [usize; 3] = [0; 3];

/// Commands on one queue, which may use host memory that lives for `'a`.
pub struct Commands<'a> {
    queue: &'a Queue,
    /// Each command's event, and the call that enqueued it.
    events: SmallVec<[(Event, &'static str); 2]>,
    ended: usize,
    flushed: bool,
    error: Option<Error>,
}

/// The host address of a mapped range. It is valid from the end of the map command until the unmap.
#[derive(Debug)]
pub struct Mapped(Span<'static>);

impl Mapped {
    pub fn span(&self) -> Span<'_> {
        self.0
    }
}

/// Calls a `clEnqueue…` function with an empty wait list, and keeps its event.
macro_rules! enqueue {
    ($commands:expr, $name:ident($($arg:expr),* $(,)?)) => {
        $commands.record(stringify!($name), |queue, event| {
            cl!(queue.info(), $name(queue.raw(), $($arg,)* 0, null(), event))
        })
    };
}

impl<'a> Commands<'a> {
    pub fn new(queue: &'a Queue) -> Self {
        Self { queue, events: SmallVec::new(), ended: 0, flushed: false, error: None }
    }

    pub(super) fn record(
        &mut self,
        call: &'static str,
        enqueue: impl FnOnce(&Queue, *mut Raw) -> Result<()>,
    ) -> Result<()> {
        self.queue.follow([])?;
        let mut event = null_mut();
        let outcome = enqueue(self.queue, &raw mut event);
        // A blocking call whose command failed may still give the event, which knows why.
        if outcome.is_ok() || command_failed(&outcome) && !event.is_null() {
            // SAFETY: an enqueued command hands us one reference to its event.
            let event = Event(unsafe { Handle::own(event, Kind::Event, self.queue.info()) });
            self.events.push((event, call));
            self.flushed = false;
        }
        outcome.inspect_err(|_| self.queue.mark_failed())
    }

    /// As `record`, for a command whose failure the next command's event will show.
    pub(super) fn leave_unrecorded(
        &mut self,
        enqueue: impl FnOnce(&Queue, *mut Raw) -> Result<()>,
    ) -> Result<()> {
        self.queue.follow([])?;
        enqueue(self.queue, null_mut()).inspect_err(|_| self.queue.mark_failed())
    }

    pub fn queue(&self) -> &'a Queue {
        self.queue
    }

    /// The event that ends when all the commands have.
    pub fn last_event(&self) -> Option<&Event> {
        self.events.last().map(|(event, _)| event)
    }

    /// A read into `host` or, if `direction` is `Write`, a write from it.
    pub fn copy_host(
        &mut self,
        mem: &Mem,
        at: usize,
        host: Span<'a>,
        direction: Direction,
    ) -> Result<()> {
        self.read_or_write(mem, at, host, direction, 0)
    }

    fn read_or_write(
        &mut self,
        mem: &Mem,
        at: usize,
        host: Span<'a>,
        direction: Direction,
        blocking: u32,
    ) -> Result<()> {
        let (mem, start, len) = (mem.checked(at, host.len()), host.start().cast(), host.len());
        match direction {
            Direction::Write => enqueue!(self, clEnqueueWriteBuffer(mem, blocking, at, len, start)),
            Direction::Read => enqueue!(self, clEnqueueReadBuffer(mem, blocking, at, len, start)),
        }
    }

    /// As `copy_host`, by a blocking call. NVIDIA ends a read into pageable memory 7 µs sooner that way.
    pub fn copy_host_blocking(
        mut self,
        mem: &Mem,
        at: usize,
        host: Span<'a>,
        direction: Direction,
    ) -> Result<()> {
        let enqueued = self.read_or_write(mem, at, host, direction, 1);
        if enqueued.is_err() {
            // The call may have failed in its wait, with the command still under way.
            let _ = self.queue.finish();
        }
        // A write may return before the device has the last bytes. Polling sees a long one end sooner.
        while host.len() > MAX_WAITED && !self.advance(false) {
            std::thread::yield_now();
        }
        self.wait_unflushed().and(enqueued)
    }

    pub fn copy(&mut self, src: (&Mem, usize), dst: (&Mem, usize), len: usize) -> Result<()> {
        let (from, to) = (src.0.checked(src.1, len), dst.0.checked(dst.1, len));
        enqueue!(self, clEnqueueCopyBuffer(from, to, src.1, dst.1, len))
    }

    pub fn upload(&mut self, mem: &Mem, from: &'a [u8]) -> Result<()> {
        // SAFETY: the bytes are borrowed for `'a`, and only read.
        self.copy_host(
            mem,
            0,
            unsafe { Span::new(from.as_ptr().cast_mut(), from.len()) },
            Direction::Write,
        )
    }

    /// Between a rectangle and its packed bytes on the host: into the rectangle if `direction` is `Write`.
    pub fn copy_rect_host(
        &mut self,
        mem: &Mem,
        rect: Rect,
        host: Span<'a>,
        direction: Direction,
    ) -> Result<()> {
        assert_eq!(rect.bytes(), host.len());
        if let Some(pixels) = &mem.pixels {
            return self.copy_host(pixels, rect.offset, host, direction);
        }
        if let Some(image) = &mem.image {
            let ((origin, region), start) = (image.pixels_of(rect), host.start().cast());
            let (mem, at, size) = (mem.raw(), origin.as_ptr(), region.as_ptr());
            return match direction {
                Direction::Write => {
                    enqueue!(self, clEnqueueWriteImage(mem, 0, at, size, 0, 0, start))
                }
                Direction::Read => {
                    enqueue!(self, clEnqueueReadImage(mem, 0, at, size, 0, 0, start))
                }
            };
        }
        let (mem, origin, [row, slice]) = mem.checked_rect(rect);
        let (at, zero, size, host) =
            (origin.as_ptr(), ORIGIN.as_ptr(), rect.size.as_ptr(), host.start());
        match direction {
            Direction::Write => enqueue!(
                self,
                clEnqueueWriteBufferRect(mem, 0, at, zero, size, row, slice, 0, 0, host.cast())
            ),
            Direction::Read => enqueue!(
                self,
                clEnqueueReadBufferRect(mem, 0, at, zero, size, row, slice, 0, 0, host.cast())
            ),
        }
    }

    /// As `copy_rect_host`, with the packed bytes at the start of another buffer. An image's copy must
    /// have them there, since ROCm rounds the buffer's offset down to a multiple of 2 or 4.
    pub fn pack_rect(
        &mut self,
        mem: &Mem,
        rect: Rect,
        packed: &Mem,
        direction: Direction,
    ) -> Result<()> {
        if let Some(pixels) = mem.pixels.as_deref() {
            let [src, dst] = direction.source_first((pixels, rect.offset), (packed, 0));
            return self.copy(src, dst, rect.bytes());
        }
        let packed = packed.checked(0, rect.bytes());
        if let Some(image) = &mem.image {
            let (origin, region) = image.pixels_of(rect);
            let (mem, at, size) = (mem.raw(), origin.as_ptr(), region.as_ptr());
            return match direction {
                Direction::Write => {
                    enqueue!(self, clEnqueueCopyBufferToImage(packed, mem, 0, at, size))
                }
                Direction::Read => {
                    enqueue!(self, clEnqueueCopyImageToBuffer(mem, packed, at, size, 0))
                }
            };
        }
        let (mem, origin, [row, slice]) = mem.checked_rect(rect);
        let (at, zero, size) = (origin.as_ptr(), ORIGIN.as_ptr(), rect.size.as_ptr());
        match direction {
            Direction::Write => enqueue!(
                self,
                clEnqueueCopyBufferRect(packed, mem, zero, at, size, 0, 0, row, slice)
            ),
            Direction::Read => enqueue!(
                self,
                clEnqueueCopyBufferRect(mem, packed, at, zero, size, row, slice, 0, 0)
            ),
        }
    }

    pub fn zero(&mut self, mem: &Mem, offset: usize, len: usize) -> Result<()> {
        static ZERO: [u8; 16] = [0; 16];
        let mem = mem.checked(offset, len);
        let width = if (offset | len).is_multiple_of(ZERO.len()) { ZERO.len() } else { 1 };
        enqueue!(self, clEnqueueFillBuffer(mem, ZERO.as_ptr().cast(), width, offset, len))
    }

    /// Without `read`, the range's old bytes are not fetched, and all must be written.
    pub fn map(
        &mut self,
        mem: &Mem,
        offset: usize,
        len: usize,
        read: bool,
        write: bool,
    ) -> Result<Mapped> {
        let flags = match (read, write) {
            (true, true) => CL_MAP_READ | CL_MAP_WRITE,
            (true, false) => CL_MAP_READ,
            (false, _) => CL_MAP_WRITE_INVALIDATE_REGION,
        };
        let (mem, mut start) = (mem.checked(offset, len), null_mut());
        self.record("clEnqueueMapBuffer", |queue, event| {
            start = cl_create!(
                queue.info(),
                clEnqueueMapBuffer(queue.raw(), mem, 0, flags, offset, len, 0, null(), event)
            )?;
            Ok(())
        })?;
        // SAFETY: the driver keeps the range there until it is unmapped, and `Mapped` lends the
        // span only for as long as its owner, who unmaps it, keeps it.
        Ok(Mapped(unsafe { Span::new(start.cast(), len) }))
    }

    pub fn unmap(&mut self, mem: &Mem, mapped: &Mapped) -> Result<()> {
        enqueue!(self, clEnqueueUnmapMemObject(mem.raw(), mapped.0.start().cast()))
    }

    /// A command that ends when all earlier work of the queue has.
    pub fn marker(&mut self) -> Result<()> {
        enqueue!(self, clEnqueueMarkerWithWaitList())
    }

    /// As `marker`, by whichever call is quicker.
    pub fn mark(&mut self) -> Result<()> {
        match self.queue.info().quirks.markers_are_slow {
            true => enqueue!(self, clEnqueueBarrierWithWaitList()),
            false => self.marker(),
        }
    }

    /// Hands the commands to the device. A failure shows when they are polled.
    pub fn flush(&mut self) {
        if self.ended < self.events.len() && !std::mem::replace(&mut self.flushed, true) {
            self.note(cl!(self.queue.info(), clFlush(self.queue.raw())));
        }
    }

    /// Blocks until every command has ended.
    pub fn wait(mut self) -> Result<()> {
        self.finish()
    }

    /// As `wait`, with no flush first, since waiting for a queue's events flushes it.
    pub fn wait_unflushed(mut self) -> Result<()> {
        self.flushed = true;
        self.finish()
    }

    /// Whether the driver says that every command has succeeded. That is quicker than a wait if the driver
    /// has already seen a later command end, but does not show the host what they wrote.
    pub fn are_known_to_have_succeeded(&mut self) -> bool {
        let has_succeeded = |(event, _): &(Event, _)| matches!(event.status(), Ok(CL_COMPLETE));
        let have_succeeded = self.error.is_none()
            && self.queue.info().quirks.status_shows_failure
            && self.events[self.ended..].iter().rev().all(has_succeeded);
        if have_succeeded {
            self.ended = self.events.len();
        }
        have_succeeded
    }

    /// As `wait`, for a caller that keeps the commands.
    pub fn finish(&mut self) -> Result<()> {
        self.advance(true);
        self.error.take().map_or(Ok(()), Err)
    }

    /// Whether every command has ended. After a failed flush or query polling might never see
    /// that, so from the first error on it blocks.
    fn advance(&mut self, block: bool) -> bool {
        self.flush();
        let Some((last, _)) = self.events[self.ended..].last() else { return true };
        if !block && self.error.is_none() {
            // The commands end in order, and each question to the driver costs time.
            match last.status() {
                Ok(running) if running > CL_COMPLETE => return false,
                status => self.note(status.map(drop)),
            }
        }
        // Polling is no memory barrier, and only a wait reports failure on every driver.
        let unended = std::mem::replace(&mut self.ended, self.events.len())..self.events.len();
        let waited = Event::wait_all(self.events[unended.clone()].iter().map(|(event, _)| event));
        if waited.is_err() {
            let causes: Vec<_> = unended.map(|index| self.outcome_of(index)).collect();
            causes.into_iter().chain([waited]).for_each(|cause| self.note(cause));
        }
        true
    }

    /// Waits for one command, and says why it has failed.
    fn outcome_of(&self, index: usize) -> Result<()> {
        let (event, call) = &self.events[index];
        match event.wait() {
            waited if command_failed(&waited) => {
                let unexplained = || failure(self.queue.info(), call, COMMAND_FAILED);
                Err(event.own_failure(call).unwrap_or_else(unexplained))
            }
            waited => waited.inspect_err(|_| drop(self.queue.finish())),
        }
    }

    fn note(&mut self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.queue.mark_failed();
            self.error.get_or_insert(error);
        }
    }
}

impl Pending for Commands<'_> {
    fn poll(&mut self) -> Option<Result<()>> {
        self.advance(false).then(|| self.error.take().map_or(Ok(()), Err))
    }

    fn device(&self) -> &'static DeviceInfo {
        self.queue.info()
    }

    fn step(&self) -> (u64, Step) {
        let step = |call: &str| match call.trim_start_matches("clEnqueue").get(..3) {
            Some("Rea") => Step::Read,
            Some("Wri") => Step::Write,
            Some("Cop" | "Fil") => Step::Copy,
            Some("Map" | "Unm") => Step::Map,
            _ => Step::Kernel,
        };
        (
            self.queue.context_id,
            self.events.iter().map(|event| step(event.1)).min().unwrap_or(Step::Copy),
        )
    }
}

impl Drop for Commands<'_> {
    fn drop(&mut self) {
        self.advance(true);
    }
}
