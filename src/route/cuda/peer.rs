//! CUDA's copy between two NVIDIA ends.
//!
//! CUDA reaches its own pointers and our shared buffers as they are. Any other end is packed on its own
//! device: a pointer's rows or pieces into scratch memory, and an OpenCL end into a bounce buffer, which is
//! a small shared buffer.

use std::sync::Once;

use super::Submitter;
use super::pack::Packing;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cache::Cached;
use crate::driver::cuda;
use crate::driver::cuda::{Imported, Shared};
use crate::route::Chunk;
use crate::route::chunk_end::{ChunkEnd, Part};
use crate::route::packer::Packer;
use crate::route::streams::StreamRole;
use crate::route::task::Task;

struct PeerEnd<'a> {
    end: ChunkEnd<'a>,
    bounce: Option<Cached<'a, Imported>>,
    scratch: Option<cuda::Memory>,
}

/// Gives false if the chunk has to be staged.
pub async fn copy(Chunk { task, src, dst, len, choice }: Chunk<'_>) -> Result<bool> {
    let copier = &src.storage().cuda_context(&task.resources.cuda)?;
    let open = |end| PeerEnd::open(task, end, len, copier);
    let (src, dst) = match open(src).and_then(|src| Ok((src, open(dst)?))) {
        Ok(ends) => ends,
        Err(error) if choice.forced => return Err(error),
        // A GPU too full for a bounce buffer must not fail a copy that would work without CUDA.
        Err(error) => {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log::warn!("a copy goes staged: {}", error.during("preparing a peer copy"))
            });
            return Ok(false);
        }
    };
    let peer_copy = async {
        let _writing = task.writing()?;
        let (from, to) = (src.range(len), dst.range(len));
        let submitter = Submitter::open(task, copier, StreamRole::Write(to.context.id))?;
        let submitter =
            if dst.scratch.is_none() { submitter.writing(&[(dst.end, 0..len)]) } else { submitter };
        submitter.run(|commands| commands.copy(from, to)).await
    };
    let all_steps = async {
        src.copy_bounce(task, Direction::Read, len).await?;
        peer_copy.await?;
        dst.copy_bounce(task, Direction::Write, len).await
    };
    let outcome = all_steps.await;
    if outcome.is_err() {
        [src.bounce, dst.bounce].into_iter().flatten().for_each(Cached::discard);
    }
    outcome.map(|()| true)
}

impl<'a> PeerEnd<'a> {
    /// Gives `copier` access to the end, or to a bounce buffer for it.
    fn open(task: &Task, end: ChunkEnd<'a>, len: usize, copier: &cuda::Context) -> Result<Self> {
        let in_place = Self { end, bounce: None, scratch: None };
        let cuda = end.storage().cuda_context(&task.resources.cuda)?;
        let Some(device) = end.storage().opencl() else {
            let has_gaps = end.reachable_by_peers().is_none();
            let scratch = has_gaps.then(|| cuda::Memory::scratch(&cuda, len)).transpose()?;
            return Ok(Self { scratch, ..in_place });
        };
        if let (Some(shared), Some(_)) = (device.shared(), end.reachable_by_peers()) {
            return shared.grant(copier.gpu).map(|()| in_place);
        }
        let allocate = |len| Imported::allocate(&cuda, &device.context, len);
        let bounce =
            device.context.bounce_buffers.take(len.max(Shared::granule(cuda.gpu)?), allocate)?;
        bounce.shared.grant(copier.gpu).map(|()| Self { bounce: Some(bounce), ..in_place })
    }

    /// Fills the source's scratch memory or bounce buffer, or empties the destination's.
    async fn copy_bounce(&self, task: &Task, direction: Direction, len: usize) -> Result<()> {
        if let Some(scratch) = &self.scratch {
            let (packing, submitter) = (
                Packing::prepare(self.end, len),
                Submitter::at(task, &[(self.end, 0..len)], direction)?,
            );
            return submitter
                .run(|commands| packing.enqueue(commands, scratch.all(), direction))
                .await;
        }
        let Some(bounce) = &self.bounce else { return Ok(()) };
        Packer::open(task, self.end, direction, len)?.copy_packed(&bounce.mem, None).await
    }

    /// The chunk's memory, as CUDA addresses it.
    fn range(&self, len: usize) -> cuda::Range<'_> {
        let Part { storage, offset, .. } = self.end.part(0, len);
        if let Some(scratch) = &self.scratch {
            return scratch.all();
        }
        if let Some(bounce) = &self.bounce {
            return bounce.shared.part(0, len);
        }
        match storage.opencl().and_then(|buffer| buffer.shared()) {
            Some(shared) => shared.part(storage.base + offset, len),
            None => storage.cuda().expect("any other end has a bounce buffer").part(offset, len),
        }
    }
}
