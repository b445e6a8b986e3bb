//! The ways to other ranks. Nothing here blocks, and nothing here touches a device.
//!
//! An [`Endpoint`](endpoint::Endpoint) carries short *frames* between the ranks of a communicator: through
//! shared memory within a node, and through MPI otherwise. A [`Lane`] is the frames of one message. The
//! bytes of a long message go beside its lane, a slot at a time, by a [`Wire`].

pub mod endpoint;
pub mod frame;
pub mod mpi;
pub mod path;
pub mod polling;
pub mod receipt;
pub mod shm;
pub mod slots;
pub mod staging;

use std::sync::Arc;

use self::endpoint::lane::{Arrival, Lane};
use self::path::Path;
use self::receipt::Receipt;
use self::slots::{SlotSet, WireSlot};
use crate::base::error::{Error, Result};

pub type Rank = i32;

/// The app's tags are those of MPI. Negative tags are ours, and no wildcard accepts them.
pub type Tag = i64;

/// The tags below this one are those of exchanges.
pub const COLLECTIVE_TAG: Tag = -1;

/// One direction of a way to another rank.
pub trait Wire: Send + Sync {
    fn path(&self) -> Path;

    /// The slots that the chunks pass through at this end.
    fn slots(&self) -> &Arc<SlotSet>;

    /// Posts a slot that holds the lane's next chunk. Once the receipt is done, the chunk needs
    /// nothing more of this rank.
    fn send(&self, lane: &Lane, slot: WireSlot) -> Result<Receipt>;

    /// The slot for a chunk that has been announced, or `None` if no slot is free yet.
    fn slot_for(&self, chunk: &Arrival) -> Result<Option<WireSlot>>;

    /// Posts the receive of a chunk. Once the receipt is done, the bytes are in the slot.
    fn receive(&self, lane: &Lane, chunk: &mut Arrival, slot: &WireSlot) -> Result<Receipt>;
}

/// The error for a packet that the protocol does not allow at this point.
pub fn unexpected_packet(rank: Rank) -> Error {
    Error::Remote { rank, reason: "it sent a packet that is damaged, or out of place".into() }
}
