//! Cuts a copy between two strided arrays into few rectangles of the same size.
//!
//! Each pair of numbers is for the source and for the destination.

use itertools::Itertools;
use pyo3::prelude::*;

#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    strides: [isize; 2],
}

pub struct Layout {
    /// Where the array's lowest byte lies, counted from its first element.
    pub lowest: [isize; 2],
    /// The distance from its lowest byte to the end of its highest.
    pub spans: [usize; 2],
    /// Each rectangle's bytes in a row, rows and slices.
    pub region: [usize; 3],
    /// Its row pitches, and its slice pitches. They are 0 where it has only one row or slice.
    pub pitches: [[usize; 2]; 2],
    /// Where the first rectangle starts, counted from the lowest byte.
    first: [isize; 2],
    /// The axes that a rectangle cannot cover. There is a rectangle for each step along them.
    outer: Vec<Axis>,
}

/// How many moves a copy between arrays of these strides takes, and how many contiguous bytes their rows have.
#[pyfunction]
pub fn cut(shape: Vec<usize>, item_size: usize, strides: [Vec<isize>; 2]) -> (usize, usize) {
    if item_size == 0 || shape.contains(&0) {
        return (0, 0);
    }
    let layout = Layout::new(&shape, item_size, [&strides[0], &strides[1]]);
    (layout.count(), layout.region[0])
}

impl Layout {
    /// The array is not empty.
    pub fn new(shape: &[usize], item_size: usize, [src, dst]: [&[isize]; 2]) -> Self {
        let (mut lowest, mut spans, mut first) = ([0; 2], [item_size; 2], [0; 2]);
        let mut axes = Vec::new();
        for ((&len, &src), &dst) in shape.iter().zip(src).zip(dst).filter(|axis| *axis.0.0 > 1) {
            // An axis may be walked in either direction, so it is walked up the destination.
            let is_reversed = dst < 0;
            for (end, stride) in [src, dst].into_iter().enumerate() {
                let reach = stride * (len as isize - 1);
                lowest[end] += reach.min(0);
                spans[end] += reach.unsigned_abs();
                first[end] += if is_reversed { reach } else { 0 } - reach.min(0);
            }
            axes.push(Axis { len, strides: if is_reversed { [-src, -dst] } else { [src, dst] } });
        }
        axes.sort_by_key(|axis| axis.strides[1]);

        // An element's bytes are the innermost axis. Axes that continue each other at both ends merge.
        let merge = |inner: Axis, outer: Axis| match outer.strides
            == inner.strides.map(|stride| stride * inner.len as isize)
        {
            true => Ok(Axis { len: inner.len * outer.len, ..inner }),
            false => Err((inner, outer)),
        };
        let bytes = Axis { len: item_size, strides: [1; 2] };
        let mut outer: Vec<_> = [bytes].into_iter().chain(axes).coalesce(merge).collect();
        let width = outer.remove(0).len;

        // Rows, and then slices, must lie in rising order at both ends. The best choice leaves the fewest steps.
        let clears =
            |axis: Axis, below: [isize; 2]| (0..2).all(|end| axis.strides[end] >= below[end]);
        let with_slices = |rows: usize| {
            let Axis { len, strides } = outer[rows];
            let slice = strides.map(|stride| stride * (len as isize - 1) + width as isize);
            let slices = (0..outer.len()).filter(|&index| clears(outer[index], slice));
            [Some(rows), slices.max_by_key(|&index| outer[index].len)]
        };
        let choices = (0..outer.len())
            .filter(|&index| clears(outer[index], [width as isize; 2]))
            .map(with_slices);
        let len = |index: Option<usize>| index.map_or(1, |index| outer[index].len);
        let chosen =
            choices.max_by_key(|&[rows, slices]| len(rows) * len(slices)).unwrap_or_default();
        Self {
            lowest,
            spans,
            first,
            region: [width, len(chosen[0]), len(chosen[1])],
            pitches: chosen.map(|index| {
                index.map_or([0; 2], |index| outer[index].strides.map(isize::unsigned_abs))
            }),
            outer: (0..outer.len())
                .filter(|&index| !chosen.contains(&Some(index)))
                .map(|index| outer[index])
                .collect(),
        }
    }

    /// How many rectangles there are.
    pub fn count(&self) -> usize {
        self.outer.iter().map(|axis| axis.len).product()
    }

    /// Where each rectangle starts, counted from the lowest byte.
    pub fn offsets(&self) -> impl Iterator<Item = [usize; 2]> {
        (0..self.count()).map(|mut number| {
            let mut offsets = self.first;
            for Axis { len, strides } in &self.outer {
                offsets = [0, 1].map(|end| offsets[end] + strides[end] * (number % len) as isize);
                number /= len;
            }
            offsets.map(isize::unsigned_abs)
        })
    }
}
