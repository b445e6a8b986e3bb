//! The thread that drives the jobs which nobody is waiting for, and polls the wires for them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Scheduler;
use super::run_queue::Reach;
use crate::base::backoff::Backoff;
use crate::base::error::{Error, Result};
use crate::base::exit::{DriverGuard, Stage, watch_for_exit};
use crate::base::sync::lock;
use crate::wire::polling::{Poller, poll_all};

/// For this long after the last submission the thread looks for work by itself, once per
/// `POLL_INTERVAL`, so that a short copy need not pay for waking it. While callers do all the work
/// themselves it looks ever less often, since each look takes a core from a CPU device.
const LINGER: Duration = Duration::from_millis(10);
const POLL_INTERVAL: Duration = Duration::from_micros(150);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// How often commands that timed out are polled, and tails that outlast `LINGER`.
const STUCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub fn start(scheduler: Arc<Scheduler>) -> Result<JoinHandle<()>> {
    watch_for_exit();
    let thread = thread::Builder::new().name("clferry".into()).spawn(move || {
        let _inside = run(&scheduler);
        scheduler.resources.trace.inspect(|trace| trace.flush());
        // Commands that never ended may still use what their work holds.
        std::mem::forget(std::mem::take(&mut *lock(&scheduler.stuck)));
        drop(scheduler);
    });
    thread.map_err(|error| Error::Invalid(format!("cannot start the engine's thread: {error}")))
}

fn enter(scheduler: &Scheduler) -> DriverGuard {
    // When this thread is halted, the waiters that relied on it must drive their own jobs.
    DriverGuard::enter(|| {
        let jobs = lock(&scheduler.run_queue).jobs().cloned().collect::<Vec<_>>();
        jobs.iter().for_each(|job| job.wake_waiters());
    })
}

/// Calls `rest` without the guard, so that exit need not wait. It never returns if exit has begun.
fn pause(scheduler: &Scheduler, inside: DriverGuard, rest: impl FnOnce()) -> DriverGuard {
    drop(inside);
    rest();
    enter(scheduler)
}

/// Polls the wires and the jobs. `None` if there is nothing to poll; otherwise whether anything happened.
fn poll_round(scheduler: &Scheduler) -> Option<bool> {
    if scheduler.rank_waiters.load(SeqCst) > 0 {
        return None;
    }
    if Stage::Cancelling.is_reached() {
        let holding: Vec<_> =
            lock(&scheduler.run_queue).jobs().filter(|job| job.holds_app_queues).cloned().collect();
        holding.iter().for_each(|job| scheduler.cancel(job));
    }
    let wires = poll_all(Poller::Engine(scheduler.engine));
    wires.max(scheduler.drive_unawaited(Reach::Ordinary))
}

fn run(scheduler: &Scheduler) -> DriverGuard {
    let mut inside = enter(scheduler);
    let mut backoff = Backoff::new();
    let (mut seen, mut active, mut interval) = (0, Instant::now(), POLL_INTERVAL);
    loop {
        let any_stuck = scheduler.poll_stuck();
        scheduler.drive_due_tails(None);
        if scheduler.closed.load(SeqCst) && scheduler.is_idle() {
            return inside;
        }
        if let Some(progressed) = poll_round(scheduler) {
            inside = pause(scheduler, inside, || {
                backoff.rest(progressed).map_or((), thread::park_timeout)
            });
            interval = if progressed { POLL_INTERVAL } else { interval };
            continue;
        }
        let wake_count = scheduler.wake_count.load(SeqCst);
        if std::mem::replace(&mut seen, wake_count) != wake_count {
            active = Instant::now();
        } else if active.elapsed() < LINGER {
            inside = pause(scheduler, inside, || thread::park_timeout(interval));
            interval = MAX_POLL_INTERVAL.min(interval + interval / 16);
        } else {
            scheduler.asleep.store(true, SeqCst);
            // A call of `wake` after this check sees `asleep`, and unparks this thread.
            if scheduler.wake_count.load(SeqCst) == seen {
                inside = pause(scheduler, inside, || {
                    if any_stuck || scheduler.has_tails() {
                        thread::park_timeout(STUCK_POLL_INTERVAL)
                    } else {
                        thread::park()
                    }
                });
            }
            scheduler.asleep.store(false, SeqCst);
            interval = POLL_INTERVAL;
        }
        backoff = Backoff::new();
    }
}
