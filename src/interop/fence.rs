//! Makes a transfer act like a command in an app's queues, without blocking the caller.
//!
//! A marker in each queue tells us when the app's earlier work has ended, and a barrier on a user
//! event holds its later work until the transfer has.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use crate::base::error::{Error, Result};
use crate::base::exit::{BarrierPermit, Stage};
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::gate::Gate;
use crate::driver::opencl::{Event, UserEvent};
use crate::interop::Queue;
use crate::interop::backlog::Permit;
use crate::memory::access::Access;
use crate::memory::registry;
use crate::schedule::transfer::Transfer;

/// What is kept until the transfer has ended. Fields drop in order, so the barriers open first.
struct Barriers {
    user_events: Vec<UserEvent>,
    _permit: Permit,
    queues: Vec<Queue>,
    _exit_permit: BarrierPermit,
}

/// Returns the transfer, and the event of the barrier in the last of `queues`. `on_failure` runs
/// before the barriers open.
pub fn enqueue(
    core: &Arc<Core>,
    exit_permit: BarrierPermit,
    mut gate: Gate,
    mut queues: Vec<Queue>,
    on_failure: impl FnOnce(&Error) + Send + 'static,
) -> Result<(Transfer, Event)> {
    // Two threads that interleaved their markers and barriers could each wait behind the other's.
    static FENCING: Mutex<()> = Mutex::new(());
    queues.dedup_by_key(|queue| queue.queue.raw());
    // The fences of one queue end in order, so they are ordered here too and only the first is polled.
    let spec = gate.spec(queues.iter().map(place_in_queue).collect());
    let _permit = Permit::wait_for(&queues);
    let mut barriers =
        Barriers { user_events: Vec::new(), _permit, queues, _exit_permit: exit_permit };
    let _fencing = lock(&FENCING);
    if let Gate::Closed(awaited, ..) = &mut gate {
        for queue in &barriers.queues {
            awaited.push(queue.queue.marker()?);
        }
    }
    let mut last = None;
    for queue in &barriers.queues {
        let user_event = UserEvent::new(&queue.device().context)?;
        last = Some(queue.queue.barrier(&user_event)?);
        barriers.user_events.push(user_event);
    }
    let (scheduler, core) = (&core.scheduler, core.clone());
    let transfer = scheduler.submit(spec, |task| async move {
        let outcome = gate
            .pass(&core, &task, || Stage::Cancelling.is_reached())
            .await
            .inspect_err(on_failure);
        drop(barriers);
        outcome
    })?;
    Ok((transfer, last.expect("there is a queue")))
}

/// If the queues and the `awaited` events have nothing left to do, this gives a marker of the last
/// queue that has completed. It takes at most a tenth of a millisecond to find out.
pub fn marker_if_idle(core: &Core, queues: &[Queue], awaited: &[Event]) -> Option<Event> {
    const MARKER_TIME: Duration = Duration::from_micros(100);
    queues.iter().all(|queue| core.scheduler.is_clear(&place_in_queue(queue))).then_some(())?;
    let mut markers: Vec<_> =
        queues.iter().map(|queue| queue.queue.marker()).collect::<Result<_>>().ok()?;
    let began = Instant::now();
    for event in awaited.iter().chain(&markers) {
        while !event.is_complete().ok()? {
            (began.elapsed() < MARKER_TIME).then(thread::yield_now)?;
        }
    }
    markers.pop()
}

fn place_in_queue(queue: &Queue) -> Access {
    Access::turn_at(&registry::app_allocation(queue.queue.raw().addr()))
}
