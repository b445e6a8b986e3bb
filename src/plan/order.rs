//! Which work must wait for which: two pieces conflict if they touch the same bytes and one writes.
//!
//! Each buffer has a ledger of segments, with the last writer of each and the readers since. Work
//! that would wait for very many others waits for one *join* that stands for them all, which keeps
//! the number of edges near the number of pieces of work.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

/// Names a piece of work. Tickets only rise, so an old one is never taken for a new one.
pub type Ticket = u64;

/// Some bytes of the buffer that `root` names, and whether they are written.
#[derive(Debug, Clone)]
pub struct Touch {
    pub root: u64,
    pub bytes: Range<usize>,
    pub write: bool,
}

/// A segment's readers are joined past this many.
const MOST_READERS: usize = 8;

/// The segments under one read are merged past this many. Later reads of a part of that range
/// then wait for the writers of all of it.
const MOST_SEGMENTS: usize = 64;

#[derive(Default)]
pub struct Order {
    /// The only unfinished work. It goes into the ledgers when other work comes, if any does.
    lone: Option<Lone>,
    ledgers: FxHashMap<u64, Ledger>,
    graph: Graph,
}

struct Lone {
    touches: SmallVec<[Touch; 2]>,
    exact: bool,
}

#[derive(Default)]
struct Graph {
    nodes: FxHashMap<Ticket, Node>,
    last: Ticket,
    /// The unfinished work that was added as exact.
    exact: BTreeSet<Ticket>,
}

#[derive(Default)]
struct Node {
    blockers: usize,
    followers: SmallVec<[Ticket; 2]>,
    roots: SmallVec<[u64; 2]>,
    is_join: bool,
    /// The latest exact work that this is, or waits for by any path; or else 0.
    last_exact: Ticket,
    awaited_as_writer: bool,
}

#[derive(Default)]
struct Ledger {
    /// The only touch so far. Most buffers never get a second, and so need no segments.
    sole: Option<(Touch, Ticket)>,
    /// Disjoint, by their first byte.
    segments: BTreeMap<usize, Segment>,
    users: usize,
    /// How many segments were left when finished work was last swept out.
    swept: usize,
}

#[derive(Clone, Default)]
struct Segment {
    end: usize,
    writer: Option<Ticket>,
    readers: SmallVec<[Ticket; 2]>,
}

impl Segment {
    fn users(&self) -> impl Iterator<Item = Ticket> {
        self.writer.into_iter().chain(self.readers.iter().copied())
    }
}

impl Order {
    /// Adds work behind all that it conflicts with, and says whether it may start now. `exact`
    /// is for work that may itself be waiting for later work which does not conflict with it.
    pub fn add(
        &mut self,
        touches: impl Iterator<Item = Touch> + Clone,
        exact: bool,
    ) -> (Ticket, bool) {
        let touches = touches.filter(|touch| !touch.bytes.is_empty());
        if let Some(Lone { touches, exact }) = self.lone.take() {
            // It gets the ticket that it was promised.
            self.graph.last -= 1;
            self.enter(touches.iter().cloned(), exact);
        } else if self.graph.nodes.is_empty() {
            self.lone = Some(Lone { touches: touches.collect(), exact });
            self.graph.last += 1;
            return (self.graph.last, true);
        }
        self.enter(touches, exact)
    }

    fn enter(
        &mut self,
        touches: impl Iterator<Item = Touch> + Clone,
        exact: bool,
    ) -> (Ticket, bool) {
        // All blockers are found before anything is recorded, so that no join waits for the
        // very work that waits for it.
        let mut blockers = Vec::new();
        for touch in touches.clone() {
            if let Some(ledger) = self.ledgers.get_mut(&touch.root) {
                ledger.spread(&self.graph);
                ledger.find_blockers(&touch, &mut self.graph, &mut blockers);
            }
        }
        let roots = touches.clone().map(|touch| touch.root).collect();
        let (ticket, blocked) =
            self.graph.insert(Node { roots, ..Node::default() }, blockers, exact);
        for touch in touches {
            let ledger = self.ledgers.entry(touch.root).or_default();
            ledger.users += 1;
            if ledger.users == 1 {
                ledger.sole = Some((touch, ticket));
            } else {
                ledger.spread(&self.graph);
                ledger.record(&touch, ticket, &self.graph);
            }
        }
        (ticket, !blocked)
    }

