//! Which job must wait for which. Two jobs conflict if they use the same bytes and one writes them.
//!
//! Each allocation has a tracker. It cuts the allocation into segments, and knows the last writer of
//! each and the readers since. A job that would wait for very many others waits for one *join* node
//! that stands for them all, which keeps the number of edges near the number of jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use crate::planner::footprint::Footprint;

/// IDs only rise, so an old one is never taken for a new one.
pub type JobId = u64;

/// Some bytes of the allocation with this ID, and whether they are written.
#[derive(Debug, Clone)]
pub struct Usage {
    pub allocation: u64,
    pub bytes: Footprint,
    pub write: bool,
}

/// A segment's readers are joined past this many.
const MAX_READERS: usize = 8;

/// The segments under one read are merged past this many. Later reads of a part of that range then
/// wait for the writers of all of it.
const MAX_SEGMENTS: usize = 64;

/// Footprints with gaps are compared one by one. So past this many in a job, or this many pending
/// usages of an allocation, they count from their first byte to their last.
const MAX_SPARSE: usize = 256;

#[derive(Default)]
pub struct Order {
    /// The only unfinished job, if there is just one. It enters the trackers when a second comes,
    /// which spares a program that waits for each copy all of that work.
    only_job: Option<OnlyJob>,
    trackers: FxHashMap<u64, Tracker>,
    graph: Graph,
}

struct OnlyJob {
    usages: SmallVec<[Usage; 2]>,
    exact: bool,
}

#[derive(Default)]
struct Graph {
    nodes: FxHashMap<JobId, Node>,
    last: JobId,
    /// The unfinished jobs that were added as exact.
    exact: BTreeSet<JobId>,
}

#[derive(Default)]
struct Node {
    blockers: usize,
    followers: SmallVec<[JobId; 2]>,
    allocations: SmallVec<[u64; 2]>,
    is_join: bool,
    /// The latest exact job that this is, or waits for by any path. It is 0 if there is none.
    last_exact: JobId,
    awaited_as_writer: bool,
}

#[derive(Default)]
struct Tracker {
    /// The contiguous usages. The segments are disjoint, and keyed by their first byte.
    segments: BTreeMap<usize, Segment>,
    /// The usages that have gaps, such as the faces of a grid.
    sparse: Vec<(Usage, JobId)>,
    users: usize,
    /// How many segments were left when those of finished jobs were last removed.
    swept: usize,
}

#[derive(Clone, Default)]
struct Segment {
    end: usize,
    writer: Option<JobId>,
    readers: SmallVec<[JobId; 2]>,
}

impl Segment {
    fn users(&self) -> impl Iterator<Item = JobId> {
        self.writer.into_iter().chain(self.readers.iter().copied())
    }
}

impl Order {
    /// Adds a job behind all that it conflicts with, and says whether it may start now.
    ///
    /// `exact` is for a caller's closure, which may itself wait for a later job on other bytes. No
    /// merging of segments will make such a job wait for the closure, since that would deadlock.
    pub fn add(&mut self, usages: impl Iterator<Item = Usage>, exact: bool) -> (JobId, bool) {
        let usages = usages.filter(|usage| !usage.bytes.bounds().is_empty()).collect();
        if let Some(only) = self.only_job.take() {
            // It gets the ID that it was promised.
            self.graph.last -= 1;
            self.enter(only.usages, only.exact);
        } else if self.graph.nodes.is_empty() {
            self.only_job = Some(OnlyJob { usages, exact });
            self.graph.last += 1;
            return (self.graph.last, true);
        }
        self.enter(usages, exact)
    }

    fn enter(&mut self, mut usages: SmallVec<[Usage; 2]>, exact: bool) -> (JobId, bool) {
        // All blockers are found before anything is recorded, so that no join waits for the very
        // job that waits for it.
        let (mut blockers, count) = (Vec::new(), usages.len());
        for usage in &mut usages {
            let tracker = self.trackers.entry(usage.allocation).or_default();
            if count.max(tracker.users) > MAX_SPARSE {
                usage.bytes = Footprint::Range(usage.bytes.bounds());
            }
            tracker.find_blockers(usage, &mut self.graph, &mut blockers);
        }
        let allocations = usages.iter().map(|usage| usage.allocation).collect();
        let (id, blocked) =
            self.graph.insert(Node { allocations, ..Node::default() }, blockers, exact);
        for usage in usages {
            self.trackers.entry(usage.allocation).or_default().record(usage, id, &self.graph);
        }
        (id, !blocked)
    }

