//! Carries frames between the ranks of one node, through one block of shared memory.
//!
//! Each ordered pair of ranks has a ring of bytes, and two counters: the bytes that its sender has
//! written, and the bytes that its receiver has read. A frame is its length and then its bytes, and may be
//! longer than the ring. The system gives a ring memory only once it is used.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustc_hash::FxHashMap;

use super::Mapping;
use crate::base::units::{KIB, MIB, PAGE};
use crate::wire::Rank;
use crate::wire::receipt::{Outstanding, Receipt};

/// Each counter has a cache line to itself.
const COUNTER_LEN: usize = 64;
const LENGTH_LEN: usize = size_of::<u64>();

pub struct Rings {
    memory: Memory,
    /// This rank's place among the node's ranks.
    place: usize,
    /// The other ranks that have mapped the memory, by their place.
    senders: Vec<Sender>,
    places: FxHashMap<Rank, usize>,
    /// What did not fit in the rings, by the receiver's place.
    backlogs: FxHashMap<usize, VecDeque<Unsent>>,
}

struct Sender {
    rank: Rank,
    place: usize,
    /// The start of a frame that has not arrived whole.
    partial: Vec<u8>,
}

struct Unsent {
    bytes: Vec<u8>,
    written: usize,
    _outstanding: Outstanding,
}

struct Memory {
    mapping: Mapping,
    ranks: usize,
}

struct Ring<'a> {
    written: &'a AtomicU64,
    read: &'a AtomicU64,
    /// One more than the sender's parting number, once it has left with frames that did not fit.
    abandoned: &'a AtomicU64,
    start: *mut u8,
    len: usize,
}

fn ring_len(ranks: usize) -> usize {
    (256 * MIB / (ranks * ranks)).clamp(4 * KIB, 128 * KIB).next_power_of_two()
}

fn counters_len(ranks: usize) -> usize {
    (2 * COUNTER_LEN * ranks * ranks).next_multiple_of(PAGE)
}

impl Memory {
    fn ring(&self, sender: usize, receiver: usize) -> Ring<'_> {
        let (number, len) = (receiver * self.ranks + sender, ring_len(self.ranks));
        // SAFETY: both places are below `ranks`, so this lies within `Rings::memory_len`. The counters
        // are aligned, and all ranks use them only as atomics.
        unsafe {
            let counters = self.mapping.start().add(2 * number * COUNTER_LEN);
            let [written, abandoned, read] = [0, size_of::<u64>(), COUNTER_LEN]
                .map(|offset| AtomicU64::from_ptr(counters.add(offset).cast()));
            let start = self.mapping.start().add(counters_len(self.ranks) + number * len);
            Ring { written, read, abandoned, start, len }
        }
    }
}

impl Ring<'_> {
    /// The offsets and lengths of the two runs that hold `count` bytes from this position on.
    fn runs(&self, position: u64, count: usize) -> [(usize, usize); 2] {
        let offset = position as usize & (self.len - 1);
        let first = count.min(self.len - offset);
        [(offset, first), (0, count - first)]
    }

    /// Writes as much of the parts as fits, and returns how many bytes that was.
    fn write(&self, parts: &[&[u8]]) -> usize {
        let before = self.written.load(Relaxed);
        let used = before.wrapping_sub(self.read.load(Acquire)) as usize;
        let (room, mut total) = (self.len.saturating_sub(used), 0);
        for mut part in parts.iter().copied() {
            for (offset, count) in self.runs(before + total as u64, part.len().min(room - total)) {
                // SAFETY: the run lies in the ring, where the receiver has read everything.
                unsafe { self.start.add(offset).copy_from_nonoverlapping(part.as_ptr(), count) };
                part = &part[count..];
                total += count;
            }
        }
        self.written.store(before + total as u64, Release);
        total
    }

    /// Appends all that has been written, and says whether there was anything.
    fn read_into(&self, bytes: &mut Vec<u8>) -> bool {
        let before = self.read.load(Relaxed);
        let available = (self.written.load(Acquire).wrapping_sub(before) as usize).min(self.len);
        if available == 0 {
            return false;
        }
        for (offset, count) in self.runs(before, available) {
            // SAFETY: the run lies in the ring, and the sender leaves it alone until `read` has passed it.
            bytes.extend_from_slice(unsafe {
                std::slice::from_raw_parts(self.start.add(offset), count)
            });
        }
        self.read.store(before + available as u64, Release);
        true
    }
}

impl Rings {
    /// The bytes of shared memory that a node with this many ranks needs.
    pub fn memory_len(ranks: usize) -> usize {
        counters_len(ranks) + ranks * ranks * ring_len(ranks)
    }

