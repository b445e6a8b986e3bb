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
use crate::driver::opencl::{Commands, QueueRole};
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

/// Another engine may have adopted the same buffers.
fn try_lock<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> Option<BufferLock<'a>> {
    let requests = storages.into_iter().map(|storage| storage.lock_request(LockMode::Exclusive));
    Some(BufferLock::request(requests)).filter(|lock| matches!(lock.is_granted(), Ok(true)))
}

fn role(direction: Direction) -> QueueRole {
    if direction.is_write() { QueueRole::Write } else { QueueRole::Read }
}

impl Core {
    /// Reads the region into `host` or writes it from there. `ordered` has the addresses of `host` if other
    /// work may be using them. `None` means that the copy needs a job after all.
    pub(super) fn copy_host_inline(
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
        let _lock = try_lock([&*region.storage])?;
        let mut accesses: Accesses = smallvec![region.access(direction)];
        accesses.extend(ordered.map(|bytes| {
            Access::new(&Allocation::app_host_memory(), Footprint::Range(bytes), direction.opposite())
        }));
        let copy = || {
            let queue = context.queue(role(direction))?;
            Commands::new(&queue).copy_host_blocking(mem, region.offset, host, direction)
        };
        self.scheduler.inline(Route::Direct, &accesses, || copy().map_err(|why| why.during(operation)))
    }

    /// Runs the plan of a blocking call on an app's buffers, whose queues the caller has waited for.
    pub fn run_after_app(&self, plan: Plan) -> Result<Report> {
        match self.stage_inline(&plan) {
            Some(outcome) => outcome.inspect(|_| plan.probes.start()),
            None => self.run(plan)?.wait(),
        }
    }

    fn stage_inline(&self, plan: &Plan) -> Option<Result<Report>> {
        let max_len = MAX_STAGED.min(self.pool().max_slot_len());
        let is_short = |mv: &&Move| mv.is_linear() && (1..=max_len).contains(&mv.len());
        let mv @ Move { storages, rects } = plan.only_staged_move().filter(is_short)?;
        let buffers =
            [open_buffer(&storages[0], Direction::Read)?, open_buffer(&storages[1], Direction::Write)?];
        let targets: SmallVec<[_; 2]> = storages.iter().filter_map(|end| end.pin_target()).collect();
        let account = Account::default();
        let slot = self.pool().take(mv.len(), &targets, &account)?;
        let _lock = try_lock(storages.iter().map(|end| &**end))?;
        let copy_end = |direction: Direction| {
            let (buffer, offset) = (buffers[direction.index()], rects[direction.index()].offset);
            let queue = buffer.context.queue(role(direction))?;
            let mut commands = Commands::new(&queue);
            commands.copy_host(&buffer.mem, offset, slot.span(), direction)?;
            commands.wait_unflushed()
        };
        let copy = || Direction::BOTH.into_iter().try_for_each(copy_end);
        let (operation, accesses) = (plan.spec.operation, &plan.spec.accesses);
        self.scheduler.inline(Route::Staged, accesses, || copy().map_err(|why| why.during(operation)))
    }
}
