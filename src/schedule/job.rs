//! One piece of submitted work: what it touches, where it stands, and how it ended.

use std::pin::Pin;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::parking::Parking;
use super::{Claim, Scheduler};
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::{catch_panic, lock};
use crate::base::timeout::Timeout;
use crate::driver::cuda::AppStream;
use crate::driver::mark::{Mark, Marks};
use crate::driver::opencl::Queue;
use crate::memory::access::Accesses;
use crate::planner::order::JobId;
use crate::planner::route::Route;
use crate::route::app_queues::AppQueues;
use crate::route::app_streams::AppStreams;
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
    /// It depends on another rank, which may be waiting for any job of this class.
    Remote,
    /// Its commands wait in the app's own queues or behind its streams, perhaps for any job of this class.
    InAppQueues,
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
            Self::Remote | Self::InAppQueues | Self::Held => usize::MAX,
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
    pub accesses: Accesses,
}

/// What the submitter does next.
#[derive(Clone, Copy, PartialEq, Default)]
#[doc(hidden)]
pub enum Caller {
    #[default]
    Returns,
    /// It waits straight away, so waking the background thread would only cost it a system call.
    Waits,
}

/// Runs when a job has ended in any way, even if it never began or has timed out, and before any
/// waiter hears of that. After a success it gets the time since the work began.
pub type Epilogue = Box<dyn FnOnce(Result<Duration, &Error>) + Send>;

/// What belongs to one run of some work.
#[derive(Default)]
pub struct Launch {
    pub caller: Caller,
    /// The app's work that comes first.
    pub marks: Marks,
    pub epilogue: Option<Epilogue>,
    /// A job of the class `Remote` has one.
    pub claim: Option<Arc<Claim>>,
    /// The job holds up the app's queues, so the process's exit cancels it.
    pub holds_app_queues: bool,
    /// The IDs of the app's queues in which the job has to make its writes, as some drivers demand.
    pub required_queues: SmallVec<[u64; 2]>,
    /// A job of the class `InAppQueues` has these in place of marks.
    pub app_queues: Option<AppQueues>,
    /// An exchange on CUDA memory alone has these in place of marks.
    pub app_streams: Option<AppStreams>,
}

impl Launch {
    /// Follows the work that the app has put in some streams and queues so far.
    /// A caller that waits anyway waits for the queues here, which is quicker than a marker.
    pub fn after(streams: &[AppStream], queues: &[Arc<Queue>], caller: Caller) -> Result<Self> {
        let mut marks = Marks::new();
        for stream in streams {
            marks.push(Mark::Stream(stream.mark()?));
        }
        for queue in queues {
            match caller {
                Caller::Returns => marks.push(Mark::of_queue(queue)?),
                Caller::Waits => queue.drain()?,
            }
        }
        Ok(Self { caller, marks, ..Self::default() })
    }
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
    /// Whether its marks have yet to pass.
    pub(super) awaits_app: AtomicBool,
    /// Its driver takes one thread at a time, so only the app's threads poll it.
    pub(super) is_deferred: bool,
    pub(super) holds_app_queues: bool,
    pub(super) required_queues: SmallVec<[u64; 2]>,
    /// Set for a job of the class `Remote`, with the waker that ends its parking.
    pub(super) parking: Option<(Arc<Parking>, Waker)>,
    /// When it left the order, if only its tail is left.
    pub(super) detached_at: OnceLock<Instant>,
    pub(super) has_tail_ended: AtomicBool,
    /// Set under the lock of `sleepers`, so that nobody goes to sleep just after it.
    outcome: OnceLock<Result<Report>>,
    sleepers: Mutex<Sleepers>,
    changed: Condvar,
}

pub struct Body {
    /// `None` once the work has ended, or was cancelled before it began.
    pub work: Option<Work>,
    pub marks: Marks,
    pub epilogue: Option<Epilogue>,
    /// The job's share of its claim, which keeps the claim if the caller has dropped its handle.
    pub claim: Option<Arc<Claim>>,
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
    pub(super) fn new(
        scheduler: &Arc<Scheduler>,
        id: JobId,
        spec: JobSpec,
        task: Arc<Task>,
        work: Option<Work>,
        launch: Launch,
    ) -> Self {
        let Launch { marks, epilogue, claim, holds_app_queues, required_queues, .. } = launch;
        let parking =
            (spec.class == JobClass::Remote).then(|| Parking::new(id, Arc::downgrade(scheduler)));
        Self {
            spec,
            task,
            id,
            submitted: Instant::now(),
            awaits_app: AtomicBool::new(!marks.is_empty()),
            is_deferred: marks.iter().any(Mark::is_deferred),
            holds_app_queues,
            required_queues,
            parking: parking.map(|parking| (parking.clone(), Waker::from(parking))),
            body: Mutex::new(Body {
                work,
                marks,
                epilogue,
                claim,
                began: None,
                stall: None,
                cancelled_early: None,
            }),
            waiters: AtomicUsize::new(0),
            admitted: AtomicBool::new(false),
            detached_at: OnceLock::new(),
            has_tail_ended: AtomicBool::new(false),
            outcome: OnceLock::new(),
            sleepers: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub fn route(&self) -> Route {
        self.task.route_in_place_of(self.spec.route)
    }

    pub fn is_remote(&self) -> bool {
        self.spec.class == JobClass::Remote
    }

    /// Whether a poll could move it on.
    pub fn is_admitted(&self) -> bool {
        self.admitted.load(Acquire)
    }

    /// Drops `owner` once the work has ended, which may be at once.
    pub fn keep_until_ended(&self, owner: impl Send + 'static) {
        // A forked child has no work of its own, and the lock's holder may not have come with it.
        if process::is_forked() {
            return;
        }
        let mut body = lock(&self.body);
        if body.work.is_some() {
            let earlier = body.epilogue.take();
            body.epilogue = Some(Box::new(move |outcome| {
                earlier.into_iter().for_each(|epilogue| epilogue(outcome));
                drop(owner);
            }));
        }
    }

    /// Whether its work has been polled. It may be true a moment too early.
    pub fn has_begun(&self) -> bool {
        self.is_admitted() && !self.awaits_app.load(Acquire)
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.get().is_some()
    }

    pub fn is_detached(&self) -> bool {
        self.detached_at.get().is_some()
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

    /// Makes a job whose marks have passed wait for room in its class.
    pub(super) fn hold_back(&self) {
        self.admitted.store(false, Release);
    }

    pub(super) fn publish(&self, outcome: Result<()>, began: Option<Instant>) {
        let (route, bytes, elapsed) = (self.route(), self.spec.bytes, self.submitted.elapsed());
        let queued = began.map_or(elapsed, |began| began.saturating_duration_since(self.submitted));
        if let Some(trace) = self.task.resources.trace.filter(|_| !self.has_ended()) {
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
