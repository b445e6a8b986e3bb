//! The thread that drives the jobs which nobody is waiting for.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Scheduler;
use super::backoff::Backoff;
use crate::error::{Error, Result};
use crate::exit::{Inside, watch_for_exit};
use crate::sync::lock;

/// For this long after the last submission the thread looks for work by itself, once per
/// `GLANCE`, so that a short copy need not pay for waking it.
const LINGER: Duration = Duration::from_millis(10);
const GLANCE: Duration = Duration::from_micros(150);

/// How often commands that timed out are asked after.
const STUCK_GLANCE: Duration = Duration::from_millis(20);

pub fn start(scheduler: Arc<Scheduler>) -> Result<JoinHandle<()>> {
    watch_for_exit();
    let thread = thread::Builder::new().name("clferry".into()).spawn(move || {
        let _inside = run(&scheduler);
        scheduler.means.trace.inspect(|trace| trace.flush());
        // Commands that never ended may still use what their work holds.
        std::mem::forget(std::mem::take(&mut *lock(&scheduler.stuck)));
        drop(scheduler);
    });
    thread.map_err(|error| Error::Invalid(format!("cannot start the engine's thread: {error}")))
}

fn enter(scheduler: &Scheduler) -> Inside {
    // Those who counted on this thread must now drive their work themselves.
    Inside::enter(|| {
        let jobs = lock(&scheduler.board).jobs();
        jobs.iter().for_each(|job| job.rouse());
    })
}

/// Steps out of the drivers for a rest, and never comes back if the process is exiting.
fn pause(scheduler: &Scheduler, inside: Inside, rest: impl FnOnce()) -> Inside {
    drop(inside);
    rest();
    enter(scheduler)
}

fn run(scheduler: &Scheduler) -> Inside {
    let mut inside = enter(scheduler);
    let mut backoff = Backoff::new();
    let (mut seen, mut active) = (0, Instant::now());
    loop {
        let any_stuck = scheduler.poll_stuck();
        if scheduler.deputies.load(SeqCst) == 0
            && let Some(progressed) = scheduler.drive_unattended()
        {
            inside = pause(scheduler, inside, || {
                backoff.rest(progressed).map_or((), thread::park_timeout)
            });
            continue;
        }
        if scheduler.closed.load(SeqCst) && scheduler.counters().pending == 0 {
            return inside;
        }
        let nudges = scheduler.nudges.load(SeqCst);
        if std::mem::replace(&mut seen, nudges) != nudges {
            active = Instant::now();
        } else if active.elapsed() < LINGER {
            inside = pause(scheduler, inside, || thread::park_timeout(GLANCE));
        } else {
            scheduler.asleep.store(true, SeqCst);
            // Whoever nudges after this check sees `asleep`, and wakes us.
            if scheduler.nudges.load(SeqCst) == seen {
                inside = pause(scheduler, inside, || {
                    if any_stuck { thread::park_timeout(STUCK_GLANCE) } else { thread::park() }
                });
            }
            scheduler.asleep.store(false, SeqCst);
        }
        backoff = Backoff::new();
    }
}