    /// Removes work that was free to start, and returns the work that is free because of it.
    pub fn finish(&mut self, ticket: Ticket) -> SmallVec<[Ticket; 2]> {
        let mut freed = SmallVec::new();
        if ticket == self.graph.last && self.lone.take().is_some() {
            return freed;
        }
        let mut finished: SmallVec<[Ticket; 2]> = [ticket].into_iter().collect();
        self.graph.exact.remove(&ticket);
        while let Some(node) = finished.pop().and_then(|done| self.graph.nodes.remove(&done)) {
            for follower in node.followers {
                let Some(waiting) = self.graph.nodes.get_mut(&follower) else { continue };
                waiting.blockers -= 1;
                if waiting.blockers == 0 {
                    if waiting.is_join { &mut finished } else { &mut freed }.push(follower);
                }
            }
            for root in node.roots {
                let Some(ledger) = self.ledgers.get_mut(&root) else { continue };
                ledger.users -= 1;
                if ledger.users == 0 {
                    self.ledgers.remove(&root);
                }
            }
        }
        freed
    }

    /// Whether later work waits for bytes that this work is to write.
    pub fn is_awaited_as_writer(&self, ticket: Ticket) -> bool {
        self.graph.nodes.get(&ticket).is_some_and(|node| node.awaited_as_writer)
    }

    /// Whether any unfinished work touches this buffer.
    pub fn is_in_use(&self, root: u64) -> bool {
        match &self.lone {
            Some(lone) => lone.touches.iter().any(|touch| touch.root == root),
            None => self.ledgers.contains_key(&root),
        }
    }
}

impl Graph {
    fn is_live(&self, ticket: Ticket) -> bool {
        self.nodes.contains_key(&ticket)
    }

    /// Whether it may be, or wait for, unfinished exact work. No merge may then spread it.
    fn is_exact(&self, ticket: Ticket) -> bool {
        let behind = |&first| self.nodes.get(&ticket).is_some_and(|node| node.last_exact >= first);
        self.exact.first().is_some_and(behind)
    }

    /// Also says whether any of the blockers is unfinished.
    fn insert(&mut self, mut node: Node, blockers: Vec<Ticket>, exact: bool) -> (Ticket, bool) {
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

    /// A ticket that finishes when all of these have; `None` if they have already.
    fn join(&mut self, tickets: impl Iterator<Item = Ticket>) -> Option<Ticket> {
        let live: Vec<_> = tickets.filter(|&ticket| self.is_live(ticket)).collect();
        match live[..] {
            [] | [_] => live.first().copied(),
            _ => Some(self.insert(Node { is_join: true, ..Node::default() }, live, false).0),
        }
    }
}

impl Ledger {
    fn spread(&mut self, graph: &Graph) {
        if let Some((touch, ticket)) = self.sole.take() {
            self.record(&touch, ticket, graph);
        }
    }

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

