//! Which job must wait for which. Two jobs conflict if they use the same bytes and one writes them.
//!
//! Bytes are always compared exactly. A job may be waiting for the app or for another rank, so a wait
//! that no conflict calls for could be a deadlock.
//!
//! Nothing ever waits for a job that depends on another rank. Such a job *claims* its bytes, and
//! work that conflicts with a claim is refused.

mod graph;
#[cfg(test)]
mod tests;
mod tracker;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::graph::Graph;
pub use self::graph::JobId;
use self::tracker::Tracker;
use crate::base::direction::Direction;
use crate::planner::footprint::Footprint;

/// Some bytes of the space with this ID, and what a job does to them.
#[derive(Debug, Clone)]
pub struct Usage {
    pub space: u64,
    pub bytes: Footprint,
    pub direction: Direction,
}

type Usages = SmallVec<[Usage; 2]>;

#[derive(Default)]
pub struct Order {
    /// The only unfinished job, if there is just one. It enters the trackers when a second comes,
    /// which spares a program that waits for each copy all of that work.
    only_job: Option<(JobId, Usages)>,
    jobs: Trackers,
    claims: Trackers,
    graph: Graph,
}

impl Order {
    /// Adds a job behind all that it conflicts with, and says whether it may start now.
    pub fn add(&mut self, usages: impl Iterator<Item = Usage>) -> (JobId, bool) {
        let (id, usages) = (self.graph.new_id(), without_empty(usages));
        if self.only_job.is_none() && self.jobs.is_empty() {
            self.only_job = Some((id, usages));
            return (id, true);
        }
        self.enter_only_job();
        (id, self.enter(id, usages))
    }

    /// As `add`, for a job that has claimed its bytes. No later job will wait for it.
    pub fn add_claimed(&mut self, usages: impl Iterator<Item = Usage>) -> (JobId, bool) {
        self.enter_only_job();
        let id = self.graph.new_id();
        if self.jobs.is_empty() {
            return (id, true);
        }
        let blockers = self.jobs.blockers(&without_empty(usages), &mut self.graph);
        (id, !self.graph.insert(id, blockers))
    }

    /// The ID of the job or claim that was added last.
    pub fn last_id(&self) -> JobId {
        self.graph.last_id
    }

    /// Removes a job that was free to start, and returns the jobs that are free because of it.
    pub fn finish(&mut self, id: JobId) -> SmallVec<[JobId; 2]> {
        if self.only_job.take_if(|(only, _)| *only == id).is_some() {
            return SmallVec::new();
        }
        self.jobs.remove(id);
        self.graph.finish(id)
    }

    pub fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }

    /// The index of the first usage that conflicts with a claim.
    pub fn find_claimed(&mut self, mut usages: impl Iterator<Item = Usage>) -> Option<usize> {
        if self.claims.is_empty() {
            return None;
        }
        usages.position(|usage| self.claims.conflict_with(&usage, &self.graph))
    }

    /// Claims bytes of which `find_claimed` has found none.
    pub fn claim(&mut self, usages: impl Iterator<Item = Usage>) -> JobId {
        let id = self.graph.new_id();
        self.graph.insert(id, Vec::new());
        self.claims.record(id, without_empty(usages), &self.graph);
        id
    }

    pub fn release(&mut self, claim: JobId) {
        self.claims.remove(claim);
        self.graph.finish(claim);
    }

    /// Whether a later job waits for bytes that this job is to write.
    pub fn is_awaited_as_writer(&self, id: JobId) -> bool {
        self.graph.is_awaited_as_writer(id)
    }

    /// Whether an unfinished job or a claim conflicts with this usage.
    pub fn conflicts_with(&mut self, usage: &Usage) -> bool {
        let clashes = |other: &Usage| {
            other.space == usage.space
                && other.direction.conflicts_with(usage.direction)
                && other.bytes.overlaps(&usage.bytes)
        };
        self.only_job.as_ref().is_some_and(|(_, usages)| usages.iter().any(clashes))
            || self.jobs.conflict_with(usage, &self.graph)
            || self.claims.conflict_with(usage, &self.graph)
    }

    fn enter_only_job(&mut self) {
        if let Some((id, usages)) = self.only_job.take() {
            self.enter(id, usages);
        }
    }

    fn enter(&mut self, id: JobId, usages: Usages) -> bool {
        // All blockers are found before anything is recorded, so that no join waits for the very
        // job that waits for it.
        let blockers = self.jobs.blockers(&usages, &mut self.graph);
        let is_blocked = self.graph.insert(id, blockers);
        self.jobs.record(id, usages, &self.graph);
        !is_blocked
    }
}

fn without_empty(usages: impl Iterator<Item = Usage>) -> Usages {
    usages.filter(|usage| !usage.bytes.bounds().is_empty()).collect()
}

/// A tracker for each space that is in use.
#[derive(Default)]
struct Trackers {
    by_space: FxHashMap<u64, Tracker>,
    /// The spaces that each unfinished job uses.
    spaces: FxHashMap<JobId, SmallVec<[u64; 2]>>,
}

impl Trackers {
    fn is_empty(&self) -> bool {
        self.by_space.is_empty()
    }

    fn blockers(&mut self, usages: &[Usage], graph: &mut Graph) -> Vec<JobId> {
        let mut blockers = Vec::new();
        for usage in usages {
            if let Some(tracker) = self.by_space.get_mut(&usage.space) {
                tracker.find_blockers(usage, graph, &mut blockers);
            }
        }
        blockers
    }

    fn conflict_with(&mut self, usage: &Usage, graph: &Graph) -> bool {
        let tracker = self.by_space.get_mut(&usage.space);
        tracker.is_some_and(|tracker| tracker.conflicts_with(usage, graph))
    }

    fn record(&mut self, id: JobId, usages: Usages, graph: &Graph) {
        let mut spaces: SmallVec<[u64; 2]> = usages.iter().map(|usage| usage.space).collect();
        spaces.sort_unstable();
        spaces.dedup();
        for usage in usages {
            self.by_space.entry(usage.space).or_default().record(usage, id, graph);
        }
        for space in &spaces {
            let tracker = self.by_space.entry(*space).or_default();
            tracker.users += 1;
            tracker.sweep(graph);
        }
        self.spaces.insert(id, spaces);
    }

    fn remove(&mut self, id: JobId) {
        for space in self.spaces.remove(&id).unwrap_or_default() {
            let Some(tracker) = self.by_space.get_mut(&space) else { continue };
            tracker.users -= 1;
            if tracker.users == 0 {
                self.by_space.remove(&space);
            }
        }
    }
}
