//! The unfinished jobs, and which of them waits for which.
//!
//! A job that would wait for very many others waits for one *join* node that stands for them all,
//! which keeps the number of edges near the number of jobs.

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

/// IDs only rise, so an old ID is never taken for a new job's.
pub type JobId = u64;

#[derive(Default)]
pub struct Graph {
    nodes: FxHashMap<JobId, Node>,
    pub last_id: JobId,
}

#[derive(Default)]
struct Node {
    blockers: usize,
    followers: SmallVec<[JobId; 2]>,
    is_join: bool,
    is_awaited_as_writer: bool,
}

impl Graph {
    pub fn new_id(&mut self) -> JobId {
        self.last_id += 1;
        self.last_id
    }

    pub fn is_live(&self, id: JobId) -> bool {
        self.nodes.contains_key(&id)
    }

    /// Adds a job, and says whether any of its blockers is unfinished.
    pub fn insert(&mut self, id: JobId, blockers: Vec<JobId>) -> bool {
        self.insert_node(id, Node::default(), blockers)
    }

    fn insert_node(&mut self, id: JobId, mut node: Node, blockers: Vec<JobId>) -> bool {
        for blocker in blockers {
            if let Some(earlier) = self.nodes.get_mut(&blocker)
                && earlier.followers.last() != Some(&id)
            {
                earlier.followers.push(id);
                node.blockers += 1;
            }
        }
        let is_blocked = node.blockers > 0;
        self.nodes.insert(id, node);
        is_blocked
    }

    /// A node that finishes when all of these jobs have, or `None` if they have already.
    pub fn join(&mut self, ids: &[JobId]) -> Option<JobId> {
        let live: Vec<_> = ids.iter().copied().filter(|&id| self.is_live(id)).collect();
        if live.len() <= 1 {
            return live.first().copied();
        }
        let id = self.new_id();
        self.insert_node(id, Node { is_join: true, ..Node::default() }, live);
        Some(id)
    }

    /// Removes a job, and returns the jobs that have no blocker left.
    pub fn finish(&mut self, id: JobId) -> SmallVec<[JobId; 2]> {
        let mut freed = SmallVec::new();
        let mut finished: SmallVec<[JobId; 2]> = smallvec![id];
        while let Some(node) = finished.pop().and_then(|done| self.nodes.remove(&done)) {
            for follower in node.followers {
                let Some(waiting) = self.nodes.get_mut(&follower) else { continue };
                waiting.blockers -= 1;
                match waiting {
                    Node { blockers: 1.., .. } => {}
                    Node { is_join: true, .. } => finished.push(follower),
                    Node { is_join: false, .. } => freed.push(follower),
                }
            }
        }
        freed
    }

    pub fn note_awaited_writer(&mut self, writer: JobId) {
        if let Some(node) = self.nodes.get_mut(&writer) {
            node.is_awaited_as_writer = true;
        }
    }

    pub fn is_awaited_as_writer(&self, id: JobId) -> bool {
        self.nodes.get(&id).is_some_and(|node| node.is_awaited_as_writer)
    }

    #[cfg(test)]
    pub fn size(&self) -> usize {
        self.nodes.values().map(|node| 1 + node.followers.len()).sum()
    }
}
