//! One piece of submitted work: what it touches, where it stands, and how it ended.

use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use crate::error::Result;
use crate::plan::order::Ticket;
use crate::plan::route::Route;
use crate::route::Task;
use crate::storage::Access;
use crate::sync::{contain, lock};
use crate::trace::Whole;

/// What a finished transfer did.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Report {
    /// The route that it took.
    pub route: Route,
    /// The bytes that it moved.
    pub bytes: usize,
    /// Wall time from submission to the end.
    pub elapsed: Duration,
    /// The part of `elapsed` before it could begin, spent behind other work.
    pub queued: Duration,
}

pub type Work = Pin<Box<dyn Future<Output = Result<()>> + Send>>;

/// Jobs of one class take turns at a bounded number of running places. That keeps polling cheap,
/// and lets no class hold up another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Class {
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

impl Class {
    /// Lengths in one class differ by less than sixteen times, or are all under a MiB.
    pub fn copy(from: u64, to: u64, bytes: usize) -> Self {
        Self::Copy { from, to, size: (bytes >> 20).checked_ilog2().map_or(0, |log| 1 + log / 4) }
    }

    pub fn places(self) -> usize {
        match self {
            Self::Copy { .. } => 8,
            Self::Kernel(_) => 16,
            Self::Fence | Self::Held => usize::MAX,
        }
    }
}

#[derive(Clone)]
pub struct Spec {
    /// For errors: "copy", "upload" and so on.
    pub operation: &'static str,
    pub route: Route,
    pub bytes: usize,
    pub class: Class,
    pub accesses: SmallVec<[Access; 2]>,
}

pub struct Job {
    pub spec: Spec,
    pub task: Arc<Task>,
    pub(super) ticket: Ticket,
    pub(super) submitted: Instant,
    /// Whoever holds this lock is the one thread that drives the job.
    pub(super) body: Mutex<Body>,
    /// Threads that wait for the job and drive it themselves.
    pub(super) attendants: AtomicUsize,
    admitted: AtomicBool,
    /// Set under the lock of `notice`, so that nobody goes to sleep just after it.
    outcome: OnceLock<Result<Report>>,
    notice: Mutex<Notice>,
    changed: Condvar,
}

pub struct Body {
    /// `None` once the work has ended, or was cancelled before it began.
    pub work: Option<Work>,
    pub began: Option<Instant>,
    pub last_step: Instant,
    /// Set by a cancel that came before the beginning: whether the destination counts as damaged.
    pub withdrawn: Option<bool>,
}

#[derive(Default)]
struct Notice {
    sleepers: usize,
    wakers: SmallVec<[Waker; 1]>,
}

impl Job {
    pub(super) fn new(spec: Spec, task: Arc<Task>, work: Option<Work>, ticket: Ticket) -> Self {
        let submitted = Instant::now();
        Self {
            spec,
            task,
            ticket,
            submitted,
            body: Mutex::new(Body { work, began: None, last_step: submitted, withdrawn: None }),
            attendants: AtomicUsize::new(0),
            admitted: AtomicBool::new(false),
            outcome: OnceLock::new(),
            notice: Mutex::default(),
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

    /// The outcome, or else a promise to wake `waker` when there is one.
    pub fn outcome_or_wake(&self, waker: &Waker) -> Option<Result<Report>> {
        let mut notice = lock(&self.notice);
        if !self.has_ended() && !notice.wakers.iter().any(|known| known.will_wake(waker)) {
            notice.wakers.push(waker.clone());
        }
        self.outcome()
    }

    pub(super) fn admit(&self) {
        self.admitted.store(true, Release);
        if self.spec.class == Class::Held && lock(&self.notice).sleepers > 0 {
            self.changed.notify_all();
        }
    }

    pub(super) fn publish(&self, outcome: Result<()>, began: Option<Instant>) {
        let (route, bytes, elapsed) = (self.route(), self.spec.bytes, self.submitted.elapsed());
        let began = self.task.late_start.get().copied().or(began);
        let queued = began.map_or(elapsed, |began| began - self.submitted);
        // A fence's copy is a job of its own.
        if let Some(trace) = self.task.means.trace.filter(|_| self.spec.class != Class::Fence) {
            let (id, operation, submitted) = (self.task.id, self.spec.operation, self.submitted);
            trace.transfer(Whole {
                id,
                operation,
                route,
                bytes,
                submitted,
                began,
                error: outcome.as_ref().err(),
            });
        }
        let notice = lock(&self.notice);
        self.outcome.get_or_init(|| outcome.map(|()| Report { route, bytes, elapsed, queued }));
        self.wake(notice);
    }

    /// Has all who wait for it look again.
    pub(super) fn rouse(&self) {
        self.wake(lock(&self.notice));
    }

    fn wake(&self, mut notice: MutexGuard<'_, Notice>) {
        let (wakers, sleepers) = (std::mem::take(&mut notice.wakers), notice.sleepers);
        drop(notice);
        if sleepers > 0 {
            self.changed.notify_all();
        }
        wakers.into_iter().for_each(|waker| contain(|| waker.wake()));
    }

    /// Sleeps for at most `time`, unless `enough` holds or comes to hold.
    pub(super) fn sleep(&self, time: Duration, enough: impl Fn() -> bool) {
        let mut notice = lock(&self.notice);
        notice.sleepers += 1;
        let woken = self.changed.wait_timeout_while(notice, time, |_| !enough());
        woken.unwrap_or_else(std::sync::PoisonError::into_inner).0.sleepers -= 1;
    }
}
