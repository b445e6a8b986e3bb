//! A contiguous range of bytes in a storage.

use std::ops::Range;
use std::sync::Arc;

use crate::base::direction::Direction;
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::memory::access::Access;
use crate::memory::allocation::Allocation;
use crate::memory::kind::host::HostMemory;
use crate::memory::pool::block::Block;
use crate::memory::storage::Storage;
use crate::planner::footprint::Footprint;

#[derive(Clone)]
pub struct Region {
    pub storage: Arc<Storage>,
    pub offset: usize,
    pub len: usize,
}

impl Region {
    pub fn whole(storage: Arc<Storage>, len: usize) -> Self {
        Self { storage, offset: 0, len }
    }

    /// No bytes, for a caller that has named no memory.
    pub fn empty() -> Self {
        Self::whole(Storage::address_space(), 0)
    }

    /// The bytes of a Rust slice. Its borrow keeps all other work away, so it is a space of its own. That
    /// lets a closure which holds a host buffer read and write through the slice that it was given.
    ///
    /// # Safety
    /// Every transfer that is given the region ends before the borrow behind `slice` does, and none
    /// writes it unless that borrow is exclusive.
    #[allow(unsafe_code)]
    pub unsafe fn borrowed<T>(slice: *const [T]) -> Self {
        let len = slice.len() * size_of::<T>();
        // SAFETY: the caller keeps the bytes for as long as transfers use them.
        let block = unsafe { Block::over(Span::new(slice.cast::<u8>().cast_mut(), len), ()) };
        let storage = Storage::within(HostMemory::borrowed(block), Arc::new(Allocation::new()), 0);
        Self::whole(Arc::new(storage), len)
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "part outside its region");
        Self { storage: self.storage.clone(), offset: self.offset + offset, len }
    }

    /// It is `None` for an empty region.
    pub fn as_rect(&self) -> Option<Rect> {
        (self.len > 0).then(|| Rect::packed([self.len, 1, 1], self.offset))
    }

    /// Its bytes, counted from the start of its allocation's space.
    pub fn in_space(&self) -> Range<usize> {
        let start = self.storage.base + self.offset;
        start..start + self.len
    }

    /// A value that is equal for regions of the same bytes.
    pub fn identity(&self) -> (u64, Range<usize>) {
        (self.storage.allocation.space, self.in_space())
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }

    pub fn access(&self, direction: Direction) -> Access {
        Access::new(&self.storage.allocation, Footprint::Range(self.in_space()), direction)
    }
}
