//! Reservations: the bytes that pending messages are reading or writing.
//!
//! A message moves only while its rank is inside a communicator's call, so work that waited for it
//! could wait for ever. Work that conflicts with a reservation is refused instead.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use super::allocation::Allocation;
use crate::base::error::{Error, Result};
use crate::base::sync::{lock, unique_id};
use crate::memory::access::Access;
use crate::planner::footprint::Footprint;

const HOLDER: &str = "a message that has not ended; wait for its request first";

/// Orders reservations so that those near a range can be found without visiting the rest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// Reads sort first, so that another read can skip them all.
    write: bool,
    /// The bounding range is at most `2^size_class` bytes long. That limits how far before a range
    /// an overlapping reservation can start.
    size_class: u32,
    start: usize,
    id: u64,
}

/// The reservations in one allocation.
#[derive(Default)]
pub struct Reservations {
    /// The length of `all`, so that other work can skip the lock when there are none.
    count: AtomicUsize,
    all: Mutex<BTreeMap<Key, Footprint>>,
    /// The allocation is a staging slot for messages, or holds a compressed chunk. Work on it is part of a
    /// message, or of a copy that has passed this check.
    pub is_message_slot: bool,
}

/// Returns every reservation that conflicts with an access to `bytes`, and some that lie near them.
fn candidates(
    all: &BTreeMap<Key, Footprint>,
    bytes: Range<usize>,
    write: bool,
) -> impl Iterator<Item = &Footprint> {
    let first_from = |write, size_class| {
        all.range(Key { write, size_class, start: 0, id: 0 }..).next().map(|(key, _)| *key)
    };
    let groups =
        successors(first_from(!write, 0), move |key| first_from(key.write, key.size_class + 1));
    groups.flat_map(move |group| {
        let earliest = bytes.start.saturating_sub(2usize.saturating_pow(group.size_class));
        let [from, to] = [earliest, bytes.end].map(|start| Key { start, id: 0, ..group });
        all.range(from..to).map(|(_, reserved)| reserved)
    })
}

fn refuse_conflict(all: &BTreeMap<Key, Footprint>, bytes: &Footprint, write: bool) -> Result<()> {
    let overlap =
        candidates(all, bytes.bounds(), write).find_map(|reserved| bytes.first_overlap(reserved));
    overlap.map_or(Ok(()), |[bytes, _]| Err(Error::InUse { bytes, holder: HOLDER }))
}

/// Reserves its bytes until it is dropped.
pub struct Reservation(Arc<Allocation>, Key);

impl Reservation {
    pub fn new(Access { allocation, bytes, direction, .. }: Access) -> Result<Self> {
        let write = direction.is_write();
        let (mut all, bounds) = (lock(&allocation.reservations.all), bytes.bounds());
        refuse_conflict(&all, &bytes, write)?;
        let key = Key {
            write,
            size_class: bounds.len().ilog2() + 1,
            start: bounds.start,
            id: unique_id(),
        };
        all.insert(key, bytes);
        allocation.reservations.count.store(all.len(), Release);
        Ok(Self(allocation.clone(), key))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut all = lock(&self.0.reservations.all);
        all.remove(&self.1);
        self.0.reservations.count.store(all.len(), Release);
    }
}

/// Refuses work that conflicts with a reservation, unless it is itself part of a message.
pub fn refuse_reserved(accesses: &[Access]) -> Result<()> {
    if accesses.iter().any(|access| access.allocation.reservations.is_message_slot) {
        return Ok(());
    }
    for access in
        accesses.iter().filter(|access| access.allocation.reservations.count.load(Acquire) > 0)
    {
        refuse_conflict(
            &lock(&access.allocation.reservations.all),
            &access.used(),
            access.direction.is_write(),
        )?;
    }
    Ok(())
}
