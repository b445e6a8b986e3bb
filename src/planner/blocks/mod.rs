//! Lists the moves that fill the cells which blocks want, from the blocks that own them. It takes
//! O(n log n) for n blocks and moves.

mod index;
pub mod strided;
#[cfg(test)]
mod tests;

use std::array;
use std::ops::Range;

use itertools::{Itertools, iproduct};

use self::index::{Bounds, BoxIndex};
use crate::base::error::{Error, Result};

/// A box of cells of a grid, in global coordinates. It is empty if a size is 0, so an axis that the grid does
/// not have has size 1.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub struct Cells {
    /// The coordinates of its first cell.
    pub origin: [i64; 3],
    /// Its cells along each axis.
    pub size: [usize; 3],
}

impl Cells {
    /// The box with this origin and size.
    pub const fn new(origin: [i64; 3], size: [usize; 3]) -> Self {
        Self { origin, size }
    }

    fn is_empty(&self) -> bool {
        self.size.contains(&0)
    }

    fn along(&self, axis: usize) -> Range<i128> {
        let start = i128::from(self.origin[axis]);
        start..start + self.size[axis] as i128
    }
}

/// The three axes of the grid, and then that of a cell's components.
pub const AXES: usize = 4;

/// The order of the axes in C, Fortran and Rust, from the fastest to the slowest.
pub const FIRST_AXIS_FASTEST: [usize; AXES] = [3, 0, 1, 2];

/// What any rank may need to know of a block.
#[derive(Debug, Clone, Copy)]
pub struct BlockShape {
    pub stored: Cells,
    pub owned: Cells,
    pub wanted: Cells,
    /// Its axes from the fastest to the slowest. Its cells travel in that order.
    pub order: [usize; AXES],
}

/// What all blocks of one call share.
#[derive(Debug, Clone, Copy, PartialEq)]
#[doc(hidden)]
pub struct Field {
    /// A cell has `components` items.
    pub item_size: usize,
    pub components: usize,
    /// It is 0 along an axis that does not wrap around.
    pub period: [usize; 3],
    pub corners: bool,
    /// The dimensions of the caller's arrays, if messages are to name the axes as NumPy does, last first.
    pub numpy_dimensions: Option<usize>,
}

#[doc(hidden)]
impl Field {
    pub fn new(cell_size: usize, period: [usize; 3], corners: bool) -> Self {
        Self { item_size: cell_size, components: 1, period, corners, numpy_dimensions: None }
    }

    fn axis_name(&self, axis: usize) -> String {
        match self.numpy_dimensions {
            Some(dimensions) => format!("axis {}", dimensions.saturating_sub(axis + 1)),
            None => ["x", "y", "z"][axis].into(),
        }
    }

    fn cell_name(&self, cell: [i128; 3]) -> String {
        match self.numpy_dimensions {
            Some(dimensions) => format!("({})", cell.iter().take(dimensions).rev().join(", ")),
            None => format!("({})", cell.iter().join(", ")),
        }
    }

    /// Cuts cells along an axis where they wrap around. Each part comes with what was taken off its coordinates.
    fn wrap(
        &self,
        axis: usize,
        cells: Range<i128>,
    ) -> impl Iterator<Item = (Range<i128>, i128)> + Clone + use<> {
        let period = self.period[axis] as i128;
        self.turns(axis, &cells).map(move |turn| match period {
            0 => (cells.clone(), 0),
            _ => {
                let shift = turn * period;
                ((cells.start - shift).max(0)..(cells.end - shift).min(period), shift)
            }
        })
    }

    /// The numbers of the periods in which some cells lie.
    fn turns(&self, axis: usize, cells: &Range<i128>) -> Range<i128> {
        match self.period[axis] as i128 {
            _ if cells.is_empty() => 0..0,
            0 => 0..1,
            period => cells.start.div_euclid(period)..(cells.end - 1).div_euclid(period) + 1,
        }
    }

    /// As `wrap`, for a box.
    fn wrap_box(&self, cells: Bounds) -> impl Iterator<Item = (Bounds, [i128; 3])> + use<> {
        let [x, y, z] = array::from_fn(|axis| self.wrap(axis, cells[axis].clone()));
        iproduct!(z, y, x).map(|(z, y, x)| ([x.0, y.0, z.0], [x.1, y.1, z.1]))
    }
}

/// Cells that go from one block to another, or to another part of the same block.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BlockMove {
    /// The numbers of the source and of the destination.
    pub blocks: [usize; 2],
    /// Where the cells start in each, counted from its first stored cell.
    pub starts: [[usize; 3]; 2],
    pub size: [usize; 3],
}

/// Owned cells that lie within one period.
#[derive(Clone, Copy, PartialEq)]
struct Owner {
    block: usize,
    shift: [i128; 3],
}

/// Blocks that have been checked, of which some are this rank's.
pub struct BlockPlan<'a> {
    pub field: Field,
    pub shapes: &'a [BlockShape],
    pub local: Range<usize>,
    all_owners: BoxIndex<Owner>,
    /// It is `None` if all blocks are local.
    local_owners: Option<BoxIndex<Owner>>,
}

