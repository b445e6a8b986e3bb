//! What becomes of work in flight when the process exits.
//!
//! Our threads must leave the drivers before those are torn down. The app's older exit handlers and
//! static destructors run in between, and may wait for a transfer or for their own queues.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::thread;
use std::time::Duration;

use crate::base::sync::catch_panic;
use crate::base::timeout::Timeout;

#[derive(Clone, Copy)]
pub enum Stage {
    /// Copies that hold an app's queues may still end, but no new one may hold any.
    Begun = 1,
    /// The copies that have not ended are cancelled.
    Cancelling,
    /// Our threads are parked for good. A thread that waits for work must drive all of it.
    Halted,
}

/// The longest that a stage lasts.
const TIMEOUT: Duration = Duration::from_secs(2);

static STAGE: AtomicU8 = AtomicU8::new(0);
static BARRIER_PERMITS: AtomicUsize = AtomicUsize::new(0);
static IN_DRIVERS: AtomicUsize = AtomicUsize::new(0);

impl Stage {
    pub fn is_reached(self) -> bool {
        STAGE.load(SeqCst) >= self as u8
    }
}

/// Must come after the drivers were loaded, so that our handler runs before theirs.
pub fn watch_for_exit() {
    extern "C" fn on_exit() {
        // A forked child has none of our threads, and none of the work is its own.
        if crate::base::process::is_forked() {
            return;
        }
        if crate::base::process::threads_are_gone() {
            return STAGE.store(Stage::Halted as u8, SeqCst);
        }
        for (stage, awaited) in [
            (Stage::Begun, &BARRIER_PERMITS),
            (Stage::Cancelling, &BARRIER_PERMITS),
            (Stage::Halted, &IN_DRIVERS),
        ] {
            let (pending, mut timeout) = (awaited.load(SeqCst), Timeout::new(TIMEOUT));
            STAGE.store(stage as u8, SeqCst);
            if matches!(stage, Stage::Cancelling) && pending > 0 {
                catch_panic(|| {
                    log::warn!(
                        "the process is exiting, so enqueued copies that have not ended within two seconds are cancelled ({pending} of them). Wait for them before exit, with clferry_finish in C"
                    )
                });
            }
            while awaited.load(SeqCst) > 0 && !timeout.has_expired() {
                thread::sleep(Duration::from_micros(150));
            }
        }
    }
    static HOOK: Once = Once::new();
    // SAFETY: `on_exit` takes no arguments, does not unwind, and uses only statics.
    #[allow(unsafe_code)]
    HOOK.call_once(|| _ = unsafe { libc::atexit(on_exit) });
}

/// Permits its holder to block an app's queues with barriers. The exit handler waits until it drops.
pub struct BarrierPermit(());

impl BarrierPermit {
    /// `None` once the process is exiting, since no thread of ours would unblock the queues again.
    pub fn try_new() -> Option<Self> {
        BARRIER_PERMITS.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| !Stage::Begun.is_reached())
    }
}

impl Drop for BarrierPermit {
    fn drop(&mut self) {
        BARRIER_PERMITS.fetch_sub(1, SeqCst);
    }
}

/// Runs work on a thread of ours that the process would not otherwise wait for at exit.
pub fn before_exit<T>(work: impl FnOnce() -> T) -> T {
    let _inside = DriverGuard::enter(|| ());
    work()
}

/// While this lives, a thread of ours may call a driver, and the exit handler waits for it.
pub struct DriverGuard(());

impl DriverGuard {
    /// `None` once our threads are halted.
    pub fn try_new() -> Option<Self> {
        IN_DRIVERS.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| !Stage::Halted.is_reached())
    }

    /// Once our threads are halted it never returns, and calls `when_halted` each time it is woken.
    pub fn enter(when_halted: impl Fn()) -> Self {
        loop {
            if let Some(inside) = Self::try_new() {
                return inside;
            }
            when_halted();
            thread::park();
        }
    }
}

impl Drop for DriverGuard {
    fn drop(&mut self) {
        IN_DRIVERS.fetch_sub(1, SeqCst);
    }
}
