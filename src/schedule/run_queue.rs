//! Tracks which jobs wait and which may run, and records how each one ended.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::job::{Job, JobClass, JobSpec, Work};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::memory::access::Access;
use crate::planner::footprint::Footprint;
use crate::planner::order::{JobId, Order, Usage};
use crate::route::task::Task;

/// What an engine has done, from [`Engine::counters`](crate::Engine::counters).
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Counters {
    /// Work that has been submitted and has not ended.
    pub pending: usize,
    /// Work that has succeeded.
    pub completed: u64,
    /// Work that has failed, timed out or been cancelled.
    pub failed: u64,
    /// The bytes that successful transfers moved.
    pub bytes_moved: u64,
    /// The size of the staging pool.
    pub pool_bytes: usize,
    /// The part of the pool that transfers hold now.
    pub pool_bytes_in_use: usize,
}

/// This many idle classes are kept, since the next copy is likely to belong to one of them.
const KEPT_CLASSES: usize = 64;

#[derive(Default)]
pub struct RunQueue {
    order: Order,
    /// The jobs that wait for conflicting work.
    blocked: FxHashMap<JobId, Arc<Job>>,
    classes: FxHashMap<JobClass, ClassQueue>,
    /// The jobs that have been admitted and need polling.
    pub running: Vec<Arc<Job>>,
    pub counters: Counters,
}

#[derive(Default)]
struct ClassQueue {
    running: usize,
    waiting: VecDeque<Arc<Job>>,
}

impl RunQueue {
    pub fn add(&mut self, spec: JobSpec, task: Arc<Task>, work: Option<Work>) -> Arc<Job> {
        let (id, free) = self.order.add(spec.accesses.iter().map(Access::usage));
        let job = Arc::new(Job::new(spec, task, work, id));
        self.counters.pending += 1;
        if free {
            self.admit_or_queue(job.clone());
        } else {
            self.blocked.insert(id, job.clone());
        }
        job
    }

    /// All jobs that are waiting or running.
    pub fn jobs(&self) -> Vec<Arc<Job>> {
        let queued = self.classes.values().flat_map(|class_queue| &class_queue.waiting);
        self.blocked.values().chain(queued).chain(&self.running).cloned().collect()
    }

    fn admit_or_queue(&mut self, job: Arc<Job>) {
        let class_queue = self.classes.entry(job.spec.class).or_default();
        if class_queue.running == job.spec.class.max_running() {
            return class_queue.waiting.push_back(job);
        }
        class_queue.running += 1;
        job.admit();
        if job.spec.class != JobClass::Held {
            self.running.push(job);
        }
    }

    /// Whether a failure with `error` must make the job's destination unreadable. A cancel or a
    /// refusal that wrote nothing need not, unless later work is already counting on the new bytes.
    pub fn poisons(&self, job: &Job, error: &Error) -> bool {
        !matches!(error, Error::Cancelled | Error::RouteUnavailable { .. })
            || job.task.has_written()
            || self.order.is_awaited_as_writer(job.id)
    }

    /// Takes an admitted job out of the order, and says whether that let others run.
    pub fn retire(&mut self, job: &Job, outcome: &Result<()>, poisons: bool) -> bool {
        // A fence's copy is a job of its own.
        let counted = !matches!(job.spec.class, JobClass::Fence | JobClass::Held);
        self.record(&job.spec.accesses, outcome, poisons, counted.then_some(job.spec.bytes));

        self.running.retain(|running| running.id != job.id);
        let (before, crowded) = (self.running.len(), self.classes.len() > KEPT_CLASSES);

        if let Some(class_queue) = self.classes.get_mut(&job.spec.class) {
            class_queue.running -= 1;
            match class_queue.waiting.pop_front() {
                Some(next) => self.admit_or_queue(next),
                None if class_queue.running > 0 => {}
                None if crowded => self.classes.retain(|_, class_queue| class_queue.running > 0),
                None => class_queue.waiting.shrink_to_fit(),
            }
        }
        self.leave_order(job.id, &job.spec.accesses);
        self.running.len() > before
    }

    /// Whether work on these bytes would begin at once.
    pub fn is_clear(&mut self, access: &Access) -> bool {
        !self.order.conflicts_with(&access.usage())
            && !access.allocation.is_stuck()
            && access.check().is_ok()
    }

    /// Enters a copy that has no job in the order, if it can begin at once.
    pub fn add_inline(&mut self, accesses: &[Access]) -> Option<JobId> {
        if !accesses.iter().all(|access| self.is_clear(access)) {
            return None;
        }
        self.counters.pending += 1;
        Some(self.order.add(accesses.iter().map(Access::usage)).0)
    }

    /// Takes such a copy out of the order, and says whether that let other jobs run.
    pub fn retire_inline(&mut self, id: JobId, accesses: &[Access], outcome: &Result<()>) -> bool {
        let before = self.running.len();
        self.record(accesses, outcome, true, Some(accesses[0].bytes.bounds().len()));
        self.leave_order(id, accesses);
        self.running.len() > before
    }

    /// `bytes` is `None` for work that is not counted.
    fn record(
        &mut self,
        accesses: &[Access],
        outcome: &Result<()>,
        poisons: bool,
        bytes: Option<usize>,
    ) {
        match outcome {
            Ok(()) => accesses.iter().for_each(Access::clear_poison),
            Err(error) => {
                accesses.iter().filter(|_| poisons).for_each(|access| access.poison(error))
            }
        }
        match (outcome, bytes) {
            (_, None) => {}
            (Ok(()), Some(bytes)) => {
                self.counters.completed += 1;
                self.counters.bytes_moved += bytes as u64;
            }
            (Err(_), _) => self.counters.failed += 1,
        }
        self.counters.pending -= 1;
    }

    fn leave_order(&mut self, id: JobId, accesses: &[Access]) {
        for id in self.order.finish(id) {
            if let Some(freed) = self.blocked.remove(&id) {
                self.admit_or_queue(freed);
            }
        }
        self.forget_poison(accesses);
    }

    /// An app rewrites its memory without telling us, so failed bytes stay unreadable only for the
    /// work that is pending on them.
    fn forget_poison(&mut self, accesses: &[Access]) {
        for Access { allocation, bytes, .. } in accesses {
            if allocation.is_app_owned {
                allocation.forget_poison_near(bytes, |range| {
                    let bytes = Footprint::Range(range.clone());
                    let usage =
                        Usage { space: allocation.space, bytes, direction: Direction::Write };
                    self.order.conflicts_with(&usage)
                });
            }
        }
    }
}
