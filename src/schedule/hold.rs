//! A place in the order for work that the caller does itself, such as touching host memory.

use std::cell::RefCell;
use std::slice;
use std::sync::{Arc, MutexGuard};

use smallvec::smallvec;

use super::Scheduler;
use super::job::{Job, JobClass, JobSpec, Launch};
use super::run_queue::RunQueue;
use crate::base::error::{Error, Result};
use crate::base::sync::{catch_panic, lock};
use crate::memory::access::Access;
use crate::planner::route::Route;
use crate::route::task::Task;

thread_local! {
    static HELD: RefCell<Vec<Access>> = const { RefCell::new(Vec::new()) };
}

/// Refuses work that would wait for a hold of the very thread that submits it.
pub(super) fn refuse_self_conflict(accesses: &[Access]) -> Result<()> {
    let clash = |held: &Access| accesses.iter().any(|access| access.conflicts_with(held));
    let found = HELD.try_with(|held| held.borrow().iter().find(|held| clash(held)).cloned());
    match found.ok().flatten() {
        Some(held) => Err(Error::InUse {
            bytes: held.allocation.offsets_of(&held.bytes.bounds()),
            holder: "this thread's own closure",
        }),
        None => Ok(()),
    }
}

struct Hold<'a> {
    scheduler: &'a Scheduler,
    job: Arc<Job>,
    outcome: Result<()>,
}

impl Scheduler {
    /// Whether a job or a claim conflicts with this access. A tail does not count.
    pub fn has_job_on(&self, access: &Access) -> bool {
        lock(&self.run_queue).has_job_on(access)
    }

    /// Runs `inside` on this thread after all earlier work that conflicts with `access`, and
    /// before all later.
    pub fn hold<T>(self: &Arc<Self>, access: Access, inside: impl FnOnce() -> T) -> Result<T> {
        let job = self.add_held(self.admissible(slice::from_ref(&access))?, access.clone());
        self.help_until(&job, None, || job.is_admitted());

        // In an exit handler, the thread's locals have been destroyed already.
        let _ = HELD.try_with(|held| held.borrow_mut().push(access.clone()));
        // If `inside` unwinds, this outcome stands, and a half-written range is marked.
        let outcome = Err(Error::Panic("in a closure that held host memory".into()));
        let mut hold = Hold { scheduler: self, job, outcome };
        // A copy that timed out may still read these bytes, which `&mut` cannot allow.
        let shared = access.direction.is_write() && access.allocation.is_stuck();
        let allowed =
            if shared { Err(Error::Stalled { what: "a buffer" }) } else { access.check() };
        let result = allowed.map(|()| inside());
        hold.outcome = result.as_ref().map(drop).map_err(Error::clone);
        result
    }

    /// As `hold`, for code that touches no bytes. It cannot fail, so a borrow's end can rely on it.
    pub fn drain(self: &Arc<Self>, access: Access, inside: impl FnOnce()) {
        // No work runs in a forked child.
        if crate::base::process::is_forked() {
            return inside();
        }
        let job = self.add_held(lock(&self.run_queue), access);
        while !job.is_admitted() {
            catch_panic(|| self.help_until(&job, None, || job.is_admitted()));
        }
        inside();
        // This retires the job without changing which ranges are poisoned.
        self.retire(&job, &Err(Error::Cancelled), Some(false));
    }

    fn add_held(
        self: &Arc<Self>,
        mut run_queue: MutexGuard<'_, RunQueue>,
        access: Access,
    ) -> Arc<Job> {
        let spec = JobSpec {
            operation: "host access",
            route: Route::Direct,
            bytes: 0,
            class: JobClass::Held,
            accesses: smallvec![access],
        };
        let task = Arc::new(Task::new(self.resources.clone(), None, None));
        run_queue.add(spec, |spec, id| Job::new(self, id, spec, task, None, Launch::default()))
    }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let _ = HELD.try_with(|held| held.borrow_mut().pop());
        let began = !matches!(self.outcome, Err(Error::Stalled { .. }));
        self.scheduler.retire(&self.job, &self.outcome, Some(began));
    }
}
