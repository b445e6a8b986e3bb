//! Who polls the endpoints that have work.
//!
//! A thread that waits for another rank polls all of them, because a message on one communicator may
//! depend on a message on another. An engine's background thread polls its own, without calling MPI. If
//! MPI allows any thread, one more thread makes the MPI calls while the app is elsewhere. It is not the
//! engine's thread, because a call through mpi4py may wait for Python's lock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use smallvec::SmallVec;

use super::endpoint::Endpoint;
use crate::base::exit::DriverGuard;
use crate::base::sync::lock;

#[derive(Clone, Copy, PartialEq)]
pub enum Poller {
    /// One of the app's threads, in a call that waits for another rank.
    App,
    /// The background thread of the engine with this ID.
    Engine(u64),
    MpiThread,
}

static ENDPOINTS: Mutex<Vec<Arc<Endpoint>>> = Mutex::new(Vec::new());
/// The length of `ENDPOINTS`, so that a program with no communicator never takes its lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) fn register(endpoint: &Arc<Endpoint>) {
    lock(&ENDPOINTS).push(endpoint.clone());
    COUNT.fetch_add(1, SeqCst);
}

pub(super) fn unregister(endpoint: &Endpoint) {
    let removed: Vec<_> =
        lock(&ENDPOINTS).extract_if(.., |known| std::ptr::eq(&**known, endpoint)).collect();
    COUNT.fetch_sub(removed.len(), SeqCst);
}

pub fn has_work_for(poller: Poller) -> bool {
    lock(&ENDPOINTS).iter().any(|endpoint| endpoint.has_work_for(poller))
}

/// Polls each endpoint that has work for this poller. `None` if there is none; otherwise whether to
/// poll again without a pause.
pub fn poll_all(poller: Poller) -> Option<bool> {
    if COUNT.load(SeqCst) == 0 {
        return None;
    }
    let busy: SmallVec<[_; 4]> =
        lock(&ENDPOINTS).iter().filter(|endpoint| endpoint.has_work_for(poller)).cloned().collect();
    busy.iter().map(|endpoint| endpoint.poll(poller)).reduce(|a, b| a | b)
}

static MPI_THREAD_IS_ASLEEP: AtomicBool = AtomicBool::new(true);

/// Tells the MPI thread that there may be work for it.
pub(super) fn wake_mpi_thread() {
    static THREAD: OnceLock<Option<Thread>> = OnceLock::new();
    if !MPI_THREAD_IS_ASLEEP.load(SeqCst) {
        return;
    }
    let start = || {
        let started = thread::Builder::new().name("clferry-mpi".into()).spawn(run_mpi_thread);
        let warn = |error: &_| {
            log::warn!("messages between nodes move only within clferry's calls: {error}")
        };
        started.inspect_err(warn).ok().map(|handle| handle.thread().clone())
    };
    if let Some(thread) = THREAD.get_or_init(start) {
        thread.unpark();
    }
}

/// A rank often has only one core, so this thread sleeps as soon as a round finds nothing to do.
fn run_mpi_thread() {
    const MIN_PAUSE: Duration = Duration::from_micros(20);
    const MAX_PAUSE: Duration = Duration::from_millis(1);
    /// After this many pauses with no work, it sleeps until it is woken.
    const LINGER: u32 = 16;

    let poll = || {
        let _inside = DriverGuard::enter(|| ());
        poll_all(Poller::MpiThread)
    };
    let (mut pause, mut idle_rounds) = (MAX_PAUSE / 8, 0);
    loop {
        MPI_THREAD_IS_ASLEEP.store(idle_rounds >= LINGER, SeqCst);
        match poll() {
            Some(true) => {
                (pause, idle_rounds) = (MIN_PAUSE, 0);
                continue;
            }
            Some(false) => idle_rounds = 0,
            None if idle_rounds < LINGER => idle_rounds += 1,
            None => {
                thread::park();
                (pause, idle_rounds) = (MAX_PAUSE / 8, 0);
                MPI_THREAD_IS_ASLEEP.store(false, SeqCst);
            }
        }
        thread::sleep(pause);
        pause = (pause + pause / 4).min(MAX_PAUSE);
    }
}
