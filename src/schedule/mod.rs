//! Owns all work in flight: its order, its turns at running, its progress and its timeouts.
//!
//! A job is polled by whichever thread gets its lock: the one that submitted it, one that waits
//! for it, or the background thread. Locks are taken in the order job, board, anything else.

mod background;
mod backoff;
mod board;
#[cfg(feature = "mpi")]
mod deputy;
mod drive;
mod hold;
mod inline;
mod job;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

pub use self::backoff::Backoff;
use self::board::Board;
pub use self::board::Counters;
use self::drive::Stuck;
use self::job::Work;
pub use self::job::{Class, Job, Report, Spec};
use crate::error::{Error, Result};
use crate::exit;
use crate::route::{Means, Task};
use crate::sync::{lock, pinned};

/// Submitting is refused while this much work is pending.
pub const MOST_PENDING: usize = 1_000_000;

pub struct Scheduler {
    pub means: Arc<Means>,
    timeout: Option<Duration>,
    board: Mutex<Board>,
    stuck: Mutex<Vec<Stuck>>,
    thread: OnceLock<Thread>,
    joiner: Mutex<Option<JoinHandle<()>>>,
    /// Counts the times that there may have been new work for the background thread.
    nudges: AtomicU64,
    /// Threads that are doing the background thread's work for now.
    deputies: AtomicUsize,
    asleep: AtomicBool,
    closed: AtomicBool,
}

impl Scheduler {
    pub fn start(means: Means, timeout: Option<Duration>) -> Result<Arc<Self>> {
        let scheduler = Arc::new(Self {
            means: Arc::new(means),
            timeout,
            board: Mutex::default(),
            stuck: Mutex::default(),
            thread: OnceLock::new(),
            joiner: Mutex::default(),
            nudges: AtomicU64::new(0),
            deputies: AtomicUsize::new(0),
            asleep: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        let joiner = background::start(scheduler.clone())?;
        scheduler.thread.get_or_init(|| joiner.thread().clone());
        *lock(&scheduler.joiner) = Some(joiner);
        Ok(scheduler)
    }

    /// Ends the background thread: now if nothing is pending, and otherwise once that has ended.
    pub fn close(&self) {
        self.closed.store(true, SeqCst);
        self.nudge(true);
        let joiner = lock(&self.joiner).take();
        if let Some(joiner) = joiner
            && joiner.thread().id() != thread::current().id()
            && self.counters().pending == 0
            && !exit::Stage::Halted.is_reached()
        {
            let _ = joiner.join();
        }
    }

    pub fn counters(&self) -> Counters {
        let (pool_bytes, pool_bytes_in_use) = self.means.pool.usage();
        Counters { pool_bytes, pool_bytes_in_use, ..lock(&self.board).counters }
    }

    /// Puts work in the order, and begins it on this thread if nothing holds it back.
    pub fn submit<F>(&self, spec: Spec, work: impl FnOnce(Arc<Task>) -> F) -> Result<Arc<Job>>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let task = self.task();
        let job = self.add(spec, task.clone(), Some(pinned(|| work(task))))?;
        if job.is_admitted() {
            if job.spec.class != Class::Fence {
                // Or the background thread would spin on the job's lock meanwhile.
                job.attendants.fetch_add(1, SeqCst);
                self.drive(&job);
                job.attendants.fetch_sub(1, SeqCst);
            }
            if !job.has_ended() {
                // The submitter of a short copy is usually about to wait for it.
                self.nudge(!matches!(job.spec.class, Class::Copy { size: 0, .. }));
            }
        }
        Ok(job)
    }

    fn task(&self) -> Arc<Task> {
        Arc::new(Task::new(self.means.clone()))
    }

    fn add(&self, spec: Spec, task: Arc<Task>, work: Option<Work>) -> Result<Arc<Job>> {
        hold::refuse_self_conflict(&spec.accesses)?;
        #[cfg(feature = "mpi")]
        crate::storage::reservation::refuse_reserved(&spec.accesses)?;
        let mut board = lock(&self.board);
        if board.counters.pending >= MOST_PENDING {
            let (count, limit) = (MOST_PENDING + 1, MOST_PENDING);
            return Err(Error::Limit { what: "pending transfers", count, limit });
        }
        Ok(board.add(spec, task, work))
    }

    /// Tells the background thread to look for work. Unless `now`, its next glance will do.
    pub fn nudge(&self, now: bool) {
        self.nudges.fetch_add(1, SeqCst);
        if (now || self.asleep.load(SeqCst))
            && self.deputies.load(SeqCst) == 0
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }

    /// Drives the job on this thread until it ends or the deadline passes.
    pub fn wait(&self, job: &Job, deadline: Option<Instant>) -> Option<Result<Report>> {
        self.help_until(job, deadline, || job.is_admitted() || job.has_ended());
        if job.is_admitted() && !job.has_ended() {
            job.attendants.fetch_add(1, SeqCst);
            let mut backoff = Backoff::new();
            loop {
                let progressed = self.drive(job) | self.drive_if_halted();
                if job.has_ended() || time_left(deadline).is_zero() {
                    break;
                }
                if let Some(nap) = backoff.rest(progressed) {
                    job.sleep(nap.min(time_left(deadline)), || job.has_ended());
                }
            }
            job.attendants.fetch_sub(1, SeqCst);
            // A cancelled job can have ended and still need a poll to leave the order.
            if !job.has_succeeded() {
                self.nudge(true);
            }
        }
        job.outcome()
    }

    /// At exit, nobody else drives the work that has the slots and turns which ours needs.
    pub fn drive_if_halted(&self) -> bool {
        exit::Stage::Halted.is_reached() && self.drive_unattended() == Some(true)
    }

    /// Drives the work ahead of `job` for as long as it moves briskly. After that it leaves all to
    /// the background thread, and sleeps until the job ends or, if it is held, is admitted.
    fn help_until(&self, job: &Job, deadline: Option<Instant>, enough: impl Fn() -> bool) {
        let mut backoff = None;
        while !enough() && !time_left(deadline).is_zero() {
            let progressed = self.drive_unattended() == Some(true);
            if backoff.get_or_insert_with(Backoff::new).rest(progressed).is_some() {
                self.nudge(true);
                job.sleep(time_left(deadline), || enough() || exit::Stage::Halted.is_reached());
            }
        }
    }
}

fn time_left(deadline: Option<Instant>) -> Duration {
    deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
}
