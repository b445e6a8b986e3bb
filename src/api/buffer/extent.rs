//! A buffer's elements with their type left out, and the checks that turn two of them into a move.

#![allow(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use crate::base::direction::Direction;
use crate::base::error::{About, DESTINATION, Error, Result, SOURCE};
use crate::base::units::add;
use crate::core::Core;
use crate::core::host::Named;
use crate::core::moves::Move;
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::memory::region::Region;
use crate::planner::rect::Grid;
use crate::schedule::Report;

#[derive(Clone)]
pub struct Extent {
    pub(crate) region: Region,
    /// The number of elements.
    pub(crate) len: usize,
    // This comes last, so that the memory is released before the engine may shut down.
    pub(crate) core: Arc<Core>,
}

/// The range, if it lies within `len` elements.
pub fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => add(before, 1)?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => add(last, 1)?,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::out_of_bounds(start..end, len));
    }
    Ok(start..end)
}

pub fn check_same_length(src: usize, dst: usize) -> Result<()> {
    if src == dst { Ok(()) } else { Err(Error::LengthMismatch { src, dst }) }
}

impl Extent {
    /// # Safety
    /// As for [`Region::borrowed`].
    pub unsafe fn borrowed<T>(core: &Arc<Core>, slice: *const [T]) -> Self {
        // SAFETY: the caller's promise.
        Self { region: unsafe { Region::borrowed(slice) }, len: slice.len(), core: core.clone() }
    }

    pub fn of_bytes(core: &Arc<Core>, region: Region) -> Self {
        Self { len: region.len, region, core: core.clone() }
    }

    pub fn slice<T>(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(range, self.len)?;
        let (len, size) = (end - start, size_of::<T>());
        Ok(Self {
            region: self.region.part(start * size, len * size),
            len,
            core: self.core.clone(),
        })
    }

    /// The move from all of `src` to `dst`, if both belong to `core` and have the same length.
    pub fn linear_move(core: &Core, src: &Self, dst: &Self) -> Result<Move> {
        core.check_owns(&src.core).and(core.check_owns(&dst.core))?;
        check_same_length(src.len, dst.len)?;
        // The routes count in bytes, so the bytes must agree too.
        check_same_length(src.region.len, dst.region.len)?;
        Ok(Move::linear(&src.region, &dst.region))
    }

    /// The move of a rectangle of `size` elements, each `element` bytes long.
    pub fn rect_move(
        core: &Core,
        ends: [(&Self, Grid); 2],
        size: [usize; 3],
        element: usize,
    ) -> Result<Move> {
        let [src, dst] = ends.map(|(extent, grid)| {
            core.check_owns(&extent.core).and_then(|()| extent.locate(grid, size, element))
        });
        let regions = ends.map(|(extent, _)| &extent.region);
        Ok(match src.about(SOURCE)?.zip(dst.about(DESTINATION)?) {
            Some(rects) => Move::rect(regions.map(|region| region.storage.clone()), rects.into()),
            None => Move::linear(&regions[0].part(0, 0), &regions[1].part(0, 0)),
        })
    }

    /// The bytes of a rectangle in the storage, or `None` if it is empty.
    pub fn locate(&self, grid: Grid, size: [usize; 3], element: usize) -> Result<Option<Rect>> {
        let rect =
            grid.locate(size, element, self.region.len.checked_div(element).unwrap_or(self.len))?;
        Ok(rect.map(|rect| Rect { offset: self.region.offset + rect.offset, ..rect }))
    }

    pub(super) fn to_vec<T: Pod>(&self) -> Result<Vec<T>> {
        let (mut data, bytes) = (Vec::<T>::new(), self.region.len);
        data.try_reserve_exact(self.len).map_err(|_| Error::OutOfHostMemory { bytes })?;
        // SAFETY: nothing else uses the spare capacity. A download that succeeds has written every
        // element, and any bytes make a valid `Pod`.
        unsafe {
            self.core.copy_host(
                &self.region,
                Span::new(data.as_mut_ptr().cast(), bytes),
                Named::BySlice,
                Direction::Read,
            )?;
            data.set_len(self.len);
        }
        Ok(data)
    }

    pub(super) fn write_rect<T: Pod>(
        &self,
        grid: Grid,
        data: &[T],
        data_grid: Grid,
        size: [usize; 3],
    ) -> Result<Report> {
        // SAFETY: the transfer only reads `data`, and has ended when `copy_and_wait` returns.
        let data = unsafe { Self::borrowed(&self.core, data) };
        let one =
            Self::rect_move(&self.core, [(&data, data_grid), (self, grid)], size, size_of::<T>())?;
        self.core.copy_and_wait("upload", one)
    }

    pub(super) fn read_rect<T: Pod>(
        &self,
        grid: Grid,
        data: &mut [T],
        data_grid: Grid,
        size: [usize; 3],
    ) -> Result<Report> {
        // SAFETY: the borrow is exclusive, and the transfer has ended when `copy_and_wait` returns.
        let data = unsafe { Self::borrowed(&self.core, &raw mut *data) };
        let one =
            Self::rect_move(&self.core, [(self, grid), (&data, data_grid)], size, size_of::<T>())?;
        self.core.copy_and_wait("download", one)
    }
}
