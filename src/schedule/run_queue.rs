//! Tracks which jobs wait and which may run, and records how each one ended.

use std::collections::VecDeque;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;

use super::job::{Job, JobClass, JobSpec};
use super::rota::{Rota, Round};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::memory::access::Access;
use crate::planner::footprint::Footprint;
use crate::planner::order::{JobId, Order, Usage};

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
    /// The jobs that any thread may poll.
    ordinary: Pollable,
    /// The jobs that only the app's threads may poll.
    deferred: Pollable,
    /// The jobs that wait for a packet from another rank.
    parked: FxHashMap<JobId, Arc<Job>>,
    /// The jobs in the order that put their commands into the app's queues, or behind its streams.
    pub in_app_queues: FxHashMap<JobId, Arc<Job>>,
    /// How many jobs in the order hold the app's queues by barriers.
    pub holder_count: usize,
    /// The IDs of the app's queues that jobs in the order have to use, once for each such job.
    pub required_queues: Vec<u64>,
    /// The jobs of `in_app_queues` after they have left the order, until their commands have ended.
    pub tails: Vec<Arc<Job>>,
    /// Counts the times that a job has become pollable.
    admissions: u64,
    pub counters: Counters,
}

#[derive(Default)]
struct Pollable {
    /// These wait for the app's queues or streams. They take no room in their class, since the app's
    /// work may be waiting for another job of that class.
    awaiting_app: Rota,
    running: Rota,
}

#[derive(Default)]
struct ClassQueue {
    running: usize,
    waiting: VecDeque<Arc<Job>>,
}

/// The jobs that a thread may poll.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// For the background thread.
    Ordinary,
    /// The deferred jobs that may hold slots and locks.
    BegunDeferred,
    All,
}

impl RunQueue {
    pub fn add(&mut self, spec: JobSpec, make: impl FnOnce(JobSpec, JobId) -> Job) -> Arc<Job> {
        let usages = spec.accesses.iter().map(Access::usage);
        let (id, is_free) = match spec.class {
            JobClass::Remote => self.order.add_claimed(usages),
            _ => self.order.add(usages),
        };
        let job = Arc::new(make(spec, id));
        self.counters.pending += 1;
        self.holder_count += usize::from(job.holds_app_queues);
        self.required_queues.extend(&job.required_queues);
        if job.task.can_detach() {
            self.in_app_queues.insert(id, job.clone());
        }
        if is_free {
            self.unblock(job.clone());
        } else {
            self.blocked.insert(id, job.clone());
        }
        job
    }

    pub fn refuse_claimed(&mut self, accesses: &[Access]) -> Result<()> {
        const HOLDER: &str = "a message or an exchange with another rank; wait for that first";
        // A kernel that is ordered against its whole buffer is refused only for the bytes that it uses.
        let usages = accesses.iter().map(|access| Usage { bytes: access.used(), ..access.usage() });
        let Some(index) = self.order.find_claimed(usages) else { return Ok(()) };
        let bytes = accesses[index].allocation.offsets_of(&accesses[index].used().bounds());
        Err(Error::InUse { bytes, holder: HOLDER })
    }

    pub fn claim(&mut self, accesses: &[Access]) -> JobId {
        self.order.claim(accesses.iter().map(Access::usage))
    }

    pub fn release(&mut self, claim: JobId, accesses: &[Access]) {
        self.order.release(claim);
        self.forget_poison(accesses);
    }

    /// All jobs that have not been retired.
    pub fn jobs(&self) -> impl Iterator<Item = &Arc<Job>> {
        let queued = self.classes.values().flat_map(|class_queue| &class_queue.waiting);
        let pollable = [&self.ordinary, &self.deferred].into_iter();
        let pollable = pollable.flat_map(|jobs| jobs.awaiting_app.all().chain(jobs.running.all()));
        self.blocked.values().chain(queued).chain(pollable).chain(self.parked.values())
    }

    pub fn remote_jobs_on(&mut self, access: &Access) -> Vec<Arc<Job>> {
        if self.order.find_claimed(std::iter::once(access.usage())).is_none() {
            return Vec::new();
        }
        let conflicts =
            |job: &&Arc<Job>| job.spec.accesses.iter().any(|other| other.conflicts_with(access));
        self.jobs().filter(|job| job.is_remote()).filter(conflicts).cloned().collect()
    }

    pub fn has_deferred_jobs(&self) -> bool {
        !self.deferred.awaiting_app.is_empty() || !self.deferred.running.is_empty()
    }

    /// The jobs to poll next, among those that no thread waits for.
    pub fn round(&mut self, reach: Reach) -> Round {
        let mut round = Round::new();
        if reach != Reach::BegunDeferred {
            self.ordinary.running.add_round(&mut round);
            self.ordinary.awaiting_app.add_round(&mut round);
        }
        if reach != Reach::Ordinary {
            self.deferred.running.add_round(&mut round);
        }
        if reach == Reach::All {
            self.deferred.awaiting_app.add_round(&mut round);
        }
        round
    }

    fn pollable(&mut self, job: &Job) -> &mut Pollable {
        if job.is_deferred { &mut self.deferred } else { &mut self.ordinary }
    }