    /// Removes a job that was free to start, and returns the jobs that are free because of it.
    pub fn finish(&mut self, id: JobId) -> SmallVec<[JobId; 2]> {
        let mut freed = SmallVec::new();
        if id == self.graph.last && self.only_job.take().is_some() {
            return freed;
        }
        let mut finished: SmallVec<[JobId; 2]> = smallvec![id];
        self.graph.exact.remove(&id);
        while let Some(node) = finished.pop().and_then(|done| self.graph.nodes.remove(&done)) {
            for follower in node.followers {
                let Some(waiting) = self.graph.nodes.get_mut(&follower) else { continue };
                waiting.blockers -= 1;
                if waiting.blockers == 0 {
                    if waiting.is_join { &mut finished } else { &mut freed }.push(follower);
                }
            }
            for allocation in node.allocations {
                let Some(tracker) = self.trackers.get_mut(&allocation) else { continue };
                tracker.users -= 1;
                if tracker.users == 0 {
                    self.trackers.remove(&allocation);
                }
            }
        }
        freed
    }

    /// Whether a later job waits for bytes that this job is to write.
    pub fn is_awaited_as_writer(&self, id: JobId) -> bool {
        self.graph.nodes.get(&id).is_some_and(|node| node.awaited_as_writer)
    }

    /// Whether any unfinished job uses this allocation.
    pub fn is_in_use(&self, allocation: u64) -> bool {
        match &self.only_job {
            Some(only) => only.usages.iter().any(|usage| usage.allocation == allocation),
            None => self.trackers.contains_key(&allocation),
        }
    }
}

impl Graph {
    fn is_live(&self, id: JobId) -> bool {
        self.nodes.contains_key(&id)
    }

    /// Whether the job may be an unfinished exact job, or may wait for one.
    fn is_exact(&self, id: JobId) -> bool {
        let behind = |&first| self.nodes.get(&id).is_some_and(|node| node.last_exact >= first);
        self.exact.first().is_some_and(behind)
    }

    fn note_awaited_writer(&mut self, writer: Option<JobId>) {
        if let Some(node) = writer.and_then(|writer| self.nodes.get_mut(&writer)) {
            node.awaited_as_writer = true;
        }
    }

    /// Gives the node's ID, and whether any of the blockers is unfinished.
    fn insert(&mut self, mut node: Node, blockers: Vec<JobId>, exact: bool) -> (JobId, bool) {
        self.last += 1;
        for blocker in blockers {
            if let Some(earlier) = self.nodes.get_mut(&blocker)
                && earlier.followers.last() != Some(&self.last)
            {
                earlier.followers.push(self.last);
                node.blockers += 1;
                node.last_exact = node.last_exact.max(earlier.last_exact);
            }
        }
        if exact {
            node.last_exact = self.last;
            self.exact.insert(self.last);
        }
        let blocked = node.blockers > 0;
        self.nodes.insert(self.last, node);
        (self.last, blocked)
    }

    /// A node that finishes when all of these have, or `None` if they have already.
    fn join(&mut self, ids: impl Iterator<Item = JobId>) -> Option<JobId> {
        let live: Vec<_> = ids.filter(|&id| self.is_live(id)).collect();
        match live[..] {
            [] | [_] => live.first().copied(),
            _ => Some(self.insert(Node { is_join: true, ..Node::default() }, live, false).0),
        }
    }
}

impl Tracker {
    /// Cuts segments so that none crosses an end of `bytes`.
    fn align(&mut self, bytes: &Range<usize>) {
        for at in [bytes.start, bytes.end] {
            if let Some((_, segment)) = self.segments.range_mut(..at).next_back()
                && segment.end > at
            {
                let rest = segment.clone();
                segment.end = at;
                self.segments.insert(at, rest);
            }
        }
    }

    fn take(&mut self, bytes: &Range<usize>) -> Vec<(usize, Segment)> {
        self.segments.extract_if(bytes.clone(), |_, _| true).collect()
    }

