//! The ways between the ranks of one node, which need no MPI.

#[cfg(target_os = "linux")]
mod fd_channel;
#[cfg(target_os = "linux")]
mod mapping;
pub mod rings;
#[cfg(not(target_os = "linux"))]
mod unsupported;

use std::sync::Arc;

#[cfg(not(target_os = "linux"))]
pub use self::unsupported::{Address, Descriptor, FdChannel, Mapping};
#[cfg(target_os = "linux")]
pub use self::{
    fd_channel::{Address, FdChannel},
    mapping::{Descriptor, Mapping},
};
use super::endpoint::lane::{Arrival, Lane};
use super::frame::{Carrier, FRAME_ROOM};
use super::path::Path;
use super::receipt::Receipt;
use super::slots::{SlotSet, WireSlot};
use super::{Wire, unexpected_packet};
use crate::base::error::Result;

/// The sender's slots, in host or device memory, which the receiver has mapped.
pub struct SharedWire(pub Arc<SlotSet>);

impl Wire for SharedWire {
    fn path(&self) -> Path {
        self.0.path
    }

    fn slots(&self) -> &Arc<SlotSet> {
        &self.0
    }

    fn send(&self, lane: &Lane, slot: WireSlot) -> Result<Receipt> {
        let (len, path) = (slot.len(), self.path());
        if let Some(lease) = slot.lease {
            let index = lease.index;
            return lane.lend(Box::new(lease), |loan| Carrier::Shared { len, path, index, loan });
        }
        // The receiver cannot see heap memory. Waiting for the loan keeps such chunks from piling up.
        let (receipt, outstanding) = Receipt::new();
        let bytes = slot.span().to_vec_with_room(FRAME_ROOM);
        lane.lend(Box::new(outstanding), |loan| Carrier::Inline { bytes, loan: Some(loan) })?;
        Ok(receipt)
    }

    fn slot_for(&self, chunk: &Arrival) -> Result<Option<WireSlot>> {
        let slot = match *chunk.carrier() {
            Carrier::Shared { len, index, .. } => self.0.named(index, len),
            _ => None,
        };
        slot.map(Some).ok_or_else(|| unexpected_packet(chunk.sender))
    }

    fn receive(&self, _: &Lane, _: &mut Arrival, _: &WireSlot) -> Result<Receipt> {
        Ok(Receipt::default())
    }
}
