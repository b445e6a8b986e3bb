//! Allocates memory on devices and pinned memory on the host.

use std::sync::Arc;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::driver::cuda;
use crate::driver::info::{DeviceInfo, DeviceKind};
use crate::driver::opencl::{Context, Mem};
use crate::memory::kind::opencl::{Backing, OpenClMemory};
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::Purpose;
use crate::memory::region::Region;
use crate::memory::registry;
use crate::memory::storage::Storage;
use crate::planner::route::Route;
use crate::route::local;
use crate::schedule::{Caller, JobClass, JobSpec, Launch};

/// What a new buffer lies in.
#[derive(Clone, Copy)]
pub enum MemoryKind<'a> {
    /// Memory that CUDA can reach too, where that is possible and worth it.
    Shareable,
    Plain,
    /// On a device that shares the host's memory, memory that is pinned for this other context.
    PinnedFor(&'a Arc<Context>),
}

impl Core {
    /// Zeroing also shows up a driver that allocates only at first use, and fails then.
    pub fn alloc_zeroed(
        &self,
        context: &Arc<Context>,
        bytes: usize,
        kind: MemoryKind<'_>,
    ) -> Result<Region> {
        let region = self.alloc(context, bytes, kind)?;
        let (class, accesses) = (
            JobClass::copy(0, context.id, bytes),
            smallvec::smallvec![region.access(Direction::Write)],
        );
        let spec =
            JobSpec { operation: "allocation", route: Route::Local, bytes: 0, class, accesses };
        let filled = region.clone();
        self.scheduler
            .submit(
                spec,
                Launch { caller: Caller::Waits, ..Launch::default() },
                |task| async move { local::zero(&task, &filled).await },
            )?
            .wait()?;
        Ok(region)
    }

    /// A buffer with unspecified contents.
    pub fn alloc(
        &self,
        context: &Arc<Context>,
        bytes: usize,
        kind: MemoryKind<'_>,
    ) -> Result<Region> {
        let info = context.info();
        if bytes as u64 > info.max_allocation {
            return Err(Error::TooLarge {
                bytes,
                limit: info.max_allocation,
                device: info.to_string(),
            });
        }
        let (mem, backing) =
            self.create_buffer(context, bytes, kind).map_err(|error| error.during("allocation"))?;
        let handle = mem.raw() as usize;
        let storage = Storage::new(OpenClMemory::new(mem, context, backing));
        registry::note_own(handle, &storage);
        Ok(Region::whole(storage, bytes))
    }

    fn create_buffer(
        &self,
        context: &Context,
        bytes: usize,
        kind: MemoryKind<'_>,
    ) -> Result<(Mem, Option<Backing>)> {
        if let MemoryKind::PinnedFor(other) = kind
            && context.info().shares_host_memory
            && bytes > 0
        {
            let (pinner, targets) = (&self.pool().pinner, self.pin_targets(other));
            // A GPU's driver may refuse to make a buffer over memory that a driver allocated.
            let block = match context.info().kind {
                DeviceKind::Cpu => pinner.allocate(bytes, &targets, Purpose::Buffer),
                _ => pinner.allocate_ordinary(bytes, &targets, Purpose::Buffer),
            }?;
            // SAFETY: `OpenClMemory` will own both, and drops the buffer first.
            #[allow(unsafe_code)]
            let mem = unsafe { Mem::over_host(context, block.span()) }?;
            return Ok((mem, Some(Backing::Pinned(block))));
        }
        if !matches!(kind, MemoryKind::Plain)
            && let Some(imported) = self.peers.alloc_shared(context, bytes)
        {
            return Ok((imported.mem, Some(Backing::Shared(imported.shared))));
        }
        Ok((Mem::create(context, bytes)?, None))
    }

    /// Zeroed host memory that is pinned for `context`, and for the others that are in use now.
    pub fn alloc_pinned(&self, context: &Arc<Context>, bytes: usize) -> Result<Block> {
        let block =
            self.pool().pinner.allocate(bytes, &self.pin_targets(context), Purpose::Buffer)?;
        block.span().zero();
        Ok(block)
    }

    /// Memory that only CUDA reaches.
    pub fn alloc_cuda(&self, gpu: &'static DeviceInfo, bytes: usize) -> Result<Region> {
        let memory = cuda::Memory::allocate(self.scheduler.resources.cuda.on(gpu)?, bytes)?;
        Ok(Region::whole(Storage::new(memory), bytes))
    }
}
