//! A grid with one block on each rank.

use std::array;

use super::communicator::Communicator;
use super::exchange::{self, Piece};
use super::region::Region;
use crate::api::buffer::extent::Extent;
use crate::base::error::{About, Error, Result};
use crate::base::units::mul;
use crate::core::exchange::Exchange;
use crate::planner::halo::{Decomposition, GridBlock, HaloMove};

/// A Cartesian communicator, by the axes of a grid.
pub struct Topology {
    pub counts: [usize; 3],
    pub periodic: [bool; 3],
    /// How much greater the rank of the next block along each axis is.
    strides: [usize; 3],
}

impl Communicator {
    /// Cuts a grid of `size` cells among the ranks of a Cartesian communicator. Its first dimension is the
    /// grid's first axis, and it says which axes wrap around.
    ///
    /// # Errors
    /// [`Error::Invalid`] for any other communicator, and as for [`Decomposition::new`].
    pub fn decompose(&self, size: [usize; 3], halo: [usize; 3]) -> Result<Decomposition> {
        let problem = || Error::Invalid("the communicator is not Cartesian".into());
        let Topology { counts, periodic, .. } = self.topology()?.ok_or_else(problem)?;
        Ok(Decomposition::new(size, counts, halo)?.periodic(periodic))
    }

    /// This rank's block. Unless the communicator is Cartesian, that is the one with the rank's number.
    ///
    /// # Errors
    /// [`Error::Invalid`] if the grid's blocks do not fit the ranks.
    pub fn block(&self, grid: &Decomposition) -> Result<GridBlock> {
        Ok(grid.block(self.own_number(grid, &self.rank_of_block(grid)?)))
    }

    fn own_number(&self, grid: &Decomposition, rank_of: &impl Fn(usize) -> i32) -> usize {
        let rank = self.rank();
        (0..grid.blocks().len()).find(|&number| rank_of(number) == rank).expect("each rank has one")
    }

    pub(crate) fn topology(&self) -> Result<Option<Topology>> {
        let own = self.progress.borrow().resources.transport.membership;
        let dimensions = match own.dimensions {
            ..=0 => return Ok(None),
            count @ 1..=3 => count as usize,
            count => return Err(Error::Invalid(format!("a grid has at most 3 axes, not {count}"))),
        };
        let dimension = |axis: usize| (axis < dimensions).then_some(axis);
        // MPI numbers the ranks with the last dimension varying fastest.
        let stride = |at: usize| own.counts[at + 1..dimensions].iter().product::<i32>() as usize;
        Ok(Some(Topology {
            counts: array::from_fn(|axis| dimension(axis).map_or(1, |at| own.counts[at] as usize)),
            periodic: array::from_fn(|axis| {
                dimension(axis).is_some_and(|at| own.periodic[at] != 0)
            }),
            strides: array::from_fn(|axis| dimension(axis).map_or(0, stride)),
        }))
    }

    fn rank_of_block(&self, grid: &Decomposition) -> Result<impl Fn(usize) -> i32 + use<>> {
        let (grid, counts, size) = (*grid, grid.counts(), self.size());
        let strides = match self.topology()? {
            Some(own) if own.counts == counts => own.strides,
            None if grid.blocks().len() == size as usize => [1, counts[0], counts[0] * counts[1]],
            found => {
                let ranks = found.map_or(size.to_string(), |own| format!("{:?}", own.counts));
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
}

/// Adds the moves and messages that fill the halo of this rank's block of one field.
pub fn add(
    exchange: &Exchange,
    comm: &Communicator,
    grid: &Decomposition,
    block: &Extent,
    element: usize,
    tag: i32,
) -> Result<()> {
    let rank_of = comm.rank_of_block(grid)?;
    let own = comm.own_number(grid, &rank_of);
    let bytes = mul(grid.block(own).padded.iter().product(), element)?;
    if bytes > block.region.len {
        return Err(Error::out_of_bounds(0..bytes, block.region.len).in_bytes()).about("the block");
    }
    let (mut local, mut pieces) = (Vec::new(), Vec::new());
    // All ranks list the moves in one order, so those between two of them pair up under one tag.
    for HaloMove { ends: [(from, src), (to, dst)], size } in grid.halo_moves() {
        if from == own && to == own {
            local.push(Extent::rect_move(
                &exchange.core,
                [(block, src), (block, dst)],
                size,
                element,
            )?);
        } else if from == own || to == own {
            let (at, other) = if to == own { (dst, from) } else { (src, to) };
            let region = Region::within(block, block.locate(at, size, element)?);
            pieces.push(Piece { region, rank: rank_of(other), tag, is_received: to == own });
        }
    }
    if !pieces.is_empty() {
        exchange::add(exchange, comm, pieces)?;
    }
    exchange.add(|moves| local.into_iter().try_for_each(|one| moves.add(one)))
}
