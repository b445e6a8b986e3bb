//! Work that a device does by its own commands: a copy within it or from an AMD peer, and a fill.

use super::Chunk;
use super::chunk_end::mem_of;
use super::pipeline::pipeline;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::opencl::{Commands, QueueRole};
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::chunks::Chunking;
use crate::route::chunk_end::ChunkEnd;
use crate::route::packer::Packer;
use crate::route::task::Task;

pub async fn copy(Chunk { task, src, dst, len, .. }: Chunk<'_>) -> Result<()> {
    if let (ChunkEnd::Contiguous(src, from), ChunkEnd::Contiguous(dst, to)) = (src, dst) {
        // Within one allocation, the lock for writing covers reading too.
        let read = Some(src).filter(|_| src.allocation.id != dst.allocation.id);
        return write(task, read, dst, |commands| {
            commands.copy((mem_of(src), from), (mem_of(dst), to), len)
        })
        .await;
    }
    Box::pin(async {
        let (from, to) = (
            Packer::open(task, src, Direction::Read, len)?,
            Packer::open(task, dst, Direction::Write, len)?,
        );
        let packed = from.context.scratch(len)?;
        from.copy_packed(&packed, None).await?;
        to.copy_packed(&packed, None).await
    })
    .await
}

/// Gives false if the driver refused, and the chunk has to be staged. An end that the peer cannot
/// reach where it lies goes through scratch memory on its own device.
pub async fn copy_from_amd_peer(Chunk { task, src, dst, len, choice }: Chunk<'_>) -> Result<bool> {
    let (from, to) = (
        Packer::open(task, src, Direction::Read, len)?,
        Packer::open(task, dst, Direction::Write, len)?,
    );
    let (src, dst) = (src.reachable_by_peers(), dst.reachable_by_peers());
    let packed = src.is_none().then(|| from.context.scratch(len)).transpose()?;
    let arrived = dst.is_none().then(|| to.context.scratch(len)).transpose()?;
    let [source, target] = [(src, &packed), (dst, &arrived)].map(|ends| match ends {
        (Some((storage, offset)), _) => (mem_of(storage), offset),
        (None, scratch) => (scratch.as_deref().expect("it was taken above"), 0),
    });
    if let Some(packed) = &packed {
        from.copy_packed(packed, None).await?;
    }
    let queue = task.queue_in(to.context, QueueRole::Write)?;
    let modes = [(src, LockMode::Read), (dst, LockMode::Write(queue.id))];
    let locks = task
        .acquire(BufferLock::request(modes.map(|(end, mode)| end?.0.lock_request(mode))))
        .await?;
    let writing = task.writing()?;
    let outcome = task.run(&queue, |commands| commands.copy_from_peer(source, target, len)).await;
    drop((locks, writing));
    if outcome.is_err()
        && !choice.forced
        && [source, target].iter().any(|end| end.0.amd_peer_obstacle().is_some())
    {
        return Ok(false);
    }
    outcome?;
    if let Some(arrived) = &arrived {
        to.copy_packed(arrived, None).await?;
    }
    Ok(true)
}

pub async fn zero(task: &Task, region: &Region) -> Result<()> {
    let chunks = Chunking::ON_DEVICE.cut(region.len).map(|chunk| {
        write(task, None, &region.storage, move |commands| {
            commands.zero(mem_of(&region.storage), region.offset + chunk.start, chunk.len())
        })
    });
    pipeline(task, Chunking::ON_DEVICE.depth, chunks).await
}

/// Runs commands that write `dst`, and may read `src`.
async fn write(
    task: &Task,
    src: Option<&Storage>,
    dst: &Storage,
    enqueue: impl FnOnce(&mut Commands<'_>) -> Result<()>,
) -> Result<()> {
    let queue = task
        .queue_for(dst.opencl().expect("only an OpenCL buffer has commands"), Direction::Write)?;
    let locks = [
        src.and_then(|src| src.lock_request(LockMode::Read)),
        dst.lock_request(LockMode::Write(queue.id)),
    ];
    let _guards = (task.acquire(BufferLock::request(locks)).await?, task.writing()?);
    task.run(&queue, enqueue).await
}
