//! The jobs that have left the order while their last commands are still in the app's queues, or
//! ahead of its streams.
//!
//! Later work in the same queues, or in CUDA streams, follows those commands by itself, so a time loop never waits for them.
//! Any other work on the same bytes waits here before it begins.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::job::{Body, Job};
use super::{Scheduler, Urgency};
use crate::base::backoff::Backoff;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::access::Access;

/// Where asking a driver is slow, a tail is left alone for this long. A time loop comes back to it sooner.
const GRACE: Duration = Duration::from_micros(200);

type Tails = SmallVec<[Arc<Job>; 4]>;

impl Job {
    /// Whether it has a tail that work with these accesses must not overtake. The tail of a cancelled job
    /// only reads, and nobody wants those bytes.
    pub(super) fn tail_conflicts_with(&self, accesses: &[Access]) -> bool {
        let conflicts = |own: &Access| accesses.iter().any(|other| own.conflicts_with(other));
        !self.has_ended() && self.spec.accesses.iter().any(conflicts)
    }

    /// Whether all its writes have been queued, and it has left the order.
    pub fn is_joined(&self) -> bool {
        self.is_detached() && matches!(self.task.detachment(), Some(Ok(())))
    }

    /// Makes the later work in the app's streams follow a joined job's writes.
    pub fn hold_app_streams(&self) -> Result<()> {
        let Some(app_streams) = &self.task.app_streams else { return Ok(()) };
        app_streams.hold_streams(&self.task.streams.mark_writes()?)
    }

    /// Whether it has a tail, on memory that the app frees itself.
    pub fn has_borrowing_tail(&self) -> bool {
        let borrows = self.task.app_queues.as_ref().is_some_and(|app| app.homes.borrows_memory);
        borrows && self.is_detached() && !self.has_tail_ended.load(SeqCst)
    }

    fn follows_in_queues(&self, tail: &Self) -> bool {
        let both = self.task.app_queues.as_ref().zip(tail.task.app_queues.as_ref());
        both.is_some_and(|(own, other)| own.homes.follow(&other.homes))
    }

    /// Whether it is worth asking after its tail, for a thread that need not wait for that.
    pub fn is_tail_due(&self) -> bool {
        let Some(since) = self.detached_at.get() else { return false };
        let mut queues = self.task.app_queues.iter().flat_map(|app| &app.homes.queues);
        let is_slow = queues.any(|queue| queue.info().quirks.queries_are_slow);
        !is_slow || since.elapsed() >= GRACE
    }
}

impl Scheduler {
    /// Takes the job out of the order. If it has been cancelled, its caller hears so now.
    pub(super) fn detach(&self, job: &Job, body: MutexGuard<'_, Body>, outcome: Result<()>) {
        // This comes first, so that the jobs which are freed find the tail.
        self.tail_count.fetch_add(1, SeqCst);
        let has_freed = lock(&self.run_queue).detach(job, &outcome);
        job.detached_at.get_or_init(Instant::now);
        match outcome {
            Ok(()) => job.wake_waiters(),
            Err(_) => job.publish(outcome, body.began),
        }
        self.wake(if has_freed { Urgency::Now } else { Urgency::NextPoll });
    }

    pub(super) fn retire_tail(&self, job: &Job, outcome: &Result<()>) {
        lock(&self.run_queue).retire_tail(job, outcome);
        job.has_tail_ended.store(true, SeqCst);
        self.tail_count.fetch_sub(1, SeqCst);
        if self.closed.load(SeqCst) {
            self.wake(Urgency::Now);
        }
    }

    pub(super) fn has_tails(&self) -> bool {
        self.tail_count.load(SeqCst) > 0
    }

    fn tails(&self, wanted: impl Fn(&Job) -> bool) -> Tails {
        if !self.has_tails() {
            return Tails::new();
        }
        lock(&self.run_queue).tails.iter().filter(|tail| wanted(tail)).cloned().collect()
    }

    /// Polls the tails that the job must not overtake, and says whether it may begin.
    pub(super) fn drive_tails_before(&self, job: &Job) -> Result<bool> {
        if !self.has_tails() {
            return Ok(true);
        }
        // The markers of a job that has been closed may lie ahead of a tail's commands.
        let is_open = job.task.app_queues.as_ref().is_some_and(|app| !app.standing().is_closed);
        let ahead = self.tails(|tail| {
            !(is_open && job.follows_in_queues(tail))
                && tail.tail_conflicts_with(&job.spec.accesses)
        });
        let app_streams = job.task.app_streams.as_ref();
        let (in_streams, others): (Tails, Tails) = ahead
            .into_iter()
            .partition(|tail| app_streams.is_some() && tail.task.app_streams.is_some());
        let have_ended = others.iter().all(|tail| {
            self.drive(tail);
            tail.has_ended()
        });
        if let Some(app_streams) = app_streams.filter(|_| have_ended) {
            for tail in in_streams {
                app_streams.add_marks(tail.task.streams.mark_writes()?);
            }
        }
        Ok(have_ended)
    }

    /// Polls the tails that no thread waits for, since they hold staging memory and locks.
    /// Those that `stalled` follows in the app's queues are due at once.
    pub(super) fn drive_due_tails(&self, stalled: Option<&Job>) -> bool {
        let is_ahead = |tail: &Job| stalled.is_some_and(|job| job.follows_in_queues(tail));
        let is_due =
            |tail: &Job| tail.waiters.load(SeqCst) == 0 && (is_ahead(tail) || tail.is_tail_due());
        self.tails(is_due).iter().fold(false, |progressed, tail| self.drive(tail) | progressed)
    }

    /// Waits for the reads that a cancelled job has left in the app's queues.
    pub fn wait_for_tail(&self, job: &Job) {
        let mut backoff = Backoff::new();
        while job.has_borrowing_tail() {
            let progressed = self.drive(job) | self.drive_stranded();
            backoff.rest(progressed).into_iter().for_each(std::thread::sleep);
        }
    }

    /// Keeps the jobs that have been submitted so far out of the app's queues. Work that is about to
    /// hold those queues may be waiting for such a job.
    pub fn close_app_queues(&self) {
        let jobs: Vec<_> = lock(&self.run_queue).in_app_queues.values().cloned().collect();
        jobs.iter().filter_map(|job| job.task.app_queues.as_ref()).for_each(|app| app.close());
    }
}
