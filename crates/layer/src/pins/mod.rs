//! Pins the host ranges that a program moves again and again, where they lie.
//!
//! A driver finds a pin by its address, and then uses the pages that were there when it was made. So two
//! rules hold for every call that takes a host pointer:
//!
//! 1. The call needs an [`Admission`], which it gets only once no pin under its bytes is stale, or
//!    would be misused by the driver because it holds only some of them.
//! 2. The call and its command hold each pin that they may use, so that it is not released under them.
//!
//! `history` says when a range is due, `watcher` when a pin is stale, and `upkeep` makes and ends pins.

mod background;
mod history;
mod host_range;
mod table;
mod target;
mod upkeep;
mod userfaultfd;
mod watcher;
mod wrapper;

use std::sync::Arc;

use crate::events::Event;
use crate::threshold::{self, Blocking};
use history::Price;
pub use host_range::{HostRange, overlap};
use table::{Entry, Pin, Stage};
use target::MAX_BYTES;
pub use target::Target;
pub use upkeep::{close, end_stale, forget_context};

const MAX_PINS: usize = 512;

/// A pin saves a shorter call only a few microseconds, so such calls do not count towards one.
const LEAST_BYTES: usize = 64 << 10;

/// The right to hand the driver a host range, until this drops.
pub struct Admission {
    /// It is `None` in a forked child, which has no pins.
    entry: Option<Entry>,
    context: Option<usize>,
}

/// It is `None` if a pin must end first, and cannot yet: commands of other contexts still use it, or its end would
/// keep a call waiting that must not block.
pub fn try_admit(
    host: &HostRange,
    target: Option<&Target>,
    blocking: Blocking,
) -> Option<Admission> {
    let context = target.map(|target| target.context);
    if watcher::is_forked() {
        return Some(Admission { entry: None, context });
    }
    loop {
        let mut table = table::lock();
        let Some(at) = table.find_obstacle(host, target) else {
            return Some(Admission { entry: Some(table.enter(&host.bytes, target)), context });
        };
        if !upkeep::try_to_end(table, at, blocking) {
            background::wake();
            return None;
        }
    }
}

/// As [`try_admit`], but it waits for as long as it takes.
pub fn admit(host: &HostRange, target: Option<&Target>) -> Admission {
    loop {
        match try_admit(host, target, Blocking::Yes) {
            Some(admission) => return admission,
            None => upkeep::pause(),
        }
    }
}

/// Admits the making of a buffer or image that lies in the range, and so pins it itself. The range must be
/// listed in `driver_memory` already, which keeps new pins off it.
pub fn admit_for_wrapping(host: &HostRange) -> Admission {
    if !watcher::is_forked() {
        let is_under = |pin: &Pin| overlap(pin.bytes(), &host.bytes);
        table::lock().pins.iter_mut().for_each(|pin| pin.is_retired |= is_under(pin));
        upkeep::end_retired(is_under, Blocking::Yes);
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
                let is_pinned = may_pin_now && {
                    upkeep::end_unwanted(blocking);
                    upkeep::pin(&wrapper)
                };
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
            upkeep::end_unwanted(Blocking::Yes);
        }
    }

    /// Keeps the pins until the event's command has ended. Commands with the same `sequence` end in order.
    pub fn last_until(mut self, host: &HostRange, event: Event, sequence: Option<u64>) {
        let Some(entry) = &mut self.entry else { return };
        let (mut wrappers, context) = (std::mem::take(&mut entry.wrappers), self.context);
        wrappers.retain(|wrapper| wrapper.may_serve(host));
        if wrappers.is_empty() {
            return;
        }
        let mut table = table::lock();
        let replaced = table.push_command(event, context, wrappers, sequence);
        // To ask after an event costs a microsecond, which a time loop is spared by replacing its commands.
        let oldest =
            [0, 1].map(|at| table.commands.get(at).filter(|_| replaced.is_none()).cloned());
        if table.pins.is_empty() {
            background::wake();
        }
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
