//! An OpenCL buffer or image. An SVM pointer is wrapped in a buffer.

use std::sync::Arc;

use super::Memory;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cuda;
use crate::driver::info::{DeviceInfo, DeviceKind};
use crate::driver::opencl::{Context, Mem, Queue};
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::PinTarget;
use crate::memory::storage::Storage;
use crate::planner::route::End;

pub struct OpenClMemory {
    // Fields drop in this order. The buffer must go before the backing that it may lie in.
    pub mem: Mem,
    /// The queue in which an app may be running kernels on other bytes of the buffer.
    pub app_queue: Option<Arc<Queue>>,
    pub context: Arc<Context>,
    pub backing: Option<Arc<Backing>>,
    /// The engine's buffer from which this buffer was adopted, which must stay in the registry.
    pub _original: Option<Arc<Storage>>,
}

/// Memory that we allocated, and that a `cl_mem` lies in.
pub enum Backing {
    Pinned(Block),
    /// A CUDA allocation that OpenCL has imported.
    Shared(cuda::Shared),
    Stream(StreamLease),
}

/// Scratch memory for a compressed chunk, which returns to its context on drop.
pub struct StreamLease(Option<Mem>, Arc<Context>);

impl Drop for StreamLease {
    fn drop(&mut self) {
        if let Some(mem) = self.0.take() {
            self.1.streams.put(mem.len(), mem);
        }
    }
}

impl OpenClMemory {
    pub fn new(mem: Mem, context: &Arc<Context>, backing: Option<Backing>) -> Self {
        Self {
            mem,
            app_queue: None,
            context: context.clone(),
            backing: backing.map(Arc::new),
            _original: None,
        }
    }

    /// Scratch memory for a compressed chunk, which joins the context's `streams` when it drops.
    pub fn for_stream(context: &Arc<Context>, kept: Mem) -> Result<Self> {
        let mem = kept.retained()?;
        let backing = Backing::Stream(StreamLease(Some(kept), context.clone()));
        Ok(Self::new(mem, context, Some(backing)))
    }

    /// CUDA's side of the buffer, if CUDA allocated it.
    pub fn shared(&self) -> Option<&cuda::Shared> {
        match self.backing.as_deref()? {
            Backing::Shared(shared) => Some(shared),
            _ => None,
        }
    }

    /// The queue that our commands on the buffer must use, if they may not use one of ours. Most
    /// drivers forbid two queues to use one buffer at once if either writes, even on other bytes.
    pub fn required_queue(&self) -> Option<&Arc<Queue>> {
        self.app_queue.as_ref().filter(|_| !self.context.concurrent_ranges)
    }
}

impl Memory for OpenClMemory {
    fn device(&self) -> Option<&'static DeviceInfo> {
        Some(self.context.info())
    }

    fn context_id(&self) -> u64 {
        self.context.id
    }

    fn location(&self) -> u64 {
        self.required_queue().map_or(self.context.id, |queue| queue.id)
    }

    fn as_end(&self, direction: Direction, shares_allocation: bool) -> End {
        let info = self.context.info();
        // An integrated GPU may answer a map with a copy of the whole buffer, unless the buffer was
        // made in host memory.
        let on_host =
            info.kind == DeviceKind::Cpu || info.shares_host_memory && self.mem.is_in_host_memory();
        // A mapped buffer must be left alone by the other end's commands and by the app's.
        let is_contended =
            shares_allocation && !self.context.concurrent_ranges || self.required_queue().is_some();
        let mappable = info.shares_host_memory && self.mem.is_mappable(direction) && !is_contended;
        End { host: false, on_host, mappable }
    }

    fn temporary(&self, bytes: usize) -> Result<Arc<Storage>> {
        let plain = Self::new(Mem::create(&self.context, bytes)?, &self.context, None);
        Ok(Storage::new(Self { app_queue: self.app_queue.clone(), ..plain }))
    }

    fn pin_target(&self) -> Option<PinTarget> {
        PinTarget::of(&self.context)
    }

    fn host_block(&self) -> Option<&Block> {
        match self.backing.as_deref()? {
            Backing::Pinned(block) => Some(block),
            _ => None,
        }
    }

    /// CUDA cannot address an ordinary `cl_mem`, and on most drivers a buffer that an app's kernels
    /// may be using is left to the app's queue.
    fn is_reachable_by_peers(&self) -> bool {
        self.required_queue().is_none()
            && (self.shared().is_some() || self.context.info().cuda_ordinal.is_none())
    }

    fn has_context_to_itself(&self) -> bool {
        self.context.single_device
    }

    fn suits_cuda(&self) -> bool {
        self.context.info().quirks.imports_stay_acquired
    }

    fn cuda_owner(&self) -> Option<&Arc<cuda::Context>> {
        self.shared().map(|shared| &shared.context)
    }

    fn opencl(&self) -> Option<&Self> {
        Some(self)
    }
}
