//! The blocks of a decomposed grid, where they lie in memory, and the moves between them.

use std::fmt;
use std::marker::PhantomData;

use crate::api::buffer::Endpoint;
use crate::api::buffer::extent::Extent;
use crate::base::error::{About, Error, Result};
use crate::base::units::{add, mul};
use crate::core::Core;
use crate::core::moves::{MAX_MOVES, Move, Moves};
use crate::memory::region::Region;
use crate::planner::blocks::strided::{Axis, Rects};
use crate::planner::blocks::{
    AXES, BlockMove, BlockPlan, BlockShape, Cells, FIRST_AXIS_FASTEST, Field,
};

/// A buffer that holds a box of a grid's cells, for [`Exchange::add_blocks`](crate::Exchange::add_blocks).
#[must_use]
pub struct Block<T> {
    extent: Extent,
    shape: BlockShape,
    cell: PhantomData<fn() -> T>,
}

impl<T> Block<T> {
    /// `stored` are the cells in the buffer, with ghost cells and padding, and with the first axis fastest. So
    /// far the block owns none of them, and wants none.
    pub fn new(buffer: &impl Endpoint<T>, stored: Cells) -> Self {
        let none = Cells::default();
        let shape = BlockShape { stored, owned: none, wanted: none, order: FIRST_AXIS_FASTEST };
        Self { extent: buffer.extent().clone(), shape, cell: PhantomData }
    }

    /// Makes the block the source of these cells.
    pub fn owning(self, owned: Cells) -> Self {
        Self { shape: BlockShape { owned, ..self.shape }, ..self }
    }

    /// Has these cells filled, apart from the block's own.
    pub fn wanting(self, wanted: Cells) -> Self {
        Self { shape: BlockShape { wanted, ..self.shape }, ..self }
    }

    pub(crate) fn place_all(core: &Core, blocks: &[Self]) -> Result<Vec<PlacedBlock>> {
        let place = |(number, block): (usize, &Self)| {
            PlacedBlock::in_buffer::<T>(core, &block.extent, block.shape)
                .about(format_args!("block {number}"))
        };
        blocks.iter().enumerate().map(place).collect()
    }
}

impl<T> fmt::Debug for Block<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BlockShape { stored, owned, wanted, .. } = &self.shape;
        f.debug_struct("Block")
            .field("stored", stored)
            .field("owned", owned)
            .field("wanted", wanted)
            .finish()
    }
}

/// A block of this rank's, and its memory.
pub(crate) struct PlacedBlock {
    pub shape: BlockShape,
    /// In bytes, along each axis.
    strides: [usize; AXES],
    pub region: Region,
}

impl PlacedBlock {
    /// `memory` is given how many bytes the block spans, and returns them. With no `strides` the cells have no gaps.
    pub fn new(
        field: &Field,
        shape: BlockShape,
        strides: Option<[usize; AXES]>,
        memory: impl FnOnce(usize) -> Result<Region>,
    ) -> Result<Self> {
        if field.item_size == 0 || field.components == 0 {
            return Err(Error::Invalid("the size of a cell is 0".into()));
        }
        let lens = lens(field, shape.stored.size);
        if lens.contains(&0) {
            return Ok(Self { shape, strides: [0; AXES], region: memory(0)? });
        }
        let (mut found, mut span) = ([0; AXES], field.item_size);
        for axis in shape.order {
            found[axis] = strides.map_or(span, |strides| strides[axis]);
            span = add(span, mul(lens[axis] - 1, found[axis])?)?;
        }
        Ok(Self { shape, strides: found, region: memory(span)? })
    }

    /// A block of cells of `T` at the start of a buffer.
    pub fn in_buffer<T>(core: &Core, buffer: &Extent, shape: BlockShape) -> Result<Self> {
        core.check_owns(&buffer.core)?;
        let field = Field::new(size_of::<T>(), [0; 3], false);
        Self::new(&field, shape, None, |len| Ok(buffer.slice::<T>(..len / size_of::<T>())?.region))
    }
}

fn lens(field: &Field, [x, y, z]: [usize; 3]) -> [usize; AXES] {
    [x, y, z, field.components]
}

/// The rectangles of a move at some of its ends. Each end is a block, and where the cells start in it.
pub(crate) fn rects_of<const N: usize>(
    field: &Field,
    source: &BlockShape,
    size: [usize; 3],
    ends: [(&PlacedBlock, [usize; 3]); N],
) -> Rects<N> {
    let offsets = ends.map(|(block, start)| {
        block.region.offset + (0..3).map(|axis| start[axis] * block.strides[axis]).sum::<usize>()
    });
    let axis = |axis: usize| Axis {
        len: lens(field, size)[axis],
        strides: ends.map(|end| end.0.strides[axis]),
    };
    Rects::new(offsets, field.item_size, source.order.into_iter().map(axis))
}

/// The rectangles of a move between two of this rank's blocks.
pub(crate) fn local_rects(
    field: &Field,
    [src, dst]: [&PlacedBlock; 2],
    mv: &BlockMove,
) -> Rects<2> {
    rects_of(field, &src.shape, mv.size, [(src, mv.starts[0]), (dst, mv.starts[1])])
}

pub(crate) fn add_local_move(
    moves: &mut Moves,
    field: &Field,
    ends: [&PlacedBlock; 2],
    mv: &BlockMove,
) -> Result<()> {
    let storages = || ends.map(|block| block.region.storage.clone());
    local_rects(field, ends, mv)
        .each()
        .try_for_each(|rects| moves.add(Move::rect(storages(), rects)))
}

/// Adds the moves among blocks that are all in this process.
pub(crate) fn add_block_moves(
    moves: &mut Moves,
    field: &Field,
    blocks: &[PlacedBlock],
) -> Result<()> {
    let shapes: Vec<_> = blocks.iter().map(|block| block.shape).collect();
    let plan = BlockPlan::new(*field, &shapes, 0..shapes.len(), MAX_MOVES, |block| {
        format!("block {block}")
    })?;
    let ends = |mv: &BlockMove| mv.blocks.map(|block| &blocks[block]);
    // Counting first refuses too many moves before they have taken any memory.
    let mut count = 0usize;
    plan.try_for_each(|mv| {
        count = count.saturating_add(local_rects(field, ends(&mv), &mv).count());
        moves.check_room(count)
    })?;
    plan.try_for_each(|mv| add_local_move(moves, field, ends(&mv), &mv))
}
