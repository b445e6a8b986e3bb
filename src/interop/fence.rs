//! Makes a plan act like a command in an app's queues, without blocking the caller.
//!
//! A marker in each queue tells us when the app's earlier work has ended, and a barrier on a user
//! event holds its later work until the job has. The markers go in before the job takes its place in
//! the order, and the barriers after. So a job only ever waits for the barriers of earlier jobs, and
//! threads that share queues form no cycle.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::exit::BarrierPermit;
use crate::base::sync::lock;
use crate::base::units::MIB;
use crate::core::Core;
use crate::core::plan::Plan;
use crate::driver::mark::Mark;
use crate::driver::opencl::{Event, UserEvent};
use crate::interop::Queue;
use crate::interop::backlog::Permit;
use crate::memory::access::Access;
use crate::memory::registry;
use crate::schedule::Launch;
use crate::schedule::transfer::Transfer;

/// Holding a queue with a barrier and opening it again takes about 0.6 ms. So the caller waits for a copy
/// of up to this length: briefly for its queues to turn out idle, and then a little longer for its end.
const SHORT_COPY: usize = MIB;
const MARKER_WAIT: Duration = Duration::from_micros(100);
const COPY_WAIT: Duration = Duration::from_micros(500);

/// What is kept until the job has ended. Fields drop in order, so the barriers open first.
struct Barriers {
    user_events: Mutex<Vec<UserEvent>>,
    permit: Permit,
    queues: Vec<Queue>,
    _exit_permit: BarrierPermit,
}

impl Barriers {
    /// Returns the event of the barrier in the last queue.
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
    let barriers = Arc::new(Barriers {
        user_events: Mutex::default(),
        permit,
        queues,
        _exit_permit: exit_permit,
    });
    let (is_short, held) = (plan.spec.bytes <= SHORT_COPY, barriers.clone());
    let epilogue = move |outcome: Result<(), &Error>| {
        outcome.unwrap_or_else(on_failure);
        drop(held);
    };
    let launch = Launch {
        marks: awaited.into_iter().chain(markers).map(Mark::Event).collect(),
        epilogue: Some(Box::new(epilogue)),
        holds_app_queues: true,
        ..Launch::default()
    };
    let transfer = core.submit(plan, launch)?;
    if is_short && barriers.permit.is_first() && transfer.ends_soon(MARKER_WAIT, COPY_WAIT) {
        return Ok((transfer, last_marker));
    }
    match barriers.close() {
        Ok(event) => Ok((transfer, event)),
        Err(error) => {
            // Without barriers, the app's later work would meet the running copy.
            transfer.cancel();
            let _ = transfer.wait();
            Err(error)
        }
    }
}
