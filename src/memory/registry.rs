//! What this process knows of raw handles, so that two adoptions of one are the same memory.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::allocation::Allocation;
use super::kind::opencl::Backing;
use super::storage::Storage;
use crate::base::sync::lock;

#[derive(Default)]
struct Registry {
    /// The engines' own buffers. An entry dies with its handle, so a recycled value finds nothing.
    own: WeakMap<Storage>,
    /// An app's buffers, SVM pointers and queues. An entry can outlive its handle, but it has no state
    /// by then, because an app's allocation forgets its poisoned ranges as soon as it is idle.
    allocations: WeakMap<Allocation>,
    /// What lies behind the buffers that were given to apps, until the app has released each.
    exported: FxHashMap<usize, Arc<Backing>>,
    /// Backings whose buffers are gone. The driver tells us in a callback, where we may not free them.
    orphans: Vec<Arc<Backing>>,
}

static REGISTRY: LazyLock<Mutex<Registry>> = LazyLock::new(Mutex::default);

struct WeakMap<T: ?Sized> {
    entries: FxHashMap<usize, Weak<T>>,
    swept: usize,
}

impl<T: ?Sized> Default for WeakMap<T> {
    fn default() -> Self {
        Self { entries: FxHashMap::default(), swept: 0 }
    }
}

impl<T: ?Sized> WeakMap<T> {
    fn get(&self, handle: usize) -> Option<Arc<T>> {
        self.entries.get(&handle)?.upgrade()
    }

    fn insert(&mut self, handle: usize, value: &Arc<T>) {
        if self.entries.len() > 2 * self.swept + 16 {
            self.entries.retain(|_, entry| entry.strong_count() > 0);
            self.swept = self.entries.len();
        }
        self.entries.insert(handle, Arc::downgrade(value));
    }
}

pub fn note_own(handle: usize, storage: &Arc<Storage>) {
    lock(&REGISTRY).own.insert(handle, storage);
}

pub fn own(handle: usize) -> Option<Arc<Storage>> {
    lock(&REGISTRY).own.get(handle)
}

pub fn app_allocation(handle: usize) -> Arc<Allocation> {
    let allocations = &mut lock(&REGISTRY).allocations;
    allocations.get(handle).unwrap_or_else(|| {
        let allocation = Arc::new(Allocation::app_owned());
        allocations.insert(handle, &allocation);
        allocation
    })
}

/// For memory that we cannot retain, so that the app may free it as soon as a transfer has ended.
pub fn pointer_allocation(address: usize) -> Arc<Allocation> {
    let allocation = app_allocation(address);
    allocation.never_times_out.store(true, Ordering::Relaxed);
    allocation
}

pub fn note_exported(handle: usize, backing: Arc<Backing>) {
    lock(&REGISTRY).exported.insert(handle, backing);
}

pub fn exported(handle: usize) -> Option<Arc<Backing>> {
    lock(&REGISTRY).exported.get(&handle).cloned()
}

/// For the driver to call when it destroys an exported buffer.
pub fn note_destroyed(handle: usize) {
    let mut registry = lock(&REGISTRY);
    let backing = registry.exported.remove(&handle);
    registry.orphans.extend(backing);
}

/// Frees what lies behind buffers that apps have released.
pub fn free_orphans() {
    let mut registry = lock(&REGISTRY);
    let mut orphans = std::mem::take(&mut registry.orphans);
    let released = |backing: &Backing| matches!(backing, Backing::Shared(shared) if shared.is_last_reference());
    orphans.extend(
        registry.exported.extract_if(|_, backing| released(backing)).map(|(_, backing)| backing),
    );
    drop(registry);
    drop(orphans);
}

/// Whether any memory behind an exported buffer has yet to be freed.
pub fn any_exported() -> bool {
    let registry = lock(&REGISTRY);
    !registry.exported.is_empty() || !registry.orphans.is_empty()
}

pub fn any_exported_is_shared() -> bool {
    lock(&REGISTRY).exported.values().any(|backing| !matches!(**backing, Backing::Pinned(_)))
}
