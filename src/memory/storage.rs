//! The memory behind one buffer, with no element type: a `cl_mem`, host memory or a CUDA pointer.

use std::ptr;
use std::sync::Arc;

use crate::base::error::Result;

use crate::driver::cuda;
use crate::driver::info::{DeviceInfo, DeviceKind};
use crate::driver::opencl::{Context, ImageLayout, Mem, Queue};
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::memory::allocation::Allocation;
use crate::memory::lock::LockMode;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::PinTarget;
use crate::planner::codec::Element;
use crate::planner::route::{End, Ends};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub struct Storage {
    pub place: Place,
    /// A buffer and its sub-buffers, or two adoptions of one handle, share this.
    pub allocation: Arc<Allocation>,
    /// Where this storage starts within the allocation.
    pub base: usize,
    /// The app's CUDA streams, whose earlier work each transfer waits for.
    pub streams: Vec<cuda::AppStream>,
    /// The size of the numbers that it holds, or 0 if nothing has said.
    pub element_size: AtomicUsize,
}

pub enum Place {
    Device(OnDevice),
    Host(OnHost),
    Cuda(cuda::Memory),
}

pub struct OnDevice {
    // Fields drop in this order. The buffer must go before the backing that it may lie in.
    pub mem: Mem,
    /// The queue in which an app may be running kernels on other bytes of the buffer.
    pub app_queue: Option<Arc<Queue>>,
    pub context: Arc<Context>,
    pub backing: Option<Arc<Backing>>,
    /// The engine's own buffer that this one was adopted from, which must stay in the registry.
    pub _original: Option<Arc<Storage>>,
}

impl OnDevice {
    pub fn new(mem: Mem, context: &Arc<Context>, backing: Option<Backing>) -> Self {
        Self {
            mem,
            app_queue: None,
            context: context.clone(),
            backing: backing.map(Arc::new),
            _original: None,
        }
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

/// Memory that we allocated, and that a `cl_mem` lies in.
pub enum Backing {
    Pinned(Block),
    /// A CUDA allocation that OpenCL has imported.
    Shared(cuda::Shared),
    Stream(#[expect(dead_code, reason = "it is only dropped")] StreamLease),
}

/// Scratch memory for a compressed chunk, which returns to its context on drop.
pub struct StreamLease(Option<Mem>, Arc<Context>);

impl Drop for StreamLease {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|mem| self.1.streams.put(mem.len(), mem));
    }
}

pub struct OnHost {
    pub block: Block,
    /// The bytes are the caller's, and may be freed when its call or scope ends.
    pub borrowed: bool,
}

impl Storage {
    /// Memory that no other storage overlaps.
    pub fn new(place: Place) -> Arc<Self> {
        Arc::new(Self::within(place, Arc::new(Allocation::new()), 0))
    }

    pub fn within(place: Place, allocation: Arc<Allocation>, base: usize) -> Self {
        Self { place, allocation, base, streams: Vec::new(), element_size: 0.into() }
    }

    /// Scratch memory for a compressed chunk, which joins the context's `streams` when this drops.
    pub fn for_stream(context: &Arc<Context>, kept: Mem) -> Result<Arc<Self>> {
        let (mem, mut allocation) = (kept.retained()?, Allocation::new());
        allocation.reservations.is_message_slot = true;
        let backing = Backing::Stream(StreamLease(Some(kept), context.clone()));
        let place = Place::Device(OnDevice::new(mem, context, Some(backing)));
        Ok(Arc::new(Self::within(place, Arc::new(allocation), 0)))
    }

    /// The size of its elements, if that is known. Single bytes may be parts of anything.
    pub fn element(&self) -> Option<Element> {
        let bytes = self.element_size.load(Relaxed);
        Element::ALL[1..].iter().copied().find(|element| element.bytes == bytes)
    }

    /// All of the process's memory, in which an offset is an address. Whoever puts a range of it in a
    /// move answers for those bytes, as for [`Region::borrowed`](super::region::Region::borrowed).
    #[allow(unsafe_code)]
    pub fn address_space() -> Arc<Self> {
        // SAFETY: only the ranges that moves name are ever touched.
        let block = unsafe { Block::over(Span::new(ptr::null_mut(), usize::MAX), ()) };
        Arc::new(Self::within(
            Place::Host(OnHost { block, borrowed: true }),
            Allocation::app_owned().into(),
            0,
        ))
    }

    pub fn on_device(&self) -> Option<&OnDevice> {
        if let Place::Device(device) = &self.place { Some(device) } else { None }
    }

    pub fn image(&self) -> Option<&ImageLayout> {
        self.on_device()?.mem.image.as_ref()
    }

    /// The queue in which an app works on it, if it was adopted with one.
    pub fn app_queue(&self) -> Option<&Arc<Queue>> {
        self.on_device()?.app_queue.as_ref()
    }

    /// Its device, or `None` for the host.
    pub fn info(&self) -> Option<&'static DeviceInfo> {
        match &self.place {
            Place::Device(device) => Some(device.context.info()),
            Place::Host(_) => None,
            Place::Cuda(memory) => Some(memory.context.gpu),
        }
    }

