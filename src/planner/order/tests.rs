use std::ops::Range;

use proptest::prelude::*;

use super::*;
use crate::base::direction::Direction::{Read, Write};
use crate::driver::rect::Rect;
use crate::planner::footprint::tests::{any_direction, any_footprint};

fn usage(space: u64, bytes: Range<usize>, direction: Direction) -> Usage {
    Usage { space, bytes: Footprint::Range(bytes), direction }
}

fn conflict(first: &[Usage], second: &[Usage]) -> bool {
    itertools::iproduct!(first, second).any(|(a, b)| {
        a.space == b.space && a.direction.conflicts_with(b.direction) && a.bytes.overlaps(&b.bytes)
    })
}

#[derive(Debug, Clone)]
struct Step {
    usages: Vec<Usage>,
    claims: bool,
    /// Picks one of the jobs that are free, to finish it.
    finish: Option<usize>,
}

struct Pending {
    id: JobId,
    claim: Option<JobId>,
    usages: Vec<Usage>,
    is_free: bool,
}

/// Adds and finishes work as told, and holds the order to the pairwise rule at every step.
fn replay(steps: Vec<Step>) {
    let mut order = Order::default();
    let mut pending: Vec<Pending> = Vec::new();
    let drain = vec![Step { usages: Vec::new(), claims: false, finish: Some(0) }; steps.len()];
    for Step { usages, claims, finish } in steps.into_iter().chain(drain) {
        let each = || usages.iter().cloned();
        let clashes = |job: &Pending| conflict(&job.usages, &usages);
        let in_use = each().any(|usage| order.conflicts_with(&usage));
        assert_eq!(in_use, pending.iter().any(clashes));
        let is_refused = order.find_claimed(each()).is_some();
        assert_eq!(is_refused, pending.iter().any(|job| job.claim.is_some() && clashes(job)));
        if !usages.is_empty() && !is_refused {
            let claim = claims.then(|| order.claim(each()));
            let (id, is_free) = if claims { order.add_claimed(each()) } else { order.add(each()) };
            pending.push(Pending { id, claim, usages, is_free });
        }
        let free: Vec<_> = (0..pending.len()).filter(|&index| pending[index].is_free).collect();
        if let Some(pick) = finish.filter(|_| !free.is_empty()) {
            let job = pending.remove(free[pick % free.len()]);
            let freed = order.finish(job.id);
            job.claim.inspect(|&claim| order.release(claim));
            pending.iter_mut().for_each(|job| job.is_free |= freed.contains(&job.id));
        }
        for (index, job) in pending.iter().enumerate() {
            let mut earlier = pending[..index].iter();
            assert_eq!(job.is_free, !earlier.any(|other| conflict(&other.usages, &job.usages)));
        }
    }
    assert!(pending.is_empty() && order.only_job.is_none() && order.graph.size() == 0);
    assert!(order.jobs.is_empty() && order.claims.is_empty());
}

fn steps(usage: impl Strategy<Value = Usage>, count: usize) -> impl Strategy<Value = Vec<Step>> {
    let usages = prop::collection::vec(usage, 1..4);
    let step = (usages, prop::bool::weighted(0.04), prop::option::weighted(0.3, 0..100usize))
        .prop_map(|(usages, claims, finish)| Step { usages, claims, finish });
    prop::collection::vec(step, 0..count)
}

/// Mostly short ranges, and a few long ones that often repeat.
fn ranges(len: usize) -> impl Strategy<Value = Usage> {
    let short = (0..len, 0..4usize).prop_map(|(start, count)| start..start + count);
    let long = (0..3usize).prop_map(move |third| third * len / 3..len);
    (0..2u64, prop_oneof![20 => short, 1 => long], any_direction())
        .prop_map(|(space, bytes, direction)| usage(space, bytes, direction))
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn work_is_free_exactly_when_nothing_earlier_conflicts(steps in steps(ranges(12), 80)) {
        replay(steps);
    }

    #[test]
    fn reads_over_many_segments_are_exact_too(steps in steps(ranges(600), 300)) {
        replay(steps);
    }

    #[test]
    fn footprints_with_gaps_are_exact_however_many_are_pending(steps in steps(
        (any_footprint(), any_direction()).prop_map(|(bytes, direction)| Usage { space: 0, bytes, direction }),
        90,
    )) {
        replay(steps);
    }
}

/// The nodes, edges, segments and shapes that these jobs leave.
fn size_after(jobs: impl Iterator<Item = Vec<Usage>>) -> usize {
    let mut order = Order::default();
    jobs.for_each(|usages| _ = order.add(usages.into_iter()));
    order.graph.size() + order.jobs.by_space.values().map(Tracker::size).sum::<usize>()
}

const N: usize = 5000;

#[test]
fn many_readers_and_many_writers_make_few_edges() {
    let whole_reads = (0..N).map(|_| vec![usage(1, 0..N, Read)]);
    let short_writes = (0..N).map(|at| vec![usage(1, at..at + 1, Write)]);
    let in_turn = itertools::interleave(short_writes.clone(), whole_reads.clone());
    assert!(size_after(whole_reads.clone().chain(short_writes).chain(whole_reads)) < 20 * N);
    assert!(size_after(in_turn) < 40 * N);
}

#[test]
fn the_columns_of_a_matrix_cost_no_more_than_their_cells() {
    let column = |x: usize| {
        let rect = Rect { offset: x, size: [1, 4, 1], row_pitch: N, slice_pitch: 4 * N };
        Usage { space: 1, bytes: Footprint::Rows(rect), direction: Write }
    };
    assert!(size_after((0..N).map(|x| vec![column(x)])) < 6 * N);
    assert!(size_after((0..3).map(|_| (0..N).map(column).collect())) < 6 * N);
    assert!(size_after((0..N).map(|_| vec![column(0)])) < 3 * N);
}

#[test]
fn readers_of_one_source_do_not_count_as_awaiting_each_others_writes() {
    let mut order = Order::default();
    let copy = |to| [usage(1, 0..4, Read), usage(to, 0..4, Write)].into_iter();
    let ids: Vec<_> = (2..40).map(|to| order.add(copy(to)).0).collect();
    order.add([usage(3, 0..1, Read)].into_iter());
    assert!(!order.is_awaited_as_writer(ids[0]) && order.is_awaited_as_writer(ids[1]));
}

#[test]
fn a_tracker_that_is_never_idle_stays_small() {
    let mut order = Order::default();
    order.add([usage(1, 0..1, Read)].into_iter());
    for at in 1..10_000 {
        let (id, _) = order.add([usage(1, at..at + 1, Write)].into_iter());
        order.finish(id);
    }
    assert!(order.jobs.by_space[&1].size() < 200);
}
