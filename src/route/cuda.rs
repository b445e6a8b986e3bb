//! CUDA's copy between two NVIDIA ends.
//!
//! CUDA reaches its own pointers as they are, and our shared buffers while OpenCL has released them.
//! Any other end is packed into a bounce buffer, which is a small shared buffer on the same device.

use std::sync::{Arc, Once};

use super::Chunk;
use crate::base::error::Result;
use crate::driver::cache::Cached;
use crate::driver::cuda;
use crate::driver::cuda::{Imported, Shared};
use crate::driver::opencl::{Context, Ownership, Queue, QueueRole};
use crate::memory::allocation::Allocation;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::storage::Place;
use crate::route::chunk_end::{ChunkEnd, Part};
use crate::route::packer::Packer;
use crate::route::task::Task;

struct End<'a> {
    end: ChunkEnd<'a>,
    bounce: Option<Cached<'a, Imported>>,
}

/// Gives false if the chunk has to be staged.
pub async fn copy(Chunk { task, src, dst, len, choice }: Chunk<'_>) -> Result<bool> {
    // A plan may have been prepared before the limit was reached.
    if !choice.forced && !task.resources.leak_limit.allows_at(&[src.storage(), dst.storage()]) {
        return Ok(false);
    }
    let copier = &*src.storage().cuda_context(&task.resources.cuda)?;
    let open = |end| End::open(task, end, len, copier);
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
        let _guards = (
            task.acquire(BufferLock::request([src.lock_request(), dst.lock_request()])).await?,
            task.writing()?,
        );
        let (from, to) = (src.lend(len)?, dst.lend(len)?);
        let copied = task.complete(copier.push(from.range, to.range)?).await;
        copied.and(from.take_back()).and(to.take_back())
    };
    let all_steps = async {
        src.copy_bounce(task, false, len).await?;
        peer_copy.await?;
        dst.copy_bounce(task, true, len).await
    };
    let outcome = all_steps.await;
    if outcome.is_err() {
        [src.bounce, dst.bounce].into_iter().flatten().for_each(Cached::discard);
    }
    outcome.map(|()| true)
}

impl<'a> End<'a> {
    /// Gives `copier` access to the end, or to a bounce buffer for it.
    fn open(task: &Task, end: ChunkEnd<'a>, len: usize, copier: &cuda::Context) -> Result<Self> {
        let Some(device) = end.storage().on_device() else { return Ok(Self { end, bounce: None }) };
        if let (Some(shared), Some(_)) = (device.shared(), end.reachable_by_peers()) {
            return shared.grant(copier.gpu).map(|()| Self { end, bounce: None });
        }
        let cuda = end.storage().cuda_context(&task.resources.cuda)?;
        let allocate = |len| Imported::allocate(&cuda, &device.context, len);
        let bounce =
            device.context.bounce_buffers.take(len.max(Shared::granule(cuda.gpu)?), allocate)?;
        bounce.shared.grant(copier.gpu).map(|()| Self { end, bounce: Some(bounce) })
    }

    /// OpenCL releases a buffer whole, so nothing else may use it meanwhile.
    fn lock_request(&self) -> Option<(&'a Allocation, LockMode)> {
        let storage = self.end.storage();
        (self.bounce.is_none() && storage.on_device().is_some())
            .then_some((&storage.allocation, LockMode::Exclusive))
    }

    /// Fills the source's bounce buffer, or empties the destination's.
    async fn copy_bounce(&self, task: &Task, written: bool, len: usize) -> Result<()> {
        let Some(bounce) = &self.bounce else { return Ok(()) };
        Packer::open(task, self.end, written, len)?.copy_packed(&bounce.mem, None).await
    }

    /// Hands the chunk's memory to CUDA.
    fn lend(&self, len: usize) -> Result<Loan<'_>> {
        let Part { storage, offset, .. } = self.end.part(0, len);
        let (device, shared, offset) = match (&storage.place, &self.bounce) {
            (Place::Cuda(memory), _) => {
                return Ok(Loan { range: memory.part(offset, len), owner: None });
            }
            (Place::Device(device), Some(bounce)) => (device, &bounce.shared, 0),
            (Place::Device(device), None) => {
                (device, device.shared().expect("or it has a bounce buffer"), storage.base + offset)
            }
            (Place::Host(_), _) => unreachable!("CUDA copies are planned between GPUs"),
        };
        let (context, ownership) = (&*device.context, shared.ownership());
        let owner = Owner { context, ownership, queue: context.queue(QueueRole::HandOver)? };
        // The loan exists first, so that a release which half worked is undone too.
        let loan = Loan { range: shared.part(offset, len), owner: Some(owner) };
        loan.hand_over(false).map(|()| loan)
    }
}

/// Memory while CUDA has it. OpenCL gets it back on every path.
struct Loan<'a> {
    range: cuda::Range<'a>,
    owner: Option<Owner<'a>>,
}

struct Owner<'a> {
    context: &'a Context,
    ownership: &'a Ownership,
    queue: Arc<Queue>,
}

impl Loan<'_> {
    fn take_back(mut self) -> Result<()> {
        self.hand_over(true).map(|()| self.owner = None)
    }

    fn hand_over(&self, acquire: bool) -> Result<()> {
        self.owner.as_ref().map_or(Ok(()), |owner| owner.ownership.hand_over(&owner.queue, acquire))
    }
}

impl Drop for Loan<'_> {
    /// This follows a failure, which may have ruined the queue, so it takes another.
    fn drop(&mut self) {
        if let Some(Owner { context, ownership, .. }) = &self.owner
            && let Err(error) = context
                .queue(QueueRole::HandOver)
                .and_then(|queue| ownership.hand_over(&queue, true))
        {
            error.log_cleanup("taking a buffer back from CUDA");
        }
    }
}
