//! The exact set of bytes that some work uses in one space, which is an allocation on a device or
//! all of host memory.
//!
//! The order and the checks for overlap both compare footprints.

use std::iter;
use std::ops::Range;
use std::sync::Arc;

use crate::driver::rect::Rect;

/// Bytes are counted from the start of the space.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Footprint {
    Range(Range<usize>),
    Rows(Rect),
    /// At least one range. They are sorted, disjoint and not empty.
    Ranges(Arc<[Range<usize>]>),
}

impl Footprint {
    pub fn of(rect: Rect) -> Self {
        if rect.is_contiguous() { Self::Range(rect.bounds()) } else { Self::Rows(rect) }
    }

    /// From its first byte to its last.
    pub fn bounds(&self) -> Range<usize> {
        match self {
            Self::Range(bytes) => bytes.clone(),
            Self::Rows(rect) => rect.bounds(),
            Self::Ranges(all) => all[0].start..all[all.len() - 1].end,
        }
    }

    /// Its contiguous ranges, in ascending order.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        iter::successors(self.first_ending_after(0), |last| self.first_ending_after(last.end))
    }

    /// The first of its ranges that has a byte at or after `at`.
    pub fn first_ending_after(&self, at: usize) -> Option<Range<usize>> {
        match self {
            Self::Range(bytes) => (bytes.end > at.max(bytes.start)).then(|| bytes.clone()),
            Self::Rows(rect) => rect.first_row_ending_after(at),
            Self::Ranges(all) => all.get(all.partition_point(|bytes| bytes.end <= at)).cloned(),
        }
    }

    /// The first range of each that share a byte.
    pub fn first_overlap(&self, other: &Self) -> Option<[Range<usize>; 2]> {
        if let (Self::Rows(rect), Self::Rows(other)) = (self, other)
            && rect.lies_beside(other)
        {
            return None;
        }
        // Each side in turn skips the ranges that end before the other side's next one starts.
        let mut at = 0;
        loop {
            let range = self.first_ending_after(at)?;
            let other = other.first_ending_after(range.start)?;
            if other.start < range.end {
                return Some([range, other]);
            }
            at = other.start;
        }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.first_overlap(other).is_some()
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::direction::Direction;

    pub fn any_direction() -> impl Strategy<Value = Direction> {
        prop_oneof![2 => Just(Direction::Read), 1 => Just(Direction::Write)]
    }

    /// Every kind of footprint, within the first 200 bytes.
    pub fn any_footprint() -> impl Strategy<Value = Footprint> {
        let range = (0..100usize, 0..9usize).prop_map(|(at, len)| Footprint::Range(at..at + len));
        let rows = (0..100usize, [1..4usize, 1..4, 1..4], 4..7usize, 0..7usize).prop_map(
            |(offset, size, row_pitch, gap)| {
                Footprint::Rows(Rect {
                    offset,
                    size,
                    row_pitch,
                    slice_pitch: row_pitch * size[1] + gap,
                })
            },
        );
        let ranges = prop::collection::btree_set(0..40usize, 1..9).prop_map(|cells| {
            Footprint::Ranges(cells.iter().map(|cell| 3 * cell..3 * cell + 2).collect())
        });
        prop_oneof![range, rows.clone(), rows, ranges]
    }

    /// Its bytes, found without the code under test.
    pub fn bytes_of(footprint: &Footprint) -> Vec<usize> {
        match footprint {
            Footprint::Range(bytes) => bytes.clone().collect(),
            Footprint::Rows(rect) => rect.each_row().flatten().collect(),
            Footprint::Ranges(all) => all.iter().cloned().flatten().collect(),
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn footprints_overlap_exactly_when_they_share_a_byte(a in any_footprint(), b in any_footprint()) {
            let (own, other) = (bytes_of(&a), bytes_of(&b));
            prop_assert_eq!(a.overlaps(&b), own.iter().any(|at| other.contains(at)));
            prop_assert_eq!(a.ranges().flatten().collect::<Vec<_>>(), own);
        }
    }
}
