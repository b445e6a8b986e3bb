//! The bytes of an allocation that a job reads or writes.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::memory::allocation::Allocation;
use crate::planner::footprint::Footprint;
use crate::planner::order::Usage;

pub type Accesses = SmallVec<[Access; 2]>;

#[derive(Clone)]
pub struct Access {
    pub allocation: Arc<Allocation>,
    /// The bytes that other work is ordered against.
    pub bytes: Footprint,
    /// The bytes that the job really uses, if those are fewer.
    used: Option<Range<usize>>,
    pub direction: Direction,
}

impl Access {
    pub fn new(allocation: &Arc<Allocation>, bytes: Footprint, direction: Direction) -> Self {
        Self { allocation: allocation.clone(), bytes, used: None, direction }
    }

    /// Orders jobs one after another, and uses no bytes.
    pub fn turn_at(allocation: &Arc<Allocation>) -> Self {
        Self::new(allocation, Footprint::Range(0..0), Direction::Write).widened()
    }

    /// The same use of a device's memory, ordered against all other bytes of the allocation too.
    pub fn widened(self) -> Self {
        Self { used: Some(self.bytes.bounds()), bytes: Footprint::Range(0..usize::MAX), ..self }
    }

    pub fn used(&self) -> Footprint {
        self.used.clone().map_or_else(|| self.bytes.clone(), Footprint::Range)
    }

    pub fn usage(&self) -> Usage {
        Usage { space: self.allocation.space, bytes: self.bytes.clone(), direction: self.direction }
    }

    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.allocation.space == other.allocation.space
            && self.direction.conflicts_with(other.direction)
            && self.bytes.overlaps(&other.bytes)
    }

    /// Whether the job may begin, now that all earlier work on the bytes has ended.
    pub fn check(&self) -> Result<()> {
        self.allocation.check_usable()?;
        match self.direction {
            Direction::Read => self.allocation.check_readable(|| self.used()),
            Direction::Write => Ok(()),
        }
    }

    /// Records that the job succeeded, which makes the bytes that it wrote readable.
    pub fn clear_poison(&self) {
        if self.direction.is_write() {
            self.allocation.clear_poison(&self.used());
        }
    }

    /// Records that the job failed, which makes the bytes that it was to write unreadable.
    pub fn poison(&self, error: &Error) {
        if self.direction.is_write() {
            self.allocation.poison(&self.used(), error);
        }
    }
}
