//! Polls a job once, and deals with however that ends it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::job::{Body, Epilogue, Job, JobClass, Work};
use super::run_queue::Reach;
use super::{Claim, Scheduler, Urgency};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::{catch_panic, lock};
use crate::base::timeout::Timeout;
use crate::driver::mark::Marks;
use crate::memory::access::{Access, Accesses};
use crate::route::task::Task;

/// Whether the thread that drives a job may be kept waiting inside a driver.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    Polls,
    /// It has nothing else to do until the job has detached. Only a job in the app's queues makes use of that.
    BlocksUntilDetached,
    BlocksUntilEnded,
}

/// Work that timed out. It is still polled, so that what it holds comes back if the device does.
pub struct Stuck {
    work: Work,
    task: Arc<Task>,
    accesses: Accesses,
    was_writing: bool,
}

impl Stuck {
    /// How its commands may still use the bytes of an access.
    fn direction(&self, access: &Access) -> Direction {
        if self.was_writing { access.direction } else { Direction::Read }
    }
}

fn poll(work: &mut Work, waker: &Waker) -> Poll<Result<()>> {
    let mut context = Context::from_waker(waker);
    catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(&mut context)))
        .unwrap_or_else(|panic| Poll::Ready(Err(Error::from_panic(&*panic))))
}

fn can_give_up(job: &Job) -> bool {
    let lent = |access: &Access| access.allocation.never_times_out.load(SeqCst);
    !matches!(job.spec.class, JobClass::Kernel(_)) && !job.spec.accesses.iter().any(lent)
}

/// What a job holds until just before its outcome is published.
struct LastSteps(Option<Epilogue>, Marks, Option<Arc<Claim>>);

impl LastSteps {
    fn take(body: &mut Body) -> Self {
        Self(body.epilogue.take(), std::mem::take(&mut body.marks), body.claim.take())
    }

    fn run(self, outcome: &Result<()>, began: Option<Instant>) {
        let Self(epilogue, marks, claim) = self;
        if let Some(epilogue) = epilogue {
            let time = began.map(|began| began.elapsed()).unwrap_or_default();
            catch_panic(|| epilogue(outcome.as_ref().map(|()| time)));
        }
        drop((marks, claim));
    }
}

impl Scheduler {
    /// Polls an admitted job unless another thread is doing so, and says whether it made progress.
    pub fn drive(&self, job: &Job) -> bool {
        self.drive_as(job, Patience::Polls)
    }

    pub(super) fn drive_as(&self, job: &Job, patience: Patience) -> bool {
        if !job.is_admitted() {
            return false;
        }
        let Ok(mut body) = job.body.try_lock() else { return false };
        // The job's marks may have passed meanwhile, while its class was full.
        if !job.is_admitted() {
            return false;
        }
        if let Some(poisons) = body.cancelled_early.take() {
            self.retire(job, &Err(Error::Cancelled), Some(poisons));
            return true;
        }
        if body.work.is_none() {
            return false;
        }
        let (steps, app_queues) = (job.task.steps(), job.task.app_queues.as_ref());
        // Another thread may have got the job that far since the caller last looked.
        let may_block = match patience {
            Patience::Polls => false,
            Patience::BlocksUntilDetached => !job.is_detached(),
            Patience::BlocksUntilEnded => !job.has_ended(),
        };
        app_queues.inspect(|app| app.allow_blocking(may_block));
        let polled = match self.try_begin(job, &mut body) {
            Ok(true) => self.poll_work(job, &mut body, steps),
            Ok(false) => Poll::Pending,
            Err(error) => Poll::Ready(Err(error)),
        };
        let Poll::Ready(outcome) = polled else {
            let has_begun = body.began.is_some();
            let detachment = job.task.detachment().filter(|_| has_begun && !job.is_detached());
            let Some(outcome) = detachment else { return job.task.steps() != steps };
            self.detach(job, body, outcome);
            return true;
        };
        self.conclude(job, body, outcome.map_err(|error| error.during(job.spec.operation)));
        true
    }

    /// Says whether the work has begun. It fails if the work must not.
    fn try_begin(&self, job: &Job, body: &mut Body) -> Result<bool> {
        if body.began.is_some() {
            return Ok(true);
        }
        job.task.check_cancelled()?;
        if job.awaits_app.load(SeqCst) {
            while let Some(mark) = body.marks.last_mut() {
                if !mark.has_passed()? {
                    return Ok(false);
                }
                body.marks.pop();
            }
            job.task.step();
            lock(&self.run_queue).pass_marks(job);
            if !job.is_admitted() {
                return Ok(false);
            }
        }
        if !self.drive_tails_before(job)? {
            return Ok(false);
        }
        body.began = Some(Instant::now());
        job.task.step();
        job.spec.accesses.iter().try_for_each(Access::check)?;
        Ok(true)
    }

