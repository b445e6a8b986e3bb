//! The memory behind one buffer, with no element type, and its place in the engine's order.

use std::ops::Deref;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cuda;
use crate::driver::opencl::{ImageLayout, Queue};
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::memory::allocation::Allocation;
use crate::memory::kind::Memory;
use crate::memory::kind::host::HostMemory;
use crate::memory::lock::LockMode;
use crate::memory::pool::block::Block;
use crate::planner::codec::Element;
use crate::planner::route::Ends;

/// A storage dereferences to its [`Memory`].
pub struct Storage<M: ?Sized = dyn Memory> {
    /// A buffer and its sub-buffers, or two adoptions of one handle, share this.
    pub allocation: Arc<Allocation>,
    /// Where this storage starts in its allocation's space. For host memory that is its address.
    pub base: usize,
    /// The app's CUDA streams, whose earlier work each transfer waits for.
    pub streams: Vec<cuda::AppStream>,
    /// The size of the numbers that it holds, or 0 if nothing has said.
    pub element_size: AtomicUsize,
    memory: M,
}

impl Deref for Storage {
    type Target = dyn Memory;

    fn deref(&self) -> &Self::Target {
        &self.memory
    }
}

impl<M: Memory + 'static> Storage<M> {
    /// Memory that lies at `base` of an allocation which other storages may share.
    pub fn within(memory: M, allocation: Arc<Allocation>, base: usize) -> Self {
        Self { allocation, base, streams: Vec::new(), element_size: 0.into(), memory }
    }

    pub fn after_streams(self, streams: Vec<cuda::AppStream>) -> Self {
        Self { streams, ..self }
    }
}

/// The app's streams that some storages name, each once.
pub fn streams_of<'a>(
    storages: impl IntoIterator<Item = &'a Arc<Storage>>,
) -> Vec<cuda::AppStream> {
    let mut streams: Vec<_> = storages.into_iter().flat_map(|storage| &storage.streams).collect();
    streams.sort_by_key(|stream| stream.identity());
    streams.dedup_by_key(|stream| stream.identity());
    streams.into_iter().cloned().collect()
}

impl Storage<HostMemory> {
    /// Host memory that the app also reads and writes itself.
    pub fn of_app(block: Block) -> Self {
        let memory = HostMemory::borrowed(block);
        let address = memory.address();
        Self::within(memory, Allocation::app_host_memory(), address)
    }
}

impl Storage {
    /// Memory that is an allocation of its own.
    pub fn new(memory: impl Memory + 'static) -> Arc<Self> {
        let (allocation, base) = match memory.host() {
            Some(host) => (Allocation::on_host(host.address()), host.address()),
            None => (Allocation::new(), 0),
        };
        Arc::new(Storage::within(memory, Arc::new(allocation), base))
    }

    /// All of the process's memory, in which an offset is an address. Whoever puts a range of it in a
    /// move answers for those bytes, as for [`Region::borrowed`](super::region::Region::borrowed).
    #[allow(unsafe_code)]
    pub fn address_space() -> Arc<Self> {
        // SAFETY: only the ranges that moves name are ever touched.
        let block = unsafe { Block::over(Span::new(ptr::null_mut(), usize::MAX), ()) };
        Arc::new(Storage::of_app(block))
    }

    /// The size of its elements, if that is known. Single bytes may be parts of anything.
    pub fn element(&self) -> Option<Element> {
        let bytes = self.element_size.load(Relaxed);
        Element::ALL[1..].iter().copied().find(|element| element.bytes == bytes)
    }

    pub fn is_host(&self) -> bool {
        self.host().is_some()
    }

    /// Whether it is the [`address_space`](Self::address_space).
    pub fn is_address_space(&self) -> bool {
        self.host().is_some_and(|host| host.block.span().len() == usize::MAX)
    }

    pub fn image(&self) -> Option<&ImageLayout> {
        self.opencl()?.mem.image.as_ref()
    }

    /// The queue in which an app works on the memory, if it was adopted with one.
    pub fn app_queue(&self) -> Option<&Arc<Queue>> {
        self.opencl()?.app_queue.as_ref()
    }

    /// A rectangle of this storage, counted from the start of the allocation's space.
    pub fn in_space(&self, rect: Rect) -> Rect {
        Rect { offset: self.base + rect.offset, ..rect }
    }

    /// The CUDA context that addresses an NVIDIA end's memory, or its bounce buffers.
    pub fn cuda_context(&self, contexts: &cuda::Contexts) -> Result<Arc<cuda::Context>> {
        match self.cuda_owner() {
            Some(owner) => Ok(owner.clone()),
            None => contexts.on(self.device().expect("CUDA copies are planned between GPUs")),
        }
    }

    pub fn is_pinned_for(&self, other: &Self) -> bool {
        let Some(target) = other.pin_target() else { return true };
        self.host_block().and_then(|block| block.pinned_for(target.scope)) == Some(true)
    }

    /// What the planner needs to know of a copy from here to `other`, apart from peer routes.
    pub fn towards(&self, other: &Self) -> Ends {
        let shares_allocation = self.allocation.id == other.allocation.id;
        let src = self.as_end(Direction::Read, shares_allocation);
        let dst = other.as_end(Direction::Write, shares_allocation);
        let local = !src.host && self.location() == other.location();
        let pinned =
            dst.on_host && other.is_pinned_for(self) || src.on_host && self.is_pinned_for(other);
        Ends { src, dst, local, pinned, peer: None }
    }

    /// The lock that a command needs before it uses this storage in `mode`, if it needs any.
    pub fn lock_request(&self, mode: LockMode) -> Option<(&Allocation, LockMode)> {
        let needs_lock = !self.opencl()?.context.concurrent_ranges;
        needs_lock.then_some((&self.allocation, mode))
    }
}
