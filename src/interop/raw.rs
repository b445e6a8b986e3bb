//! One call that replaces an app's read followed by a write.

use std::ffi::c_void;

use cl3::error_codes::CL_INVALID_EVENT_WAIT_LIST;

use super::{Queue, fence};
use crate::api::engine::Engine;
use crate::base::error::{About, DESTINATION, Error, Result, SOURCE};
use crate::base::exit::BarrierPermit;
use crate::base::units::add;
use crate::core::moves::Move;
use crate::core::plan::Plan;
use crate::driver::opencl::Event;
use crate::memory::region::Region;
use crate::schedule::transfer::Transfer;
use crate::schedule::{Caller, Launch, Report};

/// One end of a copy, in an app's own handles.
#[derive(Debug, Clone, Copy)]
pub struct RawEnd {
    /// The `cl_command_queue` in which the app works on the buffer.
    pub queue: *mut c_void,
    /// The `cl_mem`.
    pub mem: *mut c_void,
    /// Where the copy starts, in bytes.
    pub offset: usize,
}

/// What [`Engine::enqueue_copy_raw`] returns.
#[derive(Debug)]
#[non_exhaustive]
pub struct Enqueued {
    /// The only place where a failure shows.
    pub transfer: Transfer,
    event: Event,
}

impl Enqueued {
    /// A `cl_event` of the destination's context, which the caller must release. It completes
    /// when the copy has ended, and does so normally even if that failed.
    pub fn into_event(self) -> *mut c_void {
        self.event.into_raw()
    }
}

impl RawEnd {
    /// # Safety
    /// As for [`Engine::copy_raw`]. The queue is only borrowed, for the length of that call.
    pub(crate) unsafe fn adopt(
        self,
        engine: &Engine,
        size: usize,
        end: &str,
    ) -> Result<(Queue, Region)> {
        // SAFETY: the caller's promise.
        let adopt = || unsafe {
            let queue = Queue::wrap(engine, self.queue, false)?;
            if size == 0 && self.mem.is_null() {
                return Ok((queue, Region::empty()));
            }
            let buffer = queue.device().adopt_buffer::<u8>(self.mem)?;
            Ok((queue, buffer.slice(self.offset..add(self.offset, size)?)?.extent.region))
        };
        adopt().about(end).in_bytes()
    }
}

impl Engine {
    /// Copies `size` bytes between an app's own buffers, of any contexts, as if the copy stood in
    /// both queues. It starts after the work that is in either, and returns when the bytes have
    /// arrived. `examples/existing_app.rs` shows a whole program.
    ///
    /// ```
    /// use clferry::RawEnd;
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (x, y) = (a.upload(&[1u8, 2, 3])?, b.alloc::<u8>(2)?);
    /// # let queue = |on: &clferry::Device| unsafe { cl_sys::clCreateCommandQueue(on.raw_context(), on.raw_device(), 0, &mut 0) };
    /// # let (src_queue, dst_queue, src_mem, dst_mem) = (queue(&a), queue(&b), x.raw(), y.raw());
    /// let src = RawEnd { queue: src_queue, mem: src_mem, offset: 1 };
    /// let dst = RawEnd { queue: dst_queue, mem: dst_mem, offset: 0 };
    /// // SAFETY: the handles are live, and no other queue uses the buffers.
    /// unsafe { engine.copy_raw(src, dst, 2) }?;
    /// # assert_eq!(y.to_vec()?, [2, 3]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::BadHandle`], [`Error::OutOfBounds`], [`Error::Overflow`] or [`Error::Overlap`] where
    /// `clEnqueueCopyBuffer` would refuse; nothing is then written. Size 0 succeeds.
    ///
    /// # Safety
    /// - Each handle is null, or live and of its type.
    /// - Work in the app's other queues leaves both ranges alone meanwhile.
    pub unsafe fn copy_raw(&self, src: RawEnd, dst: RawEnd, size: usize) -> Result<Report> {
        // SAFETY: the caller's promise.
        let (plan, queues) = unsafe { self.prepare_raw(src, dst, size) }?;
        self.0.run_between(plan, queues.each_ref().map(|queue| &*queue.queue), || Ok(()))
    }

