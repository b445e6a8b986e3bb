//! Evenly spaced rows of bytes.

use std::ops::Range;

/// `size[2]` slices of `size[1]` rows of `size[0]` bytes. Rows are disjoint, and lie in rising order.
/// Only a rectangle that is about to be packed may have slices that [interleave](Self::has_interleaved_slices).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rect {
    pub offset: usize,
    pub size: [usize; 3],
    pub row_pitch: usize,
    pub slice_pitch: usize,
}

impl Rect {
    pub fn rows(&self) -> usize {
        self.size[1] * self.size[2]
    }

    pub fn bytes(&self) -> usize {
        self.size[0] * self.rows()
    }

    pub fn row(&self, index: usize) -> Range<usize> {
        let (slice, row) = (index / self.size[1], index % self.size[1]);
        let start = self.offset + slice * self.slice_pitch + row * self.row_pitch;
        start..start + self.size[0]
    }

    pub fn each_row(self) -> impl Iterator<Item = Range<usize>> + Send {
        (0..self.rows()).map(move |index| self.row(index))
    }

    /// From its first byte to its last. It must not be empty.
    pub fn bounds(&self) -> Range<usize> {
        self.offset..self.row(self.rows() - 1).end
    }

    pub fn is_contiguous(&self) -> bool {
        self.bounds().len() == self.bytes() && !self.has_interleaved_slices()
    }

    pub fn has_interleaved_slices(&self) -> bool {
        self.size[1] > 1 && self.size[2] > 1 && self.slice_pitch < self.row_pitch
    }

    /// The first row that has a byte at or after `at`.
    pub fn first_row_ending_after(&self, at: usize) -> Option<Range<usize>> {
        let within = at.saturating_sub(self.offset);
        let slice = (within / self.slice_pitch).min(self.size[2] - 1);
        let row = ((within - slice * self.slice_pitch) / self.row_pitch).min(self.size[1] - 1);
        let nearest = slice * self.size[1] + row;
        (nearest..self.rows().min(nearest + 2))
            .map(|index| self.row(index))
            .find(|row| row.end > at)
    }

    /// Whether both lie in one array, in columns or in rows that do not meet, as opposite faces of a
    /// grid do.
    pub fn lies_beside(&self, other: &Self) -> bool {
        [self.row_pitch, self.slice_pitch].into_iter().any(|period| {
            let bands = self.band(period).zip(other.band(period));
            bands.is_some_and(|(a, b)| a.end <= b.start || b.end <= a.start)
        })
    }

    /// A range that holds the remainder of each of its bytes by `period`, if a short one is known.
    fn band(&self, period: usize) -> Option<Range<usize>> {
        let reach = |count: usize, pitch: usize| match pitch.is_multiple_of(period) {
            true => 0,
            false => (count - 1) * pitch,
        };
        let start = self.offset % period;
        let [width, height, depth] = self.size;
        let end = start + width + reach(height, self.row_pitch) + reach(depth, self.slice_pitch);
        (end <= period).then_some(start..end)
    }

    /// A rectangle of this size with no gaps.
    pub fn packed(size: [usize; 3], offset: usize) -> Self {
        Self { offset, size, row_pitch: size[0], slice_pitch: size[0] * size[1] }
    }

    /// Whether its last row, and its last slice, end within `len` bytes with their gaps too. The
    /// specification does not ask for that, but a driver may check bounds by whole pitches.
    pub fn has_whole_pitches_in(&self, len: usize) -> bool {
        let pitch = if self.size[2] > 1 { self.slice_pitch } else { self.row_pitch };
        self.bounds().end.checked_next_multiple_of(pitch).is_some_and(|end| end <= len)
    }

    /// Its origin and pitches as OpenCL wants them, if it is one that every driver takes.
    pub fn for_driver(&self) -> Option<([usize; 3], [usize; 2])> {
        let ([width, height, depth], row) = (self.size, self.row_pitch);
        if row == 0 || row > i32::MAX as usize || self.offset % row + width > row {
            return None;
        }
        let (x, rows_before) = (self.offset % row, self.offset / row);
        if depth == 1 {
            return Some(([x, rows_before, 0], [row, 0]));
        }
        let per_slice = self.slice_pitch / row;
        let fits =
            self.slice_pitch.is_multiple_of(row) && rows_before % per_slice + height <= per_slice;
        fits.then(|| {
            ([x, rows_before % per_slice, rows_before / per_slice], [row, self.slice_pitch])
        })
    }
}
