//! Checks a rectangle, simplifies it, cuts it into chunks, and says how each end moves its rows.

use std::ops::Range;

use crate::base::error::{Error, Result};
use crate::base::units::{add, mul};
use crate::driver::rect::Rect;

/// Where a rectangle lies in a buffer that holds a 2D or 3D array. Everything counts elements, and
/// `x` varies fastest.
///
/// ```
/// // From column 10 of row 20 on, in an image that is 1920 wide.
/// let tile = clferry::Grid::rows(1920).at([10, 20, 0]);
/// // The far x-face of a 512 × 512 × 512 volume.
/// let face = clferry::Grid::slices(512, 512 * 512).at([511, 0, 0]);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Grid {
    origin: [usize; 3],
    /// `None` is as tight as the rectangle allows.
    row_pitch: Option<usize>,
    slice_pitch: Option<usize>,
}

impl Grid {
    /// The rectangle's elements with no gaps between them.
    pub const PACKED: Self = Self { origin: [0; 3], row_pitch: None, slice_pitch: None };

    /// Rows that start `row_pitch` apart. Slices, if the rectangle has several, follow with no gap.
    pub const fn rows(row_pitch: usize) -> Self {
        Self { row_pitch: Some(row_pitch), ..Self::PACKED }
    }

    /// Rows that start `row_pitch` apart, in slices that start `slice_pitch` apart.
    pub const fn slices(row_pitch: usize, slice_pitch: usize) -> Self {
        Self { slice_pitch: Some(slice_pitch), ..Self::rows(row_pitch) }
    }

    /// The same array, with the rectangle's first element at `[x, y, z]`.
    pub const fn at(self, origin: [usize; 3]) -> Self {
        Self { origin, ..self }
    }

    /// The same grid with its x and its pitches in bytes.
    pub(crate) fn in_bytes(self, element: usize) -> Result<Self> {
        let [x, y, z] = self.origin;
        let scale = |pitch: Option<usize>| pitch.map(|pitch| mul(pitch, element)).transpose();
        Ok(Self {
            origin: [mul(x, element)?, y, z],
            row_pitch: scale(self.row_pitch)?,
            slice_pitch: scale(self.slice_pitch)?,
        })
    }

    /// The bytes of a rectangle of `size` in a buffer of `len` elements; `None` if there are none.
    pub(crate) fn locate(
        self,
        size: [usize; 3],
        element: usize,
        len: usize,
    ) -> Result<Option<Rect>> {
        if size.contains(&0) {
            return Ok(None);
        }
        let ([x, y, z], [width, height, depth]) = (self.origin, size);
        let row = self.row_pitch.unwrap_or(width);
        let slice = self.slice_pitch.map_or_else(|| mul(row, height), Ok)?;
        let one_slice = add(mul(height - 1, row)?, width)?;
        for (pitch, least, name) in [(row, width, "row"), (slice, one_slice, "slice")] {
            if pitch < least {
                return Err(Error::Invalid(format!(
                    "the {name} pitch is {pitch}, but must be at least {least} to keep {name}s apart"
                )));
            }
        }
        let start = add(add(mul(z, slice)?, mul(y, row)?)?, x)?;
        let end = add(add(start, mul(depth - 1, slice)?)?, one_slice)?;
        if end > len {
            return Err(Error::out_of_bounds(start..end, len));
        }
        let (row_pitch, slice_pitch) = (mul(row, element)?, mul(slice, element)?);
        let rect = Rect {
            offset: start * element,
            size: [width * element, height, depth],
            row_pitch,
            slice_pitch,
        };
        Ok((element > 0).then_some(rect))
    }
}

/// The same copy in as few, and as long, rows and slices as both ends allow.
pub fn simplify(mut ends: [Rect; 2]) -> [Rect; 2] {
    for _ in 0..2 {
        let [width, height, depth] = ends[0].size;
        if height == 1 || ends.iter().all(|end| end.row_pitch == width) {
            // Slices become the rows.
            ends = ends.map(|end| Rect {
                size: [width * height, depth, 1],
                row_pitch: end.slice_pitch,
                ..end
            });
        } else if ends.iter().all(|end| Some(end.slice_pitch) == end.row_pitch.checked_mul(height))
        {
            ends = ends.map(|end| Rect { size: [width, height * depth, 1], ..end });
        }
    }
    ends
}

/// The number of chunks, and a function that gives both ends of each. A chunk is whole slices if
/// one fits in `max` bytes, and otherwise whole rows if one fits.
pub fn cut(ends: [Rect; 2], max: usize) -> (usize, impl Fn(usize) -> [Rect; 2]) {
    let size = ends[0].size;
    let step = [
        max.min(size[0]),
        (max / size[0]).clamp(1, size[1]),
        (max / size[0] / size[1]).clamp(1, size[2]),
    ];
    let counts = [0, 1, 2].map(|axis| size[axis].div_ceil(step[axis]));
    (counts.iter().product(), move |index: usize| {
        let place =
            [index % counts[0], index / counts[0] % counts[1], index / counts[0] / counts[1]];
        let at = [0, 1, 2].map(|axis| place[axis] * step[axis]);
        let size = [0, 1, 2].map(|axis| step[axis].min(size[axis] - at[axis]));
        ends.map(|end| Rect {
            offset: end.offset + at[0] + at[1] * end.row_pitch + at[2] * end.slice_pitch,
            size,
            ..end
        })
    })
}

