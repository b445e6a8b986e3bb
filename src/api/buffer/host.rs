//! A buffer in pinned host memory.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use super::{Endpoint, Sealed};
use crate::api::buffer::extent::Extent;
use crate::api::device::Device;
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::bytes_of;
use crate::core::Core;
use crate::memory::kind::host::HostMemory;
use crate::memory::region::Region;
use crate::memory::storage::Storage;

/// Elements of `T` in pinned host memory, which devices read and write at the link's speed.
///
/// Like a [`Buffer`](crate::Buffer) it is a shared handle, and an end of asynchronous copies. Its
/// elements are reached through closures, which take their place in the engine's order.
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// let (host, x) = (device.alloc_host::<u32>(3)?, device.alloc::<u32>(3)?);
/// host.write_with(|data| data.copy_from_slice(&[1, 2, 3]))?;
/// engine.copy(&host, &x)?;
/// host.write_with(|data| data.fill(0))?; // waits for the copy
/// engine.copy(&x, &host)?;
/// assert_eq!(host.read_with(|data| data.iter().sum::<u32>())?, 6);
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Clone)]
pub struct HostBuffer<T> {
    pub(crate) extent: Extent,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> HostBuffer<T> {
    pub(crate) fn zeroed(device: &Device, len: usize) -> Result<Self> {
        let block = device.core.alloc_pinned(&device.context, bytes_of::<T>(len)?)?;
        if !block.span().start().cast::<T>().is_aligned() {
            let alignment = align_of::<T>();
            return Err(Error::Invalid(format!(
                "pinned memory cannot be aligned to {alignment} bytes"
            )));
        }
        Ok(Self::over(&device.core, HostMemory::owned(block), len))
    }

    /// `memory` holds `len` initialised and aligned elements.
    pub(super) fn over(core: &Arc<Core>, memory: HostMemory, len: usize) -> Self {
        let bytes = memory.block.span().len();
        let region = Region::whole(Storage::new(memory), bytes);
        Self { extent: Extent { region, len, core: core.clone() }, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the elements, as a buffer that shares them; see [`Buffer::slice`](crate::Buffer::slice).
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { extent: self.extent.slice::<T>(range)?, element: PhantomData })
    }

    /// Waits for earlier writes to these elements, and shows them to `look`.
    ///
    /// Later writes wait until `look` returns, so it must not wait for them.
    ///
    /// The slice cannot leave the closure:
    ///
    /// ```compile_fail,E0521
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let host = device.alloc_host::<u8>(4)?;
    /// let mut kept: &[u8] = &[];
    /// host.read_with(|bytes| kept = bytes)?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Damaged`] if such a write failed. [`Error::InUse`] inside a `write_with` of the
    /// same elements.
    pub fn read_with<R>(&self, look: impl FnOnce(&[T]) -> R) -> Result<R> {
        // SAFETY: the elements are initialised and aligned, and the hold keeps writers away.
        self.hold(Direction::Read, |data| look(unsafe { &*data }))
    }

    /// Waits for all earlier work on these elements, and hands them to `change`.
    ///
    /// Later work on them waits until `change` returns, so it must not wait for that; submitting
    /// some from inside it is refused. It counts as writing every element, and so ends any
    /// [`Error::Damaged`]: after a failed transfer, rely on none of the old values.
    ///
    /// The slice cannot leave the closure:
    ///
    /// ```compile_fail,E0521
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let host = device.alloc_host::<u8>(4)?;
    /// let mut kept: &mut [u8] = &mut [];
    /// host.write_with(|bytes| kept = bytes)?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn write_with<R>(&self, change: impl FnOnce(&mut [T]) -> R) -> Result<R> {
        // SAFETY: the elements are initialised and aligned, and the hold keeps all others away.
        self.hold(Direction::Write, |data| change(unsafe { &mut *data }))
    }

    pub(crate) fn start(&self) -> *mut T {
        let region = &self.extent.region;
        let host = region.storage.host().expect("it is made on the host");
        host.block.span().part(region.offset, region.len).start().cast()
    }

    fn hold<R>(&self, direction: Direction, inside: impl FnOnce(*mut [T]) -> R) -> Result<R> {
        let Extent { region, len, core } = &self.extent;
        let data = std::ptr::slice_from_raw_parts_mut(self.start(), *len);
        core.scheduler.hold(region.access(direction), || inside(data))
    }
}

impl HostBuffer<u8> {
    /// Memory that a C program reads and writes by pointer whenever no call of its is under way.
    /// So no command may outlast a call, and no failure leaves it unreadable.
    pub(crate) fn for_app(device: &Device, len: usize) -> Result<Self> {
        let block = device.core.alloc_pinned(&device.context, len)?;
        let storage = Arc::new(Storage::of_app(block));
        let extent = Extent { region: Region::whole(storage, len), len, core: device.core.clone() };
        Ok(Self { extent, element: PhantomData })
    }
}

impl<T> Sealed for HostBuffer<T> {
    fn extent(&self) -> &Extent {
        &self.extent
    }
}

impl<T> super::Holds<T> for HostBuffer<T> {}
impl<T> Endpoint<T> for HostBuffer<T> {}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostBuffer").field("len", &self.extent.len).finish()
    }
}
