//! The pins, and what is decided about them. Nothing here calls the driver, whose callbacks
//! may come back into the layer. What is taken out of the table is dropped after the lock for that reason.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use super::history::History;
use super::host_range::pages_of;
use super::watcher::Watch;
use super::wrapper::Wrapper;
use super::{HostRange, MAX_PINS, Target, overlap, price};
use crate::events::Event;

static TABLE: Mutex<Table> =
    Mutex::new(Table { pins: Vec::new(), histories: BTreeMap::new(), clock: 0, is_closed: false });

pub fn lock() -> MutexGuard<'static, Table> {
    crate::lock(&TABLE)
}

pub struct Table {
    pub pins: Vec<Pin>,
    /// One for each scope.
    pub histories: BTreeMap<usize, History>,
    /// Counts the calls that may have used a pin.
    pub clock: u64,
    /// Set once no more may be pinned.
    pub is_closed: bool,
}

/// A pin goes through these in order.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    /// Markers are being put behind the commands that were enqueued before the watch began.
    Marking,
    /// The range is pinned only if it outlives the call that made it due.
    Watched,
    Wanted,
    Pinning,
    Pinned,
    Unpinning,
}

pub struct Pin {
    pub wrapper: Arc<Wrapper>,
    pub watch: Watch,
    pub stage: Stage,
    /// The pin ends as soon as it can.
    pub is_retired: bool,
    /// They follow the commands that hold no reference to the wrapper, which must end before the pin is made.
    pub markers: Vec<Arc<Event>>,
    pub last_call: u64,
    /// The bytes that calls must still move for the pin to have paid.
    pub unpaid: u64,
}

impl Pin {
    pub fn bytes(&self) -> &Range<usize> {
        &self.wrapper.bytes
    }

    pub fn is_known_to_driver(&self) -> bool {
        self.stage >= Stage::Pinning
    }

    /// Whether the driver would use it for a queue of `target`. Of a queue without one, nothing is known.
    fn is_seen_by(&self, target: Option<&Target>) -> bool {
        target.is_none_or(|target| target.scope == self.wrapper.target.scope)
    }

    /// Whether a call may use it, now or once it has been made.
    fn is_met_by(&self, bytes: &Range<usize>, target: Option<&Target>) -> bool {
        overlap(self.bytes(), bytes)
            && self.is_seen_by(target)
            && (!self.is_retired || self.is_known_to_driver())
    }
}

impl Table {
    pub fn position(&self, wrapper: &Arc<Wrapper>) -> Option<usize> {
        self.pins.iter().position(|pin| Arc::ptr_eq(&pin.wrapper, wrapper))
    }

    /// Retires the pins that would do a call harm, and gives one that must be gone before the call is made.
    pub fn find_obstacle(&mut self, host: &HostRange, target: Option<&Target>) -> Option<usize> {
        let (pages, mut obstacle) = (pages_of(&host.bytes), None);
        for (at, pin) in self.pins.iter_mut().enumerate() {
            if overlap(pin.bytes(), &pages) {
                let is_overrun = pin.is_seen_by(target) && pin.wrapper.is_overrun_by(host);
                let is_harmful = is_overrun || !pin.watch.verify(&pages);
                pin.is_retired |= is_harmful;
                if is_harmful && pin.is_known_to_driver() || pin.stage == Stage::Unpinning {
                    obstacle = Some(at);
                }
            }
        }
        obstacle
    }

    /// The wrappers of all pins that a call with no obstacle may use.
    pub fn wrappers_met_by(
        &self,
        bytes: &Range<usize>,
        target: Option<&Target>,
    ) -> Vec<Arc<Wrapper>> {
        let met = self.pins.iter().filter(|pin| pin.is_met_by(bytes, target));
        met.map(|pin| pin.wrapper.clone()).collect()
    }

