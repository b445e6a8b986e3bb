//! The elements that one message is sent from or received into.

use std::fmt;
use std::sync::Arc;

use super::slots::Slot;
use crate::api::buffer::extent::Extent;
use crate::api::buffer::{Buffer, Endpoint, HostBuffer, Sealed};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::core::moves::Move;
use crate::driver::cuda::Mark;
use crate::driver::opencl::{Event, Queue};
use crate::driver::rect::Rect;
use crate::memory::access::Access;
use crate::memory::region::Region as MemoryRegion;
use crate::memory::reservation::Reservation;
use crate::memory::storage::Storage;
use crate::planner::footprint::Footprint;
use crate::planner::rect::{Grid, simplify, unpacked};
use crate::planner::route::Route;
use crate::schedule::transfer::Transfer;
use crate::schedule::{JobClass, JobSpec};

/// One end of a message: a reference to any buffer or slice turns into one, and
/// [`rect`](Self::rect) makes one of a rectangle. The two ends need only hold as many bytes.
#[derive(Clone)]
pub struct Region {
    pub(super) storage: Arc<Storage>,
    /// `None` if the region is empty.
    rect: Option<Rect>,
    pub(super) core: Arc<Core>,
    /// The app's queue whose earlier work comes first.
    pub(super) queue: Option<Arc<Queue>>,
    /// Where the app's CUDA streams stood when the message was posted. Its copies wait for these.
    pub(super) marks: Vec<Mark>,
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
        let MemoryRegion { offset, len, .. } = extent.region;
        Self::within(extent, (len > 0).then(|| Rect::packed([len, 1, 1], offset)))
    }

    pub(crate) fn within(extent: &Extent, rect: Option<Rect>) -> Self {
        let (storage, core) = (extent.region.storage.clone(), extent.core.clone());
        Self { queue: storage.app_queue().cloned(), storage, rect, core, marks: Vec::new() }
    }

    /// `count` rows of `width` bytes, from byte `at` of a region. They follow no queue.
    pub(super) fn rows(
        core: &Arc<Core>,
        region: &MemoryRegion,
        at: usize,
        [width, count]: [usize; 2],
        row_pitch: usize,
    ) -> Self {
        let rect = Rect {
            offset: region.offset + at,
            size: [width, count, 1],
            row_pitch,
            slice_pitch: row_pitch * count,
        };
        Self {
            storage: region.storage.clone(),
            rect: (width > 0).then_some(rect),
            core: core.clone(),
            queue: None,
            marks: Vec::new(),
        }
    }

    /// Bytes that follow no queue.
    pub(super) fn contiguous(core: &Arc<Core>, region: MemoryRegion) -> Self {
        Self::rows(core, &region, 0, [region.len, 1], region.len)
    }

    pub(super) fn as_contiguous(&self) -> Option<MemoryRegion> {
        let rect = self.rect.filter(Rect::is_contiguous)?;
        Some(MemoryRegion { storage: self.storage.clone(), offset: rect.offset, len: rect.bytes() })
    }

    pub(crate) fn following(self, queue: Option<Arc<Queue>>) -> Self {
        Self { queue, ..self }
    }

    /// The move between these bytes, which must be some, and the same bytes packed at `at` of a buffer.
    pub(super) fn move_with(&self, buffer: &Arc<Storage>, at: usize, to_region: bool) -> Move {
        self.move_part(self.rect.expect("empty pieces are left out"), buffer, at, to_region)
    }

    fn move_part(&self, part: Rect, buffer: &Arc<Storage>, at: usize, to_region: bool) -> Move {
        let (mut storages, mut rects) =
            ([self.storage.clone(), buffer.clone()], [part, Rect::packed(part.size, at)]);
        storages.rotate_left(to_region.into());
        rects.rotate_left(to_region.into());
        Move::rect(storages, rects)
    }

    /// Waits for the earlier work in the app's queue, if there is any.
    pub(super) fn wait_for_queue(&self) -> Option<TransferGroup> {
        match self.queue.as_ref()?.marker() {
            Ok(marker) if matches!(marker.is_complete(), Ok(true)) => None,
            Ok(marker) => Some(TransferGroup { marker: Some(marker), ..TransferGroup::of([]) }),
            Err(error) => Some(TransferGroup::of([Err(error)])),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.rect.map_or(0, |rect| rect.bytes())
    }

    #[cfg(feature = "cuda")]
    pub(super) fn is_contiguous(&self) -> bool {
        self.rect.is_none_or(|rect| rect.is_contiguous())
    }

    pub(super) fn reserve(&self, write: bool) -> Result<Option<Reservation>> {
        self.access(write).map(Reservation::new).transpose()
    }

    /// Returns a fence that ends when all earlier conflicting work on the region has ended.
    ///
    /// For a source, the fence fails if that work failed. It has to be submitted now, because an
    /// app's buffer forgets failures once it is idle. For a destination, the fence writes no bytes,
    /// so it leaves ranges that are marked invalid as they are.
    pub(super) fn wait_for_earlier_work(&self, write: bool) -> TransferGroup {
        let idle = |access: Access| if write { access.unused() } else { access };
        // Skip the job if nothing conflicts: it would wake the engine's thread, which often shares
        // this rank's only core.
        let blocked = |access: &Access| !self.core.scheduler.is_clear(access);
        let Some(access) = self.access(write).map(idle).filter(blocked) else {
            return TransferGroup::of([]);
        };
        let spec = JobSpec {
            operation: "message",
            route: Route::Direct,
            bytes: 0,
            class: JobClass::Fence,
            accesses: smallvec::smallvec![access],
        };
        TransferGroup::of([self.core.scheduler.submit(spec, |_| async { Ok(()) })])
    }

    /// Starts to copy the part of the message that begins at byte `at` into the slot or, if
    /// `to_region`, from the slot into the region.
    pub(super) fn copy_chunk(&self, at: usize, slot: &Slot, to_region: bool) -> TransferGroup {
        let mut done = 0;
        let parts = self
            .rect
            .into_iter()
            .flat_map(|rect| unpacked(simplify([rect; 2])[0], at..at + slot.len()));
        TransferGroup::of(parts.map(|part| {
            let one = self.move_part(part, &slot.region.storage, done, to_region);
            done += part.bytes();
            self.core
                .submit_marked(self.core.prepare_one("message", one, None)?, self.marks.clone())
        }))
    }

    /// Copies a whole eager message on this thread if it can, for a caller that would only wait.
    pub(super) fn copy_blocking(&self, slot: &Slot, to_region: bool) -> TransferGroup {
        match self.as_contiguous().and_then(|run| {
            self.core.copy_inline(
                &run,
                slot.span(),
                if to_region { Direction::Write } else { Direction::Read },
            )
        }) {
            Some(outcome) => TransferGroup { outcome: outcome.map(drop), ..TransferGroup::of([]) },
            None => self.copy_chunk(0, slot, to_region),
        }
    }

    /// Marks a partly written destination as invalid, as a failed transfer does.
    pub(super) fn poison(&self, error: &Error) {
        self.access(true)
            .filter(|access| !access.allocation.is_app_owned)
            .inspect(|access| access.poison(error));
    }

    fn access(&self, write: bool) -> Option<Access> {
        let bytes = Footprint::of(self.storage.in_space(self.rect?));
        Some(Access::new(
            &self.storage.allocation,
            bytes,
            if write { Direction::Write } else { Direction::Read },
        ))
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
        f.debug_struct("Region").field("bytes", &self.len()).finish()
    }
}

