//! One allocation, however many buffers and slices lie in it, and which of its bytes are unusable.

use std::collections::VecDeque;
use std::iter;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use rangemap::RangeMap;

use crate::base::error::{Error, Result};
use crate::base::sync::{lock, unique_id};
use crate::memory::lock::LockMode;
use crate::memory::reservation::Reservations;
use crate::planner::footprint::Footprint;

#[derive(Default)]
pub struct Allocation {
    pub id: u64,
    /// An app writes it without telling us. So its bytes stay poisoned only while work is pending.
    pub is_app_owned: bool,
    /// Nothing would keep this memory alive for an abandoned command, so work on it never times out.
    pub never_times_out: AtomicBool,
    /// The bytes that failed work was to write, and why it failed. Reading them is an error.
    poisoned: Mutex<RangeMap<usize, Cause>>,
    /// Whether `poisoned` has any entry, so that healthy work need not take its lock.
    any_poisoned: AtomicBool,
    /// The memory was borrowed, and has gone back to its owner.
    revoked: AtomicBool,
    /// The jobs on it that timed out and whose commands have not ended.
    stuck: AtomicUsize,
    /// Those of them that may still write it.
    stuck_writing: AtomicUsize,
    pub(super) lock_queue: Mutex<VecDeque<(u64, LockMode)>>,
    pub reservations: Reservations,
}

#[derive(Clone)]
struct Cause(Arc<Error>);

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Cause {}

impl Allocation {
    pub fn new() -> Self {
        Self { id: unique_id(), ..Self::default() }
    }

    pub fn app_owned() -> Self {
        Self { is_app_owned: true, ..Self::new() }
    }

    pub fn revoke(&self) {
        self.revoked.store(true, Release);
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Acquire) > 0
    }

    /// Counts a job that timed out or, with `stuck` false, stops counting it.
    pub fn set_stuck(&self, stuck: bool, may_write: bool) {
        for count in iter::once(&self.stuck).chain(may_write.then_some(&self.stuck_writing)) {
            if stuck {
                count.fetch_add(1, Release)
            } else {
                count.fetch_sub(1, Release)
            };
        }
    }

    /// Fails if no work may use the allocation now, or if any of the bytes in `read` is poisoned.
    pub(super) fn check(&self, read: Option<&Footprint>) -> Result<()> {
        if self.revoked.load(Acquire) {
            return Err(Error::Invalid(
                "this host buffer was pinned for a scope that has ended".into(),
            ));
        }
        if self.stuck_writing.load(Acquire) > 0 {
            return Err(Error::Stalled { what: "a buffer" });
        }
        let Some(read) = read.filter(|_| self.any_poisoned.load(Acquire)) else { return Ok(()) };
        let poisoned = lock(&self.poisoned);
        let found = read.ranges().find_map(|bytes| poisoned.overlapping(bytes).next());
        found.map_or(Ok(()), |(bytes, cause)| {
            Err(Error::Damaged { bytes: bytes.clone(), cause: cause.0.clone() })
        })
    }

    pub(super) fn poison(&self, bytes: &Footprint, error: &Error) {
        // Keep the first cause, or a chain of failures would nest without bound.
        let cause = Cause(match error {
            Error::Damaged { cause, .. } => cause.clone(),
            other => Arc::new(other.clone()),
        });
        self.change_poisoned(|poisoned| {
            bytes.ranges().for_each(|bytes| poisoned.insert(bytes, cause.clone()))
        });
    }

    pub(super) fn clear_poison(&self, bytes: &Footprint) {
        if self.any_poisoned.load(Acquire) {
            self.change_poisoned(|poisoned| {
                bytes.ranges().for_each(|bytes| poisoned.remove(bytes))
            });
        }
    }

    pub fn forget_poison(&self) {
        self.clear_poison(&Footprint::Range(0..usize::MAX));
    }

    fn change_poisoned(&self, change: impl FnOnce(&mut RangeMap<usize, Cause>)) {
        let mut poisoned = lock(&self.poisoned);
        change(&mut poisoned);
        self.any_poisoned.store(!poisoned.is_empty(), Release);
    }
}