    /// Counts a read or write in favour of the pins that it meets. Gives the pin that holds all its bytes, and
    /// has come the furthest.
    pub fn note_use(&mut self, host: &HostRange, target: &Target) -> Option<&Pin> {
        self.clock += 1;
        let mut furthest: Option<&Pin> = None;
        for pin in self.pins.iter_mut().filter(|pin| pin.is_met_by(&host.bytes, Some(target))) {
            pin.last_call = self.clock;
            if host.moves_bytes_in_each_page {
                pin.watch.confirm(&host.bytes);
            }
            if pin.stage == Stage::Watched {
                if !pin.watch.is_confirmed() {
                    continue;
                }
                pin.stage = Stage::Wanted;
            }
            if pin.unpaid > 0 {
                pin.unpaid = pin.unpaid.saturating_sub(host.moved as u64);
                if pin.unpaid == 0 {
                    self.histories.entry(target.scope).or_default().forgive(pin.bytes());
                }
            }
            if pin.wrapper.holds(&host.bytes)
                && furthest.is_none_or(|other| other.stage < pin.stage)
            {
                furthest = Some(pin);
            }
        }
        furthest
    }

    /// Notes a call that no pin holds, and gives the range to watch, if that has paid for one.
    pub fn note_unpinned(
        &mut self,
        host: &HostRange,
        target: &Target,
        longest: usize,
    ) -> Option<Range<usize>> {
        // Neighbours whose aligned ranges overlap must share a pin.
        let aligned = target.aligned(&host.bytes);
        let mut range = Some(aligned.clone()).filter(|range| !range.is_empty())?;
        for pin in self.pins.iter().filter(|pin| !pin.is_retired && pin.is_seen_by(Some(target))) {
            if pin.stage > Stage::Watched && overlap(pin.bytes(), &aligned) {
                range = range.start.min(pin.bytes().start)..range.end.max(pin.bytes().end);
            }
        }
        let history = self.histories.entry(target.scope).or_default();
        history.note(&aligned, host.moved);
        history.due(range, price(), longest)
    }

    /// Adds a pin, and retires those that it replaces or needs the room of.
    pub fn insert(&mut self, new: Pin, max_bytes: usize) {
        for pin in &mut self.pins {
            pin.is_retired |=
                overlap(pin.bytes(), new.bytes()) && pin.is_seen_by(Some(&new.wrapper.target));
        }
        self.pins.push(new);
        let mut kept: Vec<_> = self.pins.iter_mut().filter(|pin| !pin.is_retired).collect();
        kept.sort_by_key(|pin| std::cmp::Reverse(pin.last_call));
        let fitting = count_that_fit(kept.iter().map(|pin| pin.bytes().len()), max_bytes);
        kept[fitting..].iter_mut().for_each(|pin| pin.is_retired = true);
    }

    /// Whether a pin can be made now. It may have to wait for retired ones to end.
    pub fn has_room_for(&self, new: &Pin, max_bytes: usize) -> bool {
        let made = || self.pins.iter().filter(|pin| pin.is_known_to_driver());
        // NVIDIA ignores a second pin over any of the same bytes.
        let is_in_the_way = |pin: &Pin| {
            overlap(pin.bytes(), new.bytes()) && pin.is_seen_by(Some(&new.wrapper.target))
        };
        let lens = made().chain([new]).map(|pin| pin.bytes().len());
        !made().any(is_in_the_way) && count_that_fit(lens, max_bytes) > made().count()
    }
}

/// How many of the first lengths stay within both limits.
fn count_that_fit(lens: impl Iterator<Item = usize>, max_bytes: usize) -> usize {
    let mut total = 0;
    let fits = |len: &usize| {
        total += len;
        total <= max_bytes
    };
    lens.take(MAX_PINS).take_while(fits).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pins_are_limited_in_bytes_and_in_number() {
        assert_eq!(count_that_fit([5, 5, 1, 1].into_iter(), 10), 2);
        assert_eq!(count_that_fit([5, 6, 1].into_iter(), 10), 1);
        assert_eq!(count_that_fit(std::iter::repeat(1), usize::MAX), MAX_PINS);
    }
}
