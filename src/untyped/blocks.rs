//! Blocks and grids as C and Python describe them.

use std::array;

use super::header::{clferry_block, clferry_box, clferry_grid, clferry_place};
use super::places::Places;
use crate::api::block::PlacedBlock;
use crate::base::error::{About, Error, Result};
use crate::planner::blocks::{AXES, BlockShape, Cells, FIRST_AXIS_FASTEST, Field};
use crate::planner::halo::{Decomposition, GridBlock};

/// Where a block's cells lie. The last of the axes is that of a cell's components.
#[derive(Clone, Copy)]
pub struct BlockMemory {
    pub place: clferry_place,
    /// The axes, from the fastest to the slowest.
    pub order: [usize; AXES],
    /// In bytes. With `None` the cells have no gaps.
    pub strides: Option<[usize; AXES]>,
}

/// A block's memory, and its stored, owned and wanted cells.
pub type Block = (BlockMemory, [clferry_box; 3]);

impl From<&clferry_place> for BlockMemory {
    fn from(&place: &clferry_place) -> Self {
        Self { place, order: FIRST_AXIS_FASTEST, strides: None }
    }
}

impl clferry_block {
    pub(crate) fn block(&self) -> Block {
        ((&self.place).into(), [self.stored, self.owned, self.wanted])
    }
}

impl Places {
    pub(super) unsafe fn block(
        &mut self,
        field: &Field,
        memory: &BlockMemory,
        shape: BlockShape,
    ) -> Result<PlacedBlock> {
        let shape = BlockShape { order: memory.order, ..shape };
        PlacedBlock::new(field, shape, memory.strides, |len| {
            Ok(unsafe { self.extent(&memory.place, len) }?.region)
        })
    }

    pub(super) unsafe fn blocks(
        &mut self,
        field: &Field,
        blocks: impl Iterator<Item = (BlockMemory, BlockShape)>,
    ) -> Result<Vec<PlacedBlock>> {
        let place = |(number, (memory, shape))| {
            unsafe { self.block(field, &memory, shape) }.about(format_args!("block {number}"))
        };
        blocks.enumerate().map(place).collect()
    }
}

pub(super) fn with_shape((memory, boxes): Block) -> (BlockMemory, BlockShape) {
    let [stored, owned, wanted] = boxes.map(|cells| Cells::new(cells.origin, cells.size));
    (memory, BlockShape { stored, owned, wanted, order: memory.order })
}

/// A cell's items: their size, and how many it has.
pub type Cell = (usize, usize);

pub(super) fn field_of(grid: &Decomposition, (item_size, components): Cell) -> Field {
    Field { components, ..grid.field(item_size) }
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