    /// `members` has an entry for each rank of the node: its rank if it has mapped the memory. `place` is
    /// this rank's entry, and the mapping has `memory_len` bytes.
    pub fn new(mapping: Mapping, members: &[Option<Rank>], place: usize) -> Self {
        let others = members.iter().enumerate().filter(|(other, _)| *other != place);
        let senders: Vec<_> = others
            .filter_map(|(place, rank)| Some(Sender { rank: (*rank)?, place, partial: Vec::new() }))
            .collect();
        Self {
            memory: Memory { mapping, ranks: members.len() },
            place,
            places: senders.iter().map(|sender| (sender.rank, sender.place)).collect(),
            senders,
            backlogs: FxHashMap::default(),
        }
    }

    pub fn reaches(&self, rank: Rank) -> bool {
        self.places.contains_key(&rank)
    }

    /// The receipt is done once the whole frame is in the ring.
    pub fn send(&mut self, to: Rank, frame: &[u8]) -> Receipt {
        let receiver = self.places[&to];
        let parts = [&(frame.len() as u64).to_le_bytes(), frame];
        let written = match self.backlogs.contains_key(&receiver) {
            true => 0,
            false => self.memory.ring(self.place, receiver).write(&parts),
        };
        if written == LENGTH_LEN + frame.len() {
            return Receipt::default();
        }
        let (receipt, _outstanding) = Receipt::new();
        let unsent = Unsent { bytes: parts.concat(), written, _outstanding };
        self.backlogs.entry(receiver).or_default().push_back(unsent);
        receipt
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlogs.is_empty()
    }

    /// Drops what has not been sent to a rank that will never read it.
    pub fn forget(&mut self, rank: Rank) {
        if let Some(place) = self.places.get(&rank) {
            self.backlogs.remove(place);
        }
    }

    /// Drops what has not been sent, and leaves a number for each rank that misses something.
    pub fn abandon_backlogs(&mut self, parting: u64) {
        for (receiver, _) in self.backlogs.drain() {
            self.memory.ring(self.place, receiver).abandoned.store(parting + 1, Release);
        }
    }

    /// A rank that has abandoned its backlog, once all that it wrote has been read, and its number.
    pub fn take_abandoned(&mut self) -> Option<(Rank, u64)> {
        self.senders.iter().find_map(|sender| {
            let ring = self.memory.ring(sender.place, self.place);
            let parting = ring.abandoned.load(Acquire).checked_sub(1)?;
            (ring.written.load(Acquire) == ring.read.load(Relaxed)).then_some(())?;
            ring.abandoned.store(0, Relaxed);
            Some((sender.rank, parting))
        })
    }

    /// Sends what waits, delivers the frames that have arrived, and says whether any byte moved.
    pub fn poll(&mut self, mut deliver: impl FnMut(Rank, &[u8])) -> bool {
        let mut progressed = false;
        self.backlogs.retain(|&receiver, backlog| {
            let ring = self.memory.ring(self.place, receiver);
            let mut write = |unsent: &mut Unsent| {
                let count = ring.write(&[&unsent.bytes[unsent.written..]]);
                progressed |= count > 0;
                unsent.written += count;
                unsent.written == unsent.bytes.len()
            };
            while backlog.pop_front_if(&mut write).is_some() {}
            !backlog.is_empty()
        });
        for Sender { rank, place, partial } in &mut self.senders {
            if !self.memory.ring(*place, self.place).read_into(partial) {
                continue;
            }
            progressed = true;
            let mut rest = &partial[..];
            while let Some((length, after)) = rest.split_first_chunk()
                && let Some((frame, later)) =
                    after.split_at_checked(u64::from_le_bytes(*length) as usize)
            {
                deliver(*rank, frame);
                rest = later;
            }
            let delivered = partial.len() - rest.len();
            if delivered > 0 {
                partial.drain(..delivered);
                partial.shrink_to(256 * KIB);
            }
        }
        progressed
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn frames_of_any_length_arrive_whole_and_in_order() {
        let (mapping, descriptor) = Mapping::shareable("test", Rings::memory_len(3)).unwrap();
        let members = [Some(7), None, Some(9)];
        let mut sender = Rings::new(mapping, &members, 0);
        let mut receiver =
            Rings::new(Mapping::of(&descriptor, Rings::memory_len(3)).unwrap(), &members, 2);
        let ring = ring_len(3);
        let lens = [0, 1, ring - 2 * LENGTH_LEN - 4, 5, 3 * ring + 1, 0, ring, 77];
        let frames = lens.map(|len| (0..len).map(|at| (at % 251 + len) as u8).collect::<Vec<_>>());
        let receipts = frames.each_ref().map(|frame| sender.send(9, frame));
        assert!(receipts[1].is_done() && !receipts[4].is_done() && !sender.reaches(8));
        let mut arrived = Vec::new();
        while receiver.poll(|rank, frame| arrived.push((rank, frame.to_vec()))) {
            sender.poll(|_, _| unreachable!("nothing is sent back"));
        }
        assert!(arrived == frames.map(|frame| (7, frame)) && receipts.iter().all(Receipt::is_done));
    }
}
