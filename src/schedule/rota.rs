//! Jobs that take turns to be polled, so that a round's cost ignores how many there are.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use smallvec::SmallVec;

use super::job::Job;
use crate::planner::order::JobId;

/// Jobs tend to end in the order submitted, so each round has this many of the oldest.
const OLDEST: usize = 16;
/// It also has the next of the others.
const IN_TURN: usize = 48;

pub type Round = SmallVec<[Arc<Job>; 8]>;

#[derive(Default)]
pub struct Rota {
    jobs: BTreeMap<JobId, Arc<Job>>,
    /// The last of the others that a round has had.
    cursor: JobId,
}

impl Rota {
    pub fn insert(&mut self, job: Arc<Job>) {
        self.jobs.insert(job.id, job);
    }

    pub fn remove(&mut self, id: JobId) -> Option<Arc<Job>> {
        self.jobs.remove(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.jobs.values()
    }

    /// Adds the jobs whose turn it is. A job that a thread waits for is left to that thread.
    pub fn add_round(&mut self, round: &mut Round) {
        let is_unawaited = |job: &&Arc<Job>| job.waiters.load(SeqCst) == 0;
        let before = round.len();
        round.extend(self.jobs.values().filter(is_unawaited).take(OLDEST).cloned());
        let Some(last_of_oldest) = round.get(before + OLDEST - 1).map(|job| job.id) else { return };
        let others = self.jobs.range(self.cursor.max(last_of_oldest) + 1..).map(|(_, job)| job);
        round.extend(others.filter(is_unawaited).take(IN_TURN).cloned());
        self.cursor = round.get(before + OLDEST + IN_TURN - 1).map_or(0, |job| job.id);
    }
}
