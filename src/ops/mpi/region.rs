//! The elements that one message is sent from or received into.

use std::fmt;
use std::sync::Arc;

use crate::api::buffer::extent::Extent;
use crate::api::buffer::{Buffer, Endpoint, HostBuffer, Sealed};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::core::Core;
use crate::driver::opencl::Queue;
use crate::driver::rect::Rect;
use crate::memory::access::Access;
use crate::memory::storage::Storage;
use crate::planner::footprint::Footprint;
use crate::planner::rect::Grid;

/// One end of a message: a reference to any buffer or slice turns into one, and
/// [`rect`](Self::rect) makes one of a rectangle. The two ends need only hold as many bytes.
#[derive(Clone)]
pub struct Region {
    pub(super) storage: Arc<Storage>,
    /// `None` if the region is empty.
    pub(super) rect: Option<Rect>,
    pub(super) core: Arc<Core>,
    /// The app's queue whose earlier work comes first.
    pub(super) queue: Option<Arc<Queue>>,
}

impl Region {
    /// `size` = `[width, height, depth]` elements of a buffer, as in
    /// [`Engine::copy_rect`](crate::Engine::copy_rect). They travel packed, row after row.
    ///
    /// ```
    /// # #[cfg(feature = "mpi")] {
    /// use clferry::{Grid, mpi::Region};
    /// # let universe = mpi::initialize().unwrap();
    /// # let engine = clferry::Engine::new()?;
    /// # let comm = clferry::mpi::Communicator::new(&engine, &universe.world())?;
    /// # let (device, other) = (comm.open_device()?, comm.rank());
    /// let (image, halo) = (device.upload(&[1, 2, 3, 4, 5, 6])?, device.alloc::<i32>(2)?);
    /// let last_column = Region::rect(&image, Grid::rows(3).at([2, 0, 0]), [1, 2, 1])?;
    /// let requests = [comm.irecv(&halo, other, 0)?, comm.isend(last_column, other, 0)?];
    /// requests.iter().try_for_each(|request| request.wait().map(drop))?;
    /// assert_eq!(halo.to_vec()?, [3, 6]);
    /// # }
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn rect<T>(buffer: &impl Endpoint<T>, grid: Grid, size: [usize; 3]) -> Result<Self> {
        let extent = buffer.extent();
        Ok(Self::within(extent, extent.locate(grid, size, size_of::<T>())?))
    }

    pub(crate) fn whole(extent: &Extent) -> Self {
        Self::within(extent, extent.region.as_rect())
    }

    pub(crate) fn within(extent: &Extent, rect: Option<Rect>) -> Self {
        let (storage, core) = (extent.region.storage.clone(), extent.core.clone());
        Self { queue: storage.app_queue().cloned(), storage, rect, core }
    }

    pub(crate) fn following(self, queue: Option<Arc<Queue>>) -> Self {
        Self { queue, ..self }
    }

    pub(super) fn access(&self, direction: Direction) -> Option<Access> {
        let bytes = Footprint::of(self.storage.in_space(self.rect?));
        Some(Access::new(&self.storage.allocation, bytes, direction))
    }
}

impl<T> From<&Buffer<T>> for Region {
    fn from(buffer: &Buffer<T>) -> Self {
        Self::whole(buffer.extent())
    }
}

impl<T> From<&HostBuffer<T>> for Region {
    fn from(buffer: &HostBuffer<T>) -> Self {
        Self::whole(buffer.extent())
    }
}

#[cfg(feature = "cuda")]
impl<T> From<&crate::interop::CudaBuffer<T>> for Region {
    fn from(buffer: &crate::interop::CudaBuffer<T>) -> Self {
        Self::whole(buffer.extent())
    }
}

impl From<&Region> for Region {
    fn from(region: &Region) -> Self {
        region.clone()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("bytes", &self.rect.map_or(0, |rect| rect.bytes())).finish()
    }
}
