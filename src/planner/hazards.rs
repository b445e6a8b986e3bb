//! Finds the moves of one plan that use the same bytes, where at least one writes them.

use std::ops::Range;
use std::sync::Arc;

use itertools::Itertools;

use crate::driver::rect::Rect;
use crate::planner::footprint::Footprint;

/// Contiguous bytes that one move reads or writes.
#[derive(Debug, Clone, Default)]
pub struct Use {
    pub bytes: Range<usize>,
    pub write: bool,
    /// The move's place in the caller's list.
    pub index: u32,
}

/// All that a plan's moves do to one allocation.
#[derive(Default)]
pub struct Uses {
    /// The reads, and the writes.
    ranges: [Vec<Use>; 2],
    rects: Vec<(Rect, bool, u32)>,
}

impl Uses {
    pub fn add_range(&mut self, bytes: Range<usize>, write: bool, index: u32) {
        self.ranges[usize::from(write)].push(Use { bytes, write, index });
    }

    pub fn add_rect(&mut self, rect: Rect, write: bool, index: u32) {
        self.rects.push((rect, write, index));
    }

    fn sort(&mut self) {
        self.ranges.iter_mut().for_each(|uses| uses.sort_unstable_by_key(|one| one.bytes.start));
    }

    /// Pairs of overlapping uses, the second of which is a write. If any two writes overlap, it
    /// gives such a pair, and likewise for a read and a write. It takes one sorted pass.
    pub fn conflicts(&mut self) -> impl Iterator<Item = [Use; 2]> {
        self.sort();
        let mut lists: Vec<Box<dyn Iterator<Item = Use>>> = Vec::new();
        if !self.ranges[1].is_empty()
            || self.rects.len() + self.ranges[0].len() > 1 && self.rects.iter().any(|rect| rect.1)
        {
            lists.extend(self.ranges.iter().map(|uses| Box::new(uses.iter().cloned()) as _));
            lists.extend(self.rects.iter().map(|&(rect, write, index)| {
                Box::new(rect.each_row().map(move |bytes| Use { bytes, write, index })) as _
            }));
        }
        // The read, and the write, that reach furthest among those seen so far.
        let mut furthest = [Use::default(), Use::default()];
        lists.into_iter().kmerge_by(|a, b| a.bytes.start < b.bytes.start).filter_map(move |next| {
            let [read, write] = furthest
                .each_ref()
                .map(|seen| (next.bytes.start < seen.bytes.end).then(|| seen.clone()));
            let conflict = match next.write {
                true => write.or(read).map(|earlier| [earlier, next.clone()]),
                false => write.map(|earlier| [next.clone(), earlier]),
            };
            let same_kind = &mut furthest[usize::from(next.write)];
            if next.bytes.end > same_kind.bytes.end {
                *same_kind = next;
            }
            conflict
        })
    }

    /// The same bytes as few footprints, each with whether it is written.
    pub fn into_footprints(mut self) -> impl Iterator<Item = (Footprint, bool)> {
        self.sort();
        let ranges = self.ranges.into_iter().filter(|uses| !uses.is_empty()).map(|uses| {
            let merged: Arc<[_]> = uses
                .iter()
                .map(|one| one.bytes.clone())
                .coalesce(|a, b| {
                    if b.start <= a.end { Ok(a.start..a.end.max(b.end)) } else { Err((a, b)) }
                })
                .collect();
            let footprint = if merged.len() == 1 {
                Footprint::Range(merged[0].clone())
            } else {
                Footprint::Ranges(merged)
            };
            (footprint, uses[0].write)
        });
        ranges.chain(self.rects.into_iter().map(|(rect, write, _)| (Footprint::Rows(rect), write)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::planner::footprint::tests::{any_footprint, bytes_of};

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn each_kind_of_conflict_is_found_exactly_and_no_byte_is_lost(
            list in prop::collection::vec((any_footprint(), any::<bool>()), 0..5),
        ) {
            let (mut uses, mut counts) = (Uses::default(), [[0; 200]; 2]);
            for (footprint, write) in &list {
                match footprint {
                    Footprint::Rows(rect) => uses.add_rect(*rect, *write, 0),
                    other => other.ranges().for_each(|bytes| uses.add_range(bytes, *write, 0)),
                }
                bytes_of(footprint).into_iter().for_each(|at| counts[usize::from(*write)][at] += 1);
            }
            let [reads, writes] = counts;
            let found: Vec<_> = uses.conflicts().map(|[first, _]| first.write).collect();
            prop_assert_eq!(found.contains(&true), writes.iter().any(|&count| count > 1));
            if !found.contains(&true) {
                prop_assert_eq!(found.contains(&false), (0..200).any(|at| reads[at] * writes[at] > 0));
            }
            let mut covered = [[false; 200]; 2];
            for (footprint, write) in uses.into_footprints() {
                bytes_of(&footprint).into_iter().for_each(|at| covered[usize::from(write)][at] = true);
            }
            prop_assert_eq!(covered, counts.map(|all| all.map(|count| count > 0)));
        }
    }
}
