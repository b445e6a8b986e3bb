//! Sizes in bytes, and arithmetic on them that reports overflow.

use crate::base::error::{Error, Result};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The unit in which host memory is aligned and pinned.
pub const PAGE: usize = 4 * KIB;

#[inline]
pub fn add(left: usize, right: usize) -> Result<usize> {
    left.checked_add(right).ok_or_else(|| Error::overflow(left, '+', right))
}

pub fn mul(left: usize, right: usize) -> Result<usize> {
    left.checked_mul(right).ok_or_else(|| Error::overflow(left, '*', right))
}

/// The size of `len` elements.
pub fn bytes_of<T>(len: usize) -> Result<usize> {
    mul(len, size_of::<T>())
}
