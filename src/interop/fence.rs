//! Makes a transfer act as if it stood in an app's queues, without blocking the caller.
//!
//! A marker in each queue tells us when the app's earlier work has ended, and a barrier on a user
//! event holds its later work until the transfer has.

use std::future::poll_fn;
use std::sync::Mutex;
use std::task::Poll;
use std::time::Instant;

use super::Queue;
use super::backlog::Room;
use crate::backend::opencl::{Event, Latch};
use crate::engine::{Engine, Planned};
use crate::error::{Error, Result};
use crate::exit::{HoldingQueues, Stage};
use crate::route::Task;
use crate::schedule::{Class, Spec};
use crate::storage::{Access, registry};
use crate::sync::lock;
use crate::transfer::Transfer;

/// Everything that is kept until the barriers open. Fields drop in order: the latches first.
struct Fence {
    latches: Vec<Latch>,
    _room: Room,
    awaited: Vec<Event>,
    queues: Vec<Queue>,
    copy: Planned,
    engine: Engine,
    _leave: HoldingQueues,
}

/// Returns the transfer, and the event of the barrier in the last of `queues`. `on_failure` runs
/// before the barriers open.
pub fn enqueue(
    engine: &Engine,
    leave: HoldingQueues,
    copy: Planned,
    mut queues: Vec<Queue>,
    awaited: Vec<Event>,
    on_failure: impl FnOnce(&Error) + Send + 'static,
) -> Result<(Transfer, Option<Event>)> {
    // Two threads that interleaved their markers and barriers could each wait behind the other's.
    static FENCING: Mutex<()> = Mutex::new(());

    queues.dedup_by_key(|queue| queue.queue.raw());
    // Fences in one queue cannot end out of turn, so only the first of each needs polling.
    let turn = |queue: &Queue| Access::whole(registry::app_root(queue.queue.raw() as usize));
    let (route, bytes, accesses) =
        (copy.method.route, copy.src.len, queues.iter().map(turn).collect());
    let spec = Spec { operation: "copy", route, bytes, class: Class::Fence, accesses };
    let _room = Room::wait_for(&queues);
    let mut fence = Fence {
        latches: Vec::new(),
        _room,
        awaited,
        queues,
        copy,
        engine: engine.clone(),
        _leave: leave,
    };

    let _fencing = lock(&FENCING);
    for queue in &fence.queues {
        fence.awaited.push(queue.queue.marker()?);
    }
    let mut last = None;
    for queue in &fence.queues {
        let latch = Latch::new(&queue.device().context)?;
        last = Some(queue.queue.barrier(&latch)?);
        fence.latches.push(latch);
    }
    let transfer = engine.submit(spec, |task| async move {
        let outcome = fence.pass(&task).await.inspect_err(on_failure);
        drop(fence);
        outcome
    })?;
    Ok((transfer, last))
}

impl Fence {
    async fn pass(&self, task: &Task) -> Result<()> {
        let go_on = || {
            if Stage::Impatient.is_reached() {
                task.stop();
            }
            task.go_on()
        };
        for event in &self.awaited {
            task.until(|| Ok(go_on().and_then(|()| event.is_complete())?.then_some(()))).await?;
        }
        // Only now does the copy join the order: earlier, it could hold up the very transfer
        // that the app's work is waiting for.
        let submitted = Instant::now();
        let copy = self.engine.submit_copy(self.copy.clone())?;
        poll_fn(|_| {
            if go_on().is_err() {
                copy.cancel();
            }
            let outcome = copy.glance();
            task.arrived(copy.bytes_done() - task.bytes());
            outcome.map_or(Poll::Pending, |outcome| {
                Poll::Ready(outcome.map(|report| {
                    task.takes(report.route, self.copy.method.route);
                    task.late_start.get_or_init(|| submitted + report.queued);
                }))
            })
        })
        .await
    }
}
