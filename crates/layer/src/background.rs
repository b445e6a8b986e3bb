//! The threads that go on after a call has returned, and what an exit does about them.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};
use std::{io, process, thread};

/// NVIDIA's driver slows down with each command that a barrier holds. Only long calls get a thread, so
/// this many cost little beside their bytes.
const MAX_THREADS: usize = 64;

/// How long an exit waits for the threads.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static THREADS: AtomicUsize = AtomicUsize::new(0);
/// Set once an exit has stopped waiting for the threads, since the drivers are then going.
static IS_EXITING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
    static RUNS_THE_EXIT: Cell<bool> = const { Cell::new(false) };
}

/// The right to start one thread.
pub struct Permit(());

impl Permit {
    pub fn new() -> Option<Self> {
        static HOOK: Once = Once::new();
        HOOK.call_once(wait_first_at_exit);
        let (others, permit) = (THREADS.fetch_add(1, SeqCst), Self(()));
        (others < MAX_THREADS && !IS_EXITING.load(SeqCst)).then_some(permit)
    }

    /// The thread's name makes its calls count as the engine's.
    pub fn spawn(self, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
        let run = move || {
            IS_BACKGROUND.set(true);
            work();
            drop(self);
        };
        thread::Builder::new().name("clferry-layer".into()).spawn(run).map(drop)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        THREADS.fetch_sub(1, SeqCst);
    }
}

/// Makes an exit wait for the threads before it runs the handlers that are registered by now.
pub fn wait_first_at_exit() {
    static OWNER: AtomicU32 = AtomicU32::new(0);
    extern "C" fn wait() {
        let began = Instant::now();
        let waits = OWNER.load(SeqCst) == process::id() && !IS_EXITING.load(SeqCst);
        while waits && THREADS.load(SeqCst) > 0 && began.elapsed() < EXIT_TIMEOUT {
            thread::sleep(Duration::from_millis(1));
        }
        RUNS_THE_EXIT.set(true);
        IS_EXITING.store(true, SeqCst);
    }
    OWNER.store(process::id(), SeqCst);
    unsafe { libc::atexit(wait) };
}

/// For a call of the program's that may need the threads. If an exit handler makes it, the drivers are
/// still there, so the threads go on until that handler has returned.
pub fn resume_during_exit() {
    if IS_EXITING.load(SeqCst) && !crate::engine::is_own_call() {
        IS_EXITING.store(false, SeqCst);
        RUNS_THE_EXIT.get().then(wait_first_at_exit);
    }
}

/// Sleeps. A background thread stays asleep for as long as the process is exiting.
pub fn sleep(time: Duration) {
    thread::sleep(time);
    while IS_BACKGROUND.get() && IS_EXITING.load(SeqCst) {
        thread::sleep(Duration::from_millis(1));
    }
}
