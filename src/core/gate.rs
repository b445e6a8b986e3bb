//! Submits a plan once an app's events have completed, without blocking the caller.
//!
//! The plan joins the engine's order only then. Any sooner, it could hold up the very transfer that
//! the app's work is waiting for. Until then a job of the class `Fence` stands in for it.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::error::Result;
use crate::core::Core;
use crate::core::plan::Plan;
use crate::driver::cuda::Mark;
use crate::driver::opencl::Event;
use crate::memory::access::Access;
use crate::route::task::Task;
use crate::schedule::transfer::Transfer;
use crate::schedule::{JobClass, JobSpec};

/// What a stand-in job waits for.
pub enum Gate {
    /// The plan is submitted after the events, with the marks of the app's CUDA streams.
    Closed(Vec<Event>, Arc<Plan>, Vec<Mark>),
    /// The plan has been submitted already.
    Open(Transfer),
}

impl Gate {
    /// The description of the stand-in job, which is ordered only by `accesses`.
    pub fn spec(&self, accesses: SmallVec<[Access; 2]>) -> JobSpec {
        let &JobSpec { operation, route, bytes, .. } = match self {
            Self::Closed(_, plan, _) => &plan.spec,
            Self::Open(transfer) => &transfer.job.spec,
        };
        JobSpec { operation, route, bytes, class: JobClass::Fence, accesses }
    }

    /// Ends as the plan's own job does, and passes on its progress. It cancels that job when the task
    /// is cancelled, or when `should_stop` holds.
    pub async fn pass(self, core: &Core, task: &Task, should_stop: fn() -> bool) -> Result<()> {
        let check_cancelled = || {
            if should_stop() {
                task.stop();
            }
            task.check_cancelled()
        };
        let transfer = match self {
            Self::Open(transfer) => transfer,
            Self::Closed(events, plan, marks) => {
                for event in &events {
                    task.poll_until(|| {
                        Ok(check_cancelled().and_then(|()| event.is_complete())?.then_some(()))
                    })
                    .await?;
                }
                core.submit_marked(plan, marks)?
            }
        };
        transfer.drive_within(task, || check_cancelled().is_err()).await
    }
}
