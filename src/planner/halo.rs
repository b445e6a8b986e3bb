//! Cuts a grid evenly into blocks with halos.

use std::array;

use crate::base::error::{Error, Result};
use crate::base::units::{add, mul};
use crate::planner::blocks::{BlockShape, Cells, FIRST_AXIS_FASTEST, Field};
use crate::planner::chunks::share;

/// A grid of one to three dimensions that is cut into blocks, usually one for each device.
///
/// Each block's buffer holds its own cells with a halo of ghost cells on both sides. `x` varies
/// fastest, both among the cells and in the numbering of the blocks. An axis that the grid does not
/// have has size 1, one block and no halo.
///
/// ```
/// // 100 × 61 cells in 1 × 2 blocks, with one ghost cell all around. It wraps around in y.
/// let grid = clferry::Decomposition::new([100, 61, 1], [1, 2, 1], [1, 1, 0])?
///     .periodic([false, true, false]);
/// let upper = grid.blocks().nth(1).unwrap();
/// assert_eq!((upper.origin, upper.size, upper.padded), ([0, 31, 0], [100, 30, 1], [102, 32, 1]));
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use]
pub struct Decomposition {
    size: [usize; 3],
    blocks: [usize; 3],
    halo: [usize; 3],
    periodic: [bool; 3],
    corners: bool,
}

/// One block of a [`Decomposition`]. Everything counts cells.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct GridBlock {
    /// Where its first own cell lies in the whole grid.
    pub origin: [usize; 3],
    /// Its own cells.
    pub size: [usize; 3],
    /// Its own cells and its halo, which is what its buffer holds.
    pub padded: [usize; 3],
}

impl Decomposition {
    /// `size` cells are cut into `blocks` along each axis, and each block gets `halo` ghost cells on
    /// both sides. Where an axis does not divide evenly, its first blocks get one cell more.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a block would be empty, or thinner than the halo that it has to fill;
    /// [`Error::Overflow`] for a grid that no memory could hold.
    pub fn new(size: [usize; 3], blocks: [usize; 3], halo: [usize; 3]) -> Result<Self> {
        let mut cells = 1;
        for (axis, name) in ["x", "y", "z"].into_iter().enumerate() {
            let (size, blocks, halo) = (size[axis], blocks[axis], halo[axis]);
            if size.checked_div(blocks).is_none_or(|thinnest| thinnest < halo.max(1)) {
                return Err(Error::Invalid(format!(
                    "along {name}, {size} cells cannot be cut into {blocks} blocks of at least {} each, as a halo of {halo} needs",
                    halo.max(1)
                )));
            }
            cells = mul(cells, add(size, mul(halo, 2)?)?)?;
        }
        Ok(Self { size, blocks, halo, periodic: [false; 3], corners: false })
    }

    /// Makes the grid wrap around along some axes. Along the others, the halo at the grid's outer
    /// boundary is left as it is.
    pub fn periodic(self, periodic: [bool; 3]) -> Self {
        Self { periodic, ..self }
    }

    /// With `true`, the halo's edges and corners are filled too, as a stencil with diagonal
    /// neighbours needs. Otherwise only its faces are.
    pub fn corners(self, corners: bool) -> Self {
        Self { corners, ..self }
    }

    /// The blocks, in the order of their numbers.
    pub fn blocks(&self) -> impl ExactSizeIterator<Item = GridBlock> + use<> {
        let grid = *self;
        (0..self.blocks.iter().product()).map(move |number| grid.block(number))
    }

    /// The number of blocks along each axis.
    pub(crate) fn counts(&self) -> [usize; 3] {
        self.blocks
    }

    pub(crate) fn coordinates(&self, number: usize) -> [usize; 3] {
        let [nx, ny, _] = self.blocks;
        [number % nx, number / nx % ny, number / nx / ny]
    }

    pub(crate) fn block(&self, number: usize) -> GridBlock {
        let at = self.coordinates(number);
        let cells = [0, 1, 2].map(|axis| share(self.size[axis], at[axis], self.blocks[axis]));
        let (origin, size) = (cells.each_ref().map(|own| own.start), cells.map(|own| own.len()));
        GridBlock { origin, size, padded: array::from_fn(|axis| size[axis] + 2 * self.halo[axis]) }
    }

    /// How many moves fill the halos, so that too many can be refused before any block is looked at.
    pub(crate) fn halo_move_count(&self) -> usize {
        // Along one axis: the pairs of a block and a side whose halo is filled.
        let sides = |axis: usize| match (self.halo[axis], self.periodic[axis]) {
            (0, _) => 0,
            (_, true) => 2 * self.blocks[axis] as u128,
            (_, false) => 2 * (self.blocks[axis] as u128 - 1),
        };
        let blocks = self.blocks().len() as u128;
        let count = if self.corners {
            (0..3).map(|axis| sides(axis) + self.blocks[axis] as u128).product::<u128>() - blocks
        } else {
            (0..3).map(|axis| sides(axis) * (blocks / self.blocks[axis] as u128)).sum()
        };
        count.try_into().unwrap_or(usize::MAX)
    }

    /// The field whose cells have this size.
    pub(crate) fn field(&self, cell_size: usize) -> Field {
        let period = array::from_fn(|axis| if self.periodic[axis] { self.size[axis] } else { 0 });
        Field::new(cell_size, period, self.corners)
    }

    /// A block wants all that it stores.
    pub(crate) fn shape(&self, number: usize) -> BlockShape {
        let GridBlock { origin, size, padded } = self.block(number);
        let before = array::from_fn(|axis| origin[axis] as i64 - self.halo[axis] as i64);
        let (stored, owned) =
            (Cells::new(before, padded), Cells::new(origin.map(|at| at as i64), size));
        BlockShape { stored, owned, wanted: stored, order: FIRST_AXIS_FASTEST }
    }
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;
    use crate::planner::blocks::BlockPlan;

    #[test]
    fn the_count_of_moves_is_exact() {
        let layouts = [[1, 1, 1], [2, 1, 3], [4, 2, 2]];
        let (halos, wraps) = ([[1, 1, 1], [0, 2, 1]], [[false; 3], [true, false, true], [true; 3]]);
        for (blocks, halo, periodic, corners) in iproduct!(layouts, halos, wraps, [false, true]) {
            let grid = Decomposition::new([9; 3], blocks, halo).unwrap();
            let grid = grid.periodic(periodic).corners(corners);
            let shapes: Vec<_> =
                (0..grid.blocks().len()).map(|number| grid.shape(number)).collect();
            let plan =
                BlockPlan::new(grid.field(1), &shapes, 0..shapes.len(), 0, |_| String::new());
            let mut count = 0;
            let counted = plan.unwrap().try_for_each(|_| {
                count += 1;
                Ok(())
            });
            assert_eq!((counted.ok(), count), (Some(()), grid.halo_move_count()), "{grid:?}");
        }
    }
}
