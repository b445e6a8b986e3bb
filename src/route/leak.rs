//! The bound on what NVIDIA's driver leaks when buffers are handed to CUDA and back.
//!
//! Every copy leaks the same, so the short ones, which gain least from the route, give way first.

use std::sync::Once;

use crate::backend::opencl::Ownership;
use crate::plan::route::Route;
use crate::storage::Storage;
use crate::units::MIB;

/// In MiB for the whole process. A copy under a MiB gets a share in proportion to its length.
#[derive(Clone, Copy)]
pub struct LeakLimit(usize);

impl LeakLimit {
    /// An engine that forces the route has no other to give way to, and so no limit.
    pub fn new(mib: usize, forced: Option<Route>) -> Self {
        Self(if forced == Some(Route::CudaPeer) { usize::MAX } else { mib })
    }

    fn covers(self, leaked: usize, bytes: usize) -> bool {
        leaked < bytes.min(MIB).saturating_mul(self.0)
    }

    /// As `allows`, for a copy with these ends. CUDA's own pointers are not handed over.
    pub fn allows_at(self, ends: &[&Storage], bytes: usize) -> bool {
        ends.iter().all(|end| end.on_device().is_none()) || self.allows(bytes)
    }

    /// Whether a copy of this length may add to the leak. It warns once when none may.
    pub fn allows(self, bytes: usize) -> bool {
        static WARNED: Once = Once::new();
        let leaked = Ownership::leaked();
        if !self.covers(leaked, MIB) {
            WARNED.call_once(|| {
                log::warn!(
                    "NVIDIA's driver has leaked {} MiB of host memory in peer copies, so they go \
                     staged from now on. CLFERRY_LEAK_MIB raises that limit",
                    leaked / MIB
                );
            });
        }
        self.covers(leaked, bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::KIB;

    #[test]
    fn the_share_of_the_limit_grows_with_the_copy_up_to_a_mib() {
        for (bytes, share) in [(4 * KIB, 4 * MIB), (MIB, 1024 * MIB), (usize::MAX, 1024 * MIB)] {
            let limit = LeakLimit(1024);
            assert!(limit.covers(share - 1, bytes) && !limit.covers(share, bytes), "{bytes}");
        }
        assert!(LeakLimit(usize::MAX).covers(usize::MAX - 1, MIB) && !LeakLimit(0).covers(0, MIB));
    }
}
