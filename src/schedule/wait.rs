//! What a thread does while it waits: it drives its own job, and the jobs that this depends on.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use super::drive::Patience;
use super::run_queue::Reach;
use super::{Job, Report, Scheduler, Urgency};
use crate::base::backoff::Backoff;
use crate::base::error::Result;
use crate::base::exit::Stage;
use crate::base::process;
use crate::base::sync::lock;
use crate::route::app_queues::Commitment;
use crate::wire::polling::{Poller, has_work_for, poll_all};

/// How long a wait for another rank spins before it sleeps. A sleep takes several times as long as a
/// short message, and a rank usually has a core to itself.
const SPIN_FOR_RANKS: Duration = Duration::from_millis(10);

impl Scheduler {
    /// Drives the job on this thread until it ends or the deadline passes.
    pub fn wait(&self, job: &Job, deadline: Option<Instant>) -> Option<Result<Report>> {
        if let Err(error) = process::refuse_if_forked() {
            return job.outcome().or(Some(Err(error)));
        }
        if job.is_remote() {
            return self.wait_on_ranks(Some(job), deadline, || job.outcome());
        }
        self.drive_until(job, deadline, Patience::Polls, Job::has_ended);
        job.outcome()
    }

    /// Waits for a job in the app's queues, whose writes may from now on be queued behind the app's work.
    /// With `Commitment::Joins` it waits only until they are. It says whether that was before the deadline.
    pub fn commit(&self, job: &Job, commitment: Commitment, deadline: Option<Instant>) -> bool {
        if let Some(app_streams) = &job.task.app_streams
            && commitment == Commitment::Joins
            && !process::is_forked()
        {
            app_streams.begin_joining();
            return self.wait_until_joined(job, deadline);
        }
        let Some(app) = job.task.app_queues.as_ref().filter(|_| !process::is_forked()) else {
            return self.wait(job, deadline).is_some();
        };
        app.standing().commitment = commitment;
        let is_enough =
            |job: &Job| job.has_ended() || commitment == Commitment::Joins && job.is_joined();
        // The app's queue may be held by work that only this thread would drive.
        let patience = match commitment {
            _ if deadline.is_some() || self.relies_on_waiters() => Patience::Polls,
            Commitment::Joins => Patience::BlocksUntilDetached,
            _ => Patience::BlocksUntilEnded,
        };
        self.drive_until(job, deadline, patience, is_enough);
        is_enough(job)
    }

    fn wait_until_joined(&self, job: &Job, deadline: Option<Instant>) -> bool {
        let is_enough = |job: &Job| job.has_ended() || job.is_joined();
        if job.is_remote() {
            self.wait_on_ranks(Some(job), deadline, || is_enough(job).then_some(()));
        } else {
            self.drive_until(job, deadline, Patience::Polls, is_enough);
        }
        is_enough(job)
    }

    fn drive_until(
        &self,
        job: &Job,
        deadline: Option<Instant>,
        patience: Patience,
        is_enough: impl Fn(&Job) -> bool + Copy,
    ) {
        loop {
            self.help_until(job, deadline, || job.is_admitted() || is_enough(job));
            self.drive_while_admitted(job, deadline, patience, is_enough);
            if is_enough(job) || time_left(deadline).is_zero() {
                return;
            }
        }
    }

    fn drive_while_admitted(
        &self,
        job: &Job,
        deadline: Option<Instant>,
        patience: Patience,
        is_enough: impl Fn(&Job) -> bool,
    ) {
        if !job.is_admitted() || is_enough(job) {
            return;
        }
        job.waiters.fetch_add(1, SeqCst);
        let mut backoff = Backoff::new();
        loop {
            let mut progressed = self.drive_as(job, patience) | self.drive_stranded();
            if is_enough(job) || !job.is_admitted() || time_left(deadline).is_zero() {
                break;
            }
            progressed = progressed || self.drive_due_tails(Some(job));
            if let Some(pause) = backoff.rest(progressed) {
                job.sleep(pause.min(time_left(deadline)), || is_enough(job));
            }
        }
        job.waiters.fetch_sub(1, SeqCst);
        // A cancelled job can have ended and still need a poll to leave the order.
        if !job.has_succeeded() && !job.is_detached() {
            self.wake(Urgency::Now);
        }
    }