    /// `steps` is the task's count before this round.
    fn poll_work(&self, job: &Job, body: &mut Body, steps: u64) -> Poll<Result<()>> {
        let Some(work) = &mut body.work else { return Poll::Pending };
        let waker = match &job.parking {
            Some((parking, waker)) => {
                parking.begin_poll();
                waker
            }
            None => Waker::noop(),
        };
        if let Poll::Ready(outcome) = poll(work, waker) {
            return Poll::Ready(outcome);
        }
        let awaited_device = job.task.take_awaited_device();
        if job.task.steps() != steps {
            body.stall = None;
        } else if let Some((device, after)) = awaited_device.zip(self.timeout) {
            if body.stall.get_or_insert_with(|| Timeout::new(after)).has_expired()
                && can_give_up(job)
            {
                self.abandon(job, body.work.take());
                let (operation, device) = (job.spec.operation, device.to_string());
                return Poll::Ready(Err(Error::TimedOut { operation, device, after }));
            }
        } else if let Some((parking, _)) = &job.parking
            && job.waiters.load(SeqCst) == 0
            && job.task.check_cancelled().is_ok()
        {
            parking.park_unless_woken(self);
        }
        Poll::Pending
    }

    fn conclude(&self, job: &Job, mut body: MutexGuard<'_, Body>, outcome: Result<()>) {
        let (work, began) = (body.work.take(), body.began);
        let last_steps = LastSteps::take(&mut body);
        drop(body);
        // Its buffers, slots and queues are released before the outcome is published.
        catch_panic(|| drop(work));
        job.task.release_queues();
        if job.is_detached() {
            self.retire_tail(job, &outcome);
        } else {
            self.retire(job, &outcome, None);
        }
        last_steps.run(&outcome, began);
        job.publish(outcome, began);
    }

    /// `poisons` is whether a failure damages the destination, if that is already decided.
    pub(super) fn retire(&self, job: &Job, outcome: &Result<()>, poisons: Option<bool>) {
        let mut run_queue = lock(&self.run_queue);
        let poisons =
            poisons.unwrap_or_else(|| outcome.as_ref().is_err_and(|e| run_queue.poisons(job, e)));
        let freed = run_queue.retire(job, outcome, poisons);
        drop(run_queue);
        if freed || self.closed.load(SeqCst) {
            self.wake(Urgency::Now);
        }
    }

    fn abandon(&self, job: &Job, work: Option<Work>) {
        job.task.stop();
        self.resources.pool.set_aside(&job.task.account);
        let Some(work) = work else { return };
        let (accesses, was_writing) = (job.spec.accesses.clone(), job.task.is_writing());
        let stuck = Stuck { work, task: job.task.clone(), accesses, was_writing };
        for access in &stuck.accesses {
            access.allocation.add_stuck(stuck.direction(access));
        }
        lock(&self.stuck).push(stuck);
        self.wake(Urgency::Now);
    }

    pub(super) fn has_stuck_work(&self) -> bool {
        !lock(&self.stuck).is_empty()
    }

    /// Says whether any work is still stuck.
    pub(super) fn poll_stuck(&self) -> bool {
        let mut all = std::mem::take(&mut *lock(&self.stuck));
        if all.is_empty() {
            return false;
        }
        all.retain_mut(|stuck| {
            let has_ended = poll(&mut stuck.work, Waker::noop()).is_ready();
            if has_ended {
                stuck.task.release_queues();
                for access in &stuck.accesses {
                    access.allocation.remove_stuck(stuck.direction(access));
                }
            }
            !has_ended
        });
        lock(&self.stuck).append(&mut all);
        self.has_stuck_work()
    }

    /// Polls a round of the jobs that no thread waits for. `None` if there is none; otherwise whether
    /// anything happened.
    pub(super) fn drive_unawaited(&self, reach: Reach) -> Option<bool> {
        let round = lock(&self.run_queue).round(reach);
        round.iter().map(|job| self.drive(job)).reduce(|a, b| a | b)
    }

    /// Stops a job. One that has not begun ends at once, but keeps its place in the order, since
    /// later work may be waiting through it for earlier work.
    pub fn cancel(&self, job: &Job) {
        job.task.stop();
        if crate::base::process::is_forked() {
            return;
        }
        if let Some((_, waker)) = &job.parking {
            waker.wake_by_ref();
        }
        if let Ok(mut body) = job.body.try_lock()
            && body.began.is_none()
            && let Some(work) = body.work.take()
        {
            body.cancelled_early = Some(lock(&self.run_queue).poisons(job, &Error::Cancelled));
            let last_steps = LastSteps::take(&mut body);
            drop(body);
            catch_panic(|| drop(work));
            last_steps.run(&Err(Error::Cancelled), None);
            job.publish(Err(Error::Cancelled), None);
            self.drive(job);
        }
    }
}
