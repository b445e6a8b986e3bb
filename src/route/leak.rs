//! Bounds the host memory that NVIDIA's driver leaks when buffers are handed to CUDA and back.

use std::sync::Once;

use crate::base::units::MIB;
use crate::driver::cuda;
use crate::memory::storage::Storage;
use crate::planner::route::Route;

/// In MiB, for the whole process.
#[derive(Clone, Copy)]
pub struct LeakLimit(usize);

impl LeakLimit {
    /// An engine that forces the route has no other to take, and so has no limit.
    pub fn new(mib: usize, forced: Option<Route>) -> Self {
        Self(if forced == Some(Route::CudaPeer) { usize::MAX } else { mib })
    }

    /// As `allows`, for a copy with these ends. CUDA's own pointers are not handed over.
    pub fn allows_at(self, ends: &[&Storage]) -> bool {
        ends.iter().all(|end| end.on_device().is_none()) || self.allows()
    }

    /// Whether a copy may add to the leak. It warns the first time that one may not.
    pub fn allows(self) -> bool {
        static WARNED: Once = Once::new();
        let leaked = cuda::leaked() / MIB;
        if leaked >= self.0 {
            WARNED.call_once(|| {
                log::warn!(
                    "NVIDIA's driver has leaked {leaked} MiB of host memory in peer copies, so they go \
                     staged from now on. CLFERRY_LEAK_MIB raises that limit"
                );
            });
        }
        leaked < self.0
    }
}
