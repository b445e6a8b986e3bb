//! Blocking copies between a region and the caller's own memory.

#![allow(unsafe_code)]

use std::ptr;

use smallvec::smallvec;

use bytemuck::Pod;

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::process;
use crate::core::Core;
use crate::core::moves::Move;
use crate::driver::opencl::{Commands, QueueRole};
use crate::driver::span::Span;
use crate::memory::access::{Access, Accesses};
use crate::memory::allocation::Allocation;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::choice::is_short;
use crate::planner::footprint::Footprint;
use crate::schedule::Report;

/// How the caller has named its host memory.
#[derive(Clone, Copy, PartialEq)]
pub enum Named {
    /// By a Rust borrow, which no other work can conflict with.
    BySlice,
    ByPointer,
}

impl Core {
    /// Copies `data` to a region of the same length.
    pub fn upload<T: Pod>(&self, data: &[T], to: &Region) -> Result<Report> {
        // SAFETY: the span is only read, and only during the call.
        let host = unsafe { Span::new(data.as_ptr().cast_mut().cast(), size_of_val(data)) };
        self.copy_host(to, host, Named::BySlice, Direction::Write)
    }

    /// Copies a region to `data`, which has the same length.
    pub fn download<T: Pod>(&self, from: &Region, data: &mut [T]) -> Result<Report> {
        // SAFETY: the borrow is exclusive, and the span is used only during the call.
        let host = unsafe { Span::new(data.as_mut_ptr().cast(), size_of_val(data)) };
        self.copy_host(from, host, Named::BySlice, Direction::Read)
    }

    /// Reads the region into `host`, or writes it from there.
    pub fn copy_host(
        &self,
        region: &Region,
        host: Span<'_>,
        named: Named,
        direction: Direction,
    ) -> Result<Report> {
        if let Some(outcome) = self.copy_inline(region, host, named, direction) {
            return outcome;
        }
        let (start, len) = (host.start(), host.len());
        let host = match named {
            // SAFETY: the transfer has ended when `copy_and_wait` returns.
            Named::BySlice => unsafe { Region::borrowed(ptr::slice_from_raw_parts(start, len)) },
            Named::ByPointer => {
                Region { storage: Storage::address_space(), offset: start.expose_provenance(), len }
            }
        };
        let [src, dst] = direction.source_first(region, &host);
        self.copy_and_wait(operation(direction), Move::linear(src, dst))
    }

    /// Makes a short copy as one blocking command, because a job's bookkeeping would add a third to
    /// its time. It cannot time out. `None` means that the copy needs a job after all.
    fn copy_inline(
        &self,
        region: &Region,
        host: Span<'_>,
        named: Named,
        direction: Direction,
    ) -> Option<Result<Report>> {
        let OpenClMemory { mem, context, app_queue, .. } = region.storage.opencl()?;
        let suits =
            region.len > 0 && is_short(region.len, direction) && mem.is_open_to_host(direction);
        // Blocking inside a driver that takes one thread at a time would hold up other work.
        if !suits || context.info().quirks.single_threaded || process::is_forked() {
            return None;
        }
        if let Some(Err(error)) = app_queue.as_ref().map(|queue| queue.drain()) {
            return Some(Err(error));
        }
        // Another engine may have adopted the same buffer.
        let buffer_lock = BufferLock::request([region.storage.lock_request(LockMode::Exclusive)]);
        if !matches!(buffer_lock.is_granted(), Ok(true)) {
            return None;
        }
        let mut accesses: Accesses = smallvec![region.access(direction)];
        if named == Named::ByPointer {
            let bytes = Footprint::Range(host.start().addr()..host.start().addr() + host.len());
            accesses.push(Access::new(&Allocation::app_host_memory(), bytes, direction.opposite()));
        }
        let role = if direction.is_write() { QueueRole::Write } else { QueueRole::Read };
        let copy = || {
            let queue = context.queue(role)?;
            Commands::new(&queue).copy_host_blocking(mem, region.offset, host, direction)
        };
        self.scheduler
            .inline(&accesses, || copy().map_err(|error| error.during(operation(direction))))
    }
}

fn operation(direction: Direction) -> &'static str {
    match direction {
        Direction::Read => "download",
        Direction::Write => "upload",
    }
}