    fn find_blockers(&mut self, usage: &Usage, graph: &mut Graph, blockers: &mut Vec<JobId>) {
        self.sparse.retain(|&(_, id)| graph.is_live(id));
        for (other, id) in &self.sparse {
            if (usage.write || other.write) && other.bytes.overlaps(&usage.bytes) {
                graph.note_awaited_writer(other.write.then_some(*id));
                blockers.push(*id);
            }
        }

        let bounds = usage.bytes.bounds();
        self.align(&bounds);
        let is_used = |start: usize, segment: &Segment| {
            usage.bytes.overlaps(&Footprint::Range(start..segment.end))
        };
        let (mut count, mut exact) = (0, false);
        let finished = |&start: &usize, segment: &mut Segment| {
            graph.note_awaited_writer(segment.writer.filter(|_| is_used(start, segment)));
            let live = segment.users().any(|user| graph.is_live(user));
            count += usize::from(live);
            exact |= segment.users().any(|user| graph.is_exact(user));
            !live
        };
        self.segments.extract_if(bounds.clone(), finished).for_each(drop);
        if !usage.write && count > MAX_SEGMENTS && !exact {
            let old = self.take(&bounds);
            let writer = graph.join(old.iter().filter_map(|(_, segment)| segment.writer));
            let readers = graph
                .join(old.iter().flat_map(|(_, segment)| segment.readers.iter().copied()))
                .into_iter()
                .collect();
            self.segments.insert(bounds.start, Segment { end: bounds.end, writer, readers });
        }
        for (_, segment) in
            self.segments.range_mut(bounds).filter(|(start, segment)| is_used(**start, segment))
        {
            if segment.readers.len() >= MAX_READERS {
                segment.readers = graph.join(segment.readers.iter().copied()).into_iter().collect();
            }
            blockers.extend(segment.writer);
            blockers.extend(segment.readers.iter().filter(|_| usage.write));
        }
    }