/// The engine's transfers for one step of a message, which are polled as one.
pub struct TransferGroup {
    running: Vec<Transfer>,
    /// A marker in an app's queue that must have completed too.
    marker: Option<Event>,
    outcome: Result<()>,
}

impl TransferGroup {
    pub fn of(submitted: impl IntoIterator<Item = Result<Transfer>>) -> Self {
        let mut running = Vec::new();
        let outcome = submitted.into_iter().try_for_each(|one| one.map(|one| running.push(one)));
        Self { running, marker: None, outcome }
    }

    /// Also waits for what `queue`, which is from `wait_for_queue`, does.
    pub fn after(self, queue: Option<Self>) -> Self {
        let Some(Self { marker, outcome, .. }) = queue else { return self };
        Self { running: self.running, marker, outcome: outcome.and(self.outcome) }
    }

    pub fn wait(self) {
        self.running.iter().for_each(|transfer| drop(transfer.wait()));
    }

    /// Returns the first error, or success, once all the transfers have ended.
    pub fn poll(&mut self) -> Option<Result<()>> {
        if let Some(marker) = &self.marker {
            let passed =
                marker.is_complete().map(|has_passed| has_passed.then_some(())).transpose()?;
            (self.marker, self.outcome) = (None, self.outcome.clone().and(passed));
        }
        self.running.retain(|transfer| {
            let Some(ended) = transfer.try_wait() else { return true };
            self.outcome = self.outcome.clone().and(ended.map(drop));
            false
        });
        self.running.is_empty().then(|| self.outcome.clone())
    }
}
