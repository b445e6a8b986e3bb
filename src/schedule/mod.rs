//! Owns all work in flight: it orders jobs, admits them, polls them and times them out.
//!
//! A job takes its place in the order when it is submitted. It then waits for the earlier jobs on its
//! bytes, for the app's own work, and for room in its class, and only then begins.
//!
//! A job is polled by whichever thread gets its lock: the thread that submitted it, a thread that waits
//! for it, or the background thread. Locks are taken in this order: a job, an endpoint, the run queue,
//! any other.

mod background;
mod claim;
mod drive;
mod hold;
mod inline;
mod job;
mod parking;
mod rota;
mod run_queue;
mod tails;
pub mod transfer;
mod wait;

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::thread::{JoinHandle, Thread};
use std::time::Duration;

pub use self::claim::Claim;
use self::drive::Stuck;
pub use self::job::{Caller, Epilogue, Job, JobClass, JobSpec, Launch, Report};
pub use self::run_queue::Counters;
use self::run_queue::RunQueue;
use crate::base::error::{Error, Result};
use crate::base::sync::{box_pin, lock};
use crate::base::units::MIB;
use crate::base::{exit, process};
use crate::memory::access::Access;
use crate::route::task::{Resources, Task};
use crate::schedule::transfer::Transfer;
use crate::wire::polling::{Poller, poll_all};

/// Submitting is refused while this much work is pending.
pub const MAX_PENDING: usize = 1_000_000;

/// The first reads of a shorter job in the app's queues take about as long as waking a thread does.
const LONG_IN_APP_QUEUES: usize = 16 * MIB;

pub struct Scheduler {
    pub resources: Arc<Resources>,
    pub timeout: Option<Duration>,
    /// The ID of its engine.
    engine: u64,
    run_queue: Mutex<RunQueue>,
    stuck: Mutex<Vec<Stuck>>,
    /// How many tails the run queue has.
    tail_count: AtomicUsize,
    thread: OnceLock<Thread>,
    joiner: Mutex<Option<JoinHandle<()>>>,
    /// Counts the times that there may have been new work for the background thread.
    wake_count: AtomicU64,
    /// The threads that wait for other ranks, and do the background thread's work meanwhile.
    rank_waiters: AtomicUsize,
    /// Whether any job so far has had a deferred mark, and so was left to the app's threads.
    has_had_deferred_jobs: AtomicBool,
    asleep: AtomicBool,
    closed: AtomicBool,
}

/// How soon the background thread should look for work.
#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    Now,
    /// A thread that is awake is left to find the work by itself, which saves a system call.
    NextPoll,
}

