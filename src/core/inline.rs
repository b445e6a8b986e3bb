//! Blocking copies that the caller's thread makes by one or two commands, with no job. A job's bookkeeping
//! would add a third to their time. They cannot time out.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::process;
use crate::base::units::KIB;
use crate::core::Core;
use crate::core::moves::Move;
use crate::core::plan::Plan;
use crate::driver::opencl::{Commands, Queue, QueueRole};
use crate::driver::span::Span;
use crate::memory::access::{Access, Accesses};
use crate::memory::allocation::Allocation;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::pool::Account;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::footprint::Footprint;
use crate::planner::route::Route;
use crate::schedule::Report;

/// The longest copy between two devices that is made inline.
const MAX_STAGED: usize = 512 * KIB;

/// The buffer, if the host may wait for a read or write of it inside its driver. Blocking inside a driver
/// that takes one thread at a time would hold up other work.
fn open_buffer(storage: &Storage, direction: Direction) -> Option<&OpenClMemory> {
    storage.opencl().filter(|OpenClMemory { mem, context, .. }| {
        mem.is_open_to_host(direction) && !context.info().quirks.single_threaded
    })
}

/// Another engine may have adopted the same buffer.
fn try_lock(storage: &Storage) -> Option<BufferLock<'_>> {
    Some(BufferLock::request([storage.lock_request(LockMode::Exclusive)]))
        .filter(|lock| matches!(lock.is_granted(), Ok(true)))
}

impl Core {
    /// Reads the region into `host` or writes it from there. `ordered` has the addresses of `host` if other
    /// work may be using them. `None` means that the copy needs a job after all.
    pub fn copy_host_inline(
        &self,
        operation: &'static str,
        region: &Region,
        host: Span<'_>,
        ordered: Option<Range<usize>>,
        direction: Direction,
    ) -> Option<Result<Report>> {
        let OpenClMemory { mem, context, app_queue, .. } = open_buffer(&region.storage, direction)?;
        if region.len == 0 || process::is_forked() {
            return None;
        }
        if let Some(Err(error)) = app_queue.as_ref().map(|queue| queue.drain()) {
            return Some(Err(error));
        }
        let _lock = try_lock(&region.storage)?;
        let mut accesses: Accesses = smallvec![region.access(direction)];
        accesses.extend(ordered.map(|bytes| {
            Access::new(
                &Allocation::app_host_memory(),
                Footprint::Range(bytes),
                direction.opposite(),
            )
        }));
        let role = if direction.is_write() { QueueRole::Write } else { QueueRole::Read };
        let copy = || {
            let queue = context.queue(role)?;
            Commands::new(&queue).copy_host_blocking(mem, region.offset, host, direction)
        };
        self.scheduler
            .inline(Route::Direct, &accesses, None, || copy().map_err(|why| why.during(operation)))
    }

    /// Runs the plan of a blocking copy after the earlier work in the app's queues of its source and its
    /// destination. `check` is called once that work has ended, and may call the copy off.
    pub fn run_between(
        &self,
        plan: Plan,
        queues: [&Queue; 2],
        check: impl Fn() -> Result<()>,
    ) -> Result<Report> {
        if let Some(outcome) = self.stage_inline(&plan, queues, &check) {
            return outcome.inspect(|_| plan.probes.start());
        }
        queues.into_iter().try_for_each(Queue::drain)?;
        check()?;
        self.run(plan)?.wait()
    }

    /// The read goes into the app's queue before the copy has a place in the order, where other work could
    /// be left waiting for the app's. It is thrown away if any other work has been submitted meanwhile.
    fn stage_inline(
        &self,
        plan: &Plan,
        [src_queue, dst_queue]: [&Queue; 2],
        check: impl Fn() -> Result<()>,
    ) -> Option<Result<Report>> {
        // The slot is held for as long as the app's work takes, so it must be a small part of the pool.
        let max_len = MAX_STAGED.min(self.pool().max_slot_len() / 16);
        let is_short = |mv: &&Move| mv.is_linear() && (1..=max_len).contains(&mv.len());
        let mv @ Move { storages, rects } = plan.only_staged_move().filter(is_short)?;
        let src = open_buffer(&storages[0], Direction::Read)?;
        let dst = open_buffer(&storages[1], Direction::Write)?;
        if self.has_short_timeout || !src.context.concurrent_ranges {
            return None;
        }
        if let Err(error) = dst_queue.drain() {
            return Some(Err(error));
        }
        let (operation, accesses) = (plan.spec.operation, &plan.spec.accesses);
        let stamp = self.scheduler.stamp_if_clear(accesses)?;
        let targets: SmallVec<[_; 2]> =
            storages.iter().filter_map(|end| end.pin_target()).collect();
        let account = Account::default();
        let slot = self.pool().take(mv.len(), &targets, &account)?;

        let mut read = Commands::new(src_queue);
        let enqueued = read.copy_host(&src.mem, rects[0].offset, slot.span(), Direction::Read);
        let was_read = enqueued.and(read.wait_unflushed());
        if let Err(error) = check() {
            return Some(Err(error));
        }
        let _lock = try_lock(&storages[1])?;
        let write = || {
            let queue = dst.context.queue(QueueRole::Write)?;
            let mut commands = Commands::new(&queue);
            commands.copy_host(&dst.mem, rects[1].offset, slot.span(), Direction::Write)?;
            commands.wait_unflushed()
        };
        let copy = || was_read.and_then(|()| write()).map_err(|error| error.during(operation));
        self.scheduler.inline(Route::Staged, accesses, Some(stamp), copy)
    }
}
