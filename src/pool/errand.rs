//! Pinning waits for a device inside blocking calls, so it runs on a thread that can be abandoned.

use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use crate::error::{Error, Result};
use crate::exit::Inside;

/// Gives `None` if `work` outlasts `patience`. Then `abandoned` has run, and `returned` runs if and
/// when the work has ended and its result has been dropped.
pub fn run<T: Send + 'static>(
    inside: Inside,
    patience: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
    abandoned: impl FnOnce(),
    returned: impl FnOnce() + Send + 'static,
) -> Option<Result<T>> {
    // With no room, so that the sender knows whether its result was taken.
    let (sender, receiver) = sync_channel(0);
    let errand = move || {
        if sender.send(work()).map_err(drop).is_err() {
            returned();
        }
    };
    if let Err(error) = inside.spawn("clferry-pin", errand) {
        return Some(Err(Error::Invalid(format!("cannot start a thread to pin memory: {error}"))));
    }
    match receiver.recv_timeout(patience) {
        Ok(outcome) => Some(outcome),
        Err(RecvTimeoutError::Disconnected) => Some(Err(Error::Panic("while pinning".into()))),
        Err(RecvTimeoutError::Timeout) => {
            abandoned();
            None
        }
    }
}
