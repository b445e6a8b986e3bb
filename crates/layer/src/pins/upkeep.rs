//! Takes pins from stage to stage. Each function gives up the table's lock before it calls the driver.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use clferry::untyped::layer::PinMethod;
use clferry::untyped::layer::summary::Refusal;

use super::table::{self, Pin, Stage, Table};
use super::target::MAX_BYTES;
use super::watcher::{self, Watch};
use super::wrapper::Wrapper;
use super::{Target, background, pending, price};
use crate::threshold::Blocking;
use crate::{Raw, counters, driver_memory, objects};

const RELEASE_WAIT: Duration = Duration::from_millis(100);

/// Begins a pin of the first range that can be watched. The current call, which overlaps them all, must hold the
/// result until its command has ended.
pub fn watch(ranges: &[Range<usize>], target: Target) -> Option<Arc<Wrapper>> {
    let mut refusal = None;
    for range in ranges.iter().filter(|range| !is_in_another_call(range)) {
        let mut table = table::lock();
        table.histories.entry(target.scope).or_default().spend(range);
        if table.is_closed || driver_memory::overlaps(range) {
            continue;
        }
        // Memory that has replaced a pin's unreported must be found out before it is registered.
        for pin in &mut table.pins {
            pin.is_retired |= !pin.watch.verify(&(0..usize::MAX));
        }
        drop(table);
        let wrapper = Arc::new(Wrapper::new(target, range));
        match Watch::begin(&wrapper.bytes) {
            Ok(watch) => return insert(wrapper, watch?),
            Err(cause) => refusal = Some(cause),
        }
    }
    counters::count_refusal(refusal?);
    None
}

/// A call that has been admitted already would not know of a new pin.
fn is_in_another_call(bytes: &Range<usize>) -> bool {
    objects::map_traffic(|_, traffic| traffic.calls_on(bytes)).into_iter().sum::<usize>() > 1
}

fn insert(wrapper: Arc<Wrapper>, watch: Watch) -> Option<Arc<Wrapper>> {
    let bytes = &wrapper.bytes;
    let mut table = table::lock();
    if table.is_closed || driver_memory::overlaps(bytes) {
        return None;
    }
    let pin = Pin {
        wrapper: wrapper.clone(),
        watch,
        stage: Stage::Marking,
        is_retired: false,
        markers: Vec::new(),
        last_call: table.clock + 1,
        unpaid: price().of(bytes),
    };
    table.insert(pin, *MAX_BYTES);
    drop(table);

    // The queue of a call that has just returned is marked, since the marking comes second.
    let markers = match is_in_another_call(bytes) {
        true => None,
        false => objects::mark_queues(|_, traffic| traffic.may_use(bytes)),
    };
    // A queue that has been released meanwhile has listed its memory instead.
    let markers = markers.filter(|_| !driver_memory::overlaps(bytes));
    let mut table = table::lock();
    if let Some(at) = table.position(&wrapper).filter(|&at| table.pins[at].stage == Stage::Marking)
    {
        let pin = &mut table.pins[at];
        pin.is_retired |= markers.is_none();
        pin.markers.extend(markers.into_iter().flatten().map(Arc::new));
        pin.stage = Stage::Watched;
    }
    background::wake();
    Some(wrapper)
}

/// Makes a pin that is wanted, or waits for the thread that has begun to. Returns whether it is made.
pub fn pin_for_call(wrapper: &Arc<Wrapper>, blocking: Blocking) -> bool {
    end_unwanted(blocking);
    pin(wrapper);
    loop {
        let table = table::lock();
        let stage = table.position(wrapper).map(|at| table.pins[at].stage);
        drop(table);
        if stage != Some(Stage::Pinning) {
            return stage == Some(Stage::Pinned);
        }
        pause();
    }
}

/// Makes a pin that is wanted, unless it must wait for earlier commands or pins.
fn pin(wrapper: &Arc<Wrapper>) {
    let table = table::lock();
    let Some(at) = table.position(wrapper) else { return };
    let markers = table.pins[at].markers.clone();
    drop(table);
    if !markers.iter().all(|marker| marker.has_ended()) {
        return;
    }
    // A marker may fail before the commands ahead of it have ended.
    let has_failed = markers.iter().any(|marker| marker.has_failed());

    let mut table = table::lock();
    if let Some(at) = table.position(wrapper) {
        table.pins[at].is_retired |= has_failed;
    }
    let is_ready = |&at: &usize| {
        let pin = &table.pins[at];
        let is_wanted = pin.stage == Stage::Wanted && !pin.is_retired && !pin.watch.is_stale();
        is_wanted && table.has_room_for(pin, *MAX_BYTES)
    };
    let Some(at) = table.position(wrapper).filter(is_ready) else { return };
    table.pins[at].stage = Stage::Pinning;
    // The clones in `markers` keep the events until the lock is given up.
    table.pins[at].markers.clear();
    drop(table);

    let is_made = wrapper.pin();
    let mut table = table::lock();
    let at = table.position(wrapper).expect("only this thread removes a pin that it is making");
    if is_made {
        table.pins[at].stage = Stage::Pinned;
    } else {
        table.pins.swap_remove(at);
        counters::count_refusal(Refusal::Driver);
    }
}

