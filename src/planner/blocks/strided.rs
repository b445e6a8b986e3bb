//! Cuts a box of strided elements into few rectangles, which hold the elements in a given order.

use std::array;

use smallvec::SmallVec;

use crate::driver::rect::Rect;

/// How many elements lie along an axis, and how many bytes apart at each of `N` ends.
#[derive(Clone, Copy)]
pub struct Axis<const N: usize> {
    pub len: usize,
    pub strides: [usize; N],
}

/// Equal rectangles, one for each step along the axes that a rectangle cannot cover.
pub struct Rects<const N: usize> {
    first: [Rect; N],
    outer: SmallVec<[Axis<N>; 4]>,
}

impl<const N: usize> Rects<N> {
    /// The first of the `axes` varies fastest. The box is not empty, and lies within each end's memory.
    pub fn new(offsets: [usize; N], item_size: usize, axes: impl Iterator<Item = Axis<N>>) -> Self {
        let mut axes = axes.filter(|axis| axis.len > 1).peekable();
        let mut width = item_size;
        while let Some(axis) = axes.next_if(|axis| axis.strides == [width; N]) {
            width *= axis.len;
        }
        // Rows, and then slices, must lie in rising order at each end.
        let mut spans = [width; N];
        let [rows, slices] = [(); 2].map(|()| {
            let rises = |axis: &Axis<N>| (0..N).all(|end| axis.strides[end] >= spans[end]);
            let mut axis = axes.next_if(rises).unwrap_or(Axis { len: 1, strides: spans });
            while let Some(next) =
                axes.next_if(|next| next.strides == axis.strides.map(|stride| stride * axis.len))
            {
                axis.len *= next.len;
            }
            spans = array::from_fn(|end| spans[end] + (axis.len - 1) * axis.strides[end]);
            axis
        });
        let first = array::from_fn(|end| Rect {
            offset: offsets[end],
            size: [width, rows.len, slices.len],
            row_pitch: rows.strides[end],
            slice_pitch: slices.strides[end],
        });
        Self { first, outer: axes.collect() }
    }

    pub fn count(&self) -> usize {
        self.outer.iter().map(|axis| axis.len).product()
    }

    pub fn each(&self) -> impl Iterator<Item = [Rect; N]> {
        (0..self.count()).map(|mut number| {
            let mut rects = self.first;
            for Axis { len, strides } in &self.outer {
                (0..N).for_each(|end| rects[end].offset += number % len * strides[end]);
                number /= len;
            }
            rects
        })
    }
}
