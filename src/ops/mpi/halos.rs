//! A grid with one block on each rank.

use std::array;

use super::comm::Comm;
use super::region::Region;
use crate::api::buffer::extent::Extent;
use crate::base::direction::Direction;
use crate::base::error::{About, Error, Result};
use crate::base::units::mul;
use crate::core::exchange::Exchange;
use crate::core::moves::RankMove;
use crate::planner::halo::{Decomposition, GridBlock, HaloMove};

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
    pub(crate) fn add_halos(
        &self,
        exchange: &Exchange,
        grid: &Decomposition,
        block: &Extent,
        element: usize,
        tag: i32,
    ) -> Result<()> {
        exchange.core.check_owns(&self.core)?;
        self.check_end(&Region::whole(block), None, Some(tag))?;
        let rank_of = self.rank_of_block(grid)?;
        let number = self.own_number(grid, &rank_of);
        let bytes = mul(grid.block(number).padded.iter().product(), element)?;
        if bytes > block.region.len {
            return Err(Error::out_of_bounds(0..bytes, block.region.len).in_bytes())
                .about("the block");
        }
        let (mut local, mut remote) = (Vec::new(), Vec::new());
        // All ranks list the moves in one order, so those between two of them pair up under one tag.
        for HaloMove { ends: [(from, src), (to, dst)], size } in grid.halo_moves() {
            let (direction, cells, other) = match (from == number, to == number) {
                (true, true) => {
                    local.push(Extent::rect_move(
                        &self.core,
                        [(block, src), (block, dst)],
                        size,
                        element,
                    )?);
                    continue;
                }
                (true, false) => (Direction::Read, src, to),
                (false, true) => (Direction::Write, dst, from),
                (false, false) => continue,
            };
            let rect = block.locate(cells, size, element)?;
            remote.push(RankMove {
                storage: &block.region.storage,
                rect,
                direction,
                rank: rank_of(other),
                tag,
            });
        }
        exchange.add(|moves| {
            local.into_iter().try_for_each(|mv| moves.add(mv))?;
            moves.add_rank_moves(&self.endpoint, &remote)
        })
    }
}
