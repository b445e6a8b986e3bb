//! The commands whose calls have returned, and that may still use a pin.
//!
//! An event makes each command a microsecond slower, so the layer asks for none. A command is known to have
//! ended by the event that the program has asked for, by the program's `clFinish`, or by a marker that is put
//! behind it once its pin has to end. Entries are dropped after the lock, since that may call the driver.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use opencl_sys::CL_SUCCESS;
use rustc_hash::FxHashSet;

use super::watcher;
use super::wrapper::Wrapper;
use crate::events::Event;
use crate::{Raw, lock, objects};

/// A marker in an idle queue ends within this.
const MARKER_WAIT: Duration = Duration::from_micros(500);

static PENDING: Mutex<Pending> =
    Mutex::new(Pending { with_events: VecDeque::new(), without_events: Vec::new(), clock: 0 });

struct Pending {
    /// The oldest is first.
    with_events: VecDeque<(Command, Arc<Event>)>,
    /// Only the latest for each queue and pin.
    without_events: Vec<Command>,
    clock: u64,
}

/// A command's use of one pin.
struct Command {
    number: u64,
    /// It is `None` for a queue that the program does not hold, or no longer.
    queue: Option<usize>,
    context: Option<usize>,
    wrapper: Arc<Wrapper>,
}

impl Pending {
    fn all(&self) -> impl Iterator<Item = &Command> {
        self.with_events.iter().map(|(command, _)| command).chain(&self.without_events)
    }

    fn extract_with_events(
        &mut self,
        is_meant: impl Fn(&Command, &Arc<Event>) -> bool,
    ) -> VecDeque<(Command, Arc<Event>)> {
        let all = std::mem::take(&mut self.with_events).into_iter();
        let (meant, kept) = all.partition(|(command, event)| is_meant(command, event));
        self.with_events = kept;
        meant
    }
}

/// Adds a command, which needs an event unless its queue is one of the program's.
pub fn add(
    queue: Option<usize>,
    context: Option<usize>,
    wrappers: &[Arc<Wrapper>],
    event: Option<Event>,
) {
    let event = event.map(Arc::new);
    let mut pending = lock(&PENDING);
    pending.clock += 1;
    let number = pending.clock;
    for wrapper in wrappers {
        let command = || Command { number, queue, context, wrapper: wrapper.clone() };
        let is_earlier =
            |other: &&mut Command| other.queue == queue && Arc::ptr_eq(&other.wrapper, wrapper);
        if let Some(event) = &event {
            pending.with_events.push_back((command(), event.clone()));
        } else if let Some(earlier) = pending.without_events.iter_mut().find(is_earlier) {
            earlier.number = number;
        } else {
            pending.without_events.push(command());
        }
    }
    drop(pending);
    if event.is_some() {
        forget_the_oldest(2 * wrappers.len());
    }
}

/// Keeps the list short for a program that never finishes its queues. Asking after an event is slow, so a few
/// are left for a `clFinish` to take.
fn forget_the_oldest(most: usize) {
    const LEFT: usize = 64;
    for _ in 0..most {
        let pending = lock(&PENDING);
        let oldest = pending.with_events.front().filter(|_| pending.with_events.len() > LEFT);
        let oldest = oldest.map(|(_, event)| event.clone());
        drop(pending);
        let Some(ended) = oldest.filter(|event| event.has_ended()) else { return };
        let forgotten =
            lock(&PENDING).with_events.pop_front_if(|(_, event)| Arc::ptr_eq(event, &ended));
        drop(forgotten);
    }
}

/// Runs the program's `clFinish`, and forgets the commands that it has waited for.
pub fn finish(queue: Raw, finish: impl FnOnce() -> i32) -> i32 {
    if !watcher::has_started() {
        return finish();
    }
    let latest = lock(&PENDING).clock;
    let code = finish();
    if code == CL_SUCCESS {
        let has_ended =
            |command: &Command| command.queue == Some(queue as usize) && command.number <= latest;
        let mut pending = lock(&PENDING);
        let with_events = pending.extract_with_events(|command, _| has_ended(command));
        let without: Vec<_> =
            pending.without_events.extract_if(.., |command| has_ended(command)).collect();
        drop(pending);
        drop((with_events, without));
    }
    code
}

/// Gives the commands of a queue that the program is releasing a marker that follows them all.
pub fn forget_queue(queue: Raw, marker: &Event) {
    if !watcher::has_started() {
        return;
    }
    give_marker(queue as usize, u64::MAX, marker.share());
    for (command, _) in &mut lock(&PENDING).with_events {
        command.queue.take_if(|own| *own == queue as usize);
    }
}

fn give_marker(queue: usize, latest: u64, marker: Event) {
    let marker = Arc::new(marker);
    let Pending { with_events, without_events, .. } = &mut *lock(&PENDING);
    let is_before =
        |command: &mut Command| command.queue == Some(queue) && command.number <= latest;
    with_events
        .extend(without_events.extract_if(.., is_before).map(|command| (command, marker.clone())));
}

/// Puts markers behind the commands without an event that use these pins. Returns whether there were any.
pub fn mark(is_meant: impl Fn(&Arc<Wrapper>) -> bool) -> bool {
    let pending = lock(&PENDING);
    let meant = pending.without_events.iter().filter(|command| is_meant(&command.wrapper));
    let queues: FxHashSet<usize> = meant.filter_map(|command| command.queue).collect();
    let latest = pending.clock;
    drop(pending);
    for &queue in &queues {
        for marker in objects::mark_queues(|other, _| other as usize == queue).into_iter().flatten()
        {
            give_marker(queue, latest, marker);
        }
    }
    !queues.is_empty()
}

/// Whether nothing holds the wrapper but its pin, and commands of its own context if those `may_remain`.
pub fn is_free(wrapper: &Arc<Wrapper>, may_remain: bool) -> bool {
    let is_own = |command: &&Command| {
        Arc::ptr_eq(&command.wrapper, wrapper) && command.context == Some(wrapper.target.context)
    };
    let pending = lock(&PENDING);
    let remaining = if may_remain { pending.all().filter(is_own).count() } else { 0 };
    Arc::strong_count(wrapper) == 1 + remaining
}

/// Forgets the commands that use a pin, if there are any and they have all ended. Returns whether it did.
pub fn forget_users(wrapper: *const Wrapper) -> bool {
    let is_it = |other: &Arc<Wrapper>| Arc::as_ptr(other) == wrapper;
    let patience = if mark(is_it) { MARKER_WAIT } else { Duration::ZERO };
    let (events, began) = (events_of(is_it), Instant::now());
    // The latest is the likeliest not to have ended.
    while !events.iter().rev().all(|event| event.has_ended()) {
        if began.elapsed() >= patience {
            return false;
        }
    }
    forget(&events);
    !events.is_empty()
}

/// Forgets all commands whose events have ended, which would keep their queues and contexts alive.
pub fn forget_all_that_have_ended() {
    let mut events = events_of(|_| true);
    events.retain(|event| event.has_ended());
    forget(&events);
}

fn events_of(is_meant: impl Fn(&Arc<Wrapper>) -> bool) -> Vec<Arc<Event>> {
    let pending = lock(&PENDING);
    let meant = pending.with_events.iter().filter(|(command, _)| is_meant(&command.wrapper));
    meant.map(|(_, event)| event.clone()).collect()
}

fn forget(ended: &[Arc<Event>]) {
    let ended: FxHashSet<_> = ended.iter().map(Arc::as_ptr).collect();
    let forgotten =
        lock(&PENDING).extract_with_events(|_, event| ended.contains(&Arc::as_ptr(event)));
    drop(forgotten);
}
