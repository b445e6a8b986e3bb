//! The record of one send or receive, from the call that posts it until it ends.

use std::cell::OnceCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::path::Path;
use super::region::{Region, TransferGroup};
use super::slots::Slot;
use crate::base::error::{Error, Result};
use crate::memory::reservation::Reservation;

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

pub(super) type Outcome = Rc<OnceCell<Result<Status>>>;

/// A send or receive that has not ended. It reserves its bytes against conflicting work.
pub(super) struct Operation {
    pub region: Region,
    _reservation: Option<Reservation>,
    pub outcome: Outcome,
    began: Instant,
    /// Whether the caller only waits for it, so that its copy may run on the caller's thread.
    pub blocking: bool,
    /// How many bytes compression has kept off the link.
    pub saved_bytes: usize,
}

/// Identifies a message.
#[derive(Debug, Clone, Copy)]
pub(super) struct Envelope {
    pub peer: i32,
    pub tag: i32,
    /// The ID that the sender gave the message.
    pub id: u64,
}

impl Envelope {
    pub fn failure(self, reason: &[u8]) -> Error {
        Error::Remote { rank: self.peer, reason: String::from_utf8_lossy(reason).into_owned() }
    }
}

impl Operation {
    pub fn new(mut region: Region, write: bool) -> Result<Self> {
        region.marks = region.storage.mark_streams().collect::<Result<_>>()?;
        let _reservation = region.reserve(write)?;
        Ok(Self {
            region,
            _reservation,
            outcome: Outcome::default(),
            began: Instant::now(),
            blocking: false,
            saved_bytes: 0,
        })
    }

    /// Copies a whole eager message into the slot or, if `to_region`, from the slot into the
    /// region.
    pub fn copy_eager(&self, slot: &Slot, to_region: bool) -> TransferGroup {
        if self.blocking {
            self.region.copy_blocking(slot, to_region)
        } else {
            self.region.copy_chunk(0, slot, to_region)
        }
    }

    pub fn end(self, Envelope { peer, tag, .. }: Envelope, outcome: Result<Path>) {
        let (bytes, elapsed) = (self.region.len(), self.began.elapsed());
        let link_bytes = bytes - self.saved_bytes;
        let _ = self.outcome.set(outcome.map(|path| Status {
            peer,
            tag,
            bytes,
            link_bytes,
            path,
            elapsed,
        }));
    }

    pub fn fail(self, error: Error) {
        let _ = self.outcome.set(Err(error));
    }
}
