//! Buffers that we allocate and an app owns, and the freeing of what lies behind them.

use std::ffi::c_void;
use std::sync::Mutex;
use std::thread::{self, Thread};
use std::time::Duration;

use crate::api::device::{Device, Placement};
use crate::base::error::Result;
use crate::base::exit::before_exit;
use crate::base::sync::lock;
use crate::memory::kind::opencl::{Backing, OpenClMemory};
use crate::memory::registry;
use crate::memory::storage::Storage;

impl Device {
    /// A zeroed `cl_mem` that the caller owns, and that keeps its fast routes when adopted again.
    pub(crate) fn alloc_for_app(
        &self,
        bytes: usize,
        placement: Placement<'_>,
    ) -> Result<*mut c_void> {
        registry::free_orphans();
        export(&self.zeroed(bytes, placement)?.storage)
    }
}

/// A reference to a device buffer's `cl_mem` that an app owns. Any memory of ours behind the buffer
/// lasts until the app has released it.
pub(super) fn export(storage: &Storage) -> Result<*mut c_void> {
    let OpenClMemory { mem, backing, .. } = storage.opencl().expect("only a cl_mem is exported");
    let handle = mem.raw() as usize;
    if let Some(backing) =
        backing.as_ref().filter(|_| !mem.is_sub_buffer && registry::exported(handle).is_none())
    {
        if matches!(**backing, Backing::Pinned(_)) {
            mem.on_destruction(destroyed)?;
        }
        registry::note_exported(handle, backing.clone());
        start_freeing();
    }
    mem.give_reference()
}

/// The thread that frees what lies behind released buffers. It runs while an app has any.
static FREEING: Mutex<Option<Thread>> = Mutex::new(None);

extern "C" fn destroyed(mem: *mut c_void, _: *mut c_void) {
    // Freeing calls drivers, which a callback may not do.
    if !crate::base::process::is_forked() {
        registry::note_destroyed(mem as usize);
        lock(&FREEING).iter().for_each(Thread::unpark);
    }
}

/// If the thread cannot be started, later calls of the app's do the freeing.
fn start_freeing() {
    // A buffer that is shared with CUDA must be handed back before it is destroyed. So we keep a
    // reference to it, no callback tells us of the app's last release, and we have to poll.
    const POLL: Duration = Duration::from_millis(50);
    let free = || loop {
        before_exit(registry::free_orphans);
        let mut thread = lock(&FREEING);
        if !registry::any_exported() {
            return *thread = None;
        }
        drop(thread);
        if registry::any_exported_is_shared() { thread::park_timeout(POLL) } else { thread::park() }
    };
    let mut thread = lock(&FREEING);
    match &*thread {
        Some(running) => running.unpark(),
        None => {
            *thread = thread::Builder::new()
                .name("clferry-free".into())
                .spawn(free)
                .ok()
                .map(|started| started.thread().clone())
        }
    }
}
