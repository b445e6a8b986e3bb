//! The pins, and the calls and commands that may use them. Nothing here calls the driver, whose callbacks
//! may come back into the layer. What is taken out of the table is dropped after the lock for that reason.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use clferry::untyped::layer::PinMethod;

use super::history::History;
use super::host_range::pages_of;
use super::watcher::Watch;
use super::wrapper::Wrapper;
use super::{HostRange, MAX_PINS, Target, overlap, price};
use crate::events::Event;

static TABLE: Mutex<Table> = Mutex::new(Table {
    pins: Vec::new(),
    calls: Vec::new(),
    commands: VecDeque::new(),
    histories: BTreeMap::new(),
    clock: 0,
    is_closed: false,
});

pub fn lock() -> MutexGuard<'static, Table> {
    crate::lock(&TABLE)
}

pub struct Table {
    pub pins: Vec<Pin>,
    /// Every call with a host pointer that is in the driver now.
    pub calls: Vec<CallInDriver>,
    /// The commands on pins whose calls have returned, and that are not known to have ended. The oldest is first.
    pub commands: VecDeque<Arc<PendingCommand>>,
    /// One for each scope.
    pub histories: BTreeMap<usize, History>,
    /// Numbers the calls and the commands.
    pub clock: u64,
    /// Set once no more may be pinned.
    pub is_closed: bool,
}

pub struct CallInDriver {
    pub id: u64,
    pub bytes: Range<usize>,
}

pub struct PendingCommand {
    /// It grows along the list.
    pub number: u64,
    pub event: Event,
    pub context: Option<usize>,
    pub wrappers: Vec<Arc<Wrapper>>,
    sequence: Option<u64>,
}

impl PendingCommand {
    pub fn uses(&self, wrapper: &Arc<Wrapper>) -> bool {
        self.wrappers.iter().any(|used| Arc::ptr_eq(used, wrapper))
    }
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

/// A call that has been entered in the table.
pub struct Entry {
    pub id: u64,
    /// Those of all pins that the call may use.
    pub wrappers: Vec<Arc<Wrapper>>,
}

impl Table {
    pub fn position(&self, wrapper: &Arc<Wrapper>) -> Option<usize> {
        self.pins.iter().position(|pin| Arc::ptr_eq(&pin.wrapper, wrapper))
    }

    /// Retires the pins that would do a call harm, and gives one that must be gone before the call is made.
    pub fn find_obstacle(&mut self, host: &HostRange, target: Option<&Target>) -> Option<usize> {
        if self.pins.is_empty() {
            return None;
        }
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

    /// Enters a call that has no obstacle.
    pub fn enter(&mut self, bytes: &Range<usize>, target: Option<&Target>) -> Entry {
        self.clock += 1;
        let id = self.clock;
        self.calls.push(CallInDriver { id, bytes: bytes.clone() });
        let met = self.pins.iter().filter(|pin| pin.is_met_by(bytes, target));
        Entry { id, wrappers: met.map(|pin| pin.wrapper.clone()).collect() }
    }

    /// Counts a read or write in favour of the pins that it meets. Gives the pin that holds all its bytes, and
    /// has come the furthest.
    pub fn note_use(&mut self, host: &HostRange, target: &Target) -> Option<&Pin> {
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
        let mut range = aligned.clone();
        for pin in self.pins.iter().filter(|pin| !pin.is_retired && pin.is_seen_by(Some(target))) {
            if pin.stage > Stage::Watched && overlap(pin.bytes(), &aligned) {
                range = range.start.min(pin.bytes().start)..range.end.max(pin.bytes().end);
            }
        }
        let history = self.histories.entry(target.scope).or_default();
        history.note(&aligned, host.moved);
        history.take_due(range, price(), longest)
    }

    /// Whether a call besides `id` is in the driver with any of these bytes. A new pin would not know of it.
    pub fn has_another_call_on(&self, bytes: &Range<usize>, id: u64) -> bool {
        self.calls.iter().any(|call| call.id != id && overlap(&call.bytes, bytes))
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

    /// Adds a command. Gives an earlier one that it stands for, which has the same sequence and pins.
    pub fn push_command(
        &mut self,
        event: Event,
        context: Option<usize>,
        wrappers: Vec<Arc<Wrapper>>,
        sequence: Option<u64>,
    ) -> Option<Arc<PendingCommand>> {
        self.clock += 1;
        let new = PendingCommand { number: self.clock, event, context, wrappers, sequence };
        let is_implied = |earlier: &Arc<PendingCommand>| {
            earlier.sequence == sequence && earlier.wrappers.iter().all(|wrapper| new.uses(wrapper))
        };
        let earlier =
            sequence.and_then(|_| self.commands.iter().take(4 * MAX_PINS).position(is_implied));
        self.commands.push_back(Arc::new(new));
        self.commands.remove(earlier?)
    }

    /// Whether the pin can end at once without harm to anything that uses it.
    pub fn may_end(&self, pin: &Pin) -> bool {
        let Target { context, quirks, .. } = pin.wrapper.target;
        let is_awaited = |command: &&Arc<PendingCommand>| {
            quirks.pin_method == PinMethod::Wrap
                && command.context == Some(context)
                && command.uses(&pin.wrapper)
        };
        // The table holds one reference, and each call and command that may use the pin holds another.
        let users = Arc::strong_count(&pin.wrapper) - 1;
        !pin.is_known_to_driver()
            || pin.wrapper.is_mapped()
            || users == self.commands.iter().filter(is_awaited).count()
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
