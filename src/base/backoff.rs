//! How a polling thread backs off: it spins while there is progress, and then sleeps ever longer.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

/// With few cores, a CPU device needs the core that a spinning thread would take.
static SPARE_CORES: LazyLock<bool> =
    LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 4));

const MAX_SLEEP: Duration = Duration::from_millis(1);

pub struct Backoff {
    quiet_since: Instant,
    /// After this, each round of spinning offers the core to other threads.
    yield_after: Duration,
    spin: Duration,
}

impl Backoff {
    /// It spins for longer than a chunk takes on a link.
    pub fn new() -> Self {
        let spin = Duration::from_micros(if *SPARE_CORES { 1000 } else { 100 });
        Self { yield_after: spin / 5, ..Self::spinning_for(spin) }
    }

    pub fn spinning_for(spin: Duration) -> Self {
        Self { quiet_since: Instant::now(), yield_after: Duration::from_micros(20), spin }
    }

    /// After a round of polling: spins, or returns how long the caller should sleep.
    pub fn rest(&mut self, progressed: bool) -> Option<Duration> {
        let now = Instant::now();
        if progressed {
            self.quiet_since = now;
        }
        let quiet = now - self.quiet_since;
        if quiet < self.yield_after {
            std::hint::spin_loop();
        } else if quiet < self.spin {
            std::thread::yield_now();
        } else {
            // Oversleeping then adds a bounded share to any wait.
            return Some((quiet / 16).min(MAX_SLEEP));
        }
        None
    }
}
