//! CUDA's copy between two NVIDIA ends.
//!
//! CUDA reaches its own pointers and our shared buffers as they are. Any other end is packed into a
//! bounce buffer, which is a small shared buffer on the same device.

use std::sync::Once;

use super::Chunk;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cache::Cached;
use crate::driver::cuda;
use crate::driver::cuda::{Imported, Shared};
use crate::route::chunk_end::{ChunkEnd, Part};
use crate::route::packer::Packer;
use crate::route::task::Task;

struct PeerEnd<'a> {
    end: ChunkEnd<'a>,
    bounce: Option<Cached<'a, Imported>>,
}

/// Gives false if the chunk has to be staged.
pub async fn copy(Chunk { task, src, dst, len, choice }: Chunk<'_>) -> Result<bool> {
    let copier = &*src.storage().cuda_context(&task.resources.cuda)?;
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
        task.complete(copier.push(src.range(len), dst.range(len))?).await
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
        let Some(device) = end.storage().opencl() else { return Ok(Self { end, bounce: None }) };
        if let (Some(shared), Some(_)) = (device.shared(), end.reachable_by_peers()) {
            return shared.grant(copier.gpu).map(|()| Self { end, bounce: None });
        }
        let cuda = end.storage().cuda_context(&task.resources.cuda)?;
        let allocate = |len| Imported::allocate(&cuda, &device.context, len);
        let bounce =
            device.context.bounce_buffers.take(len.max(Shared::granule(cuda.gpu)?), allocate)?;
        bounce.shared.grant(copier.gpu).map(|()| Self { end, bounce: Some(bounce) })
    }

    /// Fills the source's bounce buffer, or empties the destination's.
    async fn copy_bounce(&self, task: &Task, direction: Direction, len: usize) -> Result<()> {
        let Some(bounce) = &self.bounce else { return Ok(()) };
        Packer::open(task, self.end, direction, len)?.copy_packed(&bounce.mem, None).await
    }

    /// The chunk's memory, as CUDA addresses it.
    fn range(&self, len: usize) -> cuda::Range<'_> {
        let Part { storage, offset, .. } = self.end.part(0, len);
        if let Some(bounce) = &self.bounce {
            return bounce.shared.part(0, len);
        }
        match storage.opencl().and_then(|buffer| buffer.shared()) {
            Some(shared) => shared.part(storage.base + offset, len),
            None => storage.cuda().expect("any other end has a bounce buffer").part(offset, len),
        }
    }
}
