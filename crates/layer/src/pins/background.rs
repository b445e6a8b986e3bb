//! The thread that makes pins for calls that must not block, and ends pins that are no longer wanted.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, Thread};
use std::time::Duration;

use clferry::untyped::layer;

/// After a wake it looks again at doubling intervals, since nothing tells it when a command ends.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

static THREAD: OnceLock<Option<Thread>> = OnceLock::new();
static IS_WOKEN: AtomicBool = AtomicBool::new(false);

/// Returns whether the thread runs.
pub fn start() -> bool {
    THREAD.get_or_init(|| spawn("clferry-pins", run)).is_some()
}

/// It takes no lock and allocates nothing, so the watcher may call it.
pub fn wake() {
    if let Some(Some(thread)) = THREAD.get() {
        IS_WOKEN.store(true, SeqCst);
        thread.unpark();
    }
}

fn run() {
    let mut pause = FIRST_PAUSE;
    while let Some(has_more_to_do) = layer::unless_exiting(super::upkeep::tend) {
        if has_more_to_do {
            thread::park_timeout(pause);
        } else {
            thread::park();
        }
        pause =
            if IS_WOKEN.swap(false, SeqCst) { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, run: fn()) -> Option<Thread> {
    // SAFETY: the sets are plain data. A new thread inherits the mask, and this thread's is put back.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        let spawned = thread::Builder::new().name(name.into()).spawn(run);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut());
        spawned.ok().map(|spawned| spawned.thread().clone())
    }
}