    /// As [`copy_raw`](Self::copy_raw), but it returns at once and holds later work in both queues
    /// behind the copy. That starts after the `cl_event`s of `wait_list` too, of any contexts.
    ///
    /// Copies in the same queues run one after another, so use an [`Exchange`](crate::Exchange) for
    /// several at a step. A copy of up to 1 MiB between idle queues is made before the call returns,
    /// unless that takes over half a millisecond.
    ///
    /// The app may release its handles right after the call. On drivers other than NVIDIA's and
    /// PoCL, where holding a queue is untested, the call blocks until the copy has ended. With 16
    /// copies pending in an NVIDIA queue it waits for one to end, unless none has for a second.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (x, y) = (a.upload(&[1u8, 2])?, b.alloc::<u8>(2)?);
    /// # let queue = |on: &clferry::Device| unsafe { cl_sys::clCreateCommandQueue(on.raw_context(), on.raw_device(), 0, &mut 0) };
    /// # let src = clferry::RawEnd { queue: queue(&a), mem: x.raw(), offset: 0 };
    /// # let dst = clferry::RawEnd { queue: queue(&b), mem: y.raw(), offset: 0 };
    /// // SAFETY: the handles are live, and no other queue uses the buffers.
    /// let enqueued = unsafe { engine.enqueue_copy_raw(src, dst, 2, &[]) }?;
    /// let (transfer, event) = (enqueued.transfer.clone(), enqueued.into_event());
    /// // Enqueue kernels behind it, or behind `event`, and only then ask how it went.
    /// transfer.wait()?;
    /// // SAFETY: the event is ours.
    /// unsafe { cl_sys::clReleaseEvent(event) };
    /// # assert_eq!(y.to_vec()?, [1, 2]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Safety
    /// As for [`copy_raw`](Self::copy_raw), until the copy has ended.
    pub unsafe fn enqueue_copy_raw(
        &self,
        src: RawEnd,
        dst: RawEnd,
        size: usize,
        wait_list: &[*mut c_void],
    ) -> Result<Enqueued> {
        // SAFETY: the caller's promise.
        unsafe { self.enqueue_reporting(src, dst, size, wait_list, |_| ()) }
    }

    /// # Safety
    /// As for [`Self::enqueue_copy_raw`].
    pub(crate) unsafe fn enqueue_reporting(
        &self,
        src: RawEnd,
        dst: RawEnd,
        size: usize,
        wait_list: &[*mut c_void],
        on_failure: impl FnOnce(&Error) + Send + 'static,
    ) -> Result<Enqueued> {
        // SAFETY: the caller's promise.
        let (plan, queues) = unsafe { self.prepare_raw(src, dst, size) }?;
        // SAFETY: the caller's promise.
        let adopt = |&event| unsafe { Event::adopt(event) };
        let awaited: Vec<_> = wait_list.iter().map(adopt).collect::<Result<_>>().map_err(|_| {
            Error::bad_handle(CL_INVALID_EVENT_WAIT_LIST, "an event of the wait list is not valid")
        })?;
        // In a context of several devices, an exchange has to write through the queue that a barrier would hold.
        let may_hold = |queue: &Queue| {
            queue.device().info().quirks.barriers_tested
                && !self.0.scheduler.requires_queue(queue.queue.id)
        };
        if queues.iter().all(may_hold)
            && let Some(permit) = BarrierPermit::try_new()
        {
            // SAFETY: the caller's promise.
            let kept = unsafe { vec![self.adopt_queue(src.queue)?, self.adopt_queue(dst.queue)?] };
            let (transfer, event) =
                fence::enqueue(&self.0, permit, plan, awaited, kept, on_failure)?;
            return Ok(Enqueued { transfer, event });
        }
        for event in &awaited {
            event.wait().or_else(|error| event.is_complete().and(Err(error)))?;
        }
        queues.iter().try_for_each(Queue::finish)?;
        let transfer =
            self.0.submit(plan, Launch { caller: Caller::Waits, ..Launch::default() })?;
        let _ = transfer.wait().inspect_err(on_failure);
        Ok(Enqueued { transfer, event: queues[1].queue.marker()? })
    }

    /// # Safety
    /// As for [`Self::copy_raw`].
    pub(crate) unsafe fn prepare_raw(
        &self,
        src: RawEnd,
        dst: RawEnd,
        size: usize,
    ) -> Result<(Plan, [Queue; 2])> {
        // SAFETY: the caller's promise.
        let ((from, src), (to, dst)) =
            unsafe { (src.adopt(self, size, SOURCE)?, dst.adopt(self, size, DESTINATION)?) };
        Ok((self.0.prepare_one("copy", Move::linear(&src, &dst), self.0.forced)?, [from, to]))
    }
}