    /// Drives the jobs that the background thread does not, since they may hold the slots and locks that
    /// the waiter's job needs. At exit that is all jobs.
    pub(super) fn drive_stranded(&self) -> bool {
        let reach = match Stage::Halted.is_reached() {
            true => Reach::All,
            false if self.has_had_deferred_jobs.load(SeqCst) => Reach::BegunDeferred,
            false => return false,
        };
        self.drive_unawaited(reach) == Some(true)
    }

    /// Whether pending work may move only while one of the app's threads drives it.
    pub(super) fn relies_on_waiters(&self) -> bool {
        Stage::Halted.is_reached()
            || self.has_had_deferred_jobs.load(SeqCst) && lock(&self.run_queue).has_deferred_jobs()
    }

    /// Drives the jobs ahead of `job` for as long as they keep making progress. After that it leaves
    /// them to the background thread if it can, and sleeps until `enough` holds.
    pub(super) fn help_until(
        &self,
        job: &Job,
        deadline: Option<Instant>,
        enough: impl Fn() -> bool,
    ) {
        let mut backoff = None;
        while !enough() {
            let progressed = self.drive_unawaited(Reach::All) == Some(true);
            if time_left(deadline).is_zero() {
                return;
            }
            if let Some(pause) = backoff.get_or_insert_with(Backoff::new).rest(progressed) {
                self.wake(Urgency::Now);
                let is_needed =
                    self.has_had_deferred_jobs.load(SeqCst) || Stage::Halted.is_reached();
                let time = time_left(deadline).min(if is_needed { pause } else { Duration::MAX });
                job.sleep(time, || enough() || !is_needed && Stage::Halted.is_reached());
            }
        }
    }

    /// Polls the wires and drives all jobs, until `done` gives a value or the deadline passes.
    ///
    /// Another rank may be waiting for any of them. The background thread rests meanwhile, because a
    /// launcher often binds a rank to one core, on which two polling threads only slow each other.
    pub fn wait_on_ranks<T>(
        &self,
        job: Option<&Job>,
        deadline: Option<Instant>,
        mut done: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let waiter = RankWaiter::new(self, job);
        let mut backoff = Backoff::spinning_for(SPIN_FOR_RANKS);
        loop {
            let mut progressed = poll_all(Poller::App) == Some(true);
            progressed |= job.is_some_and(|job| self.drive(job));
            progressed |= self.drive_unawaited(Reach::All) == Some(true);
            let result = done();
            if result.is_some() || time_left(deadline).is_zero() {
                drop(waiter);
                return result;
            }
            if let Some(pause) = backoff.rest(progressed) {
                thread::sleep(pause.min(time_left(deadline)));
            }
            self.poll_stuck();
            self.drive_due_tails(None);
        }
    }
}

struct RankWaiter<'a>(&'a Scheduler, Option<&'a Job>);

impl<'a> RankWaiter<'a> {
    fn new(scheduler: &'a Scheduler, job: Option<&'a Job>) -> Self {
        scheduler.rank_waiters.fetch_add(1, SeqCst);
        job.inspect(|job| _ = job.waiters.fetch_add(1, SeqCst));
        Self(scheduler, job)
    }
}

impl Drop for RankWaiter<'_> {
    /// Sends what the last round has posted, and hands any other work back to the background thread.
    fn drop(&mut self) {
        let Self(scheduler, job) = *self;
        let wires_have_work = poll_all(Poller::App).is_some() && has_work_for(Poller::App);
        job.inspect(|job| _ = job.waiters.fetch_sub(1, SeqCst));
        scheduler.rank_waiters.fetch_sub(1, SeqCst);
        if wires_have_work || scheduler.pending() > 0 || scheduler.has_stuck_work() {
            scheduler.wake(Urgency::NextPoll);
        }
    }
}

fn time_left(deadline: Option<Instant>) -> Duration {
    deadline.map_or(Duration::MAX, |deadline| deadline.saturating_duration_since(Instant::now()))
}
