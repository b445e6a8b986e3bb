//! What becomes of work in flight when the process exits.
//!
//! Our threads must leave the drivers before those are torn down. The app's older exit handlers and
//! static destructors run in between, and may wait for a transfer or for their own queues.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub enum Stage {
    /// Copies that hold an app's queues may still end, but no new one may hold any.
    Begun = 1,
    /// Those that have not ended are cancelled.
    Impatient,
    /// Our threads are parked for good. A thread that waits for work must drive all of it.
    Halted,
}

/// The longest that a stage lasts.
const PATIENCE: Duration = Duration::from_secs(2);

static STAGE: AtomicU8 = AtomicU8::new(0);
static HOLDING_QUEUES: AtomicUsize = AtomicUsize::new(0);
static IN_DRIVERS: AtomicUsize = AtomicUsize::new(0);

impl Stage {
    pub fn is_reached(self) -> bool {
        STAGE.load(SeqCst) >= self as u8
    }
}

/// Must come after the drivers were loaded, so that our handler runs before theirs.
pub fn watch_for_exit() {
    extern "C" fn on_exit() {
        for (stage, awaited) in [
            (Stage::Begun, &HOLDING_QUEUES),
            (Stage::Impatient, &HOLDING_QUEUES),
            (Stage::Halted, &IN_DRIVERS),
        ] {
            STAGE.store(stage as u8, SeqCst);
            let began = Instant::now();
            while awaited.load(SeqCst) > 0 && began.elapsed() < PATIENCE {
                thread::sleep(Duration::from_micros(150));
            }
        }
    }
    static HOOK: Once = Once::new();
    // SAFETY: `on_exit` takes no arguments, does not unwind, and uses only statics.
    #[allow(unsafe_code)]
    HOOK.call_once(|| _ = unsafe { libc::atexit(on_exit) });
}

/// Leave to hold an app's queues. Exit waits until it is dropped.
pub struct HoldingQueues(());

impl HoldingQueues {
    /// `None` once the process is exiting, since no thread of ours would open them again.
    pub fn ask() -> Option<Self> {
        HOLDING_QUEUES.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| !Stage::Begun.is_reached())
    }
}

impl Drop for HoldingQueues {
    fn drop(&mut self) {
        HOLDING_QUEUES.fetch_sub(1, SeqCst);
    }
}

/// Runs work on a thread of ours that the process would not otherwise wait for at exit.
pub fn before_exit<T>(work: impl FnOnce() -> T) -> T {
    let _inside = Inside::enter(|| ());
    work()
}

/// Marks a stretch in which a thread of ours may call a driver.
pub struct Inside(());

impl Inside {
    /// `None` once our threads are halted.
    pub fn ask() -> Option<Self> {
        IN_DRIVERS.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| !Stage::Halted.is_reached())
    }

    /// Once our threads are halted it never returns, and calls `when_halted` each time it is woken.
    pub fn enter(when_halted: impl Fn()) -> Self {
        loop {
            if let Some(inside) = Self::ask() {
                return inside;
            }
            when_halted();
            thread::park();
        }
    }

    /// Starts a thread that exit waits for, so that the caller can wait for it too.
    pub fn spawn(self, name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let inside = move || {
            let _inside = self;
            work();
        };
        thread::Builder::new().name(name.into()).spawn(inside).map(drop)
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        IN_DRIVERS.fetch_sub(1, SeqCst);
    }
}
