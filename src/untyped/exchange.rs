//! Exchanges, and the decomposed grids whose halos they fill.

use std::array;
use std::sync::Mutex;

use super::engine::Engine;
use super::header::{clferry_grid, clferry_piece, clferry_place, clferry_rect};
use super::places::Places;
use crate::api::exchange::add_halo_moves;
use crate::base::error::{About, Error, Result};
use crate::base::sync::lock;
use crate::base::units::mul;
use crate::core::exchange;
use crate::core::moves::{Lifespan, Moves};
use crate::planner::halo::{Decomposition, GridBlock};

pub struct Exchange {
    /// Its runs are started and waited for here.
    pub runs: exchange::Exchange,
    places: Mutex<Places>,
}

impl clferry_grid {
    pub(crate) fn decomposition(&self) -> Result<Decomposition> {
        // C fills in zeros for the axes that an initialiser leaves out.
        let size = [self.size[0], self.size[1].max(1), self.size[2].max(1)];
        let halo = array::from_fn(|axis| if self.size[axis] == 0 { 0 } else { self.halo[axis] });
        let made = Decomposition::new(size, self.blocks.map(|count| count.max(1)), halo)?;
        Ok(made.periodic(self.periodic.map(|flag| flag != 0)).corners(self.corners != 0))
    }
}

pub fn grid_block(grid: &clferry_grid, block: usize) -> Result<GridBlock> {
    let grid = grid.decomposition()?;
    let count = grid.blocks().len();
    if block >= count {
        return Err(Error::Invalid(format!("a grid of {count} blocks has no block {block}")));
    }
    Ok(grid.block(block))
}

/// The bytes of a block with its halo.
pub(super) fn block_len(block: &GridBlock, cell_size: usize) -> Result<usize> {
    if cell_size == 0 {
        return Err(Error::Invalid("the size of a cell is 0".into()));
    }
    mul(block.padded.iter().product(), cell_size)
}

impl Exchange {
    pub fn new(engine: &Engine, lifespan: Lifespan) -> Self {
        Self {
            runs: exchange::Exchange::new(&engine.typed.0, lifespan),
            places: Mutex::new(Places::retaining(engine)),
        }
    }

    /// If `add` succeeds, each run follows the queues that it has named.
    pub(super) fn add_with(&self, add: impl FnOnce(&mut Places) -> Result<()>) -> Result<()> {
        let places = &mut *lock(&self.places);
        let known = places.queues.len();
        add(places).inspect_err(|_| places.forget_queues_from(known))?;
        if places.queues.len() == known {
            return Ok(());
        }
        self.runs.add(|moves| {
            places.queues[known..].iter().for_each(|queue| moves.add_queue(&queue.queue));
            Ok(())
        })
    }

    fn add_moves(&self, add: impl FnOnce(&mut Places, &mut Moves) -> Result<()>) -> Result<()> {
        self.add_with(|places| self.runs.add(|moves| add(places, moves)))
    }

    pub unsafe fn add(&self, pieces: &[clferry_piece]) -> Result<()> {
        self.add_moves(|places, moves| unsafe { places.add_pieces(moves, pieces) })
    }

    pub unsafe fn add_rect(
        &self,
        src: &clferry_rect,
        dst: &clferry_rect,
        region: [usize; 3],
    ) -> Result<()> {
        self.add_moves(|places, moves| moves.add(unsafe { places.rect_move([src, dst], region) }?))
    }

    pub unsafe fn add_image(
        &self,
        src: &clferry_rect,
        dst: &clferry_rect,
        region: [usize; 3],
    ) -> Result<()> {
        self.add_moves(|places, moves| moves.add(unsafe { places.image_move([src, dst], region) }?))
    }

    /// `blocks` is given the grid's number of blocks, and returns as many places.
    pub unsafe fn add_halos<'a>(
        &self,
        grid: &clferry_grid,
        cell_size: usize,
        blocks: impl FnOnce(usize) -> Result<&'a [clferry_place]>,
    ) -> Result<()> {
        let grid = grid.decomposition()?;
        block_len(&grid.block(0), cell_size)?;
        self.add_moves(|places, moves| {
            moves.check_room(grid.halo_move_count())?;
            let adopt = |(number, (place, block))| {
                let extent = block_len(&block, cell_size)
                    .and_then(|len| unsafe { places.extent(place, len) });
                extent.about(format_args!("block {number}"))
            };
            let blocks = blocks(grid.blocks().len())?.iter().zip(grid.blocks()).enumerate();
            let extents = blocks.map(adopt).collect::<Result<Vec<_>>>()?;
            add_halo_moves(moves, &self.runs.core, &grid, &extents, cell_size)
        })
    }
}