    fn find_blockers(&mut self, touch: &Touch, graph: &mut Graph, blockers: &mut Vec<Ticket>) {
        let bytes = &touch.bytes;
        self.align(bytes);
        let (mut count, mut exact) = (0, false);
        let finished = |_: &usize, segment: &mut Segment| {
            if let Some(writer) = segment.writer.and_then(|writer| graph.nodes.get_mut(&writer)) {
                writer.awaited_as_writer = true;
            }
            let live = segment.users().any(|user| graph.is_live(user));
            count += usize::from(live);
            exact |= segment.users().any(|user| graph.is_exact(user));
            !live
        };
        self.segments.extract_if(bytes.clone(), finished).for_each(drop);
        if !touch.write && count > MOST_SEGMENTS && !exact {
            let old = self.take(bytes);
            let writer = graph.join(old.iter().filter_map(|(_, segment)| segment.writer));
            let readers = old.iter().flat_map(|(_, segment)| segment.readers.iter().copied());
            let readers = graph.join(readers).into_iter().collect();
            self.segments.insert(bytes.start, Segment { end: bytes.end, writer, readers });
        }
        for segment in self.segments.range_mut(bytes.clone()).map(|(_, segment)| segment) {
            if segment.readers.len() >= MOST_READERS {
                segment.readers = graph.join(segment.readers.iter().copied()).into_iter().collect();
            }
            if touch.write {
                blockers.extend(segment.users());
            } else {
                blockers.extend(segment.writer);
            }
        }
    }

