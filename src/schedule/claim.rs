//! Keeps other work off the bytes of a job that depends on another rank.
//!
//! Work that waited for such a job might wait for ever, so it is refused instead. The claim lasts until
//! the caller has been told of the job's end, so that a refusal depends on the calls and never on timing.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::Scheduler;
use crate::base::error::Result;
use crate::base::process;
use crate::base::sync::lock;
use crate::memory::access::{Access, Accesses};
use crate::planner::order::JobId;

pub struct Claim {
    scheduler: Arc<Scheduler>,
    id: JobId,
    accesses: Accesses,
    is_released: AtomicBool,
}

impl Scheduler {
    /// A job that is then submitted with this claim is never refused.
    pub fn claim(self: &Arc<Self>, accesses: &Accesses) -> Result<Arc<Claim>> {
        let id = self.admissible(accesses)?.claim(accesses);
        let (scheduler, accesses) = (self.clone(), accesses.clone());
        Ok(Arc::new(Claim { scheduler, id, accesses, is_released: false.into() }))
    }

    /// Stops the jobs with other ranks that conflict with `access`, and waits until they have ended.
    pub fn cancel_remote_work_on(&self, access: &Access) {
        if process::is_forked() {
            return;
        }
        let jobs = lock(&self.run_queue).remote_jobs_on(access);
        for job in jobs {
            self.cancel(&job);
            self.wait(&job, None);
        }
    }
}

impl Claim {
    pub fn release(&self) {
        if !self.is_released.swap(true, SeqCst) && !process::is_forked() {
            lock(&self.scheduler.run_queue).release(self.id, &self.accesses);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.release();
    }
}
