//! Waits that Ctrl-C can interrupt.

use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::convert::call;

/// A wait checks for Ctrl-C this often.
const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);

/// Calls `wait_at_most` until it gives an outcome, or `None` once `timeout` seconds have passed.
pub fn interruptibly<T: Send>(
    py: Python<'_>,
    timeout: f64,
    wait_at_most: impl Fn(Duration) -> Option<clferry::Result<T>> + Sync,
) -> PyResult<Option<T>> {
    let began = Instant::now();
    loop {
        let left = (timeout - began.elapsed().as_secs_f64()).max(0.0);
        let time = Duration::try_from_secs_f64(left)
            .map_or(SIGNAL_INTERVAL, |left| left.min(SIGNAL_INTERVAL));
        let found = call(py, || wait_at_most(time).transpose())?;
        if found.is_some() || time < SIGNAL_INTERVAL {
            return Ok(found);
        }
        py.check_signals()?;
    }
}
