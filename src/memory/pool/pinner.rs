//! Makes host memory pinned for the contexts that will use it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::driver::cuda;
use crate::driver::opencl::{Context, PinScope};
use crate::memory::pool::block::{Block, PinOwner};

/// A context that reads and writes host memory faster when it is pinned.
#[derive(Clone)]
pub struct PinTarget {
    api: Api,
    pub scope: PinScope,
}

#[derive(Clone)]
enum Api {
    OpenCl(Arc<Context>),
    Cuda(Arc<cuda::Context>),
}

impl PinTarget {
    /// `None` if the context gains nothing from pinning.
    pub fn of(context: &Arc<Context>) -> Option<Self> {
        Some(Self { scope: context.pin_scope()?, api: Api::OpenCl(context.clone()) })
    }

    pub fn of_cuda(context: &Arc<cuda::Context>) -> Self {
        Self { scope: PinScope::Cuda, api: Api::Cuda(context.clone()) }
    }

    pub(super) fn opencl(&self) -> Option<&Arc<Context>> {
        if let Api::OpenCl(context) = &self.api { Some(context) } else { None }
    }
}

/// What a block is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// A slab of the pool. It can be discarded, so it may be pinned in an app's own context. That
    /// saves creating a context, which takes NVIDIA's driver over 100 ms.
    Slab,
    /// A buffer, whose pins must last for as long as it does.
    Buffer,
}

#[derive(Default)]
pub struct Pinner {
    /// At most one context for each device, which no app owns.
    own_contexts: Mutex<Vec<Arc<Context>>>,
    warned: AtomicBool,
}

impl Pinner {
    /// Keeps a context that the engine has created for pinning, if it is the first on its device.
    pub fn offer_context(&self, context: &Arc<Context>) {
        let mut own = lock(&self.own_contexts);
        if context.pin_scope().is_some()
            && own.iter().all(|own| own.raw_device() != context.raw_device())
        {
            own.push(context.clone());
        }
    }

    /// Chooses the context in which to pin memory for `context`.
    fn owner(&self, context: &Arc<Context>, scope: PinScope, purpose: Purpose) -> Result<PinOwner> {
        // A context on another device might do, but that device could be the one that hangs.
        let fits = |own: &&Arc<Context>| {
            own.raw_device() == context.raw_device() && own.pin_scope() == Some(scope)
        };
        let own = lock(&self.own_contexts).iter().find(fits).cloned();
        if let Some(context) = own {
            return Ok(PinOwner { context, kept: true });
        }
        if purpose == Purpose::Slab || matches!(scope, PinScope::Context(_)) {
            return Ok(PinOwner { context: context.clone(), kept: false });
        }
        // This is outside the lock, so that a device which hangs holds up no other.
        let context = Arc::new(Context::create(context.info())?);
        self.offer_context(&context);
        Ok(PinOwner { context, kept: true })
    }

    /// Memory that is pinned for every target whose driver agrees. It is not initialised.
    ///
    /// A driver allocates it only if that alone pins it for every target. ROCm and Intel refuse to
    /// pin memory that they allocated themselves, and ROCm 6.0 and 6.1 take it away from other GPUs.
    pub fn allocate(&self, len: usize, targets: &[PinTarget], purpose: Purpose) -> Result<Block> {
        let mut opencl = targets.iter().filter_map(|target| Some((target.opencl()?, target.scope)));
        let only = opencl.next().filter(|first| opencl.all(|other| other.1 == first.1));
        // Memory from a borrowed context goes when that does, which CUDA's pin would not survive.
        let may_borrow =
            purpose == Purpose::Slab && targets.iter().all(|target| target.opencl().is_some());
        let made = only.map_or(Ok(None), |(context, scope)| {
            let owner = self.owner(context, scope, purpose)?;
            (owner.kept || may_borrow).then(|| Block::in_driver(&owner, scope, len)).transpose()
        });
        let block = made
            .inspect_err(|error| self.warn(error))
            .ok()
            .flatten()
            .map_or_else(|| Block::on_heap(len), Ok)?;
        self.register(&block, targets, purpose);
        Ok(block)
    }

    /// As `allocate`, in ordinary memory, which any driver can pin later too.
    pub fn allocate_ordinary(
        &self,
        len: usize,
        targets: &[PinTarget],
        purpose: Purpose,
    ) -> Result<Block> {
        Block::on_heap(len).inspect(|block| self.register(block, targets, purpose))
    }

    /// Pins an idle slab for more targets. One that a driver allocated is replaced if need be.
    pub fn extend(&self, slab: Arc<Block>, targets: &[PinTarget]) -> Result<Arc<Block>> {
        let mut new = targets.iter().filter(|target| slab.pinned_for(target.scope).is_none());
        if slab.is_driver_owned
            && new.any(|target| target.opencl().is_some() || slab.borrows_a_context())
        {
            let len = slab.span().len();
            drop(slab);
            return self.allocate_ordinary(len, targets, Purpose::Slab).map(Arc::new);
        }
        self.register(&slab, targets, Purpose::Slab);
        Ok(slab)
    }

    /// Pins a block that nothing is using. A refusal only costs speed, so it is no error.
    pub fn register(&self, block: &Block, targets: &[PinTarget], purpose: Purpose) {
        for &PinTarget { ref api, scope } in
            targets.iter().filter(|target| block.pinned_for(target.scope).is_none())
        {
            let registered = match api {
                Api::OpenCl(context) => {
                    let fallback = |_| PinOwner { context: context.clone(), kept: true };
                    block.register(
                        &self.owner(context, scope, purpose).unwrap_or_else(fallback),
                        scope,
                    )
                }
                Api::Cuda(context) => {
                    // SAFETY: the block drops the registration before its bytes.
                    #[allow(unsafe_code)]
                    let made = unsafe { context.pin(block.span()) };
                    let made = made.inspect_err(|_| block.note(scope, false, None));
                    made.map(|made| block.note(scope, true, Some(Box::new(made))))
                }
            };
            registered.unwrap_or_else(|error| self.warn(&error));
        }
    }

    fn warn(&self, error: &Error) {
        if !self.warned.swap(true, Relaxed) {
            let error = error.clone().during("pinning");
            log::warn!("host memory could not be pinned, so transfers may be slower: {error}");
        }
    }
}
