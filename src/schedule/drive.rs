//! Polls a job once, and deals with however that ends it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use smallvec::SmallVec;

use super::Scheduler;
use super::job::{Body, Job, JobClass, Work};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::{catch_panic, lock};
use crate::base::timeout::Timeout;
use crate::memory::access::Access;
use crate::route::task::Task;

/// Work that timed out. It is still polled, so that what it holds comes back if the device does.
pub struct Stuck {
    work: Work,
    task: Arc<Task>,
    accesses: SmallVec<[Access; 2]>,
    was_writing: bool,
}

fn poll(work: &mut Work) -> Poll<Result<()>> {
    let mut context = Context::from_waker(Waker::noop());
    catch_unwind(AssertUnwindSafe(|| work.as_mut().poll(&mut context)))
        .unwrap_or_else(|panic| Poll::Ready(Err(Error::from_panic(&*panic))))
}

fn can_give_up(job: &Job) -> bool {
    let lent = |access: &Access| access.allocation.never_times_out.load(SeqCst);
    !matches!(job.spec.class, JobClass::Kernel(_)) && !job.spec.accesses.iter().any(lent)
}

impl Scheduler {
    /// Polls an admitted job unless another thread is doing so, and says whether it made progress.
    pub fn drive(&self, job: &Job) -> bool {
        let Ok(mut body) = job.body.try_lock() else { return false };
        if let Some(poisons) = body.cancelled_early.take() {
            self.retire(job, &Err(Error::Cancelled), Some(poisons));
            return true;
        }
        let Body { work: Some(work), began, stall, .. } = &mut *body else { return false };
        let steps = job.task.steps();
        let mut allowed = Ok(());
        if began.is_none() {
            *began = Some(Instant::now());
            job.task.step();
            allowed = job
                .task
                .check_cancelled()
                .and(job.spec.accesses.iter().try_for_each(Access::check));
        }
        let outcome = match allowed.map(|()| poll(work)) {
            Err(error) => Err(error),
            Ok(Poll::Ready(outcome)) => outcome,
            Ok(Poll::Pending) => {
                let (awaited, progressed) =
                    (job.task.take_awaited_device(), job.task.steps() != steps);
                if progressed {
                    *stall = None;
                }
                match awaited.zip(self.timeout) {
                    Some((device, after))
                        if !progressed
                            && stall.get_or_insert_with(|| Timeout::new(after)).has_expired()
                            && can_give_up(job) =>
                    {
                        self.abandon(job, body.work.take());
                        let (operation, device) = (job.spec.operation, device.to_string());
                        Err(Error::TimedOut { operation, device, after })
                    }
                    _ => return progressed,
                }
            }
        };
        self.conclude(job, body, outcome.map_err(|error| error.during(job.spec.operation)));
        true
    }

    fn conclude(&self, job: &Job, mut body: MutexGuard<'_, Body>, outcome: Result<()>) {
        let (work, began) = (body.work.take(), body.began);
        drop(body);
        // Its buffers, slots and queues are released before the outcome is published.
        catch_panic(|| drop(work));
        job.task.release_queues();
        self.retire(job, &outcome, None);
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
            self.wake(true);
        }
    }

    fn abandon(&self, job: &Job, work: Option<Work>) {
        job.task.stop();
        self.resources.pool.set_aside(&job.task.account);
        let (accesses, was_writing) = (job.spec.accesses.clone(), job.task.is_writing());
        accesses.iter().for_each(|access| {
            access.allocation.add_stuck(if was_writing {
                access.direction
            } else {
                Direction::Read
            })
        });
        lock(&self.stuck).extend(work.map(|work| Stuck {
            work,
            task: job.task.clone(),
            accesses,
            was_writing,
        }));
        self.wake(true);
    }

    /// Says whether any work is still stuck.
    pub(super) fn poll_stuck(&self) -> bool {
        let mut stuck = std::mem::take(&mut *lock(&self.stuck));
        stuck.retain_mut(|Stuck { work, task, accesses, was_writing }| {
            let ended = poll(work).is_ready();
            if ended {
                task.release_queues();
            }
            accesses.iter().filter(|_| ended).for_each(|a| {
                a.allocation.remove_stuck(if *was_writing { a.direction } else { Direction::Read })
            });
            !ended
        });
        let mut all = lock(&self.stuck);
        all.append(&mut stuck);
        !all.is_empty()
    }

    /// Polls each running job that no thread waits for. `None` if there is none; otherwise
    /// whether anything happened.
    pub(super) fn drive_unawaited(&self) -> Option<bool> {
        let unawaited = |job: &&Arc<Job>| job.waiters.load(SeqCst) == 0;
        let jobs: SmallVec<[_; 8]> =
            lock(&self.run_queue).running.iter().filter(unawaited).cloned().collect();
        jobs.iter().map(|job| self.drive(job)).reduce(|a, b| a | b)
    }

    /// Stops a job. One that has not begun ends at once, but keeps its place in the order, since
    /// later work may be waiting through it for earlier work.
    pub fn cancel(&self, job: &Job) {
        job.task.stop();
        if !crate::base::process::is_forked()
            && let Ok(mut body) = job.body.try_lock()
            && body.began.is_none()
            && let Some(work) = body.work.take()
        {
            body.cancelled_early = Some(lock(&self.run_queue).poisons(job, &Error::Cancelled));
            drop(body);
            catch_panic(|| drop(work));
            job.publish(Err(Error::Cancelled), None);
        }
    }
}
