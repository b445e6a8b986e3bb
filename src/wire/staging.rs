//! The slots that all the messages of one engine share.
//!
//! Another rank decides how long a slot is held, so these cannot come from the pool's slabs, where local
//! copies would wait for them. They lie in an arena of the pool instead.

use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::slots::SlotSet;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::units::{KIB, MIB, PAGE};
use crate::memory::pool::Pool;
use crate::memory::pool::arena::Arena;

/// The slots for each direction. At PCIe 5's speed, shorter or fewer chunks leave the link idle.
pub const SLOT_COUNT: usize = 8;
pub const SLOT_LEN: usize = 2 * MIB;

const PATIENCE: Duration = Duration::from_millis(20);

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
    /// Other ranks on this node map these slots as their ring from this rank.
    pub send_slots: Arc<SlotSet>,
    pub recv_slots: Arc<SlotSet>,
    /// Other ranks' rings, by their process and ID, so that each is mapped and pinned once for all
    /// communicators.
    pub peer_rings: WeakCache<(i32, u64), SlotSet>,
    /// This rank's slots in GPU memory, by device index.
    pub device_slots: WeakCache<usize, SlotSet>,
    _arena: Arena,
}

impl Staging {
    /// Returns the slots of the engine with this ID and pool. They last until its last communicator goes.
    ///
    /// An engine has at most two sets. Communicators that cannot use a ring get private memory, because
    /// only that can have huge pages.
    pub fn of(engine: u64, pool: &Pool, is_shareable: bool) -> Result<Arc<Self>> {
        static ALL: WeakCache<(u64, bool), Staging> = WeakCache::new();
        ALL.get_or_make((engine, is_shareable), || Self::new(pool, is_shareable))
    }

    fn new(pool: &Pool, is_shareable: bool) -> Result<Self> {
        let arena = pool.lend_arena(2 * SLOT_COUNT * SLOT_LEN);
        if arena.len() == 0 {
            log::warn!("messages will be slow: the engine's pinned budget is too small for them");
        }
        let each_way = arena.len() / 2;
        let count = (each_way / (64 * KIB)).clamp(1, SLOT_COUNT);
        let len = (each_way / count / PAGE).max(1) * PAGE;
        let make_send_slots = if is_shareable { SlotSet::shareable } else { SlotSet::private };
        Ok(Self {
            send_slots: Arc::new(make_send_slots(count, len)?.with_patience(PATIENCE)),
            recv_slots: Arc::new(SlotSet::private(count, len)?.with_patience(PATIENCE)),
            peer_rings: WeakCache::new(),
            device_slots: WeakCache::new(),
            _arena: arena,
        })
    }
}
