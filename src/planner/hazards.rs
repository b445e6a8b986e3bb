//! Finds the moves of one plan that use the same bytes, where at least one writes them.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use itertools::Itertools;

use crate::base::direction::Direction;
use crate::driver::rect::Rect;
use crate::planner::footprint::Footprint;

/// Contiguous bytes that one move reads or writes.
#[derive(Debug, Clone, Default)]
pub struct Use {
    pub bytes: Range<usize>,
    pub direction: Direction,
    /// The move's place in the caller's list.
    pub index: u32,
}

/// All that a plan's moves do to one allocation.
#[derive(Default)]
pub struct Uses {
    /// The reads, and the writes.
    ranges: [Vec<Use>; 2],
    rects: Vec<(Rect, Direction, u32)>,
}

/// Pairs of overlapping uses among the allocations of one space. The second of each pair is a write.
/// If any two writes overlap, there is such a pair, and likewise for a read and a write. It takes one
/// sorted pass.
pub fn conflicts(allocations: &mut [Uses]) -> impl Iterator<Item = [Use; 2]> {
    allocations.iter_mut().for_each(Uses::sort);
    let count: usize = allocations.iter().map(Uses::count).sum();
    // Walking the rows of a large rectangle takes long, so that is skipped if it can conflict with nothing.
    let may_conflict = count > 1 && allocations.iter().any(Uses::has_write);
    let allocations = &*allocations;
    let is_walked = |rect: &Rect| rect.rows() <= count || may_meet_another(rect, allocations);
    let lists: Vec<_> = allocations
        .iter()
        .filter(|_| may_conflict)
        .flat_map(|uses| uses.sorted_lists(is_walked))
        .collect();
    // The read, and the write, that reach furthest among those seen so far.
    let mut furthest = [Use::default(), Use::default()];
    lists.into_iter().kmerge_by(|a, b| a.bytes.start < b.bytes.start).filter_map(move |next| {
        let [read, write] = furthest
            .each_ref()
            .map(|seen| (next.bytes.start < seen.bytes.end).then(|| seen.clone()));
        let conflict = match next.direction {
            Direction::Write => write.or(read).map(|earlier| [earlier, next.clone()]),
            Direction::Read => write.map(|earlier| [next.clone(), earlier]),
        };
        let same_kind = &mut furthest[next.direction.index()];
        if next.bytes.end > same_kind.bytes.end {
            *same_kind = next;
        }
        conflict
    })
}

/// Whether a rectangle, which is one of the uses, may share a byte with another.
fn may_meet_another(rect: &Rect, allocations: &[Uses]) -> bool {
    let own = rect.bounds();
    let meets = |other: &Range<usize>| other.start < own.end && own.start < other.end;
    allocations.iter().any(|uses| {
        let mut others =
            uses.rects.iter().map(|(other, ..)| other).filter(|other| !ptr::eq(*other, rect));
        uses.ranges.iter().flatten().any(|used| meets(&used.bytes))
            || others.any(|other| meets(&other.bounds()) && !rect.lies_beside(other))
    })
}

impl Uses {
    pub fn add_range(&mut self, bytes: Range<usize>, direction: Direction, index: u32) {
        let list = &mut self.ranges[direction.index()];
        list.push(Use { bytes, direction, index });
    }

    pub fn add_rect(&mut self, rect: Rect, direction: Direction, index: u32) {
        self.rects.push((rect, direction, index));
    }

    fn count(&self) -> usize {
        self.ranges[0].len() + self.ranges[1].len() + self.rects.len()
    }

    fn has_write(&self) -> bool {
        !self.ranges[Direction::Write.index()].is_empty()
            || self.rects.iter().any(|(_, direction, _)| direction.is_write())
    }

    fn sort(&mut self) {
        for list in &mut self.ranges {
            list.sort_unstable_by_key(|used| used.bytes.start);
        }
    }

    fn sorted_lists(
        &self,
        is_walked: impl Fn(&Rect) -> bool,
    ) -> impl Iterator<Item = Box<dyn Iterator<Item = Use> + '_>> {
        let ranges = self.ranges.iter().map(|list| Box::new(list.iter().cloned()) as _);
        let rects = self.rects.iter().filter(move |(rect, ..)| is_walked(rect));
        ranges.chain(rects.map(|&(rect, direction, index)| {
            Box::new(rect.each_row().map(move |bytes| Use { bytes, direction, index })) as _
        }))
    }

    /// The same bytes as few footprints.
    pub fn into_footprints(mut self) -> impl Iterator<Item = (Footprint, Direction)> {
        self.sort();
        let ranges = self.ranges.into_iter().filter(|list| !list.is_empty()).map(|list| {
            let direction = list[0].direction;
            let merged: Arc<[_]> = list
                .into_iter()
                .map(|used| used.bytes)
                .coalesce(|a, b| {
                    if b.start <= a.end { Ok(a.start..a.end.max(b.end)) } else { Err((a, b)) }
                })
                .collect();
            let footprint = if merged.len() == 1 {
                Footprint::Range(merged[0].clone())
            } else {
                Footprint::Ranges(merged)
            };
            (footprint, direction)
        });
        let rects = self.rects.into_iter();
        ranges.chain(rects.map(|(rect, direction, _)| (Footprint::Rows(rect), direction)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::planner::footprint::tests::{any_direction, any_footprint, bytes_of};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn each_kind_of_conflict_is_found_exactly_and_no_byte_is_lost(
            list in prop::collection::vec((any_footprint(), any_direction()), 0..5),
        ) {
            let (mut all, mut counts) = ([Uses::default(), Uses::default()], [[0; 200]; 2]);
            for (index, (footprint, direction)) in list.iter().enumerate() {
                let uses = &mut all[index % 2];
                match footprint {
                    Footprint::Rows(rect) => uses.add_rect(*rect, *direction, 0),
                    other => other.ranges().for_each(|bytes| uses.add_range(bytes, *direction, 0)),
                }
                bytes_of(footprint).into_iter().for_each(|at| counts[direction.index()][at] += 1);
            }
            let [reads, writes] = counts;
            let found: Vec<_> = conflicts(&mut all).map(|[first, _]| first.direction.is_write()).collect();
            prop_assert_eq!(found.contains(&true), writes.iter().any(|&count| count > 1));
            if !found.contains(&true) {
                prop_assert_eq!(found.contains(&false), (0..200).any(|at| reads[at] * writes[at] > 0));
            }
            let mut covered = [[false; 200]; 2];
            for (footprint, direction) in all.into_iter().flat_map(Uses::into_footprints) {
                bytes_of(&footprint).into_iter().for_each(|at| covered[direction.index()][at] = true);
            }
            prop_assert_eq!(covered, counts.map(|all| all.map(|count| count > 0)));
        }
    }
}
