//! A copy through the pool: a read into a slot, and then a write out of it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Chunk;
use super::pipeline::pipeline;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::span::Span;
use crate::route::chunk_end::ChunkEnd;
use crate::route::port::HostCopy;
use crate::route::slot_copy::copy_slot;
use crate::route::task::{CountGuard, Task};

/// Bounds the reads that one pair of devices has under way. Two keep the link busy. More push slots
/// out of the host's cache, and enqueuing them can delay the first write.
pub struct ReadLimit {
    running: AtomicUsize,
    max: usize,
}

impl ReadLimit {
    /// Separate moves, up to eight, all have their first read under way at once.
    pub fn max_for(moves: usize) -> usize {
        moves.clamp(2, 8)
    }

    pub fn for_moves(count: usize) -> Self {
        Self { running: 0.into(), max: Self::max_for(count) }
    }

    async fn acquire(&self, task: &Task) -> Result<CountGuard<'_>> {
        task.poll_until(|| Ok((self.running.load(Relaxed) < self.max).then_some(()))).await?;
        task.count(&self.running)
    }
}

pub async fn copy(chunk: Chunk<'_>, reads: &ReadLimit) -> Result<()> {
    let Chunk { task, src, dst, len, choice } = chunk;
    task.await_app_streams().await?;
    let by_drivers =
        choice.map == [false; 2] && [src, dst].iter().all(|end| !end.storage().is_host());
    let reading = if by_drivers { Some(reads.acquire(task).await?) } else { None };
    // Pinned memory that holds a packed chunk as it is needs no slot in between.
    for (host_direction, [host_end, other]) in
        [(Direction::Read, [src, dst]), (Direction::Write, [dst, src])]
    {
        if let ChunkEnd::Contiguous(storage, offset) = host_end
            && let Some(host) = storage.host()
            && !host.is_borrowed
            && storage.is_pinned_for(other.storage())
        {
            let _writing = task.writing_if(host_direction)?;
            let span = host.block.span().part(offset, len);
            return copy_end(chunk, span, host_direction.opposite()).await;
        }
    }
    let targets: SmallVec<[_; 2]> =
        [src, dst].iter().filter_map(|end| end.storage().pin_target()).collect();
    let slot = task.slot(len, &targets).await?;
    copy_end(chunk, slot.span(), Direction::Read).await?;
    drop(reading);
    copy_end(chunk, slot.span(), Direction::Write).await
}

/// Stages a chunk that may be longer than a slot, cut as its choice says.
pub async fn copy_in_parts(chunk: Chunk<'_>, reads: &ReadLimit) -> Result<()> {
    let Chunk { task, src, dst, len, choice } = chunk;
    let (ChunkEnd::Contiguous(src, from), ChunkEnd::Contiguous(dst, to)) = (src, dst) else {
        // A packed chunk fits in a slot.
        return copy(chunk, reads).await;
    };
    let parts = choice.chunking.cut(len).map(|part| {
        let src = ChunkEnd::Contiguous(src, from + part.start);
        let dst = ChunkEnd::Contiguous(dst, to + part.start);
        copy(Chunk { src, dst, len: part.len(), ..chunk }, reads)
    });
    pipeline(task, choice.chunking.depth, parts).await
}

/// Stages chunks that have the same source, which is then read only once.
pub async fn fan_out(task: &Task, chunks: &[Chunk<'_>]) -> Result<()> {
    let ends = chunks.iter().map(|chunk| chunk.dst).chain([chunks[0].src]);
    let targets: Vec<_> = ends.filter_map(|end| end.storage().pin_target()).collect();
    let slot = &task.slot(chunks[0].len, &targets).await?;
    copy_end(chunks[0], slot.span(), Direction::Read).await?;
    pipeline(
        task,
        chunks.len(),
        (0..chunks.len()).map(|index| copy_end(chunks[index], slot.span(), Direction::Write)),
    )
    .await
}

/// Fills the slot from the chunk's source, or empties it into the chunk's destination.
async fn copy_end(chunk: Chunk<'_>, slot: Span<'_>, direction: Direction) -> Result<()> {
    let end = [chunk.src, chunk.dst][direction.index()];
    copy_slot(chunk.task, end, slot, direction, HostCopy::chosen(chunk.choice, direction)).await
}
