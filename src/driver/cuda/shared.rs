//! Device memory that CUDA allocates and OpenCL imports, so that both address the same bytes.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::*;

use super::{Context, Range, ordinal, warn};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::driver::info::DeviceInfo;
use crate::driver::opencl::{self, Mem, Ownership};

static FREED_IMPORTS: AtomicUsize = AtomicUsize::new(0);

/// CUDA's side of the memory.
pub struct Shared {
    pub context: Arc<Context>,
    /// It is there if OpenCL has imported the memory.
    ownership: Option<Ownership>,
    /// Zero until it is reserved.
    address: u64,
    len: usize,
    mapped: bool,
    /// The GPUs that may use it.
    granted: Mutex<Vec<i32>>,
}

/// The memory as both APIs see it. OpenCL keeps it acquired, during CUDA's copies too.
pub struct Imported {
    pub mem: Mem,
    pub shared: Shared,
}

fn on(gpu: &DeviceInfo) -> CUmemLocation {
    CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: ordinal(gpu) }
}

const BY_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn properties(gpu: &DeviceInfo) -> CUmemAllocationProp {
    CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: BY_DESCRIPTOR,
        location: on(gpu),
        win32HandleMetaData: std::ptr::null_mut(),
        allocFlags: CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: 0,
            usage: 0,
            reserved: [0; 4],
        },
    }
}

impl Shared {
    /// What sizes are rounded up to.
    pub fn granule(gpu: &DeviceInfo) -> Result<usize> {
        let (mut granule, least) =
            (0, CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
        cu!(gpu, cuMemGetAllocationGranularity(&raw mut granule, &properties(gpu), least))?;
        Ok(granule.max(1))
    }

    /// Whether everyone else has released the imported `cl_mem`.
    pub fn is_last_reference(&self) -> bool {
        self.ownership.as_ref().is_none_or(Ownership::is_last)
    }

    /// Lets a GPU read and write the memory. Peer access between contexts does not cover it.
    pub fn grant(&self, gpu: &DeviceInfo) -> Result<()> {
        let mut granted = lock(&self.granted);
        if !granted.contains(&ordinal(gpu)) {
            let access = CUmemAccessDesc {
                location: on(gpu),
                flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
            };
            self.context.handle.within(|| {
                cu!(gpu, cuMemSetAccess(self.address, self.len, &raw const access, 1))
            })?;
            granted.push(ordinal(gpu));
        }
        Ok(())
    }

    pub fn part(&self, offset: usize, len: usize) -> Range<'_> {
        assert!(offset <= self.len && len <= self.len - offset, "copy outside its memory");
        let address = self.address + offset as u64;
        Range { context: &self.context, address, len, managed: false, granted: true }
    }
}

/// A handle to physical memory, released on drop. A mapping keeps the memory by itself.
struct Physical<'a>(u64, &'a Context);

impl<'a> Physical<'a> {
    fn create(cuda: &'a Context, len: usize) -> Result<Self> {
        let (gpu, mut handle) = (cuda.gpu, 0);
        cuda.handle.within(|| cu!(gpu, cuMemCreate(&raw mut handle, len, &properties(gpu), 0)))?;
        Ok(Self(handle, cuda))
    }

    fn export(&self) -> Result<OwnedFd> {
        let (handle, cuda, mut descriptor) = (self.0, self.1, -1);
        cuda.handle.within(|| {
            cu!(
                cuda.gpu,
                cuMemExportToShareableHandle(
                    (&raw mut descriptor).cast(),
                    handle,
                    BY_DESCRIPTOR,
                    0
                )
            )
        })?;
        // SAFETY: the driver has just opened it for us.
        Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
    }

    /// Maps all `len` bytes, and grants the context's own GPU access to them.
    fn map(&self, cuda: &Arc<Context>, len: usize) -> Result<Shared> {
        let (gpu, context, granted) = (cuda.gpu, cuda.clone(), Mutex::default());
        let mut shared =
            Shared { context, ownership: None, address: 0, len, mapped: false, granted };
        cuda.handle.within(|| {
            cu!(gpu, cuMemAddressReserve(&raw mut shared.address, len, 0, 0, 0))?;
            cu!(gpu, cuMemMap(shared.address, len, 0, self.0, 0))
        })?;
        shared.mapped = true;
        shared.grant(gpu).map(|()| shared)
    }
}

impl Drop for Physical<'_> {
    fn drop(&mut self) {
        warn(self.1.handle.within(|| cu!(self.1.gpu, cuMemRelease(self.0))));
    }
}

impl Shared {
    /// `len` bytes, a whole number of granules, and a descriptor by which others can map them.
    pub fn allocate(cuda: &Arc<Context>, len: usize) -> Result<(Self, OwnedFd)> {
        let physical = Physical::create(cuda, len)?;
        Ok((physical.map(cuda, len)?, physical.export()?))
    }

    /// What another process got from [`Self::allocate`], on any GPU that this one can reach.
    pub fn import(cuda: &Arc<Context>, descriptor: &OwnedFd, len: usize) -> Result<Self> {
        let (mut handle, number) = (0, std::os::fd::AsRawFd::as_raw_fd(descriptor) as usize);
        cuda.handle.within(|| {
            cu!(
                cuda.gpu,
                cuMemImportFromShareableHandle(&raw mut handle, number as *mut _, BY_DESCRIPTOR)
            )
        })?;
        Physical(handle, cuda).map(cuda, len)
    }
}

impl Imported {
    /// How many imported buffers the process has freed.
    pub fn freed() -> usize {
        FREED_IMPORTS.load(Relaxed)
    }

    pub fn allocate(cuda: &Arc<Context>, into: &opencl::Context, len: usize) -> Result<Self> {
        let (shared, descriptor) =
            Shared::allocate(cuda, len.next_multiple_of(Shared::granule(cuda.gpu)?))?;
        let mut imported = Self { mem: Mem::import(into, descriptor, len)?, shared };
        imported.shared.ownership = Some(Ownership::acquire(into, &imported.mem)?);
        Ok(imported)
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.ownership.take().is_some() {
            FREED_IMPORTS.fetch_add(1, Relaxed);
        }

        let gpu = self.context.gpu;
        warn(self.context.handle.within(|| {
            if self.mapped {
                cu!(gpu, cuMemUnmap(self.address, self.len))?;
            }
            if self.address == 0 {
                Ok(())
            } else {
                cu!(gpu, cuMemAddressFree(self.address, self.len))
            }
        }));
    }
}
