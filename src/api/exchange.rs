//! Moves that are described once and made at every step, such as the halos of a stencil code.

use std::fmt;
use std::time::Duration;

use crate::api::buffer::extent::Extent;
use crate::api::buffer::{Endpoint, Sealed};
use crate::api::engine::Engine;
use crate::api::image::ImageEnd;
use crate::base::error::{About, Error, Result};
use crate::core::moves::{Lifespan, Moves};
use crate::core::{Core, exchange};
use crate::planner::halo::{Decomposition, GridBlock, HaloMove};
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

    /// Adds the moves that fill the halos of one field of a grid. `blocks` has the field's buffer for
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
        let cut = |(number, (buffer, block)): (usize, (&Extent, GridBlock))| {
            buffer
                .slice::<T>(..block.padded.iter().product::<usize>())
                .about(format_args!("block {number}"))
        };
        let blocks: Vec<_> = blocks
            .iter()
            .map(Sealed::extent)
            .zip(grid.blocks())
            .enumerate()
            .map(cut)
            .collect::<Result<_>>()?;
        self.0.add(|moves| add_halo_moves(moves, &self.0.core, grid, &blocks, size_of::<T>()))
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
    /// Those of `wait`. A failure of queued writes comes from the next `start`, `join` or `wait`.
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

/// `blocks` has one extent for each block of the grid, whose cells are `element` bytes long.
pub(crate) fn add_halo_moves(
    moves: &mut Moves,
    core: &Core,
    grid: &Decomposition,
    blocks: &[Extent],
    element: usize,
) -> Result<()> {
    grid.halo_moves().try_for_each(|HaloMove { ends, size }| {
        moves.add(Extent::rect_move(
            core,
            ends.map(|(block, at)| (&blocks[block], at)),
            size,
            element,
        )?)
    })
}

impl fmt::Debug for Exchange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exchange").finish_non_exhaustive()
    }
}
