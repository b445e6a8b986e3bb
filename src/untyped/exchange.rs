//! Exchanges.

use std::sync::Mutex;

use super::blocks::{Block, BlockMemory, Cell, field_of, with_shape};
use super::engine::Engine;
use super::header::{clferry_grid, clferry_piece, clferry_rect};
use super::places::Places;
use crate::api::block::add_block_moves;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::core::exchange;
use crate::core::moves::{Lifespan, Moves};
use crate::planner::blocks::Field;

pub struct Exchange {
    /// Its runs are started and waited for here.
    pub runs: exchange::Exchange,
    places: Mutex<Places>,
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

    pub unsafe fn add_blocks(
        &self,
        field: &Field,
        blocks: impl Iterator<Item = Block>,
    ) -> Result<()> {
        self.add_moves(|places, moves| {
            add_block_moves(moves, field, &unsafe { places.blocks(field, blocks.map(with_shape)) }?)
        })
    }

    /// `blocks` is given the grid's number of blocks, and returns the memory of as many.
    pub unsafe fn add_halos<B: Iterator<Item = BlockMemory>>(
        &self,
        grid: &clferry_grid,
        cell: Cell,
        blocks: impl FnOnce(usize) -> Result<B>,
    ) -> Result<()> {
        let grid = grid.decomposition()?;
        let field = &field_of(&grid, cell);
        self.add_moves(|places, moves| {
            moves.check_room(grid.halo_move_count())?;
            let shapes = (0..grid.blocks().len()).map(|number| grid.shape(number));
            let blocks = unsafe { places.blocks(field, blocks(shapes.len())?.zip(shapes)) }?;
            add_block_moves(moves, field, &blocks)
        })
    }
}
