//! Pins the host ranges that a program moves again and again, where they lie.
//!
//! A driver finds a pin by its address, and then uses the pages that were there when it was made. So two
//! rules hold for every call that takes a host pointer:
//!
//! 1. The call needs an [`Admission`], which it gets only once no stale pin lies under its bytes.
//! 2. The call and its command hold each pin that they may use, so that it is not released under them.
//!
//! `history` says when a range is due, `watcher` when a pin is stale, and `upkeep` makes and ends pins.

mod background;
mod history;
mod table;
mod target;
mod upkeep;
mod userfaultfd;
mod watcher;
mod wrapper;

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use crate::events::Event;
use crate::threshold::{self, Blocking};
use history::Price;
use table::{Entry, PendingCommand, Pin, Stage, Table};
use target::MAX_BYTES;
pub use target::Target;
pub use upkeep::{close, end_stale, forget_context};

const MAX_PINS: usize = 512;

/// A pin saves a shorter call only a few microseconds, so such calls do not count towards one.
const LEAST_BYTES: usize = 64 << 10;

/// The host memory of a call.
#[derive(Clone)]
pub struct HostRange {
    /// From the call's pointer to the end of its last row.
    pub bytes: Range<usize>,
    /// How many of those it moves. It is 0 if only the driver knows.
    pub moved: usize,
}

impl HostRange {
    pub fn contiguous(start: usize, len: usize) -> Self {
        match start.checked_add(len) {
            Some(end) => Self { bytes: start..end, moved: len },
            None => Self::of_unknown_length(start),
        }
    }

    pub fn of_unknown_length(start: usize) -> Self {
        Self { bytes: start..usize::MAX, moved: 0 }
    }

    fn is_contiguous(&self) -> bool {
        self.moved == self.bytes.len()
    }
}

/// The right to hand the driver a host range, until this drops.
pub struct Admission {
    /// It is `None` in a forked child, which has no pins.
    entry: Option<Entry>,
    context: Option<usize>,
}

/// It is `None` if a stale pin lies under the range, and commands that have not ended use the rest of that pin.
pub fn try_admit(host: &HostRange, target: Option<&Target>) -> Option<Admission> {
    let context = target.map(|target| target.context);
    if watcher::is_forked() {
        return Some(Admission { entry: None, context });
    }
    loop {
        let mut table = table::lock();
        match table.find_obstacle(&host.bytes, target) {
            None => {
                return Some(Admission { entry: Some(table.enter(&host.bytes, target)), context });
            }
            Some(at) => upkeep::try_to_end(table, at).then_some(())?,
        }
    }
}

/// As [`try_admit`], but it waits for commands of other contexts. The pin's own context is safe by the driver.
pub fn admit(host: &HostRange, target: Option<&Target>) -> Admission {
    loop {
        if let Some(admission) = try_admit(host, target) {
            return admission;
        }
        let mut table = table::lock();
        let is_safe_to_end = |table: &Table, at: usize| {
            let pin = &table.pins[at];
            pin.stage == Stage::Pinned && table.is_used_only_in_its_context(&pin.wrapper)
        };
        match table.find_obstacle(&host.bytes, target) {
            Some(at) if is_safe_to_end(&table, at) => upkeep::end(table, at),
            _ => {
                drop(table);
                upkeep::pause();
            }
        }
    }
}

/// Admits the making of a buffer or image that lies in the range, and so pins it itself. The range must be
/// listed in `driver_memory` already, which keeps new pins off it.
pub fn admit_for_wrapping(host: &HostRange) -> Admission {
    if !watcher::is_forked() {
        let is_under = |pin: &Pin| overlap(pin.bytes(), &host.bytes);
        table::lock().pins.iter_mut().for_each(|pin| pin.is_retired |= is_under(pin));
        upkeep::end_retired(is_under);
    }
    admit(host, None)
}

impl Admission {
    /// Counts one of the program's reads or writes towards a pin. Returns whether its memory is pinned.
    pub fn count_use(&mut self, host: &HostRange, target: &Target, blocking: Blocking) -> bool {
        let least = if threshold::takes_all() { 1 } else { LEAST_BYTES };
        let counts_towards_a_pin = host.moved >= least && host.bytes.start != 0;
        let Some(entry) = &mut self.entry else { return false };
        if entry.wrappers.is_empty() && !counts_towards_a_pin {
            return false;
        }
        let mut table = table::lock();
        match table.note_use(host, target) {
            Some(pin) if pin.stage == Stage::Wanted => {
                let wrapper = pin.wrapper.clone();
                drop(table);
                let may_pin_now = blocking == Blocking::Yes || !wrapper.may_pin_between_calls();
                let is_pinned = may_pin_now && upkeep::pin(&wrapper);
                if !is_pinned {
                    background::wake();
                }
                is_pinned
            }
            Some(pin) => pin.stage == Stage::Pinned,
            None if counts_towards_a_pin => {
                let due = table.note_unpinned(host, target, target.largest_buffer.min(*MAX_BYTES));
                drop(table);
                if let Some(due) = due {
                    // The neighbours that are due with the call's own bytes may be gone, or be of another kind.
                    let ranges = [due, host.bytes.clone()];
                    entry.wrappers.extend(upkeep::watch(&ranges, *target, entry.id));
                }
                false
            }
            None => false,
        }
    }

    /// Whether a command that outlasts its call must be given to [`Self::last_until`].
    pub fn holds_pins(&self) -> bool {
        self.entry.as_ref().is_some_and(|entry| !entry.wrappers.is_empty())
    }

    /// Ends a call that has blocked. Such calls may follow each other so closely that the background never
    /// finds their retired pins idle.
    pub fn end_blocking_call(self) {
        let Some(entry) = self.entry.as_ref().filter(|_| self.holds_pins()) else { return };
        let is_held = |pin: &Pin| entry.wrappers.iter().any(|held| Arc::ptr_eq(held, &pin.wrapper));
        let has_retired = table::lock().pins.iter().any(|pin| pin.is_retired && is_held(pin));
        drop(self);
        if has_retired {
            upkeep::end_unwanted();
        }
    }

    /// Keeps the pins until the event's command has ended.
    pub fn last_until(mut self, event: Event) {
        let Some(entry) = &mut self.entry else { return };
        let (wrappers, context) = (std::mem::take(&mut entry.wrappers), self.context);
        let mut table = table::lock();
        // Forgetting up to two commands for each new one keeps the list short.
        let oldest = [0, 1].map(|at| table.commands.get(at).cloned());
        table.clock += 1;
        let command = PendingCommand { number: table.clock, event, context, wrappers };
        table.commands.push_back(Arc::new(command));
        drop(table);
        for ended in oldest.iter().flatten().take_while(|command| command.event.has_ended()) {
            table::lock().commands.pop_front_if(|first| Arc::ptr_eq(first, ended));
        }
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        if let Some(entry) = &self.entry {
            table::lock().calls.retain(|call| call.id != entry.id);
        }
    }
}

fn price() -> Price {
    if threshold::takes_all() { Price::SECOND_USE } else { Price::MEASURED }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn common_part(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|part| !part.is_empty())
}

fn page_size() -> usize {
    // SAFETY: the call takes only a name.
    static SIZE: LazyLock<usize> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    *SIZE
}

/// The whole pages in which the bytes lie.
fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    let offsets = page_size() - 1;
    bytes.start & !offsets..bytes.end.saturating_add(offsets) & !offsets
}
