//! The caller's handle to a send or receive.

use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

#[cfg(doc)]
use crate::base::error::Error;
use crate::base::error::Result;
use crate::core::channel::check_thread;
use crate::schedule::Report;
use crate::schedule::transfer::Transfer;
use crate::wire::endpoint::lane::{Envelope, Lane};
use crate::wire::path::Path;

/// What a finished send or receive did.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Status {
    /// The rank at the other end.
    pub peer: i32,
    /// The message's tag.
    pub tag: i32,
    /// Its length.
    pub bytes: usize,
    /// What its path carried, which is less than `bytes` if it was [compressed](crate::Compression).
    pub link_bytes: usize,
    /// The path that it took.
    pub path: Path,
    /// Wall time from this end's call to the end.
    pub elapsed: Duration,
}

/// A message that waits for its receive.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probed {
    /// The rank that sends it.
    pub peer: i32,
    /// Its tag.
    pub tag: i32,
    /// Its length.
    pub bytes: usize,
}

/// A send or receive in progress. It stays on its thread. Dropping it only detaches it, and the message's
/// bytes are then in use until the message has ended.
///
#[cfg_attr(feature = "mpi", doc = "```compile_fail,E0277")]
#[cfg_attr(not(feature = "mpi"), doc = "```text")]
/// fn wait_elsewhere(request: clferry::mpi::Request<'static>) {
///     std::thread::spawn(move || request.wait());
/// }
/// ```
#[must_use = "only a wait tells whether the message has arrived"]
pub struct Request<'a> {
    pub(super) message: Message,
    pub(super) communicator: PhantomData<&'a Rc<()>>,
}

/// A message's job and its lane. It may outlive its communicator.
pub struct Message {
    pub(super) transfer: Transfer,
    pub(super) lane: Arc<Lane>,
}

impl Message {
    pub fn wait(&self) -> Result<Status> {
        self.check_can_wait()?;
        self.lane.note_awaited();
        self.status(self.transfer.wait())
    }

    /// As `wait`, but `None` if `timeout` passes first.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Status>> {
        if let Err(error) = self.check_can_wait() {
            return Some(Err(error));
        }
        self.transfer.wait_timeout(timeout).map(|outcome| self.status(outcome))
    }

    /// The position of the first of some messages to end. It is `None` if there are none, or if `timeout`
    /// passes first.
    pub fn first_to_end(messages: &[&Self], timeout: Option<Duration>) -> Result<Option<usize>> {
        messages.iter().try_for_each(|message| message.check_can_wait())?;
        let Some(scheduler) = messages.first().map(|first| &first.transfer.scheduler) else {
            return Ok(None);
        };
        let ended = || {
            let found = messages.iter().position(|Self { transfer, .. }| {
                if !Arc::ptr_eq(&transfer.scheduler, scheduler) {
                    transfer.scheduler.drive(&transfer.job);
                }
                transfer.job.has_ended()
            });
            // The wait for such a receive fails it.
            let is_hopeless = || {
                timeout.is_none()
                    && messages.iter().all(|message| message.lane.has_no_sender_left())
            };
            found.or_else(|| is_hopeless().then_some(0))
        };
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Ok(scheduler.wait_on_ranks(None, deadline, ended))
    }

    /// Drops `owner` once the message has ended.
    pub fn keep_until_ended(&self, owner: impl Send + 'static) {
        self.transfer.job.keep_until_ended(owner);
    }

    pub fn check_thread(&self) -> Result<()> {
        check_thread(&self.lane.endpoint)
    }

    fn check_can_wait(&self) -> Result<()> {
        self.check_thread()?;
        let endpoint = &self.lane.endpoint;
        if !self.transfer.job.has_ended()
            && let Err(error) = endpoint.mailbox.check_running()
        {
            endpoint.shut(&error);
        }
        Ok(())
    }

    fn status(&self, outcome: Result<Report>) -> Result<Status> {
        let Report { route, bytes, link_bytes, elapsed, .. } = outcome?;
        let Envelope { peer, tag, .. } = self.lane.envelope();
        Ok(Status { peer, tag: tag as i32, bytes, link_bytes, path: Path::of(route), elapsed })
    }
}

impl Request<'_> {
    /// Blocks until the message has arrived or failed. It can be called again.
    ///
    /// # Errors
    /// [`Error::MessageLength`]; this end's own failure; or [`Error::Remote`] for the other end's.
    pub fn wait(&self) -> Result<Status> {
        self.message.wait()
    }

    /// Moves all messages along without waiting, and says how this message ended, if it has. That counts
    /// as the wait.
    pub fn try_wait(&self) -> Option<Result<Status>> {
        self.message.wait_timeout(Duration::ZERO)
    }

    /// Waits for all of the requests, even if some fail, and then gives their statuses or the first error.
    pub fn wait_all(requests: &[Self]) -> Result<Vec<Status>> {
        let outcomes: Vec<_> = requests.iter().map(Self::wait).collect();
        outcomes.into_iter().collect()
    }

    /// Waits for the first of the requests to end, and gives its position with its outcome. Remove that
    /// request before the next call. It is `None` if there are none.
    pub fn wait_any(requests: &[Self]) -> Option<(usize, Result<Status>)> {
        let messages: Vec<_> = requests.iter().map(|request| &request.message).collect();
        // A request that cannot be waited for says so itself.
        let first = Message::first_to_end(&messages, None).unwrap_or(Some(0))?;
        Some((first, requests[first].wait()))
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("outcome", &self.message.transfer.job.outcome()).finish()
    }
}
