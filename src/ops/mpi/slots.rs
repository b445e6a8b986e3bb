//! Slots: the staging buffers that the chunks of a message pass through.
//!
//! Each slot is a `Storage`, so the engine can copy to and from it. Host slots are always ordinary
//! mapped memory, because some drivers refuse to pin memory that a driver allocated.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use super::path::Path;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::core::Core;
use crate::driver::span::Span;
use crate::memory::allocation::Allocation;
use crate::memory::kind::{Memory, host::HostMemory};
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::Purpose;
use crate::memory::region::Region as MemoryRegion;
use crate::memory::storage::Storage;

/// Slots of equal length. A slot is free while nothing else refers to its storage, so one that a
/// timed-out command may still use is not handed out again.
pub struct SlotSet {
    all: Vec<Arc<Storage>>,
    /// Held while a free slot is chosen, since communicators on several threads share the set.
    taking: Mutex<()>,
    pub len: usize,
    pub path: Path,
    /// The file descriptor with which another process can map the slots.
    pub descriptor: Option<OwnedFd>,
}

/// The first bytes of one slot, held until this is dropped, or heap memory that stands in for one.
pub struct Slot {
    pub region: MemoryRegion,
    pub path: Path,
    pub index: usize,
}

fn storage(memory: impl Memory + 'static) -> Arc<Storage> {
    let mut allocation = Allocation::new();
    allocation.reservations.is_message_slot = true;
    Arc::new(Storage::within(memory, Arc::new(allocation), 0))
}

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

struct Mapping(usize, usize);

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and every block in it has been dropped.
        let _ = unsafe { munmap(self.0 as *mut _, self.1) };
    }
}

impl SlotSet {
    pub fn new(
        path: Path,
        len: usize,
        places: impl Iterator<Item = impl Memory + 'static>,
    ) -> Self {
        Self {
            all: places.map(storage).collect(),
            taking: Mutex::default(),
            len,
            path,
            descriptor: None,
        }
    }

    pub fn private(count: usize, len: usize) -> Result<Self> {
        // Huge pages make it cheaper for MPI to register the memory, or to read it from outside.
        const HUGE_PAGE: usize = 2 << 20;
        let bytes = (count * len).next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
        // SAFETY: this creates a new mapping at an address that the kernel chooses.
        let start = unsafe { mmap_anonymous(null_mut(), bytes, ACCESS, MapFlags::PRIVATE) };
        let start = start.map_err(|_| Error::OutOfHostMemory { bytes })?;
        if count * len >= HUGE_PAGE {
            // SAFETY: the range is our own mapping, and the advice does not change its contents.
            let _ = unsafe { madvise(start, bytes, Advice::LinuxHugepage) };
        }
        let first = (start as usize).next_multiple_of(HUGE_PAGE);
        Ok(Self::within(Mapping(start as usize, bytes), first, Path::Network, count, len))
    }

    pub fn shareable(count: usize, len: usize) -> io::Result<Self> {
        let descriptor = memfd_create("clferry-ring", MemfdFlags::CLOEXEC)?;
        ftruncate(&descriptor, (count * len) as u64)?;
        let slots = Self::map(&descriptor, count, len)?;
        Ok(Self { descriptor: Some(descriptor), ..slots })
    }

    /// Maps the slots of a descriptor that `shareable` created, in this process or another.
    pub fn map(descriptor: &OwnedFd, count: usize, len: usize) -> io::Result<Self> {
        // SAFETY: this creates a new mapping at an address that the kernel chooses.
        let start =
            unsafe { mmap(null_mut(), count * len, ACCESS, MapFlags::SHARED, descriptor, 0) }?
                as usize;
        Ok(Self::within(Mapping(start, count * len), start, Path::SharedRing, count, len))
    }

    /// Divides the mapping into `count` slots, starting at address `first`.
    fn within(mapping: Mapping, first: usize, path: Path, count: usize, len: usize) -> Self {
        let mapping = Arc::new(mapping);
        // SAFETY: each block keeps the mapping alive, and only one rank uses a slot at a time.
        let block = |index| unsafe {
            Block::over(Span::new((first + index * len) as *mut u8, len), mapping.clone())
        };
        Self::new(path, len, (0..count).map(block).map(HostMemory::owned))
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn are_on_device_of(&self, other: &Storage) -> bool {
        self.all[0].device().map(|info| info.index) == other.device().map(|info| info.index)
    }

    /// Takes a free slot, if there is one.
    pub fn take(&self, len: usize) -> Option<Slot> {
        let _taking = lock(&self.taking);
        self.all
            .iter()
            .position(|slot| Arc::strong_count(slot) == 1)
            .map(|index| self.at(index, len))
    }

    /// Returns slot `index` without checking that it is free. The caller must have the right to use
    /// it, for example because the rank that owns it named it in a `Chunk`.
    pub fn at(&self, index: usize, len: usize) -> Slot {
        self.all[index].allocation.forget_poison();
        Slot {
            region: MemoryRegion::whole(self.all[index].clone(), self.len).part(0, len),
            path: self.path,
            index,
        }
    }
}

impl Slot {
    pub fn on_heap(len: usize) -> Result<Self> {
        let region = MemoryRegion::whole(storage(HostMemory::owned(Block::on_heap(len)?)), len);
        Ok(Self { region, path: Path::Network, index: 0 })
    }

    /// Pins the slot for `other`'s device, unless it already is. This is done only while the slot
    /// is held, because a driver may rewrite the bytes that it pins.
    pub fn pinned_for(self, core: &Core, other: &Storage) -> Self {
        self.pin_for(core, other);
        self
    }

    pub fn pin_for(&self, core: &Core, other: &Storage) {
        if let Some(host) = self.region.storage.host() {
            core.pool().pinner.register(
                &host.block,
                other.pin_target().as_slice(),
                Purpose::Buffer,
            );
        }
    }

    /// Its first `len` bytes.
    pub fn prefix(&self, len: usize) -> Self {
        Self { region: self.region.part(0, len), ..*self }
    }

    pub fn len(&self) -> usize {
        self.region.len
    }

    pub fn span(&self) -> Span<'_> {
        let Some(host) = self.region.storage.host() else {
            unreachable!("device memory is never given to MPI")
        };
        host.block.span().part(0, self.len())
    }

    /// The slot's bytes. Call this only after a copy into the slot has succeeded.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and nothing writes them while the slot is borrowed.
        unsafe { std::slice::from_raw_parts(self.span().start(), self.len()) }
    }

    /// As `bytes`.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and nothing reads them either.
        unsafe { std::slice::from_raw_parts_mut(self.span().start(), self.len()) }
    }

    pub fn fill(&mut self, bytes: &[u8]) {
        // SAFETY: the slice is only read, during this call.
        self.span().copy_from(unsafe { Span::new(bytes.as_ptr().cast_mut(), bytes.len()) });
    }
}
