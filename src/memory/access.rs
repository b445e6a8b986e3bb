//! The bytes of an allocation that a job reads or writes.

use std::ops::Range;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::memory::allocation::Allocation;
use crate::planner::footprint::Footprint;
use crate::planner::order::Usage;

#[derive(Clone)]
pub struct Access {
    pub allocation: Arc<Allocation>,
    /// The bytes that other work is ordered against.
    pub bytes: Footprint,
    /// The bytes that the job really uses, if those are fewer.
    used: Option<Range<usize>>,
    pub write: bool,
}

impl Access {
    pub fn new(allocation: &Arc<Allocation>, bytes: Footprint, write: bool) -> Self {
        Self { allocation: allocation.clone(), bytes, used: None, write }
    }

    /// A write to all of an allocation.
    pub fn whole(allocation: &Arc<Allocation>) -> Self {
        Self::new(allocation, Footprint::Range(0..usize::MAX), true)
    }

    /// The same use, ordered against all other bytes of the allocation too.
    pub fn widened(self) -> Self {
        Self { used: Some(self.bytes.bounds()), bytes: Footprint::Range(0..usize::MAX), ..self }
    }

    /// The same place in the order, for a job that only waits and uses no bytes.
    pub fn unused(self) -> Self {
        Self { used: Some(0..0), ..self }
    }

    pub fn used(&self) -> Footprint {
        self.used.clone().map_or_else(|| self.bytes.clone(), Footprint::Range)
    }

    pub fn usage(&self) -> Usage {
        Usage { allocation: self.allocation.id, bytes: self.bytes.clone(), write: self.write }
    }

    /// Whether one might have to wait for the other. It compares bounding ranges, as the order
    /// does when many jobs are pending.
    pub fn may_conflict_with(&self, other: &Self) -> bool {
        let [a, b] = [self, other].map(|access| access.bytes.bounds());
        self.allocation.id == other.allocation.id
            && (self.write || other.write)
            && a.start.max(b.start) < a.end.min(b.end)
    }

    /// Whether the job may begin, now that all earlier work on the bytes has ended.
    pub fn check(&self) -> Result<()> {
        self.allocation.check((!self.write).then(|| self.used()).as_ref())
    }

    /// Records that the job succeeded, which makes the bytes that it wrote readable.
    pub fn clear_poison(&self) {
        if self.write {
            self.allocation.clear_poison(&self.used());
        }
    }

    /// Records that the job failed, which makes the bytes that it was to write unreadable.
    pub fn poison(&self, error: &Error) {
        if self.write {
            self.allocation.poison(&self.used(), error);
        }
    }
}