impl Scheduler {
    pub fn start(
        engine: u64,
        resources: Resources,
        timeout: Option<Duration>,
    ) -> Result<Arc<Self>> {
        let scheduler = Arc::new(Self {
            resources: Arc::new(resources),
            timeout,
            engine,
            run_queue: Mutex::default(),
            stuck: Mutex::default(),
            tail_count: AtomicUsize::new(0),
            thread: OnceLock::new(),
            joiner: Mutex::default(),
            wake_count: AtomicU64::new(0),
            rank_waiters: AtomicUsize::new(0),
            has_had_deferred_jobs: AtomicBool::new(false),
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
        self.wake(Urgency::Now);
        let joiner = lock(&self.joiner).take();
        if let Some(joiner) = joiner
            && joiner.thread().id() != thread::current().id()
            && self.is_idle()
            && !exit::Stage::Halted.is_reached()
        {
            let _ = joiner.join();
        }
    }

    pub fn counters(&self) -> Counters {
        let (pool_bytes, pool_bytes_in_use) = self.resources.pool.usage();
        Counters { pool_bytes, pool_bytes_in_use, ..lock(&self.run_queue).counters }
    }

    fn pending(&self) -> usize {
        lock(&self.run_queue).counters.pending
    }

    /// Whether a pending job has yet to put commands into this queue of the app's, which must stay open.
    pub fn requires_queue(&self, queue: u64) -> bool {
        lock(&self.run_queue).required_queues.contains(&queue)
    }

    fn is_idle(&self) -> bool {
        self.pending() == 0 && !self.has_tails()
    }

    /// Puts work in the order. Unless the caller is going to wait, it begins the work on this thread if
    /// nothing holds it back.
    pub fn submit<F>(
        self: &Arc<Self>,
        spec: JobSpec,
        mut launch: Launch,
        work: impl FnOnce(Arc<Task>) -> F,
    ) -> Result<Transfer>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let (app_queues, app_streams) = (launch.app_queues.take(), launch.app_streams.take());
        let task = Arc::new(Task::new(self.resources.clone(), app_queues, app_streams));
        let (caller, claim) = (launch.caller, launch.claim.clone());
        let work = box_pin(|| work(task.clone()));
        let mut run_queue = match claim {
            Some(_) => lock(&self.run_queue),
            None => self.admissible(&spec.accesses)?,
        };
        // Behind a barrier, its commands would keep their locks from the job that opens the barrier.
        let locking = task.app_queues.as_ref().filter(|app| app.homes.holds_locks);
        if let Some(app) = locking.filter(|_| run_queue.holder_count > 0) {
            drop(run_queue);
            app.close();
            run_queue = self.admissible(&spec.accesses)?;
        }
        let job =
            run_queue.add(spec, |spec, id| Job::new(self, id, spec, task, Some(work), launch));
        drop(run_queue);
        if job.is_deferred {
            self.has_had_deferred_jobs.store(true, SeqCst);
        }
        if caller == Caller::Returns {
            self.begin(&job);
        }
        Ok(Transfer { job, scheduler: self.clone(), claim })
    }

    fn begin(&self, job: &Job) {
        if job.is_admitted() && !job.is_deferred {
            // Or the background thread would spin on the job's lock meanwhile.
            job.waiters.fetch_add(1, SeqCst);
            self.drive(job);
            job.waiters.fetch_sub(1, SeqCst);
        }
        // A job that cannot begin yet keeps its place in the app's queues by markers.
        if let Some(app) = job.task.app_queues.as_ref().filter(|_| job.task.steps() == 0) {
            app.close();
        }
        if job.is_remote() {
            poll_all(Poller::App);
            self.wake(Urgency::NextPoll);
        } else if job.is_admitted() && !job.has_ended() {
            // The submitter of a short copy is usually about to wait for it.
            let is_short = match job.spec.class {
                JobClass::InAppQueues => job.spec.bytes < LONG_IN_APP_QUEUES,
                class => matches!(class, JobClass::Copy { size: 0, .. }),
            };
            self.wake(if is_short { Urgency::NextPoll } else { Urgency::Now });
        }
    }

    /// Locks the run queue, unless new work with these accesses must be refused.
    fn admissible(&self, accesses: &[Access]) -> Result<MutexGuard<'_, RunQueue>> {
        process::refuse_if_forked()?;
        hold::refuse_self_conflict(accesses)?;
        let mut run_queue = lock(&self.run_queue);
        if run_queue.counters.pending >= MAX_PENDING {
            let (count, limit) = (MAX_PENDING + 1, MAX_PENDING);
            return Err(Error::Limit { what: "pending transfers", count, limit });
        }
        run_queue.refuse_claimed(accesses)?;
        Ok(run_queue)
    }

    /// Tells the background thread to look for work.
    pub fn wake(&self, urgency: Urgency) {
        // The last of these threads to stop waiting hands the work back.
        if self.rank_waiters.load(SeqCst) > 0 {
            return;
        }
        self.wake_count.fetch_add(1, SeqCst);
        if (urgency == Urgency::Now || self.asleep.load(SeqCst))
            && let Some(thread) = self.thread.get()
        {
            thread.unpark();
        }
    }
}
