//! A block of host memory, and the record of who sees it as pinned.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc};
use std::sync::{Arc, Mutex, Weak};

use crate::backend::opencl::{Context, Pin, Reach, SharedPin};
use crate::backend::span::Span;
use crate::error::{Error, Result};
use crate::sync::lock;
use crate::units::PAGE;

pub struct Block {
    span: Span<'static>,
    records: Mutex<Vec<Record>>,
    /// Whatever keeps the bytes allocated. It must drop last, after every pinning is undone.
    _owner: Box<dyn Send + Sync>,
}

/// One attempt to pin the block. A refusal is kept too, so that it is not asked for again.
struct Record {
    reach: Reach,
    pinned: bool,
    /// Undoes the pinning on drop.
    _registration: Option<Box<dyn Send + Sync>>,
    /// The app's context that it applies to alone, and ends with.
    only_for: Option<(Weak<Context>, Option<SharedPin>)>,
}

/// Ends a pin that its context has not ended first.
struct Ending(SharedPin, #[allow(dead_code, reason = "kept alive")] Option<Arc<Context>>);

impl Drop for Ending {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Block {
    /// Ordinary memory, aligned to a page and not initialised.
    pub fn on_heap(len: usize) -> Result<Self> {
        let layout = Layout::from_size_align(len.max(1), PAGE).ok();
        // SAFETY: the layout's size is not zero.
        let start = layout.map(|layout| unsafe { alloc(layout) }).filter(|start| !start.is_null());
        let (start, layout) = start.zip(layout).ok_or(Error::OutOfHostMemory { bytes: len })?;
        // SAFETY: `Heap` frees the bytes only when the block drops it.
        Ok(unsafe { Self::over(Span::new(start, len), Heap(start as usize, layout)) })
    }

    /// Memory that `home`'s driver allocates and pins.
    pub fn in_driver(home: &Arc<Context>, reach: Reach, len: usize) -> Result<Self> {
        let pin = Pin::allocate(home, len.max(1))?;
        // SAFETY: the mapping lasts until the block drops the pin.
        let block = unsafe { Self::over(Span::new(pin.span().start(), len), (pin, home.clone())) };
        block.note(reach, true, None);
        Ok(block)
    }

    /// # Safety
    /// The bytes stay allocated for as long as they are used through the block.
    pub unsafe fn over(span: Span<'static>, owner: impl Send + Sync + 'static) -> Self {
        Self { span, records: Mutex::default(), _owner: Box::new(owner) }
    }

    pub fn span(&self) -> Span<'_> {
        self.span
    }

    /// Whether pinning for `reach` worked; `None` if it was never tried.
    pub fn pinned_for(&self, reach: Reach) -> Option<bool> {
        lock(&self.records).iter().find(|record| record.reach == reach).map(|record| record.pinned)
    }

    /// Pins the block in `holder`. Nothing may be using its bytes, since a driver that shadows
    /// host memory copies over them.
    pub fn register(&self, holder: &Arc<Context>, reach: Reach) -> Result<()> {
        // SAFETY: the block's drop removes the pin before the bytes go.
        let pin = unsafe { Pin::register(holder, self.span) };
        let pin = pin.map(|pin| holder.share_pin(pin));
        let (shared, alone) = (pin.as_ref().ok().cloned(), matches!(reach, Reach::Context(_)));
        // A pin that other contexts rely on must not vanish under their commands.
        let ending =
            shared.clone().map(|pin| Box::new(Ending(pin, (!alone).then(|| holder.clone()))) as _);
        let only_for = alone.then(|| (Arc::downgrade(holder), shared));
        let mut records = lock(&self.records);
        records.retain(|old| {
            old.only_for.as_ref().is_none_or(|(holder, pin)| {
                holder.strong_count() > 0 || pin.as_ref().is_some_and(SharedPin::is_held)
            })
        });
        records.push(Record { reach, pinned: pin.is_ok(), _registration: ending, only_for });
        pin.map(drop)
    }

    pub fn unpin(&self) {
        lock(&self.records).clear();
    }

    /// Records a pinning that was made, or refused, elsewhere.
    pub fn note(&self, reach: Reach, pinned: bool, registration: Option<Box<dyn Send + Sync>>) {
        lock(&self.records).push(Record {
            reach,
            pinned,
            _registration: registration,
            only_for: None,
        });
    }
}

struct Heap(usize, Layout);

impl Drop for Heap {
    fn drop(&mut self) {
        // SAFETY: this is the address that `alloc` gave for this layout.
        unsafe { dealloc(self.0 as *mut u8, self.1) };
    }
}
