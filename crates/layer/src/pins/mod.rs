//! Pins the host ranges that a program moves again and again, where they lie.
//!
//! A driver finds a pin by its address, and then uses the pages that were there when it was made. So two
//! rules hold for every call that takes a host pointer:
//!
//! 1. The call needs an [`Admission`], which it gets only once no pin under its bytes is stale, or
//!    would be misused by the driver because it holds only some of them.
//! 2. The call and its command hold each pin that they may use, so that it is not released under them.
//!
//! `history` says when a range is due, `watcher` when a pin is stale, `pending` which commands
//! may use it, and `upkeep` makes and ends pins.

mod background;
mod history;
mod host_range;
mod pending;
mod table;
mod target;
mod upkeep;
mod userfaultfd;
mod watcher;
mod wrapper;

use std::sync::Arc;

use opencl_sys::CL_SUCCESS;

use crate::Raw;
use crate::events::Event;
use crate::threshold::{self, Blocking};
use crate::traffic::Call;
use history::Price;
pub use host_range::{HostRange, overlap};
pub use pending::{finish, forget_queue, note_user_event};
use table::{Pin, Stage};
use target::MAX_BYTES;
pub use target::Target;
pub use upkeep::{close, end_stale, forget_context};
use wrapper::Wrapper;

const MAX_PINS: usize = 512;

/// A pin saves a shorter call only a few microseconds, so such calls do not count towards one.
const LEAST_BYTES: usize = 64 << 10;

/// The right to hand the driver a host range, until this drops.
pub struct Admission {
    /// Those of all pins that the call may use.
    wrappers: Vec<Arc<Wrapper>>,
}

/// It is `None` if a pin must end first, and cannot yet: commands of other contexts still use it, or its end would
/// keep a call waiting that must not block.
pub fn try_admit(
    host: &HostRange,
    target: Option<&Target>,
    blocking: Blocking,
) -> Option<Admission> {
    if !watcher::may_watch(&host.bytes) {
        return Some(Admission { wrappers: Vec::new() });
    }
    loop {
        let mut table = table::lock();
        let Some(at) = table.find_obstacle(host, target) else {
            return Some(Admission { wrappers: table.wrappers_met_by(&host.bytes, target) });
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
    if watcher::has_started() {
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
        if self.wrappers.is_empty() && !counts_towards_a_pin || watcher::is_forked() {
            return false;
        }
        let mut table = table::lock();
        match table.note_use(host, target) {
            Some(pin) if pin.stage == Stage::Wanted => {
                let wrapper = pin.wrapper.clone();
                drop(table);
                let may_pin_now = blocking == Blocking::Yes || !wrapper.may_pin_between_calls();
                let is_pinned = may_pin_now && upkeep::pin_for_call(&wrapper, blocking);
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
                    self.wrappers.extend(upkeep::watch(&ranges, *target));
                }
                false
            }
            None => false,
        }
    }

    /// Makes a call that blocks.
    pub fn call(self, call: impl FnOnce() -> i32) -> i32 {
        let code = call();
        let is_held = |pin: &Pin| self.wrappers.iter().any(|held| Arc::ptr_eq(held, &pin.wrapper));
        // Such calls may follow each other so closely that the background never finds a retired pin idle.
        if !self.wrappers.is_empty()
            && table::lock().pins.iter().any(|pin| pin.is_retired && is_held(pin))
        {
            drop(self);
            upkeep::end_unwanted(Blocking::Yes);
        }
        code
    }

    /// Makes a call that does not block, and keeps the pins until its command has ended. `enqueue` takes the
    /// place for the command's event, which is `event` unless the layer needs one where the caller does not.
    pub fn enqueue(
        mut self,
        call: Option<&Call>,
        host: &HostRange,
        event: *mut Raw,
        enqueue: impl FnOnce(*mut Raw) -> i32,
    ) -> i32 {
        self.wrappers.retain(|wrapper| wrapper.may_serve(host));
        if self.wrappers.is_empty() {
            return enqueue(event);
        }
        let (queue, context) = call
            .filter(|call| call.target().is_some())
            .and_then(Call::programs_queue_and_context)
            .unzip();
        let keep = |event| pending::add(queue, context, &self.wrappers, event);
        if !event.is_null() || pending::needs_event(queue) {
            return Event::alongside(event, enqueue, |event| keep(Some(event)));
        }
        let code = enqueue(event);
        if code == CL_SUCCESS {
            keep(None);
        }
        code
    }
}

fn price() -> Price {
    if threshold::takes_all() { Price::SECOND_USE } else { Price::MEASURED }
}