impl<'a> BlockPlan<'a> {
    /// `name` gives the words by which an error names a block. Wanted cells that wrap around more than
    /// `limit` times in all are refused.
    pub fn new(
        field: Field,
        shapes: &'a [BlockShape],
        local: Range<usize>,
        limit: usize,
        name: impl Fn(usize) -> String,
    ) -> Result<Self> {
        for (block, shape) in shapes.iter().enumerate() {
            check_shape(&field, shape)
                .map_err(|problem| Error::Invalid(format!("{} {problem}", name(block))))?;
        }
        let owners = |blocks: Range<usize>| {
            blocks.flat_map(|block| {
                let owned = array::from_fn(|axis| shapes[block].owned.along(axis));
                field.wrap_box(owned).map(move |(cells, shift)| (cells, Owner { block, shift }))
            })
        };
        let all_owners = BoxIndex::new(owners(0..shapes.len()));
        for (cells, owner) in owners(0..shapes.len()) {
            if let Some((common, other)) =
                all_owners.meeting(&cells).find(|found| *found.1 != owner)
            {
                let cell = field.cell_name(common.map(|cells| cells.start));
                let (first, second) = (name(owner.block), name(other.block));
                return Err(Error::Invalid(format!(
                    "{first} and {second} both own the cell {cell}"
                )));
            }
        }
        let local_owners =
            (local.len() < shapes.len()).then(|| BoxIndex::new(owners(local.clone())));
        let plan = Self { field, shapes, local, all_owners, local_owners };
        plan.check_turns(limit).map(|()| plan)
    }

    /// Each period that a region reaches into costs a search, whether or not anything is found there.
    fn check_turns(&self, limit: usize) -> Result<()> {
        let mut count = 0usize;
        for region in self.shapes.iter().flat_map(|shape| self.regions(shape)) {
            let turns = (0..3).map(|axis| self.field.turns(axis, &region[axis]));
            let turns =
                turns.map(|turns| (turns.end - turns.start).try_into().unwrap_or(usize::MAX));
            count = count.saturating_add(turns.fold(1, usize::saturating_mul) - 1);
        }
        if count <= limit { Ok(()) } else { Err(Error::Limit { what: "pieces", count, limit }) }
    }

    /// The cells that a block is to be given, as up to 26 boxes around its own.
    fn regions(&self, shape: &BlockShape) -> impl Iterator<Item = Bounds> + use<> {
        let owns_cells = !shape.owned.is_empty();
        // Along one axis: the wanted cells before the owned cells, among them and after them, and whether they are outside.
        let thirds = |axis| {
            let wanted = shape.wanted.along(axis);
            let owned = if owns_cells { shape.owned.along(axis) } else { wanted.clone() };
            let [first, last] =
                [owned.start, owned.end].map(|at| at.clamp(wanted.start, wanted.end));
            let thirds = [(wanted.start..first, 1), (first..last, 0), (last..wanted.end, 1)];
            thirds.into_iter().filter(|(cells, _)| !cells.is_empty())
        };
        let outside = match (owns_cells, self.field.corners) {
            (false, _) => 0..=0,
            (true, false) => 1..=1,
            (true, true) => 1..=3,
        };
        iproduct!(thirds(2), thirds(1), thirds(0))
            .filter(move |(z, y, x)| outside.contains(&(x.1 + y.1 + z.1)))
            .map(|(z, y, x)| [x.0, y.0, z.0])
    }

    /// Visits the moves from or to a local block. Any two ranks meet the moves between them in the same order.
    pub fn try_for_each(&self, mut visit: impl FnMut(BlockMove) -> Result<()>) -> Result<()> {
        let mut found = Vec::new();
        for (block, shape) in self.shapes.iter().enumerate() {
            let owners = match &self.local_owners {
                Some(local_owners) if !self.local.contains(&block) => local_owners,
                _ => &self.all_owners,
            };
            for (wanted, shift) in
                self.regions(shape).flat_map(|region| self.field.wrap_box(region))
            {
                found.extend(owners.meeting(&wanted).map(|(cells, owner)| BlockMove {
                    blocks: [owner.block, block],
                    starts: [(owner.block, owner.shift), (block, shift)].map(|(block, shift)| {
                        let stored = &self.shapes[block].stored;
                        array::from_fn(|axis| {
                            (cells[axis].start + shift[axis] - stored.along(axis).start) as usize
                        })
                    }),
                    size: cells.map(|cells| (cells.end - cells.start) as usize),
                }));
                found.sort_unstable_by_key(|mv| (mv.blocks, mv.starts));
                found.drain(..).try_for_each(&mut visit)?;
            }
        }
        Ok(())
    }
}

/// The error is the rest of a sentence that begins with the block's name.
fn check_shape(field: &Field, shape: &BlockShape) -> Result<(), String> {
    for (verb, cells) in [("owns", &shape.owned), ("wants", &shape.wanted)] {
        for axis in (0..3).filter(|_| !cells.is_empty()) {
            let (cells, stored) = (cells.along(axis), shape.stored.along(axis));
            if cells.start < stored.start || cells.end > stored.end {
                let axis = field.axis_name(axis);
                return Err(format!(
                    "{verb} the cells {cells:?} along {axis}, but stores only {stored:?}"
                ));
            }
        }
    }
    let is_too_long = |&axis: &usize| (1..shape.owned.size[axis]).contains(&field.period[axis]);
    match (0..3).filter(|_| !shape.owned.is_empty()).find(is_too_long) {
        Some(axis) => Err(format!(
            "owns {} cells along {}, whose period is {}, and so owns some twice",
            shape.owned.size[axis],
            field.axis_name(axis),
            field.period[axis]
        )),
        None => Ok(()),
    }
}
