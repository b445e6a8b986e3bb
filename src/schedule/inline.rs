//! A copy that its caller makes at once, with a place in the order and no job.

use std::time::{Duration, Instant};

use super::{Report, Scheduler, Urgency};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::access::Access;
use crate::planner::route::Route;

impl Scheduler {
    /// Runs `copy`, which must not panic. `None` means that the bytes are in use or poisoned, or
    /// that a timeline is being written. The caller then submits a job instead.
    pub fn inline(
        &self,
        route: Route,
        accesses: &[Access],
        copy: impl FnOnce() -> Result<()>,
    ) -> Option<Result<Report>> {
        let began = self.resources.trace.is_none().then(Instant::now)?;
        let id = lock(&self.run_queue).add_inline(accesses)?;
        let (outcome, bytes) = (copy(), accesses[0].bytes.bounds().len());
        if lock(&self.run_queue).retire_inline(id, accesses, &outcome) {
            self.wake(Urgency::Now);
        }
        let (elapsed, queued) = (began.elapsed(), Duration::ZERO);
        Some(outcome.map(|()| Report {
            route,
            bytes,
            link_bytes: bytes,
            elapsed,
            queued,
        }))
    }
}
