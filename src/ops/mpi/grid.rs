//! A grid with one block on each rank.

use std::array;

use super::blocks::RankBlocks;
use super::comm::Comm;
use crate::api::block::PlacedBlock;
use crate::base::error::{About, Error, Result};
use crate::core::channel::transposed_tag;
use crate::core::exchange::Exchange;
use crate::core::moves::MAX_MOVES;
use crate::planner::blocks::{BlockPlan, BlockShape, FIRST_AXIS_FASTEST, Field};
use crate::planner::halo::{Decomposition, GridBlock};

/// A Cartesian communicator, by the axes of a grid.
pub struct Topology {
    pub counts: [usize; 3],
    pub periodic: [bool; 3],
    /// How much greater the rank of the next block along each axis is.
    strides: [usize; 3],
}

impl Comm {
    pub fn decompose(&self, size: [usize; 3], halo: [usize; 3]) -> Result<Decomposition> {
        let problem = || Error::Invalid("the communicator is not Cartesian".into());
        let Topology { counts, periodic, .. } = self.topology()?.ok_or_else(problem)?;
        Ok(Decomposition::new(size, counts, halo)?.periodic(periodic))
    }

    pub fn block(&self, grid: &Decomposition) -> Result<GridBlock> {
        Ok(grid.block(self.own_number(grid, &self.rank_of_block(grid)?)))
    }

    fn own_number(&self, grid: &Decomposition, rank_of: &impl Fn(usize) -> i32) -> usize {
        let rank = self.rank();
        (0..grid.blocks().len()).find(|&number| rank_of(number) == rank).expect("each rank has one")
    }

    pub(crate) fn topology(&self) -> Result<Option<Topology>> {
        let cartesian = self.membership;
        let dimensions = match cartesian.dimensions {
            ..=0 => return Ok(None),
            count @ 1..=3 => count as usize,
            count => return Err(Error::Invalid(format!("a grid has at most 3 axes, not {count}"))),
        };
        let dimension = |axis: usize| (axis < dimensions).then_some(axis);
        // MPI numbers the ranks with the last dimension varying fastest.
        let stride =
            |at: usize| cartesian.counts[at + 1..dimensions].iter().product::<i32>() as usize;
        Ok(Some(Topology {
            counts: array::from_fn(|axis| {
                dimension(axis).map_or(1, |at| cartesian.counts[at] as usize)
            }),
            periodic: array::from_fn(|axis| {
                dimension(axis).is_some_and(|at| cartesian.periodic[at] != 0)
            }),
            strides: array::from_fn(|axis| dimension(axis).map_or(0, stride)),
        }))
    }

    fn rank_of_block(&self, grid: &Decomposition) -> Result<impl Fn(usize) -> i32 + use<>> {
        let (grid, counts, size) = (*grid, grid.counts(), self.size());
        let strides = match self.topology()? {
            Some(cartesian) if cartesian.counts == counts => cartesian.strides,
            None if grid.blocks().len() == size as usize => [1, counts[0], counts[0] * counts[1]],
            found => {
                let ranks =
                    found.map_or(size.to_string(), |cartesian| format!("{:?}", cartesian.counts));
                return Err(Error::Invalid(format!(
                    "a grid of {counts:?} blocks does not fit {ranks} ranks"
                )));
            }
        };
        Ok(move |number| {
            let at = grid.coordinates(number);
            (0..3).map(|axis| at[axis] * strides[axis]).sum::<usize>() as i32
        })
    }

    /// Adds the moves, local and with other ranks, that fill the halo of this rank's block of one field.
    /// `place` is given that block's shape. The other ranks' blocks must have their axes in the same order.
    pub(crate) fn add_halos(
        &self,
        exchange: &Exchange,
        (grid, field): (&Decomposition, &Field),
        place: impl FnOnce(BlockShape) -> Result<PlacedBlock>,
        tag: i32,
    ) -> Result<()> {
        self.check_exchange(exchange, tag)?;
        let rank_of = self.rank_of_block(grid)?;
        let own = self.own_number(grid, &rank_of);
        let block = place(grid.shape(own)).about("the block")?;
        let order = block.shape.order;
        let shapes =
            (0..grid.blocks().len()).map(|number| BlockShape { order, ..grid.shape(number) });
        let shapes: Vec<_> = shapes.collect();
        let plan = BlockPlan::new(*field, &shapes, own..own + 1, MAX_MOVES, |block| {
            format!("block {block}")
        })?;
        // This call is not collective, so only the first start can find that two ranks differ in their order.
        let tag = if order == FIRST_AXIS_FASTEST { tag } else { transposed_tag(tag) };
        RankBlocks { plan, blocks: &[block], rank_of: &rank_of, tag }.add_to(self, exchange)
    }
}
