//! The caller's handle to a send or receive.

use std::fmt;
use std::marker::PhantomData;

use super::matching::ReceiveKey;
use super::operation::{Outcome, Status};
use super::progress::{self, ProgressHandle};
#[cfg(doc)]
use crate::base::error::Error;
use crate::base::error::Result;

/// A send or receive in progress. It stays on its thread, and moves only while that thread is in a
/// call of a communicator or a request. Dropping it only detaches it.
///
#[cfg_attr(feature = "mpi", doc = "```compile_fail,E0277")]
#[cfg_attr(not(feature = "mpi"), doc = "```text")]
/// fn wait_elsewhere(request: clferry::mpi::Request<'static>) {
///     std::thread::spawn(move || request.wait());
/// }
/// ```
#[must_use = "a message moves only while something waits for it or tests it"]
pub struct Request<'a> {
    pub(super) progress: ProgressHandle,
    pub(super) communicator: PhantomData<&'a ()>,
    /// Set for a receive that matched no message when it was posted.
    pub(super) unmatched: Option<ReceiveKey>,
    pub(super) outcome: Outcome,
    /// Whether waiting may block inside a driver. If so, the waiting thread must not take over the
    /// work of the engine's thread.
    pub(super) may_block: bool,
}

impl Request<'_> {
    /// For C, where a request may outlive its communicator. It then gives an error.
    pub(crate) fn unbound(self) -> Request<'static> {
        let Self { progress, unmatched, outcome, may_block, .. } = self;
        Request { progress, communicator: PhantomData, unmatched, outcome, may_block }
    }
    /// Blocks until the message has arrived or failed. It can be called again.
    ///
    /// # Errors
    /// [`Error::MessageLength`]; this end's own failure; or [`Error::Remote`] for the other end's.
    pub fn wait(&self) -> Result<Status> {
        self.progress.poll_until(!self.may_block, || {
            if let Some(key) = self.unmatched {
                self.progress.borrow_mut().fail_if_no_sender_is_left(key);
            }
            self.outcome.get().cloned()
        })?
    }

    /// Moves all messages along without waiting, and says how this one ended, if it has.
    pub fn try_wait(&self) -> Option<Result<Status>> {
        let moved = self.progress.check_running().map(|()| progress::poll_all());
        self.outcome.get().cloned().or(moved.err().map(Err))
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("outcome", &self.outcome.get()).finish()
    }
}