    fn record(&mut self, touch: &Touch, ticket: Ticket, graph: &Graph) {
        let bytes = &touch.bytes;
        self.align(bytes);
        let old = self.take(bytes);
        if touch.write {
            let segment = Segment { end: bytes.end, writer: Some(ticket), ..Segment::default() };
            self.segments.insert(bytes.start, segment);
        } else {
            let mut at = bytes.start;
            let read = |(start, mut segment): (usize, Segment)| {
                segment.readers.push(ticket);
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
        if self.segments.len() > 2 * self.swept + MOST_SEGMENTS {
            self.segments.retain(|_, segment| segment.users().any(|user| graph.is_live(user)));
            self.swept = self.segments.len();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn touch(root: u64, bytes: Range<usize>, write: bool) -> Touch {
        Touch { root, bytes, write }
    }

    fn conflict(a: &[Touch], b: &[Touch]) -> bool {
        a.iter().any(|a| {
            b.iter().any(|b| {
                let shared = a.bytes.start.max(b.bytes.start) < a.bytes.end.min(b.bytes.end);
                a.root == b.root && shared && (a.write || b.write)
            })
        })
    }

    /// Adds and finishes work as told, and holds the order to the pairwise rule at every step.
    fn replay(steps: Vec<(Vec<Touch>, Option<usize>)>, exact: bool) {
        let mut order = Order::default();
        let mut live: Vec<(Ticket, Vec<Touch>, bool)> = Vec::new();
        let drain = (0..steps.len()).map(|_| (Vec::new(), Some(0)));
        for (touches, finish) in steps.iter().cloned().chain(drain) {
            if !touches.is_empty() {
                let (ticket, free) = order.add(touches.iter().cloned(), false);
                live.push((ticket, touches, free));
            }
            let free: Vec<_> = (0..live.len()).filter(|&i| live[i].2).collect();
            if let Some(pick) = finish.filter(|_| !free.is_empty()) {
                let freed = order.finish(live.remove(free[pick % free.len()]).0);
                live.iter_mut().for_each(|work| work.2 |= freed.contains(&work.0));
            }
            for (i, (_, touches, free)) in live.iter().enumerate().filter(|(_, w)| exact || w.2) {
                let blocked = live[..i].iter().any(|earlier| conflict(&earlier.1, touches));
                assert_eq!(*free, !blocked);
            }
            for root in 0..2 {
                let mut touches = live.iter().flat_map(|work| &work.1);
                let used = touches.any(|touch| touch.root == root && !touch.bytes.is_empty());
                assert_eq!(order.is_in_use(root), used);
            }
        }
        assert!(live.is_empty() && order.ledgers.is_empty() && order.graph.nodes.is_empty());
        assert!(order.lone.is_none() && order.graph.exact.is_empty());
    }

    fn steps(
        space: usize,
        count: usize,
    ) -> impl Strategy<Value = Vec<(Vec<Touch>, Option<usize>)>> {
        let len = prop_oneof![20 => 0..4usize, 1 => 0..space];
        let one = (0..2u64, 0..space, len, prop::bool::weighted(0.3))
            .prop_map(move |(root, at, len, write)| touch(root, at..space.min(at + len), write));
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
        fn merged_segments_never_free_work_early_or_strand_it(steps in steps(600, 300)) {
            replay(steps, false);
        }
    }

    #[test]
    fn many_readers_and_many_writers_make_few_edges() {
        const N: usize = 5000;
        let mut order = Order::default();
        let whole_reads = (0..N).map(|_| touch(1, 0..N, false));
        let small_writes = (0..N).map(|i| touch(1, i..i + 1, true));
        for touch in whole_reads.clone().chain(small_writes).chain(whole_reads) {
            order.add([touch].into_iter(), false);
        }
        let edges: usize = order.graph.nodes.values().map(|node| node.followers.len()).sum();
        assert!(edges < 16 * N, "{edges}");
    }

    #[test]
    fn a_merge_never_spreads_exact_work_over_other_bytes() {
        let mut order = Order::default();
        order.add([touch(1, 0..1, false)].into_iter(), true);
        let writes = (1..200).map(|i| touch(1, i..i + 1, true));
        let later = writes.chain([touch(1, 0..999, false)]);
        let tickets: Vec<_> = later.map(|touch| order.add([touch].into_iter(), false).0).collect();
        tickets.into_iter().for_each(|ticket| drop(order.finish(ticket)));
        assert!(order.add([touch(1, 900..999, true)].into_iter(), false).1);
    }

    /// Exact work, then a chain of `links` that ends in byte 0 of root 0, then writes to many other
    /// bytes of that root. It gives the exact work's ticket and the writes'.
    fn behind_exact_work(order: &mut Order, links: u64) -> (Ticket, Vec<Ticket>) {
        let exact = order.add([touch(links, 0..1, true)].into_iter(), true).0;
        for root in (0..links).rev() {
            order.add([touch(root + 1, 0..1, false), touch(root, 0..1, true)].into_iter(), false);
        }
        let write = |i| order.add([touch(0, i..i + 1, true)].into_iter(), false).0;
        (exact, (1..200).map(write).collect())
    }

    #[test]
    fn a_merge_never_spreads_an_exact_writer_or_what_waits_for_it() {
        for links in 0..3 {
            let mut order = Order::default();
            let (_, writes) = behind_exact_work(&mut order, links);
            order.add([touch(0, 0..999, false)].into_iter(), false);
            writes.into_iter().for_each(|ticket| drop(order.finish(ticket)));
            assert!(order.add([touch(0, 50..51, false)].into_iter(), false).1, "{links}");
        }
    }

    #[test]
    fn merging_resumes_once_the_exact_work_has_finished() {
        let mut order = Order::default();
        let (exact, _) = behind_exact_work(&mut order, 2);
        order.finish(exact);
        order.add([touch(0, 0..999, false)].into_iter(), false);
        assert_eq!(order.ledgers[&0].segments.len(), 1);
    }

    #[test]
    fn readers_of_one_source_do_not_count_as_awaiting_each_others_writes() {
        let mut order = Order::default();
        let copy = |to| [touch(1, 0..4, false), touch(to, 0..4, true)].into_iter();
        let tickets: Vec<_> = (2..40).map(|to| order.add(copy(to), false).0).collect();
        order.add([touch(3, 0..1, false)].into_iter(), false);
        assert!(!order.is_awaited_as_writer(tickets[0]) && order.is_awaited_as_writer(tickets[1]));
    }

    #[test]
    fn a_ledger_that_is_never_idle_stays_small() {
        let mut order = Order::default();
        order.add([touch(1, 0..1, false)].into_iter(), false);
        for i in 1..10_000 {
            let (ticket, _) = order.add([touch(1, i..i + 1, true)].into_iter(), false);
            order.finish(ticket);
        }
        assert!(order.ledgers[&1].segments.len() < 2 * MOST_SEGMENTS);
    }
}
