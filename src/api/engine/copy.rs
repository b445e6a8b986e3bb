//! Copies of whole buffers, slices and rectangles.

use crate::api::buffer::Endpoint;
use crate::api::buffer::extent::Extent;
use crate::api::engine::Engine;
#[cfg(doc)]
use crate::base::error::Error;
use crate::base::error::Result;
use crate::planner::rect::Grid;
use crate::schedule::transfer::Transfer;

impl Engine {
    /// Submits a copy of all of `src` to `dst`, and returns at once.
    ///
    /// Either end may be any [`Endpoint`], or a slice of one. An empty copy succeeds and does nothing.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let x = a.upload(&[1, 2, 3, 4])?;
    /// let y = b.alloc::<i32>(3)?;
    /// engine.copy(&x.slice(2..)?, &y.slice(..2)?)?;
    /// assert_eq!(y.to_vec()?, [3, 4, 0]); // waits for the copy
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::LengthMismatch`], [`Error::Overlap`], [`Error::WrongEngine`],
    /// [`Error::RouteUnavailable`], or [`Error::Limit`] with a million transfers pending.
    pub fn copy<T>(&self, src: &impl Endpoint<T>, dst: &impl Endpoint<T>) -> Result<Transfer> {
        self.0.copy("copy", Extent::linear_move(&self.0, src.extent(), dst.extent())?)
    }

    /// Submits a copy of `size` = `[width, height, depth]` elements, and returns at once. Each end
    /// has its own origin and pitches, and the gaps between rows stay untouched.
    ///
    /// The first rectangle of narrow rows in a context builds a kernel, before this returns.
    ///
    /// ```
    /// use clferry::Grid;
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let image = a.upload(&[1, 2, 3, 4, 5, 6, 7, 8, 9])?;
    /// let corner = b.alloc::<i32>(4)?;
    /// engine.copy_rect(&image, Grid::rows(3).at([1, 1, 0]), &corner, Grid::PACKED, [2, 2, 1])?;
    /// assert_eq!(corner.to_vec()?, [5, 6, 8, 9]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`copy`](Self::copy); [`Error::OutOfBounds`] or [`Error::Overflow`]; and
    /// [`Error::Invalid`] for a pitch that would make rows overlap.
    pub fn copy_rect<T>(
        &self,
        src: &impl Endpoint<T>,
        src_grid: Grid,
        dst: &impl Endpoint<T>,
        dst_grid: Grid,
        size: [usize; 3],
    ) -> Result<Transfer> {
        let ends = [(src.extent(), src_grid), (dst.extent(), dst_grid)];
        self.0.copy("copy", Extent::rect_move(&self.0, ends, size, size_of::<T>())?)
    }
}
