//! One piece of submitted work: what it touches, where it stands, and how it ended.

use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::base::error::Result;
use crate::base::sync::{catch_panic, lock};
use crate::base::timeout::Timeout;
use crate::memory::access::Access;
use crate::planner::order::JobId;
use crate::planner::route::Route;
use crate::route::task::Task;
use crate::trace::TransferSpan;

/// What a finished transfer did.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Report {
    /// The route that it took.
    pub route: Route,
    /// The bytes that it moved.
    pub bytes: usize,
    /// What its route carried for them, which is less than `bytes` if they were
    /// [compressed](crate::Compression).
    pub link_bytes: usize,
    /// Wall time from submission to the end.
    pub elapsed: Duration,
    /// The part of `elapsed` before it could begin, spent behind other work.
    pub queued: Duration,
}

pub type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Only a limited number of jobs of one class run at once. That keeps polling cheap, and no class
/// can hold up another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum JobClass {
    Copy {
        from: u64,
        to: u64,
        size: u32,
    },
    /// The caller's commands on one device. They may run for any time.
    Kernel(u64),
    /// Waits for an app's queues, then submits a copy. The submitter does not begin it.
    Fence,
    /// Not polled: the submitter does the work itself once it may begin.
    Held,
}

impl JobClass {
    /// Lengths in one class differ by less than sixteen times, or are all under a MiB.
    pub fn copy(from: u64, to: u64, bytes: usize) -> Self {
        Self::Copy { from, to, size: (bytes >> 20).checked_ilog2().map_or(0, |log| 1 + log / 4) }
    }

    pub fn max_running(self) -> usize {
        match self {
            Self::Copy { .. } => 8,
            Self::Kernel(_) => 16,
            Self::Fence | Self::Held => usize::MAX,
        }
    }
}

#[derive(Clone)]
pub struct JobSpec {
    /// For errors: "copy", "upload" and so on.
    pub operation: &'static str,
    pub route: Route,
    pub bytes: usize,
    pub class: JobClass,
    pub accesses: SmallVec<[Access; 2]>,
}

pub struct Job {
    pub spec: JobSpec,
    pub task: Arc<Task>,
    pub(super) id: JobId,
    pub(super) submitted: Instant,
    /// Whoever holds this lock is the one thread that drives the job.
    pub(super) body: Mutex<Body>,
    /// Threads that wait for the job and drive it themselves.
    pub(super) waiters: AtomicUsize,
    admitted: AtomicBool,
    /// Set under the lock of `sleepers`, so that nobody goes to sleep just after it.
    outcome: OnceLock<Result<Report>>,
    sleepers: Mutex<Sleepers>,
    changed: Condvar,
}

pub struct Body {
    /// `None` once the work has ended, or was cancelled before it began.
    pub work: Option<Work>,
    pub began: Option<Instant>,
    /// Runs while the work waits for a device that does not answer.
    pub stall: Option<Timeout>,
    /// Set by a cancel that came before the beginning: whether the destination counts as damaged.
    pub cancelled_early: Option<bool>,
}

#[derive(Default)]
struct Sleepers {
    count: usize,
    wakers: SmallVec<[Waker; 1]>,
}

impl Job {
    pub(super) fn new(spec: JobSpec, task: Arc<Task>, work: Option<Work>, id: JobId) -> Self {
        let submitted = Instant::now();
        Self {
            spec,
            task,
            id,
            submitted,
            body: Mutex::new(Body { work, began: None, stall: None, cancelled_early: None }),
            waiters: AtomicUsize::new(0),
            admitted: AtomicBool::new(false),
            outcome: OnceLock::new(),
            sleepers: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn route(&self) -> Route {
        self.task.route_in_place_of(self.spec.route)
    }

    /// Whether nothing earlier holds it back any more.
    pub fn is_admitted(&self) -> bool {
        self.admitted.load(Acquire)
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.outcome.get(), Some(Ok(_)))
    }

    pub fn outcome(&self) -> Option<Result<Report>> {
        self.outcome.get().cloned()
    }

    /// The outcome if there is one. Otherwise `waker` is kept, and is woken when the job ends.
    pub fn outcome_or_wake(&self, waker: &Waker) -> Option<Result<Report>> {
        let mut sleepers = lock(&self.sleepers);
        if !self.has_ended() && !sleepers.wakers.iter().any(|known| known.will_wake(waker)) {
            sleepers.wakers.push(waker.clone());
        }
        self.outcome()
    }

    pub(super) fn admit(&self) {
        self.admitted.store(true, Release);
        if self.spec.class == JobClass::Held && lock(&self.sleepers).count > 0 {
            self.changed.notify_all();
        }
    }

    pub(super) fn publish(&self, outcome: Result<()>, began: Option<Instant>) {
        let (route, bytes, elapsed) = (self.route(), self.spec.bytes, self.submitted.elapsed());
        let began = self.task.late_start.get().copied().or(began);
        let queued = began.map_or(elapsed, |began| began.saturating_duration_since(self.submitted));
        // A fence's copy is a job of its own.
        if let Some(trace) =
            self.task.resources.trace.filter(|_| self.spec.class != JobClass::Fence)
        {
            let (id, operation, submitted) = (self.task.id, self.spec.operation, self.submitted);
            trace.transfer(TransferSpan {
                id,
                operation,
                route,
                bytes,
                submitted,
                began,
                error: outcome.as_ref().err(),
            });
        }
        let sleepers = lock(&self.sleepers);
        let link_bytes = bytes.saturating_sub(self.task.saved_bytes());
        self.outcome
            .get_or_init(|| outcome.map(|()| Report { route, bytes, link_bytes, elapsed, queued }));
        self.wake(sleepers);
    }

    /// Wakes the threads and futures that wait for the job, so that they check it again.
    pub(super) fn wake_waiters(&self) {
        self.wake(lock(&self.sleepers));
    }

    fn wake(&self, mut sleepers: MutexGuard<'_, Sleepers>) {
        let (wakers, count) = (std::mem::take(&mut sleepers.wakers), sleepers.count);
        drop(sleepers);
        if count > 0 {
            self.changed.notify_all();
        }
        wakers.into_iter().for_each(|waker| catch_panic(|| waker.wake()));
    }

    /// Sleeps for at most `time`, unless `enough` holds or comes to hold.
    pub(super) fn sleep(&self, time: Duration, enough: impl Fn() -> bool) {
        let mut sleepers = lock(&self.sleepers);
        sleepers.count += 1;
        let woken = self.changed.wait_timeout_while(sleepers, time, |_| !enough());
        woken.unwrap_or_else(std::sync::PoisonError::into_inner).0.count -= 1;
    }
}
