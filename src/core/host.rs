//! Blocking copies between a region and the caller's own memory.

#![allow(unsafe_code)]

use std::ptr;

use bytemuck::Pod;

use crate::base::error::Result;
use crate::base::process;
use crate::core::Core;
use crate::core::moves::Move;
use crate::driver::opencl::{Commands, QueueRole};
use crate::driver::span::Span;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::region::Region;
use crate::memory::reservation::refuse_reserved;
use crate::memory::storage::OnDevice;
use crate::planner::choice::is_short;
use crate::schedule::Report;

impl Core {
    /// Copies `data` to a region of the same length.
    pub fn upload<T: Pod>(&self, data: &[T], to: &Region) -> Result<Report> {
        // SAFETY: the span is only read, and only during the call.
        self.copy_host(
            to,
            unsafe { Span::new(data.as_ptr().cast_mut().cast(), size_of_val(data)) },
            true,
        )
    }

    /// Copies a region to `data`, which has the same length.
    pub fn download<T: Pod>(&self, from: &Region, data: &mut [T]) -> Result<Report> {
        // SAFETY: the borrow is exclusive, and the span is used only during the call.
        self.copy_host(
            from,
            unsafe { Span::new(data.as_mut_ptr().cast(), size_of_val(data)) },
            false,
        )
    }

    /// Copies the region to `host` or, if `to_region`, the other way.
    pub fn copy_host(&self, region: &Region, host: Span<'_>, to_region: bool) -> Result<Report> {
        // A conflict with a message is left for the job to report.
        if refuse_reserved(&[region.access(to_region)]).is_ok()
            && let Some(outcome) = self.copy_inline(region, host, to_region)
        {
            return outcome;
        }
        // SAFETY: the transfer has ended when `copy_and_wait` returns.
        let host = unsafe { Region::borrowed(ptr::slice_from_raw_parts(host.start(), host.len())) };
        let (operation, src, dst) =
            if to_region { ("upload", &host, region) } else { ("download", region, &host) };
        self.copy_and_wait(operation, Move::linear(src, dst))
    }

    /// Makes a short copy as one blocking command, because a job's bookkeeping would add a third to
    /// its time. It cannot time out. `None` means that the copy needs a job after all.
    pub fn copy_inline(
        &self,
        region: &Region,
        host: Span<'_>,
        to_region: bool,
    ) -> Option<Result<Report>> {
        let OnDevice { mem, context, app_queue, .. } = region.storage.on_device()?;
        let suits =
            region.len > 0 && is_short(region.len, to_region) && mem.is_open_to_host(to_region);
        // Blocking inside a driver that takes one thread at a time would hold up other work.
        if !suits || context.info().quirks.single_threaded || process::is_forked() {
            return None;
        }
        if let Some(Err(error)) = app_queue.as_ref().map(|queue| queue.drain()) {
            return Some(Err(error));
        }
        // Another engine may have adopted the same buffer.
        let buffer_lock = BufferLock::request([region.storage.lock_request(LockMode::Exclusive)]);
        buffer_lock.is_granted().ok().filter(|&granted| granted)?;
        let (role, operation) =
            if to_region { (QueueRole::Write, "upload") } else { (QueueRole::Read, "download") };
        let copy = || {
            Commands::new(&*context.queue(role)?).copy_host_blocking(
                mem,
                region.offset,
                host,
                to_region,
            )
        };
        self.scheduler
            .inline(region.access(to_region), || copy().map_err(|error| error.during(operation)))
    }
}
