//! The staging buffers that the chunks of a message pass through.
//!
//! Host slots are always ordinary mapped memory, because some drivers refuse to pin memory that a
//! driver allocated.
#![allow(unsafe_code)]

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::path::Path;
use super::shm::{Descriptor, Mapping};
use crate::base::error::Result;
use crate::base::sync::{lock, unique_id};
use crate::driver::info::DeviceInfo;
use crate::driver::span::Span;
use crate::memory::kind::host::HostMemory;
use crate::memory::pool::block::Block;
use crate::memory::region::Region;
use crate::memory::storage::Storage;

/// Slots of equal length.
pub struct SlotSet {
    pub id: u64,
    pub len: usize,
    pub path: Path,
    storages: Vec<Arc<Storage>>,
    free: Mutex<FreeSlots>,
    /// If no slot comes back for this long, heap memory stands in for one. Ranks that are busy elsewhere
    /// may hold all slots of a set that several messages share.
    patience: Option<Duration>,
    /// With this another process can map the slots.
    pub descriptor: Mutex<Option<Descriptor>>,
}

struct FreeSlots {
    indices: Vec<usize>,
    last_taken: Instant,
}

/// The first bytes of a slot, or heap memory that stands in for a slot. Clones share the slot.
#[derive(Clone)]
pub struct WireSlot {
    pub region: Region,
    /// It is `None` for heap memory, and for another rank's slot.
    pub lease: Option<Arc<Lease>>,
}

/// The right to use one slot, which returns to its set when this drops.
pub struct Lease {
    set: Weak<SlotSet>,
    pub index: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(set) = self.set.upgrade() {
            lock(&set.free).indices.push(self.index);
        }
    }
}

impl SlotSet {
    pub fn new(path: Path, len: usize, storages: Vec<Arc<Storage>>) -> Self {
        let indices = (0..storages.len()).rev().collect();
        Self {
            id: unique_id(),
            len,
            path,
            storages,
            free: Mutex::new(FreeSlots { indices, last_taken: Instant::now() }),
            patience: None,
            descriptor: Mutex::default(),
        }
    }

    pub fn private(count: usize, len: usize) -> Result<Self> {
        Ok(Self::within(Mapping::private(count * len)?, Path::Network, count, len))
    }

    /// Slots that another process can map, or else private slots.
    pub fn shareable(count: usize, len: usize) -> Result<Self> {
        match Mapping::shareable("clferry-ring", count * len) {
            Ok((mapping, descriptor)) => {
                Ok(Self::within(mapping, Path::SharedRing, count, len).with_descriptor(descriptor))
            }
            Err(_) => Self::private(count, len),
        }
    }

    /// Maps the slots that another process has made with `shareable`.
    pub fn map(descriptor: &Descriptor, count: usize, len: usize) -> io::Result<Self> {
        let bytes = count.checked_mul(len).filter(|&bytes| bytes > 0);
        let mapping = Mapping::of(descriptor, bytes.ok_or(io::ErrorKind::InvalidData)?)?;
        Ok(Self::within(mapping, Path::SharedRing, count, len))
    }

    fn within(mapping: Mapping, path: Path, count: usize, len: usize) -> Self {
        let mapping = Arc::new(mapping);
        let storage = |index: usize| {
            // SAFETY: the block keeps the mapping alive, and only one rank uses a slot at a time.
            let block = unsafe {
                Block::over(Span::new(mapping.start().add(index * len), len), mapping.clone())
            };
            Storage::new(HostMemory::owned(block))
        };
        Self::new(path, len, (0..count).map(storage).collect())
    }

    pub fn with_descriptor(self, descriptor: Descriptor) -> Self {
        Self { descriptor: Mutex::new(Some(descriptor)), ..self }
    }

    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience: Some(patience), ..self }
    }

    pub fn count(&self) -> usize {
        self.storages.len()
    }

    /// The first slot's storage, which tells where all of them lie.
    pub fn storage(&self) -> &Arc<Storage> {
        &self.storages[0]
    }

    pub fn lie_on(&self, gpu: &DeviceInfo) -> bool {
        self.storage().device().is_some_and(|device| device.index == gpu.index)
    }

    /// Takes `len` bytes of a free slot, if there is one.
    pub fn take(self: &Arc<Self>, len: usize) -> Option<WireSlot> {
        let mut free = lock(&self.free);
        let index = free.indices.pop()?;
        free.last_taken = Instant::now();
        let lease = Lease { set: Arc::downgrade(self), index };
        let region = Region::whole(self.storages[index].clone(), self.len).part(0, len);
        Some(WireSlot { region, lease: Some(Arc::new(lease)) })
    }

    /// As `take`, but it gives heap memory once the set's patience has run out.
    pub fn take_or_allocate(self: &Arc<Self>, len: usize) -> Result<Option<WireSlot>> {
        if let Some(slot) = self.take(len) {
            return Ok(Some(slot));
        }
        match self.patience {
            Some(patience) if lock(&self.free).last_taken.elapsed() > patience => {
                WireSlot::on_heap(len).map(Some)
            }
            _ => Ok(None),
        }
    }

    /// The slot that its owner has named, or `None` if the set has no such bytes.
    pub fn named(&self, index: usize, len: usize) -> Option<WireSlot> {
        let storage = self.storages.get(index).filter(|_| len <= self.len)?;
        Some(WireSlot { region: Region::whole(storage.clone(), len), lease: None })
    }
}

impl WireSlot {
    pub fn on_heap(len: usize) -> Result<Self> {
        let storage = Storage::new(HostMemory::owned(Block::on_heap(len)?));
        Ok(Self { region: Region::whole(storage, len), lease: None })
    }

    pub fn len(&self) -> usize {
        self.region.len
    }

    /// The bytes of a slot in host memory.
    pub fn span(&self) -> Span<'_> {
        let host = self.region.storage.host().expect("device memory is never given to MPI");
        host.block.span().part(0, self.len())
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn another_rank_can_name_only_bytes_that_the_set_has() {
        let owned = SlotSet::shareable(2, 4096).unwrap();
        let descriptor = lock(&owned.descriptor).take().unwrap();
        for (count, len) in [(3, 4096), (0, 4096), (usize::MAX, 2)] {
            assert!(SlotSet::map(&descriptor, count, len).is_err(), "{count} of {len}");
        }
        let mapped = SlotSet::map(&descriptor, 2, 4096).unwrap();
        let exists =
            [(1, 4096), (2, 1), (0, 4097)].map(|(index, len)| mapped.named(index, len).is_some());
        assert_eq!(exists, [true, false, false]);
    }
}
