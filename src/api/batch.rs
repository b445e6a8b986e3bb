//! A list of pieces, over any buffers and host slices, that moves as one transfer.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;

use super::buffer::Endpoint;
use super::engine::Engine;
use crate::api::buffer::extent::{Extent, resolve};
#[cfg(doc)]
use crate::base::error::Error;
use crate::base::error::{About, DESTINATION, Result, SOURCE};
use crate::base::units::add;
use crate::core::Core;
use crate::core::moves::{MAX_MOVES, Moves, Operation, Position};
use crate::core::reusable::ReusablePlan;
use crate::schedule::Report;
use crate::schedule::transfer::Transfer;

/// Pieces to move as one transfer, from [`Engine::batch`].
///
/// Neighbouring pieces merge, short ones are gathered and scattered by kernels, and long ones go
/// as ordinary copies. `'a` is how long it borrows host slices. A call that fails adds nothing.
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let (a, b) = (engine.open("0")?, engine.open("0")?);
/// let (x, y) = (a.upload(&[1, 2, 3, 4, 5])?, b.alloc::<i32>(4)?);
/// let mut batch = engine.batch();
/// batch.copy(&x, 3..5, &y, 0)?;
/// batch.copy(&x, 0..1, &y, 2)?;
/// batch.upload(&[9], &y, 3)?;
/// let batch = batch.prepare()?;
/// batch.run()?; // as often as needed
/// assert_eq!(y.to_vec()?, [4, 5, 1, 9]);
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// A slice stays borrowed for as long as the batch can run:
///
/// ```compile_fail,E0505
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
/// let (mut found, mut batch) = (vec![0; 2], engine.batch());
/// batch.download(&x, 0, &mut found)?;
/// let batch = batch.prepare()?;
/// drop(found);
/// batch.run()?;
/// # Ok::<(), clferry::Error>(())
/// ```
pub struct Batch<'a> {
    moves: Moves,
    core: Arc<Core>,
    borrows: PhantomData<&'a mut [u8]>,
}

impl Engine {
    /// An empty batch.
    pub fn batch<'a>(&self) -> Batch<'a> {
        Batch { moves: Moves::new(Operation::Batch), core: self.0.clone(), borrows: PhantomData }
    }
}

impl<'a> Batch<'a> {
    /// The most pieces that a batch can hold.
    pub const MOST_PIECES: usize = MAX_MOVES;

    /// Adds a copy of the elements `from` of `src`, to `dst` from element `to` on.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::Overflow`], [`Error::WrongEngine`], or [`Error::Limit`]
    /// past [`MOST_PIECES`](Self::MOST_PIECES).
    pub fn copy<T>(
        &mut self,
        src: &impl Endpoint<T>,
        from: Range<usize>,
        dst: &impl Endpoint<T>,
        to: usize,
    ) -> Result<()> {
        let len = from.len();
        let src = self.locate::<T>(src.extent(), Ok(from), SOURCE)?;
        let dst = self.locate::<T>(dst.extent(), add(to, len).map(|end| to..end), DESTINATION)?;
        self.moves.add_piece(src, dst, len * size_of::<T>())
    }

    /// Adds an upload of `data`, to `dst` from element `to` on.
    pub fn upload<T: Pod>(
        &mut self,
        data: &'a [T],
        dst: &impl Endpoint<T>,
        to: usize,
    ) -> Result<()> {
        let dst =
            self.locate::<T>(dst.extent(), add(to, data.len()).map(|end| to..end), DESTINATION)?;
        self.moves.add_piece(Moves::position_of(data.as_ptr()), dst, size_of_val(data))
    }

    /// Adds a download into `data`, of `src` from element `from` on.
    pub fn download<T: Pod>(
        &mut self,
        src: &impl Endpoint<T>,
        from: usize,
        data: &'a mut [T],
    ) -> Result<()> {
        let src =
            self.locate::<T>(src.extent(), add(from, data.len()).map(|end| from..end), SOURCE)?;
        self.moves.add_piece(src, Moves::position_of(data.as_mut_ptr()), size_of_val(data))
    }

    #[inline]
    fn locate<T>(
        &mut self,
        extent: &Extent,
        range: Result<Range<usize>>,
        end: &str,
    ) -> Result<Position> {
        self.core.check_owns(&extent.core)?;
        let range = range.and_then(|range| resolve(range, extent.len));
        let start = range.about(format_args!("piece {}: {end}", self.moves.count()))?.start;
        Ok(self
            .moves
            .position(&extent.region.storage, extent.region.offset + start * size_of::<T>()))
    }

    /// Checks and plans the batch, in O(n log n). The first batch in a context builds a kernel.
    ///
    /// # Errors
    /// [`Error::Overlap`] if a destination overlaps another, or a source.
    pub fn prepare(self) -> Result<PreparedBatch<'a>> {
        let Self { moves, core, borrows } = self;
        Ok(PreparedBatch { plan: ReusablePlan::new(&core, Arc::new(moves))?, core, borrows })
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("pieces", &self.moves.count()).finish()
    }
}

/// A [`Batch`] that is ready to run, as often as needed. It keeps its buffers alive.
///
/// Its report names the route that carried the most bytes.
pub struct PreparedBatch<'a> {
    plan: ReusablePlan,
    core: Arc<Core>,
    borrows: PhantomData<&'a mut [u8]>,
}

impl PreparedBatch<'_> {
    /// Runs the batch, and returns when all its pieces have arrived.
    pub fn run(&self) -> Result<Report> {
        self.core.run(self.plan.current(&self.core))?.wait()
    }

    /// The caller waits for the transfer before the batch's borrows end.
    pub(crate) fn start(&self) -> Result<Transfer> {
        self.core.start_plan(self.plan.current(&self.core))
    }
}

impl PreparedBatch<'static> {
    /// Submits the batch, and returns at once. For one that borrows host slices, see
    /// [`Scope::submit`](crate::Scope::submit).
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let mut batch = engine.batch();
    /// batch.copy(&x, 0..2, &y, 62)?;
    /// batch.prepare()?.submit()?;
    /// assert_eq!(y.to_vec()?[61..], [0, 1, 1]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// It could outlive a slice, so that is refused:
    ///
    /// ```compile_fail,E0597
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let (data, mut batch) = (vec![1, 2], engine.batch());
    /// batch.upload(&data, &y, 0)?;
    /// batch.prepare()?.submit()?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn submit(&self) -> Result<Transfer> {
        self.start()
    }
}

impl fmt::Debug for PreparedBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PreparedBatch")
            .field("bytes", &self.plan.current(&self.core).spec.bytes)
            .finish()
    }
}
