//! Mapped memory, private or shared by a file descriptor.
#![allow(unsafe_code)]

use std::io;
use std::ptr::null_mut;

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::base::error::{Error, Result};

pub type Descriptor = std::os::fd::OwnedFd;

const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// New memory is all zeros.
pub struct Mapping {
    address: usize,
    len: usize,
    /// Where the usable bytes start.
    start: usize,
}

impl Mapping {
    pub fn private(bytes: usize) -> Result<Self> {
        // Huge pages make it cheaper for MPI to register the memory, or to read it from outside.
        const HUGE_PAGE: usize = 2 << 20;
        let is_huge = bytes >= HUGE_PAGE;
        let len = if is_huge { bytes.next_multiple_of(HUGE_PAGE) + HUGE_PAGE } else { bytes };
        // SAFETY: this creates a new mapping at an address that the kernel chooses.
        let mapped = unsafe { mmap_anonymous(null_mut(), len, ACCESS, MapFlags::PRIVATE) };
        let mapped = mapped.map_err(|_| Error::OutOfHostMemory { bytes })?;
        let address = mapped.expose_provenance();
        if !is_huge {
            return Ok(Self { address, len, start: address });
        }
        // SAFETY: the range is our own mapping, and the advice does not change its contents.
        let _ = unsafe { madvise(mapped, len, Advice::LinuxHugepage) };
        Ok(Self { address, len, start: address.next_multiple_of(HUGE_PAGE) })
    }

    /// The name appears only in the process's list of mappings.
    pub fn shareable(name: &str, len: usize) -> io::Result<(Self, Descriptor)> {
        let descriptor = memfd_create(name, MemfdFlags::CLOEXEC)?;
        ftruncate(&descriptor, len as u64)?;
        Ok((Self::of(&descriptor, len)?, descriptor))
    }

    /// Maps the first `len` bytes of a descriptor from `shareable`, in this process or another.
    pub fn of(descriptor: &Descriptor, len: usize) -> io::Result<Self> {
        if (fstat(descriptor)?.st_size as u64) < len as u64 {
            return Err(io::Error::other("the shared memory is shorter than its owner said"));
        }
        // SAFETY: this creates a new mapping at an address that the kernel chooses.
        let mapped = unsafe { mmap(null_mut(), len, ACCESS, MapFlags::SHARED, descriptor, 0) }?;
        let address = mapped.expose_provenance();
        Ok(Self { address, len, start: address })
    }

    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `mmap` returned, and whatever lay in it has been dropped.
        let _ = unsafe { munmap(std::ptr::with_exposed_provenance_mut(self.address), self.len) };
    }
}
