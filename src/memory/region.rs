//! A contiguous range of bytes in a storage.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::span::Span;
use crate::memory::access::Access;
use crate::memory::pool::block::Block;
use crate::memory::storage::{OnHost, Place, Storage};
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

    /// The bytes of a caller's slice.
    ///
    /// # Safety
    /// Every transfer that is given the region ends before the borrow behind `slice` does, and none
    /// writes it unless that borrow is exclusive.
    #[allow(unsafe_code)]
    pub unsafe fn borrowed<T>(slice: *const [T]) -> Self {
        let len = slice.len() * size_of::<T>();
        // SAFETY: the caller keeps the bytes for as long as transfers use them.
        let block = unsafe { Block::over(Span::new(slice.cast::<u8>().cast_mut(), len), ()) };
        Self::whole(Storage::new(Place::Host(OnHost { block, borrowed: true })), len)
    }

    pub fn part(&self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset, "part outside its region");
        Self { storage: self.storage.clone(), offset: self.offset + offset, len }
    }

    /// Its bytes, counted from the start of the allocation.
    pub fn in_allocation(&self) -> Range<usize> {
        let start = self.storage.base + self.offset;
        start..start + self.len
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.storage.allocation.id == other.storage.allocation.id
            && self.in_allocation() == other.in_allocation()
    }

    pub fn access(&self, write: bool) -> Access {
        Access::new(&self.storage.allocation, Footprint::Range(self.in_allocation()), write)
    }
}
