//! Lets the caller enqueue its own commands, such as kernels, and waits for them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::base::error::{BoxError, Error, Result};
use crate::driver::opencl::{Commands, Context, QueueRole, Raw, exclusively};
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::region::Region;
use crate::route::task::Task;

pub async fn launch(
    task: &Task,
    context: &Context,
    reads: &[Region],
    writes: &[Region],
    enqueue: impl FnOnce(Raw) -> Result<(), BoxError>,
) -> Result<()> {
    let queue = context.queue(QueueRole::Compute)?;
    let mut requests: Vec<_> =
        reads.iter().map(|region| region.storage.lock_request(LockMode::Read)).collect();
    requests
        .extend(writes.iter().map(|region| region.storage.lock_request(LockMode::Write(queue.id))));
    let _lock = task.acquire(BufferLock::request(requests)).await?;
    let _writing = task.writing()?;
    let mut enqueue = Some(enqueue);
    // Another closure may be running, even further up this thread's stack.
    let launching = task.poll_until(|| {
        let Some((_alone, enqueue)) =
            context.launching.try_lock().ok().and_then(|lock| Some((lock, enqueue.take()?)))
        else {
            return Ok(None);
        };
        let call = || exclusively(context.info(), || enqueue(queue.raw()));
        Ok(Some(match catch_unwind(AssertUnwindSafe(call)) {
            Ok(called) => called.map_err(|error| Error::Closure(Arc::from(error))),
            Err(panic) => Err(Error::from_panic(&*panic)),
        }))
    });
    let called = launching.await?;
    // The closure may have enqueued something before it failed, so its queue is always drained.
    let drain =
        |commands: &mut Commands<'_>| commands.marker().inspect_err(|_| drop(queue.finish()));
    called.and(task.run(&queue, drain).await)
}
