//! Lets a job that only waits for another rank rest until a packet comes for it.
//!
//! Whatever a route can wait for either keeps the job's waker, or wakes it at once to be polled again.
//! A job that a poll has left unwoken is parked, and costs nothing however many others are.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::task::Wake;

use super::{Scheduler, Urgency};
use crate::base::sync::lock;
use crate::planner::order::JobId;

pub struct Parking {
    job: JobId,
    scheduler: Weak<Scheduler>,
    is_woken: AtomicBool,
    is_parked: AtomicBool,
}

impl Parking {
    pub fn new(job: JobId, scheduler: Weak<Scheduler>) -> Arc<Self> {
        Arc::new(Self { job, scheduler, is_woken: false.into(), is_parked: false.into() })
    }

    pub fn begin_poll(&self) {
        self.is_woken.store(false, SeqCst);
    }

    /// The caller holds the job's lock, and has polled it since `begin_poll`.
    pub fn park_unless_woken(&self, scheduler: &Scheduler) {
        if self.is_woken.load(SeqCst) {
            return;
        }
        let mut run_queue = lock(&scheduler.run_queue);
        // A waker that misses this flag has already set the other.
        self.is_parked.store(true, SeqCst);
        if !self.is_woken.load(SeqCst) {
            run_queue.park(self.job);
        }
    }
}

impl Wake for Parking {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        if self.is_parked.load(SeqCst)
            && self.is_parked.swap(false, SeqCst)
            && let Some(scheduler) = self.scheduler.upgrade()
        {
            lock(&scheduler.run_queue).unpark(self.job);
            scheduler.wake(Urgency::Now);
        }
    }
}
