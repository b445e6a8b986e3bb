//! The commands whose calls have returned, and that may still use a pin.
//!
//! An event makes each command a microsecond slower, so the layer avoids asking for one. A command is known to
//! have ended by the event that the program has asked for, by the program's `clFinish`, or by a marker that is
//! put behind it once its pin has to end. Entries are dropped after the lock, since that may call the driver.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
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

/// To ask after an event is slow too, so this many in each queue are left for a `clFinish` to take.
const LEFT_TO_A_FINISH: usize = 64;

static PENDING: Mutex<Pending> = Mutex::new(Pending { queues: BTreeMap::new(), clock: 0 });
static HAS_USER_EVENTS: AtomicBool = AtomicBool::new(false);

struct Pending {
    /// The key is `None` for the queues that the program does not hold, or no longer.
    queues: BTreeMap<Option<usize>, Commands>,
    clock: u64,
}

#[derive(Default)]
struct Commands {
    /// The oldest is first.
    with_events: VecDeque<(Command, Arc<Event>)>,
    /// Only the latest for each pin.
    without_events: Vec<Command>,
}

/// A command's use of one pin.
struct Command {
    number: u64,
    context: Option<usize>,
    wrapper: Arc<Wrapper>,
}

impl Commands {
    fn all(&self) -> impl Iterator<Item = &Command> {
        self.with_events.iter().map(|(command, _)| command).chain(&self.without_events)
    }

    fn give_marker(&mut self, latest: u64, marker: &Arc<Event>) {
        let before = self.without_events.extract_if(.., |command| command.number <= latest);
        self.with_events.extend(before.map(|command| (command, marker.clone())));
    }
}

/// Notes that the program is making a user event. A late marker could then wait for that event, long after the
/// commands that it stands for have ended. So each command needs an event of its own from now on.
pub fn note_user_event() {
    if !HAS_USER_EVENTS.swap(true, SeqCst) && watcher::has_started() {
        mark(|_| true);
    }
}

pub fn needs_event(queue: Option<usize>) -> bool {
    queue.is_none() || HAS_USER_EVENTS.load(SeqCst)
}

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
    let Commands { with_events, without_events } = pending.queues.entry(queue).or_default();
    for wrapper in wrappers {
        let command = || Command { number, context, wrapper: wrapper.clone() };
        let is_earlier = |other: &&mut Command| Arc::ptr_eq(&other.wrapper, wrapper);
        if let Some(event) = &event {
            with_events.push_back((command(), event.clone()));
        } else if let Some(earlier) = without_events.iter_mut().find(is_earlier) {
            earlier.number = number;
        } else {
            without_events.push(command());
        }
    }
    // Forgetting up to two for each new one keeps the list short in a queue that is never finished.
    let excess = with_events.len().saturating_sub(LEFT_TO_A_FINISH).min(2 * wrappers.len());
    let oldest: Vec<_> = with_events.iter().take(excess).map(|(_, event)| event.clone()).collect();
    drop(pending);
    for ended in oldest.iter().take_while(|event| event.has_ended()) {
        let is_it = |(_, event): &mut (Command, Arc<Event>)| Arc::ptr_eq(event, ended);
        let forgotten = with_commands(queue, |commands| commands.with_events.pop_front_if(is_it));
        drop(forgotten);
    }
}

fn with_commands<T>(queue: Option<usize>, use_them: impl FnOnce(&mut Commands) -> T) -> Option<T> {
    lock(&PENDING).queues.get_mut(&queue).map(use_them)
}

/// Runs the program's `clFinish`, and forgets the commands that it has waited for.
pub fn finish(queue: Raw, finish: impl FnOnce() -> i32) -> i32 {
    if !watcher::has_started() {
        return finish();
    }
    let latest = lock(&PENDING).clock;
    let code = finish();
    let take_ended = |Commands { with_events, without_events }: &mut Commands| {
        let has_ended = |command: &Command| command.number <= latest;
        let count = with_events.iter().take_while(|(command, _)| has_ended(command)).count();
        let without: Vec<_> = without_events.extract_if(.., |command| has_ended(command)).collect();
        (Vec::from_iter(with_events.drain(..count)), without)
    };
    if code == CL_SUCCESS {
        drop(with_commands(Some(queue as usize), take_ended));
    }
    code
}

/// Notes that the program is releasing a queue. `marker` follows all its commands, unless they have ended.
pub fn forget_queue(queue: Raw, marker: Option<&Event>) {
    if !watcher::has_started() {
        return;
    }
    let Some(mut commands) = lock(&PENDING).queues.remove(&Some(queue as usize)) else { return };
    if let Some(marker) = marker {
        commands.give_marker(u64::MAX, &Arc::new(marker.share()));
    }
    lock(&PENDING).queues.entry(None).or_default().with_events.append(&mut commands.with_events);
}

/// Puts markers behind the commands without an event that use these pins. Returns whether there were any.
pub fn mark(is_meant: impl Fn(&Arc<Wrapper>) -> bool) -> bool {
    let pending = lock(&PENDING);
    let has_any = |commands: &Commands| {
        commands.without_events.iter().any(|command| is_meant(&command.wrapper))
    };
    let meant = pending.queues.iter().filter(|(_, commands)| has_any(commands));
    let (queues, latest) = (Vec::from_iter(meant.filter_map(|(queue, _)| *queue)), pending.clock);
    drop(pending);
    for &queue in &queues {
        let markers = objects::mark_queues(|other, _| other as usize == queue);
        for marker in markers.into_iter().flatten().map(Arc::new) {
            with_commands(Some(queue), |commands| commands.give_marker(latest, &marker));
        }
    }
    !queues.is_empty()
}

/// Whether a look through all commands would slow a call down.
pub fn is_long() -> bool {
    let count: usize =
        lock(&PENDING).queues.values().map(|commands| commands.with_events.len()).sum();
    count > 16 * LEFT_TO_A_FINISH
}

/// Whether nothing holds the wrapper but its pin, and commands of its own context if those `may_remain`.
pub fn is_free(wrapper: &Arc<Wrapper>, may_remain: bool) -> bool {
    let is_own = |command: &&Command| {
        Arc::ptr_eq(&command.wrapper, wrapper) && command.context == Some(wrapper.target.context)
    };
    let pending = lock(&PENDING);
    let own = pending.queues.values().flat_map(Commands::all).filter(is_own);
    Arc::strong_count(wrapper) == 1 + if may_remain { own.count() } else { 0 }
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
    let all = pending.queues.values().flat_map(|commands| &commands.with_events);
    all.filter(|(command, _)| is_meant(&command.wrapper)).map(|(_, event)| event.clone()).collect()
}

fn forget(ended: &[Arc<Event>]) {
    let ended: FxHashSet<_> = ended.iter().map(Arc::as_ptr).collect();
    let mut forgotten: Vec<VecDeque<_>> = Vec::new();
    for Commands { with_events, .. } in lock(&PENDING).queues.values_mut() {
        let all = std::mem::take(with_events).into_iter();
        let (gone, kept) = all.partition(|(_, event)| ended.contains(&Arc::as_ptr(event)));
        *with_events = kept;
        forgotten.push(gone);
    }
}