    fn unblock(&mut self, job: Arc<Job>) {
        if !job.awaits_app.load(SeqCst) {
            return self.admit_or_queue(job);
        }
        job.admit();
        self.admissions += 1;
        self.pollable(&job).awaiting_app.insert(job);
    }

    /// Moves a job on whose marks have passed.
    pub fn pass_marks(&mut self, job: &Job) {
        job.awaits_app.store(false, SeqCst);
        if let Some(job) = self.pollable(job).awaiting_app.remove(job.id) {
            self.admit_or_queue(job);
        }
    }

    fn admit_or_queue(&mut self, job: Arc<Job>) {
        let class_queue = self.classes.entry(job.spec.class).or_default();
        if class_queue.running == job.spec.class.max_running() {
            job.hold_back();
            return class_queue.waiting.push_back(job);
        }
        class_queue.running += 1;
        job.admit();
        if job.spec.class != JobClass::Held {
            self.admissions += 1;
            self.pollable(&job).running.insert(job);
        }
    }

    pub fn park(&mut self, id: JobId) {
        let job = self.ordinary.running.remove(id).or_else(|| self.deferred.running.remove(id));
        self.parked.extend(job.map(|job| (id, job)));
    }

    pub fn unpark(&mut self, id: JobId) {
        if let Some(job) = self.parked.remove(&id) {
            self.pollable(&job).running.insert(job);
        }
    }

    /// Whether a failure with `error` must make the job's destination unreadable. A job that was stopped
    /// before it wrote anything need not, unless later work is already counting on the new bytes.
    pub fn poisons(&self, job: &Job, error: &Error) -> bool {
        let was_stopped = matches!(error, Error::Cancelled | Error::RouteUnavailable { .. })
            || job.is_remote()
            || job.awaits_app.load(SeqCst);
        !was_stopped || job.task.has_written() || self.order.is_awaited_as_writer(job.id)
    }

    /// Takes an admitted job out of the order, and says whether that let others run.
    pub fn retire(&mut self, job: &Job, outcome: &Result<()>, poisons: bool) -> bool {
        let is_counted = job.spec.class != JobClass::Held;
        self.record(&job.spec.accesses, outcome, poisons, is_counted.then_some(job.spec.bytes));
        let before = self.admissions;
        self.holder_count -= usize::from(job.holds_app_queues);
        for queue in &job.required_queues {
            let position = self.required_queues.iter().position(|known| known == queue);
            self.required_queues.swap_remove(position.expect("the job has added it"));
        }
        if job.task.can_detach() {
            self.in_app_queues.remove(&job.id);
        }
        if job.awaits_app.load(SeqCst) {
            self.pollable(job).awaiting_app.remove(job.id);
        } else {
            if self.pollable(job).running.remove(job.id).is_none() {
                self.parked.remove(&job.id);
            }
            self.leave_class(job.spec.class);
        }
        self.leave_order(job.id, &job.spec.accesses);
        self.admissions > before
    }

    /// As `retire`, for a job whose tail remains.
    pub fn detach(&mut self, job: &Job, outcome: &Result<()>) -> bool {
        self.tails.extend(self.in_app_queues.get(&job.id).cloned());
        let poisons = outcome.as_ref().is_err_and(|error| self.poisons(job, error));
        self.retire(job, outcome, poisons)
    }

    /// A job whose queued writes have failed has been counted as a success, which is taken back.
    pub fn retire_tail(&mut self, job: &Job, outcome: &Result<()>) {
        self.tails.retain(|tail| tail.id != job.id);
        if let Err(error) = outcome
            && !job.has_ended()
        {
            job.spec.accesses.iter().for_each(|access| access.poison(error));
            self.forget_poison(&job.spec.accesses);
            self.counters.completed -= 1;
            self.counters.bytes_moved -= job.spec.bytes as u64;
            self.counters.failed += 1;
        }
    }

    fn leave_class(&mut self, class: JobClass) {
        let is_crowded = self.classes.len() > KEPT_CLASSES;
        let Some(class_queue) = self.classes.get_mut(&class) else { return };
        class_queue.running -= 1;
        match class_queue.waiting.pop_front() {
            Some(next) => self.admit_or_queue(next),
            None if class_queue.running > 0 => {}
            None if is_crowded => self.classes.retain(|_, class_queue| class_queue.running > 0),
            None => class_queue.waiting.shrink_to_fit(),
        }
    }

    /// Whether it has no job, no tail and no claim.
    pub fn is_empty(&self) -> bool {
        self.counters.pending == 0 && self.tails.is_empty() && !self.order.has_claims()
    }

    pub fn has_job_on(&mut self, access: &Access) -> bool {
        self.order.conflicts_with(&access.usage())
    }

    /// Whether work on these bytes would begin at once.
    pub fn is_clear(&mut self, access: &Access) -> bool {
        !self.has_job_on(access)
            && !self.tails.iter().any(|tail| tail.tail_conflicts_with(slice::from_ref(access)))
            && !access.allocation.is_stuck()
            && access.check().is_ok()
    }

    pub fn last_id(&self) -> JobId {
        self.order.last_id()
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
        let before = self.admissions;
        self.record(accesses, outcome, true, Some(accesses[0].bytes.bounds().len()));
        self.leave_order(id, accesses);
        self.admissions > before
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
                self.unblock(freed);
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
