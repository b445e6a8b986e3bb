//! One allocation, however many buffers and slices lie in it, and which of its bytes are unusable.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, LazyLock, Mutex};

use itertools::Itertools;
use rangemap::RangeMap;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::{lock, unique_id};
use crate::memory::lock::LockMode;
use crate::planner::footprint::Footprint;

/// The space of all host memory in the process, in which a byte's position is its address.
const HOST_SPACE: u64 = 0;

#[derive(Default)]
pub struct Allocation {
    pub id: u64,
    /// Bytes are the same if they have the same position in the same space. An allocation on a device
    /// is a space of its own.
    pub space: u64,
    /// The position of its first byte, from which errors count.
    start: usize,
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
        let id = unique_id();
        Self { id, space: id, ..Self::default() }
    }

    pub fn on_host(address: usize) -> Self {
        Self { space: HOST_SPACE, start: address, ..Self::new() }
    }

    /// All the host memory that the app reads and writes itself.
    pub fn app_host_memory() -> Arc<Self> {
        static SHARED: LazyLock<Arc<Allocation>> =
            LazyLock::new(|| Arc::new(Allocation { is_app_owned: true, ..Allocation::on_host(0) }));
        SHARED.clone()
    }

    pub fn app_owned() -> Self {
        Self { is_app_owned: true, ..Self::new() }
    }

    /// A range of its space, counted from its own first byte.
    pub fn offsets_of(&self, range: &Range<usize>) -> Range<usize> {
        range.start.saturating_sub(self.start)..range.end.saturating_sub(self.start)
    }

    pub fn revoke(&self) {
        self.revoked.store(true, Release);
    }

    pub fn is_stuck(&self) -> bool {
        self.stuck.load(Acquire) > 0
    }

    /// Counts a job that timed out, and whose commands may still use the allocation in this way.
    pub fn add_stuck(&self, direction: Direction) {
        self.stuck_counters(direction).for_each(|counter| _ = counter.fetch_add(1, Release));
    }

    pub fn remove_stuck(&self, direction: Direction) {
        self.stuck_counters(direction).for_each(|counter| _ = counter.fetch_sub(1, Release));
    }

    /// A job cannot time out while a command uses the app's host memory, so that is never stuck.
    fn stuck_counters(&self, direction: Direction) -> impl Iterator<Item = &AtomicUsize> {
        let count =
            if self.is_app_owned && self.space == HOST_SPACE { 0 } else { 1 + direction.index() };
        [&self.stuck, &self.stuck_writing].into_iter().take(count)
    }

    /// Fails if no work may use the allocation now.
    pub(super) fn check_usable(&self) -> Result<()> {
        if self.revoked.load(Acquire) {
            return Err(Error::Invalid(
                "this host buffer was pinned for a scope that has ended".into(),
            ));
        }
        if self.stuck_writing.load(Acquire) > 0 {
            return Err(Error::Stalled { what: "a buffer" });
        }
        Ok(())
    }

    /// Fails if any of the bytes is poisoned.
    pub(super) fn check_readable(&self, bytes: impl FnOnce() -> Footprint) -> Result<()> {
        if !self.any_poisoned.load(Acquire) {
            return Ok(());
        }
        let poisoned = lock(&self.poisoned);
        match bytes().ranges().find_map(|range| poisoned.overlapping(range).next()) {
            Some((range, cause)) => {
                Err(Error::Damaged { bytes: self.offsets_of(range), cause: cause.0.clone() })
            }
            None => Ok(()),
        }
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

    /// Makes the poisoned ranges that meet or touch `bytes` readable again, unless they are `still_needed`.
    pub fn forget_poison_near(
        &self,
        bytes: &Footprint,
        mut still_needed: impl FnMut(&Range<usize>) -> bool,
    ) {
        if !self.any_poisoned.load(Acquire) {
            return;
        }
        self.change_poisoned(|poisoned| {
            // A write that has succeeded has cut its own bytes out of a range.
            let widen =
                |range: Range<usize>| range.start.saturating_sub(1)..range.end.saturating_add(1);
            let near = bytes.ranges().flat_map(|range| poisoned.overlapping(widen(range)));
            let near: Vec<_> = near.map(|(range, _)| range.clone()).dedup().collect();
            for range in near.into_iter().filter(|range| !still_needed(range)) {
                poisoned.remove(range);
            }
        });
    }

    fn change_poisoned(&self, change: impl FnOnce(&mut RangeMap<usize, Cause>)) {
        let mut poisoned = lock(&self.poisoned);
        change(&mut poisoned);
        self.any_poisoned.store(!poisoned.is_empty(), Release);
    }
}
