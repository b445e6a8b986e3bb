//! The lasting mappings that pin host memory.

use std::sync::{Arc, Mutex};

use super::{Commands, Context, Mapped, Mem, Queue};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::driver::span::Span;

/// A buffer that stays mapped, which is what makes a driver treat the host memory as pinned.
#[derive(Debug)]
pub struct Pin {
    mapped: Mapped,
    mem: Mem,
    queue: Queue,
}

/// Whether the map that pins memory fetches the buffer's bytes. Only then are they sure to be defined.
#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    Yes,
    No,
}

impl Pin {
    /// Has the driver allocate pinned memory.
    pub fn allocate(context: &Context, len: usize) -> Result<Self> {
        Self::map(context, Mem::in_host_memory(context, len)?, Fetch::Yes)
    }

    /// Has the driver pin memory that is already there.
    ///
    /// # Safety
    /// `host` outlives the pin, and with `Fetch::Yes` nothing else uses it during this call.
    pub unsafe fn register(context: &Context, host: Span<'_>, fetch: Fetch) -> Result<Self> {
        let alignment = context.info().quirks.pin_alignment;
        if !(host.start() as usize | host.len()).is_multiple_of(alignment) {
            return Err(Error::Invalid(format!(
                "{} pins only memory whose start and length are multiples of {alignment} bytes",
                context.info()
            )));
        }
        // SAFETY: the caller keeps `host` for as long as the pin, which owns the buffer.
        let pin = Self::map(context, unsafe { Mem::pinning(context, host) }?, fetch)?;
        if pin.span().start() != host.start() {
            return Err(Error::Invalid(format!("{} maps a copy of it", context.info())));
        }
        Ok(pin)
    }

    fn map(context: &Context, mem: Mem, fetch: Fetch) -> Result<Self> {
        // A queue of its own, so that unmapping never waits behind a transfer.
        let queue = Queue::create(context)?;
        let mut commands = Commands::new(&queue);
        let mapped = commands.map(&mem, 0, mem.len(), fetch == Fetch::Yes, true)?;
        let waited = commands.wait();
        // Made on every path, since it may be only the wait that failed, and the drop unmaps.
        let pin = Self { mapped, mem, queue };
        waited.map(|()| pin)
    }

    pub fn span(&self) -> Span<'_> {
        self.mapped.span()
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut commands = Commands::new(&self.queue);
        if let Err(error) = commands.unmap(&self.mem, &self.mapped).and_then(|()| commands.wait()) {
            error.log_cleanup("unpinning");
        }
    }
}

/// A pin that any of its holders may end.
#[derive(Debug, Clone)]
pub struct SharedPin(Arc<Mutex<Option<Pin>>>);

impl SharedPin {
    pub(super) fn new(pin: Pin) -> Self {
        Self(Arc::new(Mutex::new(Some(pin))))
    }

    pub fn is_held(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// Returns only when the driver has let go, even if another thread began to end the pin.
    pub fn end(&self) {
        *lock(&self.0) = None;
    }
}
