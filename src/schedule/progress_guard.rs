//! Lets a thread that must poll anyway do the background thread's work meanwhile. An MPI launcher
//! often binds a process to one core, on which two polling threads would only slow each other.

use std::sync::atomic::Ordering::SeqCst;

use super::Scheduler;
use crate::base::sync::lock;

pub struct ProgressGuard<'a>(&'a Scheduler);

impl Scheduler {
    /// The caller calls [`ProgressGuard::drive`] often, and waits for no transfer, until it drops this.
    pub fn progress_guard(&self) -> ProgressGuard<'_> {
        self.progress_guards.fetch_add(1, SeqCst);
        ProgressGuard(self)
    }
}

impl ProgressGuard<'_> {
    /// Says whether anything happened.
    pub fn drive(&self) -> bool {
        self.0.poll_stuck();
        self.0.drive_unawaited() == Some(true)
    }
}

impl Drop for ProgressGuard<'_> {
    fn drop(&mut self) {
        self.0.progress_guards.fetch_sub(1, SeqCst);
        let running = !lock(&self.0.run_queue).running.is_empty();
        if running || !lock(&self.0.stuck).is_empty() {
            self.0.wake(true);
        }
    }
}
