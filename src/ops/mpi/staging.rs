//! The staging slots that all the communicators of one engine share.
//!
//! A message keeps its slots while the app is outside this module, so they cannot come from the
//! pool's slabs, where local copies would wait for them. They lie in an arena of the pool instead.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};

use super::protocol::EAGER_LIMIT;
use super::region::Region;
use super::slots::{Slot, SlotSet};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::units::{KIB, MIB, PAGE};
use crate::core::Core;
use crate::memory::pool::arena::Arena;

/// The slots for each direction. At PCIe 5's speed, shorter or fewer chunks leave the link idle.
const SLOT_COUNT: usize = 8;
const SLOT_LEN: usize = 2 * MIB;

/// Eager messages get slots of their own only in an arena of at least this size.
const MIN_ARENA_FOR_EAGER_SLOTS: usize = 4 * MIB;

/// After this long without any slot, a message uses pageable memory. The slots may be held by
/// ranks that are busy outside MPI, or that are waiting for this very message.
const SLOT_TIMEOUT: Duration = Duration::from_millis(5);

/// Finds a value by its key for as long as someone else keeps the value alive.
pub struct WeakCache<K, V>(Mutex<Vec<(K, Weak<V>)>>);

impl<K: PartialEq, V> WeakCache<K, V> {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    pub fn get_or_make<E>(&self, key: K, make: impl FnOnce() -> Result<V, E>) -> Result<Arc<V>, E> {
        let mut entries = lock(&self.0);
        entries.retain(|(_, value)| value.strong_count() > 0);
        let mut found = entries.iter().filter(|(known, _)| *known == key);
        if let Some(value) = found.find_map(|(_, value)| value.upgrade()) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        entries.push((key, Arc::downgrade(&value)));
        Ok(value)
    }
}

pub struct Staging {
    /// Other ranks on this node map these as their ring from this rank.
    pub send_slots: SlotSet,
    /// A random name for `send_slots`, by which a receiver recognises a ring that it has mapped.
    pub ring_id: [u8; 16],
    pub recv_slots: SlotSet,
    eager_slots: SlotSet,
    /// Other ranks' rings by ID, so that each is mapped and pinned once for all communicators.
    peer_rings: WeakCache<Vec<u8>, SlotSet>,
    /// This rank's slots in GPU memory, by device index.
    #[cfg(feature = "cuda")]
    pub device_slots: WeakCache<usize, SlotSet>,
    _arena: Arena,
}

impl Staging {
    /// Returns the engine's slots, which last until its last communicator is dropped.
    ///
    /// An engine has at most two sets. Communicators that cannot use a ring, and so pass false for
    /// `shareable`, get private memory, because only that can have huge pages.
    pub fn of(core: &Arc<Core>, shareable: bool) -> Result<Arc<Self>> {
        static ALL: WeakCache<(u64, bool), Staging> = WeakCache::new();
        let key = (core.id, shareable);
        ALL.get_or_make(key, || Self::new(core, shareable))
    }

    fn new(core: &Arc<Core>, shareable: bool) -> Result<Self> {
        let arena = core.pool().lend_arena(SLOT_COUNT * (2 * SLOT_LEN + EAGER_LIMIT));
        if arena.len() == 0 {
            log::warn!("messages will be slow: the engine's pinned budget is too small for them");
        }
        let eager = if arena.len() >= MIN_ARENA_FOR_EAGER_SLOTS { SLOT_COUNT } else { 0 };
        let each_way = (arena.len() - eager * EAGER_LIMIT) / 2;
        let count = (each_way / (64 * KIB)).clamp(1, SLOT_COUNT);
        let len = (each_way / count / PAGE).max(1) * PAGE;
        let mut ring_id = [0; 16];
        let shareable = shareable && getrandom(&mut ring_id, GetRandomFlags::empty()).is_ok();
        let ring = shareable.then(|| SlotSet::shareable(count, len).ok()).flatten();
        Ok(Self {
            send_slots: ring.map_or_else(|| SlotSet::private(count, len), Ok)?,
            ring_id,
            recv_slots: SlotSet::private(count, len)?,
            eager_slots: SlotSet::private(eager, EAGER_LIMIT)?,
            peer_rings: WeakCache::new(),
            #[cfg(feature = "cuda")]
            device_slots: WeakCache::new(),
            _arena: arena,
        })
    }

    /// Maps another rank's ring, unless another communicator already has.
    pub fn map_ring(
        &self,
        id: &[u8],
        descriptor: &OwnedFd,
        count: usize,
        len: usize,
    ) -> io::Result<Arc<SlotSet>> {
        self.peer_rings.get_or_make(id.to_vec(), || SlotSet::map(descriptor, count, len))
    }

    /// Returns memory for a whole eager message at once: a slot if one is free, or else the heap.
    pub fn eager_slot(&self, region: &Region) -> Result<Slot> {
        match self.eager_slots.take(region.len()) {
            Some(slot) => Ok(slot.pinned_for(&region.core, &region.storage)),
            None => Slot::on_heap(region.len()),
        }
    }
}

/// Records when a message first found itself without any slot.
#[derive(Default)]
pub struct SlotTimeout(Option<Instant>);

impl SlotTimeout {
    /// Returns a slot for a chunk of `len` bytes, if one is free. Otherwise a message that
    /// `holds_none` gets at most `max_on_heap` bytes of heap memory once the timeout has passed.
    pub fn acquire(
        &mut self,
        slots: &SlotSet,
        region: &Region,
        len: usize,
        max_on_heap: usize,
        holds_none: bool,
    ) -> Option<Slot> {
        if let Some(slot) = slots.take(len) {
            return Some(slot.pinned_for(&region.core, &region.storage));
        }
        // The timer is never reset, so a message waits once and not again for each chunk.
        let expired =
            holds_none && self.0.get_or_insert_with(Instant::now).elapsed() > SLOT_TIMEOUT;
        expired.then(|| Slot::on_heap(len.min(max_on_heap)).ok()).flatten()
    }
}
