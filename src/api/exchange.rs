//! Moves that are described once and made at every step, such as the halos of a stencil code.

use std::fmt;
use std::time::Duration;

use crate::api::block::{Block, PlacedBlock, add_block_moves};
use crate::api::buffer::extent::Extent;
use crate::api::buffer::{Endpoint, Sealed};
use crate::api::engine::Engine;
use crate::api::image::ImageEnd;
use crate::base::error::{About, Error, Result};
use crate::core::exchange;
use crate::core::moves::Lifespan;
use crate::planner::blocks::Field;
use crate::planner::halo::Decomposition;
use crate::planner::rect::Grid;
use crate::schedule::Report;

/// Moves that are described once and made at every step, from [`Engine::exchange`].
///
/// The first run checks and plans them, and each takes its best route. Every source is read before
/// it is overwritten, so two buffers can swap their contents. The ends may be the engine's buffers,
/// or an app's own from [`Queue::adopt_buffer`](crate::Queue::adopt_buffer).
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let (a, b) = (engine.open("0")?, engine.open("0")?);
/// let (x, y) = (a.upload(&[1, 2, 0])?, b.upload(&[0, 8, 9])?);
/// let mut halos = engine.exchange();
/// halos.add(&x.slice(1..2)?, &y.slice(..1)?)?;
/// halos.add(&y.slice(1..2)?, &x.slice(2..)?)?;
/// for _step in 0..3 {
///     halos.start()?;
///     // Kernels on the other elements can run meanwhile.
///     halos.join()?;
/// }
/// halos.wait()?;
/// assert_eq!((x.to_vec()?, y.to_vec()?), (vec![1, 2, 8], vec![2, 8, 9]));
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// An `add` that fails adds nothing. Adding and starting are refused between a start and its join or wait.
/// Dropping the exchange waits for a run that has been started.
pub struct Exchange(pub(crate) exchange::Exchange);

impl Engine {
    /// An exchange with no moves yet.
    pub fn exchange(&self) -> Exchange {
        Exchange(exchange::Exchange::new(&self.0, Lifespan::ManyRuns))
    }
}

impl Exchange {
    /// Adds a move of all of `src` to `dst`. Its errors are those of [`Engine::copy`].
    pub fn add<T>(&mut self, src: &impl Endpoint<T>, dst: &impl Endpoint<T>) -> Result<()> {
        self.0
            .add(|moves| moves.add(Extent::linear_move(&self.0.core, src.extent(), dst.extent())?))
    }

    /// Adds the move of a rectangle, with the arguments and errors of [`Engine::copy_rect`].
    ///
    /// ```
    /// use clferry::Grid;
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let (x, y) = (a.upload(&[1, 2, 3, 4])?, b.upload(&[5, 6, 7, 8])?);
    /// let (mut swap, column) = (engine.exchange(), Grid::rows(2));
    /// swap.add_rect(&x, column, &y, column, [1, 2, 1])?;
    /// swap.add_rect(&y, column, &x, column, [1, 2, 1])?;
    /// swap.run()?;
    /// assert_eq!((x.to_vec()?, y.to_vec()?), (vec![5, 2, 7, 4], vec![1, 6, 3, 8]));
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn add_rect<T>(
        &mut self,
        src: &impl Endpoint<T>,
        src_grid: Grid,
        dst: &impl Endpoint<T>,
        dst_grid: Grid,
        size: [usize; 3],
    ) -> Result<()> {
        let ends = [(src.extent(), src_grid), (dst.extent(), dst_grid)];
        self.0.add(|moves| moves.add(Extent::rect_move(&self.0.core, ends, size, size_of::<T>())?))
    }

    /// Adds a move of pixels, with the arguments and errors of [`Engine::copy_image`].
    pub fn add_image(
        &mut self,
        src: ImageEnd<'_>,
        dst: ImageEnd<'_>,
        region: [usize; 3],
    ) -> Result<()> {
        self.0.add(|moves| moves.add(ImageEnd::move_between(&self.0.core, [src, dst], region)?))
    }

    /// Adds the moves that fill each wanted cell from the block that owns it. A cell that no block owns is
    /// left alone. Blocks that only own, with blocks that only want, make a transpose.
    ///
    /// Along an axis whose `period` is above 0, coordinates wrap around, as often as needed. Without `corners`,
    /// a block that owns cells gets only those that lie outside its own along exactly one axis.
    ///
    /// ```
    /// use clferry::{Block, Cells};
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// // A ring of four cells is cut unevenly, and each block wants two cells after its own.
    /// let cells = |first, count| Cells::new([first, 0, 0], [count, 1, 1]);
    /// let (x, y) = (a.upload(&[1, 0, 0])?, b.upload(&[2, 3, 4, 0, 0])?);
    /// let blocks = [
    ///     Block::new(&x, cells(0, 3)).owning(cells(0, 1)).wanting(cells(0, 3)),
    ///     Block::new(&y, cells(1, 5)).owning(cells(1, 3)).wanting(cells(1, 5)),
    /// ];
    /// let mut halos = engine.exchange();
    /// halos.add_blocks(&blocks, [4, 0, 0], false)?;
    /// halos.run()?;
    /// assert_eq!((x.to_vec()?, y.to_vec()?), (vec![1, 2, 3], vec![2, 3, 4, 1, 2]));
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for a cell with two owners, or an owned or wanted cell that is not stored;
    /// [`Error::OutOfBounds`] for a buffer that is shorter than its stored cells.
    pub fn add_blocks<T>(
        &mut self,
        blocks: &[Block<T>],
        period: [usize; 3],
        corners: bool,
    ) -> Result<()> {
        let blocks = Block::place_all(&self.0.core, blocks)?;
        self.0.add(|moves| {
            add_block_moves(moves, &Field::new(size_of::<T>(), period, corners), &blocks)
        })
    }

