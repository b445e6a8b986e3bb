//! A copy through the pool: a read into a slot, and then a write out of it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Chunk;
use super::pipeline::{join, pipeline};
use super::threads::PART;
use crate::base::error::Result;
use crate::driver::opencl::QueueRole;
use crate::driver::span::Span;
use crate::memory::storage::{Place, Storage};
use crate::planner::chunks::Chunking;
use crate::route::chunk_end::{ChunkEnd, Part};
use crate::route::packer::Packer;
use crate::route::port::Port;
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
    let by_drivers =
        choice.map == [false; 2] && [src, dst].iter().all(|end| end.storage().info().is_some());
    let reading = if by_drivers { Some(reads.acquire(task).await?) } else { None };
    // Pinned memory that holds a packed chunk as it is needs no slot in between.
    for (host, other, written) in [(src, dst, true), (dst, src, false)] {
        if let ChunkEnd::Contiguous(storage @ Storage { place: Place::Host(own), .. }, offset) =
            host
            && !own.borrowed
            && storage.is_pinned_for(other.storage())
        {
            let _writing = (!written).then(|| task.writing()).transpose()?;
            return copy_slot(chunk, own.block.span().part(offset, len), written).await;
        }
    }
    let targets: SmallVec<[_; 2]> =
        [src, dst].iter().filter_map(|end| end.storage().pin_target()).collect();
    let slot = task.slot(len, &targets).await?;
    if src.alternates_with(dst)? {
        drop(reading);
        return Box::pin(across_contexts(chunk, slot.span())).await;
    }
    copy_slot(chunk, slot.span(), false).await?;
    drop(reading);
    copy_slot(chunk, slot.span(), true).await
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
    copy_slot(chunks[0], slot.span(), false).await?;
    pipeline(
        task,
        chunks.len(),
        (0..chunks.len()).map(|index| copy_slot(chunks[index], slot.span(), true)),
    )
    .await
}

/// Fills the slot from the source or, if `written`, empties it into the destination.
async fn copy_slot(chunk: Chunk<'_>, slot: Span<'_>, written: bool) -> Result<()> {
    let Chunk { task, choice, .. } = chunk;
    let end = if written { chunk.dst } else { chunk.src };
    match (end, &end.storage().place) {
        (ChunkEnd::Contiguous(..), _) | (_, Place::Cuda(_)) => {
            // The library has no CUDA kernels, so each row or piece of a pointer takes a command.
            for index in 0..end.count() {
                let Part { storage, offset, packed } = end.part(index, slot.len());
                let port = Port::open(
                    task,
                    ChunkEnd::Contiguous(storage, offset),
                    written,
                    choice.map[usize::from(written)],
                )?;
                port.copy_slot(slot.part(packed.start, packed.len()), choice.streaming).await?;
            }
            Ok(())
        }
        (_, Place::Device(_)) => {
            Box::pin(Packer::open(task, end, written, slot.len())?.copy_slot(slot)).await
        }
        (_, Place::Host(_)) => pack_on_host(task, end, slot, written).await,
    }
}

async fn pack_on_host(task: &Task, end: ChunkEnd<'_>, slot: Span<'_>, written: bool) -> Result<()> {
    /// Moving to a new address costs about as much as copying this many bytes.
    const SEEK: usize = 64;

    let _guards = (written.then(|| task.writing()).transpose()?, task.borrowing()?);
    let count = end.count();
    let per_thread = count.div_ceil((slot.len() + SEEK * count).div_ceil(PART));
    let copy_some = |share: usize| {
        for index in share * per_thread..count.min((share + 1) * per_thread) {
            let Part { storage, offset, packed } = end.part(index, slot.len());
            let Place::Host(host) = &storage.place else {
                unreachable!("an end is all on the host")
            };
            let (own, packed) = (
                host.block.span().part(offset, packed.len()),
                slot.part(packed.start, packed.len()),
            );
            if written { own.copy_from(packed) } else { packed.copy_from(own) }
        }
    };
    task.run_on_host(count.div_ceil(per_thread), &copy_some).await;
    Ok(())
}

/// For kernels in two contexts of one GPU. A switch of context takes as long as moving 4 MiB, so
/// there is only one, and it happens while the bytes are on the link.
async fn across_contexts(
    Chunk { task, src, dst, len, .. }: Chunk<'_>,
    slot: Span<'_>,
) -> Result<()> {
    let (from, to) = (Packer::open(task, src, false, len)?, Packer::open(task, dst, true, len)?);
    let (packed, arrived) = (&*from.context.scratch(len)?, &*to.context.scratch(len)?);
    // The writes get a queue of their own, so that they do not wait behind the switch.
    let (reads, writes) = (&*from.queue, &*to.context.queue(QueueRole::Write)?);
    from.copy_packed(packed, None).await?;
    let chunking = Chunking::STAGED.overlapped(len, len);
    let parts = chunking.cut(len).map(|part| async move {
        let host = slot.part(part.start, part.len());
        task.run(reads, |commands| commands.copy_host(packed, part.start, host, false)).await?;
        task.run(writes, |commands| commands.copy_host(arrived, part.start, host, true)).await
    });
    let (moved, (switched, table)) =
        join(pipeline(task, chunking.depth, parts), join(to.switch_context(), to.upload_table()))
            .await;
    to.copy_with_table(moved.and(switched).and(table)?.as_deref(), arrived, None).await
}
