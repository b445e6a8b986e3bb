//! Runs driver calls that may never return on a thread that can be abandoned.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::exit::DriverGuard;
use crate::base::timeout::Timeout;

/// Dropping it abandons the thread, which drops its own result if it ever finishes.
pub struct Worker<T> {
    result: Receiver<Result<T>>,
    timeout: Timeout,
}

impl<T: Send + 'static> Worker<T> {
    /// Starts `work`. The process waits briefly for it at exit.
    pub fn spawn(
        name: &str,
        limit: Duration,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<Self> {
        let guard = DriverGuard::try_new().ok_or(Error::Cancelled)?;
        let (sender, result) = channel();
        let run = move || {
            let _guard = guard;
            let outcome = catch_unwind(AssertUnwindSafe(work));
            drop(sender.send(outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))));
        };
        let started = thread::Builder::new().name(name.into()).spawn(run);
        started
            .map_err(|error| Error::Invalid(format!("cannot start the thread {name}: {error}")))?;
        Ok(Self { result, timeout: Timeout::new(limit) })
    }

    /// The work's result, or the error from `timed_out` once its time is up. `None` while it runs.
    pub fn poll(&mut self, timed_out: impl Fn() -> Error) -> Option<Result<T>> {
        self.wait_for(Duration::ZERO, timed_out)
    }

    /// Blocks until `poll` would give a result.
    pub fn wait(mut self, timed_out: impl Fn() -> Error) -> Result<T> {
        loop {
            if let Some(result) = self.wait_for(self.timeout.max_gap(), &timed_out) {
                return result;
            }
        }
    }

    fn wait_for(&mut self, time: Duration, timed_out: impl Fn() -> Error) -> Option<Result<T>> {
        match self.result.recv_timeout(time) {
            Ok(result) => Some(result),
            Err(RecvTimeoutError::Timeout) if !self.timeout.has_expired() => None,
            Err(_) => Some(Err(timed_out())),
        }
    }
}
