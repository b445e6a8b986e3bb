//! The bytes by which a probe tells that a route works.

use std::hash::{BuildHasher, RandomState};

use crate::base::error::Result;
use crate::base::units::MIB;
use crate::core::Core;
use crate::memory::region::Region;

/// Test data that follows from a seed. No two of its words are alike.
#[derive(Clone, Copy)]
pub struct Sample(pub u64);

impl Sample {
    pub const LEN: usize = 32 * MIB;

    /// One that no memory holds yet.
    pub fn fresh() -> Self {
        Self(RandomState::new().hash_one(0))
    }

    /// Its first `len` bytes.
    pub fn words(self, len: usize) -> impl Iterator<Item = u64> {
        let stride = self.0.rotate_left(32) | 1;
        (0..(len / size_of::<u64>()) as u64)
            .map(move |i| self.0.wrapping_add(i.wrapping_mul(stride)))
    }

    pub fn put_in(self, core: &Core, region: &Region) -> Result<()> {
        core.upload(&self.words(region.len).collect::<Vec<_>>(), region).map(drop)
    }

    pub fn is_in(self, core: &Core, region: &Region) -> Result<bool> {
        let mut found = vec![0u64; region.len / size_of::<u64>()];
        core.download(region, &mut found).map(|_| self.words(region.len).eq(found))
    }
}
