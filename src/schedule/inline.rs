//! A copy that its caller makes at once, with a place in the order and no job.

use std::time::{Duration, Instant};

use super::{Report, Scheduler, Urgency};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::access::Access;
use crate::planner::order::JobId;
use crate::planner::route::Route;

/// It changes whenever work is submitted.
#[derive(Clone, Copy)]
pub struct Stamp(JobId);

impl Scheduler {
    /// Whether any copy at all could be made inline now.
    pub fn is_quiet(&self) -> bool {
        self.resources.trace.is_none()
            && lock(&self.run_queue).is_empty()
            && lock(&self.stuck).is_empty()
    }

    /// It is `None` unless a copy with these accesses could be made inline now.
    pub fn stamp_if_clear(&self, accesses: &[Access]) -> Option<Stamp> {
        let mut run_queue = lock(&self.run_queue);
        let is_clear = accesses.iter().all(|access| run_queue.is_clear(access));
        (is_clear && self.resources.trace.is_none()).then(|| Stamp(run_queue.last_id()))
    }

    /// Runs `copy`, which must not panic. `None` means that the bytes are in use or poisoned, that work has
    /// been submitted `since` a stamp, or that a timeline is being written. The caller then submits a job instead.
    pub fn inline(
        &self,
        route: Route,
        accesses: &[Access],
        since: Option<Stamp>,
        copy: impl FnOnce() -> Result<()>,
    ) -> Option<Result<Report>> {
        let began = self.resources.trace.is_none().then(Instant::now)?;
        let mut run_queue = lock(&self.run_queue);
        if since.is_some_and(|Stamp(id)| id != run_queue.last_id()) {
            return None;
        }
        let id = run_queue.add_inline(accesses)?;
        drop(run_queue);
        let (outcome, bytes) = (copy(), accesses[0].bytes.bounds().len());
        if lock(&self.run_queue).retire_inline(id, accesses, &outcome) {
            self.wake(Urgency::Now);
        }
        let (elapsed, queued) = (began.elapsed(), Duration::ZERO);
        Some(outcome.map(|()| Report { route, bytes, link_bytes: bytes, elapsed, queued }))
    }
}
