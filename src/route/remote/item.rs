//! The bytes of one buffer that go to a rank or come from it, and the order in which they travel.

use std::ops::Range;

use crate::driver::rect::Rect;
use crate::planner::rect::{simplify, unpacked};

/// The order in which a rectangle's rows travel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Walk {
    /// As they lie in memory.
    Straight,
    /// The first row of every slice, then the second, and so on. That is C's order for an array in Fortran's.
    Transposed,
}

/// It is compact, since an exchange may have millions.
#[derive(Clone)]
pub struct Item {
    /// The index in a list of buffers.
    pub buffer: u32,
    pub tag: i32,
    pub offset: usize,
    pub len: usize,
    /// Set unless the bytes travel as they lie, with no gaps.
    rows: Option<Box<(Rect, Walk)>>,
}

impl Item {
    pub fn new(buffer: u32, tag: i32, rect: Rect, walk: Walk) -> Self {
        let rows = if walk == Walk::Transposed && rect.size[1] > 1 && rect.size[2] > 1 {
            Some((rect, walk))
        } else {
            let [rect, _] = simplify([rect; 2]);
            (!rect.is_contiguous()).then_some((rect, Walk::Straight))
        };
        Self { buffer, tag, offset: rect.offset, len: rect.bytes(), rows: rows.map(Box::new) }
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows.is_none()
    }

    pub fn rect(&self) -> Rect {
        self.rows
            .as_ref()
            .map_or_else(|| Rect::packed([self.len, 1, 1], self.offset), |rows| rows.0)
    }

    pub fn walk(&self) -> Walk {
        self.rows.as_ref().map_or(Walk::Straight, |rows| rows.1)
    }

    /// The rectangles that hold a range of its packed bytes, in order. Those of a transposed walk have their
    /// pitches swapped, so their slices may lie between each other's rows.
    pub fn unpacked(&self, packed: Range<usize>) -> impl Iterator<Item = Rect> {
        let rect @ Rect { offset, size: [width, height, depth], row_pitch, slice_pitch } =
            self.rect();
        let swapped = Rect {
            offset,
            size: [width, depth, height],
            row_pitch: slice_pitch,
            slice_pitch: row_pitch,
        };
        unpacked(if self.walk() == Walk::Transposed { swapped } else { rect }, packed)
    }
}
