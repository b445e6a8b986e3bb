//! Blocking copies between a region and the caller's own memory.

#![allow(unsafe_code)]

use std::ptr;
use std::time::Instant;

use bytemuck::Pod;

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::units::MIB;
use crate::core::Core;
use crate::core::moves::Move;
use crate::driver::span::Span;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::choice::is_short;
use crate::planner::contest::{Way, size_class};
use crate::schedule::Report;

/// Up to this length, pinned memory goes by one blocking command.
const MAX_PINNED_INLINE: usize = 2 * MIB;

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
        let by_driver = || {
            let addresses = host.start().addr()..host.start().addr() + host.len();
            let ordered = (named == Named::ByPointer).then_some(addresses);
            self.copy_host_inline(operation(direction), region, host, ordered, direction)
        };
        let by_job = || self.copy_host_by_job(region, host, named, direction);
        if is_short(region.len, direction) {
            return by_driver().unwrap_or_else(by_job);
        }
        let is_on_gpu =
            |buffer: &&Storage| buffer.opencl().is_some() && buffer.pin_target().is_some();
        let gpu = Some(&*region.storage).filter(is_on_gpu).filter(|_| !self.has_short_timeout);
        let Some((gpu, class)) = gpu.zip(size_class(region.len, direction)) else {
            return by_job();
        };
        let contest = self.tunings.contest(gpu, direction, class);
        let wanted = {
            let (contest, last_end) = &mut *lock(&contest);
            contest.next(last_end.map_or(0.0, |end| end.elapsed().as_secs_f64()))
        };
        let (way, report) = match (wanted == Way::Driver).then(by_driver).flatten() {
            Some(outcome) => (Way::Driver, outcome?),
            None => (Way::Threads, by_job()?),
        };
        let seconds = report.elapsed.saturating_sub(report.queued).as_secs_f64();
        let (contest, last_end) = &mut *lock(&contest);
        contest.record(way, region.len, seconds);
        *last_end = Some(Instant::now());
        Ok(report)
    }

    /// As `copy_host`, for pinned memory that the app reads and writes itself.
    pub fn copy_pinned(
        &self,
        region: &Region,
        pinned: &Region,
        direction: Direction,
    ) -> Result<Report> {
        let host = pinned.storage.host().expect("it is host memory").block.span();
        let (host, addresses) = (host.part(pinned.offset, pinned.len), Some(pinned.in_space()));
        let is_quick =
            region.len <= MAX_PINNED_INLINE && pinned.storage.is_pinned_for(&region.storage);
        let inline =
            || self.copy_host_inline(operation(direction), region, host, addresses, direction);
        is_quick.then(inline).flatten().unwrap_or_else(|| {
            let [src, dst] = direction.source_first(region, pinned);
            self.copy_and_wait(operation(direction), Move::linear(src, dst))
        })
    }

    fn copy_host_by_job(
        &self,
        region: &Region,
        host: Span<'_>,
        named: Named,
        direction: Direction,
    ) -> Result<Report> {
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
}

fn operation(direction: Direction) -> &'static str {
    match direction {
        Direction::Read => "download",
        Direction::Write => "upload",
    }
}
