//! A place in the order for work that the caller does itself, such as touching host memory.

use std::cell::RefCell;
use std::sync::Arc;

use super::Scheduler;
use super::job::{Class, Job, Spec};
use crate::error::{Error, Result};
use crate::plan::route::Route;
use crate::storage::Access;
use crate::sync::{contain, lock};

thread_local! {
    static HELD: RefCell<Vec<Access>> = const { RefCell::new(Vec::new()) };
}

/// Refuses work that would wait for a hold of the very thread that submits it.
pub(super) fn refuse_self_conflict(accesses: &[Access]) -> Result<()> {
    let clash = |held: &Access| accesses.iter().any(|access| access.conflicts_with(held));
    let found = HELD.try_with(|held| held.borrow().iter().find(|held| clash(held)).cloned());
    match found.ok().flatten() {
        Some(held) => Err(Error::InUse { bytes: held.bytes, holder: "this thread's own closure" }),
        None => Ok(()),
    }
}

struct Hold<'a> {
    scheduler: &'a Scheduler,
    job: Arc<Job>,
    outcome: Result<()>,
}

impl Scheduler {
    /// Runs `inside` on this thread after all earlier work that conflicts with `access`, and
    /// before all later.
    pub fn hold<T>(&self, access: Access, inside: impl FnOnce() -> T) -> Result<T> {
        let job = self.add(held(access.clone()), self.task(), None)?;
        self.help_until(&job, None, || job.is_admitted());

        // An exit handler's thread has lost its locals.
        let _ = HELD.try_with(|held| held.borrow_mut().push(access.clone()));
        // If `inside` unwinds, this outcome stands, and a half-written range is marked.
        let outcome = Err(Error::Panic("in a closure that held host memory".into()));
        let mut hold = Hold { scheduler: self, job, outcome };
        // A copy that timed out may still read these bytes, which `&mut` cannot allow.
        let shared = access.write && access.root.is_stuck();
        let allowed =
            if shared { Err(Error::Stalled { what: "a buffer" }) } else { access.check() };
        let result = allowed.map(|()| inside());
        hold.outcome = result.as_ref().map(drop).map_err(Error::clone);
        result
    }

    /// As `hold`, for code that touches no bytes. It cannot fail, so a borrow's end can rely on it.
    pub fn drain(&self, access: Access, inside: impl FnOnce()) {
        let job = lock(&self.board).add(held(access), self.task(), None);
        while !job.is_admitted() {
            contain(|| self.help_until(&job, None, || job.is_admitted()));
        }
        inside();
        // As a cancel that spoils nothing, so that it heals nothing either.
        self.retire(&job, &Err(Error::Cancelled), Some(false));
    }
}

fn held(access: Access) -> Spec {
    let accesses = [access].into_iter().collect();
    Spec { operation: "host access", route: Route::Direct, bytes: 0, class: Class::Held, accesses }
}

impl Drop for Hold<'_> {
    fn drop(&mut self) {
        let _ = HELD.try_with(|held| held.borrow_mut().pop());
        let began = !matches!(self.outcome, Err(Error::Stalled { .. }));
        self.scheduler.retire(&self.job, &self.outcome, Some(began));
    }
}
