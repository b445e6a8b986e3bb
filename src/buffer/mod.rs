//! Typed handles to memory, and what they have in common.

pub mod borrowed;
mod device;
mod host;
mod pinning;

use std::ops::{Bound, Range, RangeBounds};

pub use self::device::Buffer;
pub use self::host::HostBuffer;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::storage::View;
use crate::units::add;

/// A run of elements, with their type left out.
#[derive(Clone)]
pub struct Extent {
    pub(crate) view: View,
    pub(crate) len: usize,
    // Last, so that the memory is released before the engine may shut down.
    pub(crate) engine: Engine,
}

/// The range, if it lies within `len` elements.
pub fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => add(before, 1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => add(last, 1)?,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::OutOfBounds { start, end, len });
    }
    Ok(start..end)
}

impl Extent {
    pub(crate) fn slice<T>(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(range, self.len)?;
        let (len, size) = (end - start, size_of::<T>());
        Ok(Self {
            view: self.view.part(start * size, len * size),
            len,
            engine: self.engine.clone(),
        })
    }
}

/// Keeps the traits below from being implemented or called outside the crate.
pub(crate) trait Sealed {
    fn extent(&self) -> &Extent;
}

/// An end of a copy of `T`s: a [`Buffer`], a [`HostBuffer`] or, with the feature `cuda`, a
/// `CudaBuffer`.
#[expect(private_bounds, reason = "it is sealed")]
pub trait Endpoint<T>: Sealed {}

/// A [`Buffer`] of any element type, as a kernel declares it.
#[expect(private_bounds, reason = "it is sealed")]
pub trait AnyBuffer: Sealed {}