    /// A short way to [`add_blocks`](Self::add_blocks), for a grid that is cut evenly. `blocks` has the field's buffer for
    /// each block, in order. Call it once for each field.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let ring = clferry::Decomposition::new([4, 1, 1], [2, 1, 1], [1, 0, 0])?.periodic([true; 3]);
    /// let field = [a.upload(&[0, 1, 2, 0])?, b.upload(&[0, 3, 4, 0])?];
    /// let mut halos = engine.exchange();
    /// halos.add_halos(&ring, &field)?;
    /// halos.run()?;
    /// assert_eq!((field[0].to_vec()?, field[1].to_vec()?), (vec![4, 1, 2, 3], vec![2, 3, 4, 1]));
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for the wrong number of buffers, and [`Error::OutOfBounds`] for one that is
    /// shorter than its block with its halo.
    pub fn add_halos<T>(
        &mut self,
        grid: &Decomposition,
        blocks: &[impl Endpoint<T>],
    ) -> Result<()> {
        let (given, count) = (blocks.len(), grid.blocks().len());
        if given != count {
            return Err(Error::Invalid(format!(
                "{given} buffers were given for a grid of {count} blocks"
            )));
        }
        self.0.add(|moves| moves.check_room(grid.halo_move_count()))?;
        let place = |(number, buffer): (usize, &Extent)| {
            PlacedBlock::in_buffer::<T>(&self.0.core, buffer, grid.shape(number))
                .about(format_args!("block {number}"))
        };
        let blocks =
            blocks.iter().map(Sealed::extent).enumerate().map(place).collect::<Result<Vec<_>>>()?;
        self.0.add(|moves| add_block_moves(moves, &grid.field(size_of::<T>()), &blocks))
    }

    /// Starts the moves, and returns without waiting for any device.
    ///
    /// The run takes its place in the engine's order now. Each move begins after the engine's earlier work on
    /// its bytes, and each end is read or written after the earlier work in the app's queues of its context. Until [`join`](Self::join)
    /// or [`wait`](Self::wait) returns, the app's kernels may use any bytes but the destinations, and write
    /// any but those and the sources.
    ///
    /// # Errors
    /// [`Error::Overlap`] if two destinations overlap, or [`Error::RouteUnavailable`]. Nothing is then
    /// written.
    pub fn start(&self) -> Result<()> {
        self.0.start()
    }

    /// Ends a run in the app's queues, in place of [`wait`](Self::wait).
    ///
    /// When it returns, all later commands in the queues and streams that the exchange names see the
    /// result, and may overwrite the sources. The last writes may still be queued, and the exchange can be
    /// started again at once.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (x, y) = (a.upload(&[1, 2])?, b.alloc::<i32>(2)?);
    /// # let mut halos = engine.exchange();
    /// # halos.add(&x, &y)?;
    /// for _step in 0..3 {
    ///     halos.start()?;
    ///     halos.join()?;
    /// }
    /// halos.wait()?;
    /// # assert_eq!(y.to_vec()?, [1, 2]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `wait`. A failure of queued writes comes from a later call: at the latest the next `wait`, or the
    /// next run's `join`.
    pub fn join(&self) -> Result<()> {
        self.0.join()
    }

    /// Blocks until the latest run has ended. It can be called again, and gives the same answer.
    ///
    /// The report names the route that carried the most bytes between devices.
    pub fn wait(&self) -> Result<Report> {
        self.0.wait()
    }

    /// As [`wait`](Self::wait) if the run has ended, and otherwise `None`.
    pub fn try_wait(&self) -> Option<Result<Report>> {
        self.0.try_wait()
    }

    /// As [`wait`](Self::wait), but `None` if `timeout` passes first. The run then goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        self.0.wait_timeout(timeout)
    }

    /// Starts the moves and waits for them.
    pub fn run(&self) -> Result<Report> {
        self.0.run()
    }

    /// Asks the run to stop, as [`Transfer::cancel`](crate::Transfer::cancel) does. It must still be
    /// waited for.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// let exchange = engine.exchange();
    /// exchange.start()?;
    /// if exchange.try_wait().is_none() {
    ///     exchange.cancel();
    /// }
    /// assert!(matches!(exchange.wait(), Ok(_) | Err(clferry::Error::Cancelled)));
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn cancel(&self) {
        self.0.cancel();
    }
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange").finish_non_exhaustive()
    }
}