    /// The ID of its context, or 0 for the host.
    pub fn context_id(&self) -> u64 {
        match &self.place {
            Place::Device(device) => device.context.id,
            Place::Host(_) => 0,
            Place::Cuda(memory) => memory.context.id,
        }
    }

    /// A number that is equal for storages which one command can use together.
    pub fn location(&self) -> u64 {
        self.on_device()
            .and_then(OnDevice::required_queue)
            .map_or(self.context_id(), |queue| queue.id)
    }

    /// A rectangle of this storage, counted from the start of the allocation.
    pub fn in_allocation(&self, rect: Rect) -> Rect {
        Rect { offset: self.base + rect.offset, ..rect }
    }

    /// Whether the two are in different contexts of one GPU.
    pub fn shares_gpu_with(&self, other: &Self) -> bool {
        let gpu =
            |end: &Self| end.info().filter(|info| !info.shares_host_memory).map(|info| info.handle);
        self.context_id() != other.context_id() && gpu(self).is_some() && gpu(self) == gpu(other)
    }

    /// The context that host memory should be pinned for, if it is to be copied from or to here.
    pub fn pin_target(&self) -> Option<PinTarget> {
        match &self.place {
            Place::Device(device) => PinTarget::of(&device.context),
            Place::Host(_) => None,
            Place::Cuda(memory) => Some(PinTarget::of_cuda(&memory.context)),
        }
    }

    /// Whether a peer copy can use it where it lies. CUDA cannot address an ordinary `cl_mem`, and
    /// on most drivers a buffer that an app's kernels may be using is left to the app's queue.
    pub fn is_reachable_by_peers(&self) -> bool {
        self.on_device().is_none_or(|device| {
            device.required_queue().is_none()
                && (device.shared().is_some() || device.context.info().cuda_ordinal.is_none())
        })
    }

    /// Whether CUDA can copy an NVIDIA end, where it lies or through a bounce buffer.
    pub fn suits_cuda(&self) -> bool {
        self.on_device().is_none_or(|device| device.context.info().quirks.imports_stay_acquired)
    }

    /// Marks the work that the app has put in its CUDA streams so far.
    pub fn mark_streams(&self) -> impl Iterator<Item = Result<cuda::Mark>> {
        self.streams.iter().map(cuda::AppStream::mark)
    }

    /// The CUDA context that addresses an NVIDIA end's memory, or its bounce buffers.
    pub fn cuda_context(&self, contexts: &cuda::Contexts) -> Result<Arc<cuda::Context>> {
        match (&self.place, self.on_device().and_then(OnDevice::shared)) {
            (Place::Cuda(memory), _) => Ok(memory.context.clone()),
            (_, Some(shared)) => Ok(shared.context.clone()),
            _ => contexts.on(self.info().expect("CUDA copies are planned between GPUs")),
        }
    }

    pub fn is_pinned_for(&self, other: &Self) -> bool {
        let block =
            match (&self.place, self.on_device().and_then(|device| device.backing.as_deref())) {
                (Place::Host(OnHost { block, .. }), _) | (_, Some(Backing::Pinned(block))) => {
                    Some(block)
                }
                _ => None,
            };
        other.pin_target().is_none_or(|target| {
            block.and_then(|block| block.pinned_for(target.scope)) == Some(true)
        })
    }

    fn as_end(&self, write: bool, shares_allocation: bool) -> End {
        match &self.place {
            Place::Device(device @ OnDevice { context, mem, .. }) => {
                // An integrated GPU may answer a map with a copy of the whole buffer, unless the
                // buffer was made in host memory.
                let unified = context.info().shares_host_memory;
                let on_host =
                    context.info().kind == DeviceKind::Cpu || unified && mem.is_in_host_memory();
                // A mapped buffer must be left alone by the other end's commands and by the app's.
                let is_contended = shares_allocation && !context.concurrent_ranges
                    || device.required_queue().is_some();
                End {
                    host: false,
                    on_host,
                    mappable: unified && mem.is_mappable(write) && !is_contended,
                }
            }
            Place::Host(_) => End { host: true, on_host: true, mappable: false },
            Place::Cuda(_) => End::default(),
        }
    }

    /// What the planner needs to know of a copy from here to `other`, apart from peer routes.
    pub fn towards(&self, other: &Self) -> Ends {
        let shares_allocation = self.allocation.id == other.allocation.id;
        let (src, dst) =
            (self.as_end(false, shares_allocation), other.as_end(true, shares_allocation));
        let local = !src.host && self.location() == other.location();
        let pinned =
            dst.on_host && other.is_pinned_for(self) || src.on_host && self.is_pinned_for(other);
        Ends { src, dst, local, pinned, peer: None }
    }

    /// The lock that a command needs before it uses this storage in `mode`, if it needs any.
    pub fn lock_request(&self, mode: LockMode) -> Option<(&Allocation, LockMode)> {
        (!self.on_device()?.context.concurrent_ranges).then_some((&self.allocation, mode))
    }
}
