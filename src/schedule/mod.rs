//! Owns all work in flight: it orders jobs, admits them, polls them and times them out.
//!
//! A job is polled by whichever thread gets its lock: the one that submitted it, one that waits
//! for it, or the background thread. Locks are taken in this order: a job, the run queue, any other.

mod background;
mod backoff;
mod drive;
mod hold;
mod inline;
mod job;
mod progress_guard;
mod run_queue;
pub mod transfer;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

pub use self::backoff::Backoff;
use self::drive::Stuck;
use self::job::Work;
pub use self::job::{Job, JobClass, JobSpec, Report};
pub use self::run_queue::Counters;
use self::run_queue::RunQueue;
use crate::base::error::{Error, Result};
use crate::base::sync::{box_pin, lock};
use crate::base::{exit, process};
use crate::memory::reservation;
use crate::route::task::{Resources, Task};
use crate::schedule::transfer::Transfer;

/// Submitting is refused while this much work is pending.
pub const MAX_PENDING: usize = 1_000_000;

pub struct Scheduler {
    pub resources: Arc<Resources>,
    timeout: Option<Duration>,
    run_queue: Mutex<RunQueue>,
    stuck: Mutex<Vec<Stuck>>,
    thread: OnceLock<Thread>,
    joiner: Mutex<Option<JoinHandle<()>>>,
    /// Counts the times that there may have been new work for the background thread.
    wake_count: AtomicU64,
    /// Threads that are doing the background thread's work for now.
    progress_guards: AtomicUsize,
    asleep: AtomicBool,
    closed: AtomicBool,
}

impl Scheduler {
    pub fn start(resources: Resources, timeout: Option<Duration>) -> Result<Arc<Self>> {
        let scheduler = Arc::new(Self {
            resources: Arc::new(resources),
            timeout,
            run_queue: Mutex::default(),
            stuck: Mutex::default(),
            thread: OnceLock::new(),
            joiner: Mutex::default(),
            wake_count: AtomicU64::new(0),
            progress_guards: AtomicUsize::new(0),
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
        if process::is_forked() {
            return;
        }
        self.closed.store(true, SeqCst);
        self.wake(true);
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
        let (pool_bytes, pool_bytes_in_use) = self.resources.pool.usage();
        Counters { pool_bytes, pool_bytes_in_use, ..lock(&self.run_queue).counters }
    }

    /// Puts work in the order, and begins it on this thread if nothing holds it back.
    pub fn submit<F>(
        self: &Arc<Self>,
        spec: JobSpec,
        work: impl FnOnce(Arc<Task>) -> F,
    ) -> Result<Transfer>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let transfer = self.submit_awaited(spec, work)?;
        let job = &transfer.job;
        if job.is_admitted() {
            if job.spec.class != JobClass::Fence {
                // Or the background thread would spin on the job's lock meanwhile.
                job.waiters.fetch_add(1, SeqCst);
                self.drive(job);
                job.waiters.fetch_sub(1, SeqCst);
            }
            if !job.has_ended() {
                // The submitter of a short copy is usually about to wait for it.
                self.wake(!matches!(job.spec.class, JobClass::Copy { size: 0, .. }));
            }
        }
        Ok(transfer)
    }

    /// As `submit`, for a caller that waits for the transfer straight away. Waking the background
    /// thread would only cost it a system call.
    pub fn submit_awaited<F>(
        self: &Arc<Self>,
        spec: JobSpec,
        work: impl FnOnce(Arc<Task>) -> F,
    ) -> Result<Transfer>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let task = self.task();
        Ok(Transfer {
            job: self.add(spec, task.clone(), Some(box_pin(|| work(task))))?,
            scheduler: self.clone(),
        })
    }

    fn task(&self) -> Arc<Task> {
        Arc::new(Task::new(self.resources.clone()))
    }

    fn add(&self, spec: JobSpec, task: Arc<Task>, work: Option<Work>) -> Result<Arc<Job>> {
        process::refuse_if_forked()?;
        hold::refuse_self_conflict(&spec.accesses)?;
        reservation::refuse_reserved(&spec.accesses)?;
        let mut run_queue = lock(&self.run_queue);
        if run_queue.counters.pending >= MAX_PENDING {
            let (count, limit) = (MAX_PENDING + 1, MAX_PENDING);
            return Err(Error::Limit { what: "pending transfers", count, limit });
        }
        Ok(run_queue.add(spec, task, work))
    }

    /// Tells the background thread to look for work. Unless `now` is set, a thread that is
    /// awake is left to find it at its next poll.
    pub fn wake(&self, now: bool) {
        self.wake_count.fetch_add(1, SeqCst);
        if (now || self.asleep.load(SeqCst))
            && self.progress_guards.load(SeqCst) == 0
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }

    /// Drives the job on this thread until it ends or the deadline passes.
    pub fn wait(&self, job: &Job, deadline: Option<Instant>) -> Option<Result<Report>> {
        if let Err(error) = process::refuse_if_forked() {
            return job.outcome().or(Some(Err(error)));
        }
        self.help_until(job, deadline, || job.is_admitted() || job.has_ended());
        if job.is_admitted() && !job.has_ended() {
            job.waiters.fetch_add(1, SeqCst);
            let mut backoff = Backoff::new();
            loop {
                let progressed = self.drive(job) | self.drive_if_halted();
                if job.has_ended() || time_left(deadline).is_zero() {
                    break;
                }
                if let Some(pause) = backoff.rest(progressed) {
                    job.sleep(pause.min(time_left(deadline)), || job.has_ended());
                }
            }
            job.waiters.fetch_sub(1, SeqCst);
            // A cancelled job can have ended and still need a poll to leave the order.
            if !job.has_succeeded() {
                self.wake(true);
            }
        }
        job.outcome()
    }

    /// At exit the background thread has stopped. A waiter must then drive the other jobs too, since
    /// they may hold the slots and locks that its own needs.
    pub fn drive_if_halted(&self) -> bool {
        exit::Stage::Halted.is_reached() && self.drive_unawaited() == Some(true)
    }

    /// Drives the jobs ahead of `job` for as long as they keep making progress. After that it leaves
    /// them to the background thread, and sleeps until `enough` holds.
    fn help_until(&self, job: &Job, deadline: Option<Instant>, enough: impl Fn() -> bool) {
        let mut backoff = None;
        while !enough() && !time_left(deadline).is_zero() {
            let progressed = self.drive_unawaited() == Some(true);
            if backoff.get_or_insert_with(Backoff::new).rest(progressed).is_some() {
                self.wake(true);
                job.sleep(time_left(deadline), || enough() || exit::Stage::Halted.is_reached());
            }
        }
    }
}

fn time_left(deadline: Option<Instant>) -> Duration {
    deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
}
