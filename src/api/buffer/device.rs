//! A buffer on a device.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

use bytemuck::Pod;

use super::{AnyBuffer, Endpoint, Sealed};
use crate::api::buffer::extent::{Extent, check_same_length};
use crate::api::device::Device;
use crate::base::error::Result;
use crate::memory::region::Region;
use crate::planner::rect::Grid;
use crate::schedule::Report;

/// Elements of `T` in a device's memory, or a slice of them.
///
/// It is a shared handle: clones and slices name the same memory, which lives until the last of
/// them and the last transfer on it have gone. The engine orders its use, not the borrow checker.
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// let x = device.alloc::<u16>(4)?;
/// x.slice(1..3)?.write(&[7, 8])?;
/// assert_eq!(x.to_vec()?, [0, 7, 8, 0]);
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Buffer<T> {
    device: Device,
    pub(crate) extent: Extent,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    pub(crate) fn new(device: &Device, region: Region, len: usize) -> Self {
        // The alignment is the size of the numbers in an array or a struct too.
        region.storage.element_size.store(align_of::<T>(), std::sync::atomic::Ordering::Relaxed);
        let extent = Extent { region, len, core: device.core.clone() };
        Self { device: device.clone(), extent, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Some of the elements, as a buffer that shares them.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`](crate::Error::OutOfBounds), or
    /// [`Error::Overflow`](crate::Error::Overflow) for a range that includes `usize::MAX`.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let extent = self.extent.slice::<T>(range)?;
        Ok(Self { device: self.device.clone(), extent, element: PhantomData })
    }

    /// Uploads `data`, which is as long as the buffer, and returns when it has arrived.
    pub fn write(&self, data: &[T]) -> Result<Report> {
        check_same_length(data.len(), self.len())?;
        self.extent.core.upload(data, &self.extent.region)
    }

    /// Downloads into `data`, which is as long as the buffer, after all earlier writes to it.
    pub fn read(&self, data: &mut [T]) -> Result<Report> {
        check_same_length(self.len(), data.len())?;
        self.extent.core.download(&self.extent.region, data)
    }

    /// As [`read`](Self::read), into a new vector.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        self.extent.to_vec()
    }

    /// Uploads a rectangle of `data`, and returns when it has arrived; see
    /// [`Engine::copy_rect`](crate::Engine::copy_rect).
    ///
    /// ```
    /// use clferry::Grid;
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let image = device.upload(&[0u8; 6])?; // two rows of three
    /// image.write_rect(Grid::rows(3).at([1, 0, 0]), &[7, 8], Grid::PACKED, [1, 2, 1])?;
    /// let mut corner = [0; 2];
    /// image.read_rect(Grid::rows(3).at([1, 1, 0]), &mut corner, Grid::PACKED, [2, 1, 1])?;
    /// assert_eq!((image.to_vec()?, corner), (vec![0, 7, 0, 0, 8, 0], [8, 0]));
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn write_rect(
        &self,
        grid: Grid,
        data: &[T],
        data_grid: Grid,
        size: [usize; 3],
    ) -> Result<Report> {
        self.extent.write_rect(grid, data, data_grid, size)
    }

    /// Downloads a rectangle into `data`, after all earlier writes to it.
    pub fn read_rect(
        &self,
        grid: Grid,
        data: &mut [T],
        data_grid: Grid,
        size: [usize; 3],
    ) -> Result<Report> {
        self.extent.read_rect(grid, data, data_grid, size)
    }

    /// The `cl_mem`, for use in [`Device::enqueue`] and for as long as this buffer lives.
    ///
    /// A slice gives the whole buffer's; [`offset`](Self::offset) says where it starts in that.
    pub fn raw(&self) -> *mut c_void {
        self.extent.region.storage.opencl().map_or(std::ptr::null_mut(), |device| device.mem.raw())
    }

    /// How many elements of [`raw`](Self::raw) come before this buffer's first.
    pub fn offset(&self) -> usize {
        self.extent.region.offset / size_of::<T>().max(1)
    }
}

impl<T> Sealed for Buffer<T> {
    fn extent(&self) -> &Extent {
        &self.extent
    }
}

impl<T> super::Holds<T> for Buffer<T> {}
impl<T> Endpoint<T> for Buffer<T> {}

impl<T> AnyBuffer for Buffer<T> {}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.extent.len)
            .field("device", &self.device)
            .finish()
    }
}
