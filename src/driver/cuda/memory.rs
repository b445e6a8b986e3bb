//! Memory that CUDA addresses.

use std::sync::Arc;

use super::context::Handle;
use super::{Context, Shared, warn};
use crate::base::error::Result;
use crate::base::units::{KIB, MIB};

/// A context keeps this much idle scratch memory, because freeing any waits for the app's kernels.
pub(super) const KEPT_SCRATCH: usize = 128 * MIB;

/// Device or managed memory.
pub struct Memory {
    // Fields drop in this order, and the context must go last.
    owner: Owner,
    pub context: Arc<Context>,
    address: u64,
    len: usize,
    managed: bool,
    /// It is an app's, from a memory pool or mapped by hand. Peer access between contexts does not
    /// cover such memory, and no probe has tried it.
    pub pooled: bool,
}

#[expect(dead_code, reason = "some owners are only dropped")]
enum Owner {
    App,
    Engine(Allocation),
    /// The allocation returns to its context, with this size.
    Scratch(Allocation, usize),
    Mapping(Arc<Shared>),
}

/// Device memory that is freed on drop.
pub(super) struct Allocation(u64, Handle);

impl Allocation {
    fn new(context: Handle, len: usize) -> Result<Self> {
        let mut address = 0;
        context.within(|| cu!(context.1, cuMemAlloc_v2(&raw mut address, len)))?;
        Ok(Self(address, context))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        warn(self.1.within(|| cu!(self.1.1, cuMemFree_v2(self.0))));
    }
}

/// Some bytes that CUDA can copy.
#[derive(Clone, Copy)]
pub struct Range<'a> {
    pub context: &'a Arc<Context>,
    pub address: u64,
    pub len: usize,
    pub(super) managed: bool,
    /// We mapped it ourselves, and `Shared::grant` has opened it to the GPU that copies.
    pub(super) granted: bool,
}

impl Range<'_> {
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "copy outside its memory");
        Self { address: self.address + offset as u64, len, ..self }
    }
}

impl Memory {
    fn new(context: Arc<Context>, address: u64, len: usize, owner: Owner) -> Self {
        Self { owner, context, address, len, managed: false, pooled: false }
    }

    pub fn allocate(context: Arc<Context>, len: usize) -> Result<Self> {
        let allocation = Allocation::new(context.handle, len)?;
        Ok(Self::new(context, allocation.0, len, Owner::Engine(allocation)))
    }

    /// Memory that the context reuses. Its commands must have ended before it is dropped.
    pub fn scratch(context: &Arc<Context>, len: usize) -> Result<Self> {
        if len > KEPT_SCRATCH {
            return Self::allocate(context.clone(), len);
        }
        let size = len.max(64 * KIB).next_power_of_two();
        let allocate = |size| Allocation::new(context.handle, size);
        let allocation = context.scratch.take(size, allocate)?.keep();
        Ok(Self::new(context.clone(), allocation.0, len, Owner::Scratch(allocation, size)))
    }

    /// # Safety
    /// The bytes are such memory of `context`, and outlive the result.
    pub unsafe fn borrow(
        context: Arc<Context>,
        address: u64,
        len: usize,
        managed: bool,
        pooled: bool,
    ) -> Self {
        Self { owner: Owner::App, context, address, len, managed, pooled }
    }

    pub fn within(whole: &Arc<Shared>, offset: usize, len: usize) -> Self {
        let (context, address) = (whole.context.clone(), whole.part(offset, len).address);
        Self::new(context, address, len, Owner::Mapping(whole.clone()))
    }

    pub fn all(&self) -> Range<'_> {
        let Self { ref context, address, len, managed, .. } = *self;
        Range { context, address, len, managed, granted: false }
    }

    pub fn part(&self, offset: usize, len: usize) -> Range<'_> {
        self.all().part(offset, len)
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Owner::Scratch(allocation, size) = std::mem::replace(&mut self.owner, Owner::App) {
            self.context.scratch.put(size, allocation);
        }
    }
}
