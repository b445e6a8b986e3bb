//! A block of host memory, and the record of who sees it as pinned.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc};
use std::sync::{Arc, Mutex, Weak};

use smallvec::SmallVec;

use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::units::PAGE;
use crate::driver::opencl::{Context, Fetch, Pin, PinScope, SharedPin};
use crate::driver::span::Span;

pub struct Block {
    span: Span<'static>,
    /// The bytes from the same start that a pin covers. Our own allocations round this up, to suit
    /// drivers that pin only whole cache lines.
    pinnable: usize,
    /// An OpenCL driver allocated it, so no further OpenCL context may pin it.
    pub is_driver_owned: bool,
    /// The app may be using its bytes while it is pinned, so no driver may write them back.
    is_in_use: bool,
    records: Mutex<Vec<Record>>,
    /// The contexts that the block depends on and does not keep alive; see [`PinOwner::kept`].
    borrowed: Mutex<Vec<Weak<Context>>>,
    /// Whatever keeps the bytes allocated. It must drop last, after every pinning is undone.
    _memory: Box<dyn Send + Sync>,
}

/// The context in which a block is allocated or pinned.
pub struct PinOwner {
    pub context: Arc<Context>,
    /// Whether the block keeps it alive. An app's context is only borrowed, since it holds device
    /// memory. Its pins end when it does, and a slab that depended on them is then discarded.
    pub kept: bool,
}

/// One attempt to pin the block. A refusal is kept too, so that it is not asked for again.
struct Record {
    scope: PinScope,
    pinned: bool,
    /// Undoes the pinning on drop.
    _registration: Option<Box<dyn Send + Sync>>,
    /// The only context that the pin applies to, if there is just one. The record ends with it.
    only_for: Option<(Weak<Context>, Option<SharedPin>)>,
}

/// Ends a pin, unless its context has done so first.
struct PinGuard {
    pin: SharedPin,
    _context: Option<Arc<Context>>,
}

impl Drop for PinGuard {
    fn drop(&mut self) {
        self.pin.end();
    }
}

impl PinOwner {
    fn guard(&self, pin: Pin) -> PinGuard {
        PinGuard {
            pin: self.context.share_pin(pin),
            _context: self.kept.then(|| self.context.clone()),
        }
    }
}

impl Block {
    /// Ordinary memory, aligned to a page and not initialised.
    pub fn on_heap(len: usize) -> Result<Self> {
        let layout =
            Layout::from_size_align(len.max(1), PAGE).ok().map(|layout| layout.pad_to_align());
        // SAFETY: the layout's size is not zero.
        let start = layout.map(|layout| unsafe { alloc(layout) }).filter(|start| !start.is_null());
        let (start, layout) = start.zip(layout).ok_or(Error::OutOfHostMemory { bytes: len })?;
        // SAFETY: `Heap` frees the bytes only when the block drops it.
        let block = unsafe { Self::over(Span::new(start, len), Heap(start as usize, layout)) };
        Ok(Self { pinnable: layout.size(), ..block })
    }

    /// Memory that the owner's driver allocates and pins. Unless the owner is kept, the bytes may
    /// be used only while the result of [`hold_contexts`](Self::hold_contexts) lives.
    pub fn in_driver(owner: &PinOwner, scope: PinScope, len: usize) -> Result<Self> {
        let pin = Pin::allocate(&owner.context, len.max(1))?;
        // SAFETY: the mapping lasts until the block or the context ends the pin.
        let block = unsafe { Self::over(Span::new(pin.span().start(), len), owner.guard(pin)) };
        block.note(scope, true, None);
        block.depend_on(owner);
        Ok(Self { is_driver_owned: true, ..block })
    }

    /// # Safety
    /// The bytes stay allocated for as long as they are used through the block.
    pub unsafe fn over(span: Span<'static>, memory: impl Send + Sync + 'static) -> Self {
        let (records, borrowed) = Default::default();
        Self {
            span,
            pinnable: span.len(),
            is_driver_owned: false,
            is_in_use: false,
            records,
            borrowed,
            _memory: Box::new(memory),
        }
    }

    /// The same block, for memory that is not idle when it is pinned.
    pub fn in_use(self) -> Self {
        Self { is_in_use: true, ..self }
    }

    pub fn span(&self) -> Span<'_> {
        self.span
    }

    fn depend_on(&self, owner: &PinOwner) {
        lock(&self.borrowed).extend((!owner.kept).then(|| Arc::downgrade(&owner.context)));
    }

    /// Keeps the borrowed contexts alive, and with them the pins. `None` if one has gone.
    pub fn hold_contexts(&self) -> Option<SmallVec<[Arc<Context>; 2]>> {
        lock(&self.borrowed).iter().map(Weak::upgrade).collect()
    }

    pub fn has_lost_a_context(&self) -> bool {
        lock(&self.borrowed).iter().any(|context| context.strong_count() == 0)
    }

    pub fn borrows_a_context(&self) -> bool {
        !lock(&self.borrowed).is_empty()
    }

    /// Whether pinning for `scope` worked, or `None` if it was never tried.
    pub fn pinned_for(&self, scope: PinScope) -> Option<bool> {
        lock(&self.records).iter().find(|record| record.scope == scope).map(|record| record.pinned)
    }

    /// Pins the block. Unless it is [`in_use`](Self::in_use), nothing may be using its bytes, since a
    /// driver that keeps a copy of host memory writes over them.
    pub fn register(&self, owner: &PinOwner, scope: PinScope) -> Result<()> {
        assert!(!self.is_driver_owned, "a driver's memory is never pinned again");
        // SAFETY: that many bytes are allocated, and the block's drop removes the pin before they go.
        let pin = unsafe {
            let host = Span::new(self.span.start(), self.pinnable);
            Pin::register(&owner.context, host, if self.is_in_use { Fetch::No } else { Fetch::Yes })
        };
        let outcome = pin.as_ref().map(drop).map_err(Error::clone);
        let guard = pin.ok().map(|pin| owner.guard(pin));
        let only_for = matches!(scope, PinScope::Context(_)).then(|| {
            (Arc::downgrade(&owner.context), guard.as_ref().map(|guard| guard.pin.clone()))
        });
        if only_for.is_none() {
            // Other contexts rely on this pin, so it must not end under their commands.
            self.depend_on(owner);
        }
        let mut records = lock(&self.records);
        records.retain(|old| {
            old.only_for.as_ref().is_none_or(|(context, pin)| {
                context.strong_count() > 0 || pin.as_ref().is_some_and(SharedPin::is_held)
            })
        });
        let _registration = guard.map(|guard| Box::new(guard) as _);
        records.push(Record { scope, pinned: outcome.is_ok(), _registration, only_for });
        outcome
    }

    pub fn unpin(&self) {
        lock(&self.records).clear();
    }

    /// Records a pinning that was made, or refused, elsewhere.
    pub fn note(&self, scope: PinScope, pinned: bool, _registration: Option<Box<dyn Send + Sync>>) {
        lock(&self.records).push(Record { scope, pinned, _registration, only_for: None });
    }
}

struct Heap(usize, Layout);

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: this is the address that `alloc` gave for this layout.
        unsafe { dealloc(self.0 as *mut u8, self.1) };
    }
}
