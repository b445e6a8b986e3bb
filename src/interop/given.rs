//! Buffers that we allocate and an app owns, and the freeing of what lies behind them.

use std::ffi::c_void;

use crate::device::{Device, Placement};
use crate::error::Result;
use crate::exit::before_exit;
use crate::storage::{Backing, OnDevice, registry};

impl Device {
    /// A zeroed `cl_mem` that the caller owns, and that keeps its fast routes when adopted again.
    pub(crate) fn alloc_for_app(
        &self,
        bytes: usize,
        placement: Placement<'_>,
    ) -> Result<*mut c_void> {
        registry::free_orphans();
        let view = self.zeroed(bytes, placement)?;
        let Some(OnDevice { mem, backing, .. }) = view.storage.on_device() else {
            unreachable!("it was allocated on this device");
        };
        if let Some(backing) = backing {
            if matches!(**backing, Backing::Pinned(_)) {
                mem.on_destruction(destroyed)?;
            }
            registry::note_given(mem.raw() as usize, backing.clone());
            #[cfg(feature = "cuda")]
            watch_shared();
        }
        mem.give_reference()
    }
}

extern "C" fn destroyed(mem: *mut c_void, _: *mut c_void) {
    // Freeing calls drivers, which a callback may not. Failing that, a later call does it.
    registry::note_destroyed(mem as usize);
    let _ = std::thread::Builder::new().spawn(|| before_exit(registry::free_orphans));
}

/// A shared buffer must be handed back to CUDA before it is destroyed, so we keep a reference, and
/// no callback tells us of the app's last release. A thread looks for it while there are any.
#[cfg(feature = "cuda")]
fn watch_shared() {
    use crate::sync::lock;

    const GLANCE: std::time::Duration = std::time::Duration::from_millis(50);
    static WATCHING: std::sync::Mutex<bool> = std::sync::Mutex::new(false);
    let watch = || loop {
        std::thread::sleep(GLANCE);
        before_exit(registry::free_orphans);
        let mut watching = lock(&WATCHING);
        *watching = registry::any_given_is_shared();
        if !*watching {
            return;
        }
    };
    let mut watching = lock(&WATCHING);
    if !*watching && registry::any_given_is_shared() {
        *watching = std::thread::Builder::new().name("clferry-free".into()).spawn(watch).is_ok();
    }
}
