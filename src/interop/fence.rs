//! Makes a plan act like a command in an app's queues, without blocking the caller.
//!
//! A marker in each queue tells us when the app's earlier work has ended, and a barrier on a user
//! event holds its later work until the job has. The markers go in before the job takes its place in
//! the order, and the barriers after. So a job only ever waits for the barriers of earlier jobs, and
//! threads that share queues form no cycle. An earlier exchange puts no more commands into the app's queues
//! from then on, since they would land behind the barriers.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::exit::BarrierPermit;
use crate::base::sync::lock;
use crate::base::units::MIB;
use crate::core::Core;
use crate::core::plan::Plan;
use crate::driver::info::DeviceInfo;
use crate::driver::mark::Mark;
use crate::driver::opencl::{Event, UserEvent};
use crate::interop::Queue;
use crate::interop::backlog::Permit;
use crate::memory::access::Access;
use crate::memory::registry;
use crate::schedule::transfer::Transfer;
use crate::schedule::{Epilogue, Launch};

/// Holding a queue with a barrier and opening it again takes about 0.6 ms. So the caller waits for a copy
/// of up to this length: briefly for its queues to turn out idle, and then a little longer for its end.
const SHORT_COPY: usize = MIB;
const MARKER_WAIT: Duration = Duration::from_micros(100);
const COPY_WAIT: Duration = Duration::from_micros(500);

/// The right to hold some of an app's queues, and the barriers that do so. The job keeps it until its end.
/// Fields drop in order, so the barriers open first.
pub struct Fence {
    user_events: Mutex<Vec<UserEvent>>,
    /// It runs before the barriers open.
    on_end: Mutex<Option<Epilogue>>,
    permit: Permit,
    queues: Vec<Queue>,
    _exit_permit: BarrierPermit,
}

impl Fence {
    fn new(permit: Permit, queues: Vec<Queue>, _exit_permit: BarrierPermit) -> Arc<Self> {
        let (user_events, on_end) = Default::default();
        Arc::new(Self { user_events, on_end, permit, queues, _exit_permit })
    }

    /// For a caller that must not block, and that puts the barrier into the queue itself.
    pub fn without_waiting(queue: usize, info: &DeviceInfo) -> Option<Arc<Self>> {
        let exit_permit = BarrierPermit::try_new().filter(|_| info.quirks.barriers_tested)?;
        Some(Self::new(Permit::try_for(queue, info)?, Vec::new(), exit_permit))
    }

    pub fn on_end(&self, on_end: impl FnOnce(Result<Duration, &Error>) + Send + 'static) {
        *lock(&self.on_end) = Some(Box::new(on_end));
    }

    pub fn end(&self, outcome: Result<Duration, &Error>) {
        let on_end = lock(&self.on_end).take();
        on_end.into_iter().for_each(|on_end| on_end(outcome));
    }

    /// Submits the plan behind some events. The job ends the fence.
    pub fn submit(
        self: &Arc<Self>,
        core: &Core,
        plan: Plan,
        awaited: impl IntoIterator<Item = Event>,
    ) -> Result<Transfer> {
        let fence = self.clone();
        let launch = Launch {
            marks: awaited.into_iter().map(Mark::Event).collect(),
            epilogue: Some(Box::new(move |outcome| fence.end(outcome))),
            holds_app_queues: true,
            ..Launch::default()
        };
        core.submit(plan, launch).inspect(|_| core.scheduler.close_app_queues())
    }

    /// Puts a barrier into each queue, and returns the event of the last.
    fn close(&self) -> Result<Event> {
        let mut last = None;
        for queue in &self.queues {
            let user_event = UserEvent::new(&queue.device().context)?;
            last = Some(queue.queue.barrier(&user_event)?);
            lock(&self.user_events).push(user_event);
        }
        Ok(last.expect("there is a queue"))
    }
}

/// Submits the plan behind the `awaited` events and the earlier work in the queues, which are retained.
/// Returns the transfer, and an event of the last queue that completes once that has ended. `on_failure`
/// runs before the barriers open.
pub fn enqueue(
    core: &Core,
    exit_permit: BarrierPermit,
    mut plan: Plan,
    awaited: Vec<Event>,
    mut queues: Vec<Queue>,
    on_failure: impl FnOnce(&Error) + Send + 'static,
) -> Result<(Transfer, Event)> {
    queues.dedup_by_key(|queue| queue.queue.raw());
    // The fences of one queue end in order, so they are ordered here too and only the first is polled.
    let turn_in =
        |queue: &Queue| Access::turn_at(&registry::app_allocation(queue.queue.raw().addr()));
    plan.spec.accesses.extend(queues.iter().map(turn_in));
    let permit = Permit::wait_for(&queues);
    let markers = queues.iter().map(|queue| queue.queue.marker()).collect::<Result<Vec<_>>>()?;
    let last_marker = markers.last().expect("there is a queue").retained()?;
    let (fence, is_short) =
        (Fence::new(permit, queues, exit_permit), plan.spec.bytes <= SHORT_COPY);
    fence.on_end(|outcome| _ = outcome.map_err(on_failure));
    let transfer = fence.submit(core, plan, awaited.into_iter().chain(markers))?;
    if is_short && fence.permit.is_first() && transfer.ends_soon(MARKER_WAIT, COPY_WAIT) {
        return Ok((transfer, last_marker));
    }
    match fence.close() {
        Ok(event) => Ok((transfer, event)),
        Err(error) => {
            // Without barriers, the app's later work would meet the running copy. The caller hears why.
            fence.on_end(|_| ());
            transfer.cancel();
            let _ = transfer.wait();
            Err(error)
        }
    }
}
