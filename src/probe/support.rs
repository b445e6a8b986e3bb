//! What the probes of peer routes and of other processes' device slots have in common.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::exit::Stage;
use crate::base::units::MIB;
use crate::core::peers::PeerPolicy;
use crate::core::{Core, Settings};
use crate::memory::region::Region;
use crate::planner::route::Route;

pub const WRONG_BYTES: &str =
    "its probe got wrong bytes, most likely because of an IOMMU or of ACS on a PCIe switch";

pub(super) fn refusal(route: Route, reason: &'static str) -> Error {
    Error::RouteUnavailable { route: route.name(), reason }
}

/// A probe runs in the background, so it must not hold up the end of the process.
pub(super) fn stop_if_exiting() -> Result<()> {
    if Stage::Begun.is_reached() { Err(Error::Cancelled) } else { Ok(()) }
}

/// A core that takes `route` without a probe, in contexts that no app shares.
pub fn private_core(route: Route, timeout: Option<Duration>) -> Result<Arc<Core>> {
    Core::start(&Settings {
        forced: Some(route),
        timeout,
        copy_threads: 1,
        ..Settings::new(PeerPolicy::Unprobed)
    })
}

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