    fn record(&mut self, usage: Usage, id: JobId, graph: &Graph) {
        self.users += 1;
        let Footprint::Range(bytes) = &usage.bytes else { return self.sparse.push((usage, id)) };
        self.align(bytes);
        let old = self.take(bytes);
        if usage.write {
            self.segments.insert(
                bytes.start,
                Segment { end: bytes.end, writer: Some(id), ..Segment::default() },
            );
        } else {
            let mut at = bytes.start;
            let read = |(start, mut segment): (usize, Segment)| {
                segment.readers.push(id);
                (start, segment)
            };
            let gap = |start, end| read((start, Segment { end, ..Segment::default() }));
            for (start, segment) in old {
                self.segments.extend((at < start).then(|| gap(at, start)));
                at = segment.end;
                self.segments.extend([read((start, segment))]);
            }
            self.segments.extend((at < bytes.end).then(|| gap(at, bytes.end)));
        }
        if self.segments.len() > 2 * self.swept + MAX_SEGMENTS {
            self.segments.retain(|_, segment| segment.users().any(|user| graph.is_live(user)));
            self.swept = self.segments.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::planner::footprint::tests::any_footprint;

    fn usage(allocation: u64, bytes: Range<usize>, write: bool) -> Usage {
        Usage { allocation, bytes: Footprint::Range(bytes), write }
    }

    fn conflict(a: &[Usage], b: &[Usage]) -> bool {
        a.iter().any(|a| {
            b.iter().any(|b| {
                a.allocation == b.allocation && (a.write || b.write) && a.bytes.overlaps(&b.bytes)
            })
        })
    }

    /// Adds and finishes work as told, and holds the order to the pairwise rule at every step.
    fn replay(steps: Vec<(Vec<Usage>, Option<usize>)>, exact: bool) {
        let mut order = Order::default();
        let mut live: Vec<(JobId, Vec<Usage>, bool)> = Vec::new();
        let drain = (0..steps.len()).map(|_| (Vec::new(), Some(0)));
        for (usages, finish) in steps.iter().cloned().chain(drain) {
            if !usages.is_empty() {
                let (id, free) = order.add(usages.iter().cloned(), false);
                live.push((id, usages, free));
            }
            let free: Vec<_> = (0..live.len()).filter(|&i| live[i].2).collect();
            if let Some(pick) = finish.filter(|_| !free.is_empty()) {
                let freed = order.finish(live.remove(free[pick % free.len()]).0);
                live.iter_mut().for_each(|work| work.2 |= freed.contains(&work.0));
            }
            for (i, (_, usages, free)) in live.iter().enumerate().filter(|(_, w)| exact || w.2) {
                let blocked = live[..i].iter().any(|earlier| conflict(&earlier.1, usages));
                assert_eq!(*free, !blocked);
            }
            for allocation in 0..2 {
                let mut usages = live.iter().flat_map(|work| &work.1);
                let used = usages.any(|usage| {
                    usage.allocation == allocation && !usage.bytes.bounds().is_empty()
                });
                assert_eq!(order.is_in_use(allocation), used);
            }
        }
        assert!(live.is_empty() && order.trackers.is_empty() && order.graph.nodes.is_empty());
        assert!(order.only_job.is_none() && order.graph.exact.is_empty());
    }

    fn steps(
        space: usize,
        count: usize,
    ) -> impl Strategy<Value = Vec<(Vec<Usage>, Option<usize>)>> {
        let len = prop_oneof![20 => 0..4usize, 1 => 0..space];
        let one = (0..2u64, 0..space, len, prop::bool::weighted(0.3)).prop_map(
            move |(allocation, at, len, write)| usage(allocation, at..space.min(at + len), write),
        );
        let step = (prop::collection::vec(one, 1..4), prop::option::weighted(0.3, 0..100usize));
        prop::collection::vec(step, 0..count)
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn work_is_free_exactly_when_nothing_earlier_conflicts(steps in steps(12, 80)) {
            replay(steps, true);
        }

        #[test]
        fn footprints_with_gaps_wait_only_for_work_on_their_own_bytes(
            steps in prop::collection::vec((any_footprint(), any::<bool>(), prop::option::weighted(0.3, 0..9usize)), 0..25),
        ) {
            let step = |(bytes, write, finish)| (vec![Usage { allocation: 0, bytes, write }], finish);
            replay(steps.into_iter().map(step).collect(), true);
        }

        #[test]
        fn merged_segments_never_free_work_early_or_strand_it(steps in steps(600, 300)) {
            replay(steps, false);
        }
    }

    #[test]
    fn many_readers_and_many_writers_make_few_edges() {
        const N: usize = 5000;
        let mut order = Order::default();
        let whole_reads = (0..N).map(|_| usage(1, 0..N, false));
        let small_writes = (0..N).map(|i| usage(1, i..i + 1, true));
        for usage in whole_reads.clone().chain(small_writes).chain(whole_reads) {
            order.add([usage].into_iter(), false);
        }
        let edges: usize = order.graph.nodes.values().map(|node| node.followers.len()).sum();
        assert!(edges < 16 * N, "{edges}");
    }

    #[test]
    fn a_merge_never_spreads_exact_work_over_other_bytes() {
        let mut order = Order::default();
        order.add([usage(1, 0..1, false)].into_iter(), true);
        let writes = (1..200).map(|i| usage(1, i..i + 1, true));
        let later = writes.chain([usage(1, 0..999, false)]);
        let ids: Vec<_> = later.map(|usage| order.add([usage].into_iter(), false).0).collect();
        ids.into_iter().for_each(|id| drop(order.finish(id)));
        assert!(order.add([usage(1, 900..999, true)].into_iter(), false).1);
    }

    /// Exact work, then a chain of `links` that ends in byte 0 of allocation 0, then writes to many other
    /// bytes of that allocation. It gives the exact work's ID and the writes'.
    fn behind_exact_work(order: &mut Order, links: u64) -> (JobId, Vec<JobId>) {
        let exact = order.add([usage(links, 0..1, true)].into_iter(), true).0;
        for allocation in (0..links).rev() {
            order.add(
                [usage(allocation + 1, 0..1, false), usage(allocation, 0..1, true)].into_iter(),
                false,
            );
        }
        let write = |i| order.add([usage(0, i..i + 1, true)].into_iter(), false).0;
        (exact, (1..200).map(write).collect())
    }

    #[test]
    fn a_merge_never_spreads_an_exact_writer_or_what_waits_for_it() {
        for links in 0..3 {
            let mut order = Order::default();
            let (_, writes) = behind_exact_work(&mut order, links);
            order.add([usage(0, 0..999, false)].into_iter(), false);
            writes.into_iter().for_each(|id| drop(order.finish(id)));
            assert!(order.add([usage(0, 50..51, false)].into_iter(), false).1, "{links}");
        }
    }

    #[test]
    fn merging_resumes_once_the_exact_work_has_finished() {
        let mut order = Order::default();
        let (exact, _) = behind_exact_work(&mut order, 2);
        order.finish(exact);
        order.add([usage(0, 0..999, false)].into_iter(), false);
        assert_eq!(order.trackers[&0].segments.len(), 1);
    }

    #[test]
    fn readers_of_one_source_do_not_count_as_awaiting_each_others_writes() {
        let mut order = Order::default();
        let copy = |to| [usage(1, 0..4, false), usage(to, 0..4, true)].into_iter();
        let ids: Vec<_> = (2..40).map(|to| order.add(copy(to), false).0).collect();
        order.add([usage(3, 0..1, false)].into_iter(), false);
        assert!(!order.is_awaited_as_writer(ids[0]) && order.is_awaited_as_writer(ids[1]));
    }

    #[test]
    fn a_tracker_that_is_never_idle_stays_small() {
        let mut order = Order::default();
        order.add([usage(1, 0..1, false)].into_iter(), false);
        for i in 1..10_000 {
            let (id, _) = order.add([usage(1, i..i + 1, true)].into_iter(), false);
            order.finish(id);
        }
        assert!(order.trackers[&1].segments.len() < 2 * MAX_SEGMENTS);
    }
}
