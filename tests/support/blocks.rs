//! Random decompositions for the C API's blocks, and what each block must hold before and after a run.
#![allow(clippy::undocumented_unsafe_blocks, reason = "calls on handles that the tests own")]

use std::array;

use itertools::iproduct;

use super::app::{Raw, last_error};
use super::ends::{Ends, Kind};
use super::places::{CExchange, Place};
use super::{Random, assert_same};

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CBox(pub [i64; 3], pub [usize; 3]);

/// The stored, the owned and the wanted cells.
pub type Boxes = [CBox; 3];

#[repr(C)]
pub struct CBlock(pub Place, pub Boxes);

unsafe extern "C" {
    fn clferry_exchange_add_blocks(
        exchange: Raw,
        blocks: *const CBlock,
        count: usize,
        cell_size: usize,
        period: Option<&[usize; 3]>,
        corners: u32,
    ) -> i32;
}

impl CExchange {
    pub fn add_blocks(&self, blocks: &[CBlock], cells: &Cells) -> i32 {
        let period = Some(&cells.period).filter(|&&period| period != [0; 3]);
        let (start, count, corners) = (blocks.as_ptr(), blocks.len(), cells.corners.into());
        unsafe { clferry_exchange_add_blocks(self.0, start, count, cells.size, period, corners) }
    }
}

impl CBox {
    /// Along one axis alone.
    pub fn row(origin: i64, len: usize) -> Self {
        Self([origin, 0, 0], [len, 1, 1])
    }

    fn axes_outside(&self, cell: [i64; 3]) -> usize {
        (0..3)
            .filter(|&axis| !(0..self.1[axis] as i64).contains(&(cell[axis] - self.0[axis])))
            .count()
    }

    /// With up to `most` cells more on each side.
    fn grown(self, most: usize, random: &mut Random) -> Self {
        let [before, after] = [(); 2].map(|()| [(); 3].map(|()| random.below(most + 1)));
        Self(
            array::from_fn(|axis| self.0[axis] - before[axis] as i64),
            array::from_fn(|axis| before[axis] + self.1[axis] + after[axis]),
        )
    }
}

/// What all blocks have in common.
#[derive(Clone, Copy, Debug)]
pub struct Cells {
    pub size: usize,
    pub period: [usize; 3],
    pub corners: bool,
}

#[derive(Debug)]
pub struct Decomposition {
    pub cells: Cells,
    pub blocks: Vec<Boxes>,
    grid: CBox,
}

impl Decomposition {
    /// A grid that is cut unevenly along each axis. Its halos differ by side and may be wider than a block, its
    /// arrays are padded, and one more block only wants cells.
    pub fn random(seed: u64) -> Self {
        let random = &mut Random(seed);
        let grid = CBox([0; 3], [40, 9, 5].map(|most| 2 + random.below(most)));
        let [xs, ys, zs] = grid.1.map(|len| match random.below(len) {
            0 => vec![(0, len)],
            cut => vec![(0, cut), (cut as i64, len - cut)],
        });
        let mut blocks = Vec::new();
        for (x, y, z) in iproduct!(xs, ys, zs) {
            let owned = CBox([x.0, y.0, z.0], [x.1, y.1, z.1]);
            let wanted = owned.grown(3, random);
            blocks.push([wanted.grown(2, random), owned, wanted]);
        }
        let wanted = grid.grown(1, random);
        blocks.push([wanted.grown(1, random), CBox::default(), wanted]);
        let cells = Cells {
            size: [1, 4, 6, 8, 48][random.below(5)],
            period: grid.1.map(|len| len * random.below(2)),
            corners: random.below(2) == 1,
        };
        Self { cells, blocks, grid }
    }

    /// A block's bytes before a run, or after it.
    fn bytes(&self, [stored, owned, wanted]: Boxes, has_run: bool) -> Vec<u8> {
        let along = |axis: usize| (stored.0[axis]..).take(stored.1[axis]);
        let cells = iproduct!(along(2), along(1), along(0)).map(|(z, y, x)| [x, y, z]);
        let bytes_of = |cell: [i64; 3]| {
            let home: [i64; 3] = array::from_fn(|axis| {
                cell[axis].checked_rem_euclid(self.cells.period[axis] as i64).unwrap_or(cell[axis])
            });
            let is_wanted = wanted.axes_outside(cell) == 0
                && self.grid.axes_outside(home) == 0
                && (self.cells.corners || owned.1[0] == 0 || owned.axes_outside(cell) == 1);
            let has_value = owned.axes_outside(cell) == 0 || has_run && is_wanted;
            let mut value = Random((home[0] + (home[1] << 20) + (home[2] << 40)) as u64);
            (0..self.cells.size).map(move |_| if has_value { value.word() as u8 | 1 } else { 0 })
        };
        cells.flat_map(bytes_of).collect()
    }

    /// Makes the blocks that `kind_of` gives memory for, has `add` add them, and compares every byte after a run.
    pub fn check(
        &self,
        ends: &Ends,
        exchange: CExchange,
        kind_of: impl Fn(usize) -> Option<Kind>,
        add: impl FnOnce(&CExchange, &[CBlock], &Cells) -> i32,
    ) {
        let own = self.blocks.iter().enumerate().filter_map(|(number, &boxes)| {
            Some((ends.holding(kind_of(number)?, &self.bytes(boxes, false)), boxes))
        });
        let own: Vec<_> = own.collect();
        let blocks: Vec<_> = own.iter().map(|(end, boxes)| CBlock(end.at(0), *boxes)).collect();
        assert_eq!(add(&exchange, &blocks, &self.cells), 0, "{}: {self:?}", last_error());
        for _ in 0..2 {
            assert_eq!((exchange.start(), exchange.join()), (0, 0), "{}: {self:?}", last_error());
            own.iter().for_each(|(end, boxes)| assert_same(&end.read(), &self.bytes(*boxes, true)));
        }
        drop(exchange);
    }
}