/// The at most five rectangles that hold these of `rect`'s bytes when it is packed, in order.
pub fn unpacked(rect: Rect, mut packed: Range<usize>) -> impl Iterator<Item = Rect> {
    let [width, height, _] = rect.size;
    std::iter::from_fn(move || {
        let (x, row, left) = (packed.start % width, packed.start / width, packed.len());
        let size = match left {
            0 => return None,
            _ if x > 0 || left < width => [left.min(width - x), 1, 1],
            _ if row % height > 0 || left < width * height => {
                [width, (left / width).min(height - row % height), 1]
            }
            _ => [width, height, left / (width * height)],
        };
        packed.start += size.iter().product::<usize>();
        Some(Rect { offset: rect.row(row).start + x, size, ..rect })
    })
}

/// How a device gathers or scatters rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PackMethod {
    /// The driver's rectangle command.
    Driver,
    Kernel,
    /// A command for each row, which is the last resort.
    Commands,
}

/// A driver's rectangle command spends this long on a row, however short.
const SECONDS_PER_ROW: f64 = 3e-9;
const SECONDS_PER_LAUNCH: f64 = 8e-6;
const BYTES_PER_SECOND: f64 = 50e9;

/// `pitch_multiple` is what every pitch must be a multiple of for the driver's command to be quick.
/// It is `None` if that command cannot be used.
pub fn pack_method(rect: &Rect, pitch_multiple: Option<usize>, kernel_allowed: bool) -> PackMethod {
    // The packed end's row pitch is the width.
    let pitches =
        [rect.size[0], rect.row_pitch, if rect.size[2] > 1 { rect.slice_pitch } else { 0 }];
    let aligned = pitches.iter().all(|pitch| pitch.is_multiple_of(pitch_multiple.unwrap_or(1)));
    let by_driver = rect.rows() as f64 * SECONDS_PER_ROW;
    let by_kernel = SECONDS_PER_LAUNCH + rect.bytes() as f64 / BYTES_PER_SECOND;
    match (
        pitch_multiple.is_some() && rect.for_driver().is_some(),
        kernel_allowed && rect.rows() > 2,
    ) {
        (true, true) if by_kernel < by_driver || !aligned => PackMethod::Kernel,
        (true, _) => PackMethod::Driver,
        (false, true) => PackMethod::Kernel,
        (false, false) => PackMethod::Commands,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn bytes(rect: Rect) -> impl Iterator<Item = usize> {
        rect.each_row().flatten()
    }

    proptest! {
        #[test]
        fn simplifying_and_cutting_keep_every_byte_in_its_order(
            size in [1..5usize, 1..5, 1..5],
            gaps in [[0..2usize, 0..2, 0..30], [0..2usize, 0..2, 0..30]],
            max in 1..80usize,
        ) {
            let ends = gaps.map(|[row_gap, slice_gap, offset]| {
                let row_pitch = size[0] + row_gap;
                Rect { offset, size, row_pitch, slice_pitch: row_pitch * size[1] + slice_gap }
            });
            let (count, chunk) = cut(simplify(ends), max);
            let chunks: Vec<_> = (0..count).map(chunk).collect();
            prop_assert!(chunks.iter().all(|chunk| chunk[0].bytes() <= max));
            for end in 0..2 {
                prop_assert!(chunks.iter().flat_map(|chunk| bytes(chunk[end])).eq(bytes(ends[end])));
            }
            let some = gaps[1][2]..gaps[1][2] + max / 8;
            let end = some.end.min(ends[0].bytes());
            let parts: Vec<_> = unpacked(ends[0], some.start.min(end)..end).collect();
            let expected = bytes(ends[0]).take(end).skip(some.start);
            prop_assert!(parts.len() <= 5 && parts.into_iter().flat_map(bytes).eq(expected));
        }
    }

    #[test]
    fn only_the_face_of_narrow_rows_goes_by_kernel() {
        let locate = |grid: Grid, size| grid.locate(size, 4, 1 << 27).unwrap().unwrap();
        let face = |size| {
            simplify([Grid::slices(512, 512 * 512), Grid::PACKED].map(|grid| locate(grid, size)))[0]
        };
        assert_eq!(face([1, 512, 512]).size, [4, 512 * 512, 1]);
        assert_eq!(pack_method(&face([1, 512, 512]), Some(1), true), PackMethod::Kernel);
        assert_eq!(pack_method(&face([1, 512, 512]), Some(1), false), PackMethod::Driver);
        assert_eq!(pack_method(&face([512, 1, 512]), Some(1), true), PackMethod::Driver);
        assert_eq!(face([512, 512, 1]).rows(), 1);
    }
}
