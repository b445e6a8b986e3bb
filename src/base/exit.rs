//! What becomes of work in flight when the process exits.
//!
//! Our threads must leave the drivers before those are torn down. The app's older exit handlers and
//! static destructors run in between, and may wait for a transfer or for their own queues.
//!
//! A driver's compiler makes statics as it goes, and those are destroyed before our exit handler runs.
//! So builds and probes have to end sooner, when the main thread announces the exit.

use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicUsize};
use std::thread;
use std::time::Duration;

use crate::base::process;
use crate::base::sync::catch_panic;
use crate::base::timeout::Timeout;

#[derive(Clone, Copy)]
pub enum Stage {
    /// Probes stop. Only the main thread reaches this ahead of all exit handlers, and only with glibc.
    Announced = 1,
    /// Copies that hold an app's queues may still end, but no new one may hold any.
    Begun,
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
static BUILDS: AtomicUsize = AtomicUsize::new(0);
static PROBES: AtomicUsize = AtomicUsize::new(0);

impl Stage {
    pub fn is_reached(self) -> bool {
        STAGE.load(SeqCst) >= self as u8
    }
}

fn wait_for_zero(count: &AtomicUsize, limit: Duration) {
    let mut timeout = Timeout::new(limit);
    while count.load(SeqCst) > 0 && !timeout.has_expired() {
        thread::sleep(Duration::from_micros(150));
    }
}

/// glibc's `exit` destroys its caller's thread-locals before it runs any handler, and nothing else
/// destroys the main thread's.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
mod main_thread {
    use super::{BUILDS, Duration, PROBES, STAGE, SeqCst, Stage, TIMEOUT, process, wait_for_zero};

    /// A build cannot be stopped, and takes seconds on a busy host.
    const BUILD_TIMEOUT: Duration = Duration::from_secs(20);

    struct Announcer;

    impl Drop for Announcer {
        fn drop(&mut self) {
            if !process::is_forked() {
                STAGE.fetch_max(Stage::Announced as u8, SeqCst);
                wait_for_zero(&BUILDS, BUILD_TIMEOUT);
                wait_for_zero(&PROBES, TIMEOUT);
            }
        }
    }

    thread_local!(static ANNOUNCER: Announcer = const { Announcer });

    /// The main thread may never call us, but it usually loads us.
    #[used]
    #[unsafe(link_section = ".init_array")]
    pub static WATCH: extern "C" fn() = watch;

    extern "C" fn watch() {
        // SAFETY: neither call takes an argument or can fail.
        if unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() } {
            let _ = ANNOUNCER.try_with(|_| ());
        }
    }
}

/// Must come after the drivers were loaded, so that our handler runs before theirs.
pub fn watch_for_exit() {
    extern "C" fn on_exit() {
        // A forked child has none of our threads, and none of the work is its own.
        if process::is_forked() {
            return;
        }
        if process::threads_are_gone() {
            return STAGE.store(Stage::Halted as u8, SeqCst);
        }
        for (stage, awaited) in [
            (Stage::Begun, &BARRIER_PERMITS),
            (Stage::Cancelling, &BARRIER_PERMITS),
            (Stage::Halted, &IN_DRIVERS),
        ] {
            let pending = awaited.load(SeqCst);
            STAGE.store(stage as u8, SeqCst);
            if matches!(stage, Stage::Cancelling) && pending > 0 {
                catch_panic(|| {
                    log::warn!(
                        "the process is exiting, so enqueued copies that have not ended within two seconds are cancelled ({pending} of them). Wait for them before exit, with clferry_finish in C"
                    )
                });
            }
            wait_for_zero(awaited, TIMEOUT);
        }
    }
    // The call also makes a linker take the constructor out of a static library.
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    std::hint::black_box(&main_thread::WATCH)();
    static HOOK: Once = Once::new();
    // SAFETY: `on_exit` takes no arguments, does not unwind, and uses only statics.
    #[allow(unsafe_code)]
    HOOK.call_once(|| _ = unsafe { libc::atexit(on_exit) });
}

/// Adds one to a count that an exit waits for, until it drops.
struct Counted(&'static AtomicUsize);

impl Counted {
    fn new(count: &'static AtomicUsize) -> Self {
        count.fetch_add(1, SeqCst);
        Self(count)
    }

    /// It counts before it looks, so either the exit sees it or it sees the exit.
    fn unless_reached(count: &'static AtomicUsize, stage: Stage) -> Option<Self> {
        Some(Self::new(count)).filter(|_| !stage.is_reached())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

/// While this lives, an exit on the main thread waits before it runs any handler.
pub struct CompilerGuard {
    _counted: Counted,
}

impl CompilerGuard {
    pub fn for_build() -> Self {
        Self { _counted: Counted::new(&BUILDS) }
    }

    /// A probe releases its programs as it ends. It may hang, so an exit waits for it only briefly.
    pub fn for_probe() -> Self {
        Self { _counted: Counted::new(&PROBES) }
    }
}

/// Permits its holder to block an app's queues with barriers. The exit handler waits until it drops.
pub struct BarrierPermit {
    _counted: Counted,
}

impl BarrierPermit {
    /// `None` once the process is exiting, since no thread of ours would unblock the queues again.
    pub fn try_new() -> Option<Self> {
        Some(Self { _counted: Counted::unless_reached(&BARRIER_PERMITS, Stage::Begun)? })
    }
}

/// Runs work on a thread of ours that the process would not otherwise wait for at exit.
pub fn before_exit<T>(work: impl FnOnce() -> T) -> T {
    let _inside = DriverGuard::enter(|| ());
    work()
}

/// While this lives, a thread of ours may call a driver, and the exit handler waits for it.
pub struct DriverGuard {
    _counted: Counted,
}

impl DriverGuard {
    /// `None` once our threads are halted.
    pub fn try_new() -> Option<Self> {
        Some(Self { _counted: Counted::unless_reached(&IN_DRIVERS, Stage::Halted)? })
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