/// Ends a pin at once. No other thread may be pinning or unpinning it.
fn end(mut table: MutexGuard<Table>, at: usize) {
    let wrapper = table.pins[at].wrapper.clone();
    table.pins[at].stage = Stage::Unpinning;
    drop(table);
    wrapper.unpin();
    let mut table = table::lock();
    let at = table.position(&wrapper).expect("only this thread removes a pin that it is ending");
    let ended = table.pins.swap_remove(at);
    drop(table);
    drop(ended);
}

/// Ends a retired pin, unless that would harm commands which still use it. It may wait for the driver, or for
/// another thread that is pinning or unpinning, but never for those commands. Returns whether the pin is gone,
/// or may be by now.
pub fn try_to_end(table: MutexGuard<Table>, at: usize, blocking: Blocking) -> bool {
    let pin = &table.pins[at];
    if blocking == Blocking::No && pin.is_known_to_driver() && pin.wrapper.is_mapped() {
        return false;
    }
    if matches!(pin.stage, Stage::Pinning | Stage::Unpinning) {
        drop(table);
        pause();
        return true;
    }
    let spares_own_context = pin.wrapper.target.quirks.pin_method == PinMethod::Wrap;
    if !pin.is_known_to_driver()
        || pin.wrapper.is_mapped()
        || pending::is_free(&pin.wrapper, spares_own_context)
    {
        end(table, at);
        return true;
    }
    let wrapper = Arc::as_ptr(&pin.wrapper);
    drop(table);
    pending::forget_users(wrapper)
}

/// Ends all the retired pins that `is_meant` picks, as far as [`try_to_end`] can.
pub fn end_retired(is_meant: impl Fn(&Pin) -> bool, blocking: Blocking) {
    let mut in_use = Vec::new();
    loop {
        let table = table::lock();
        let is_left = |pin: &Pin| {
            pin.is_retired && is_meant(pin) && !in_use.contains(&Arc::as_ptr(&pin.wrapper))
        };
        let Some(at) = table.pins.iter().position(is_left) else { return };
        let wrapper = Arc::as_ptr(&table.pins[at].wrapper);
        if !try_to_end(table, at, blocking) {
            in_use.push(wrapper);
        }
    }
}

pub fn pause() {
    thread::sleep(Duration::from_micros(50));
}

fn retire_stale() {
    for pin in &mut table::lock().pins {
        pin.is_retired |= pin.watch.is_stale();
    }
}

/// Ends the pins that are stale or retired, as far as [`try_to_end`] can.
pub fn end_unwanted(blocking: Blocking) {
    retire_stale();
    // A buffer of the program's own over a pin's memory may use the pin unseen.
    end_retired(|pin| pin.watch.is_stale() || !driver_memory::is_wrapped(pin.bytes()), blocking);
}

/// The background thread's work. Returns whether there may be more of it.
pub fn tend() -> bool {
    pending::forget_all_that_have_ended();
    end_unwanted(Blocking::Yes);
    // The commands of a pin that has ended still hold its buffer or its context.
    let live: Vec<_> = table::lock().pins.iter().map(|pin| Arc::as_ptr(&pin.wrapper)).collect();
    pending::mark(|wrapper| !live.contains(&Arc::as_ptr(wrapper)));
    let is_wanted = |pin: &&Pin| pin.stage == Stage::Wanted && pin.wrapper.may_pin_between_calls();
    let wanted: Vec<_> =
        table::lock().pins.iter().filter(is_wanted).map(|pin| pin.wrapper.clone()).collect();
    for wrapper in wanted {
        pin(&wrapper);
    }
    Wrapper::exists_for(|_| true)
}

/// Ends stale pins before any call at all, since memory that the driver allocates for itself may come to lie
/// at their addresses. It costs two loads while no watched memory has changed.
///
/// Pins that are mapped are left to the background, since the caller may be a driver's callback.
pub fn end_stale() {
    static SEEN: AtomicU64 = AtomicU64::new(0);

    if watcher::changes() == SEEN.load(SeqCst) || !watcher::has_started() {
        return;
    }
    let changes = watcher::changes();
    watcher::catch_up();
    retire_stale();
    let is_urgent = |pin: &Pin| pin.watch.is_stale() && !pin.wrapper.is_mapped();
    end_retired(is_urgent, Blocking::No);
    // The next call tries again for a pin that is still in use, unless that would be slow.
    if !table::lock().pins.iter().any(is_urgent) || pending::is_long() {
        SEEN.store(changes, SeqCst);
    }
}

/// Lets go of everything that would keep a context alive. A pin that another context is using lasts until
/// that context's commands have ended.
pub fn forget_context(context: Raw) {
    if watcher::is_forked() {
        return;
    }
    let is_its_own = |pin: &Pin| pin.wrapper.target.context == context as usize;
    let mut table = table::lock();
    for pin in table.pins.iter_mut().filter(|pin| is_its_own(pin)) {
        pin.is_retired = true;
    }
    table.histories.remove(&(context as usize));
    drop(table);
    pending::forget_all_that_have_ended();
    // The caller may be a driver's callback, so it waits only so long for the background to do the rest.
    end_unwanted(Blocking::No);
    background::wake();
    let began = Instant::now();
    while Wrapper::exists_for(|other| other == context as usize) && began.elapsed() < RELEASE_WAIT {
        pause();
    }
}

/// Ends all pins for good, once the program can hand the driver a host pointer that no layer sees.
pub fn close() {
    if watcher::is_forked() {
        return;
    }
    let mut table = table::lock();
    table.is_closed = true;
    table.pins.iter_mut().for_each(|pin| pin.is_retired = true);
    drop(table);
    end_unwanted(Blocking::Yes);
    background::wake();
}
