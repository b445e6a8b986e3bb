//! The way to any rank through MPI.

#[doc(hidden)]
pub mod backend;
pub mod duplex;
pub mod mailbox;
pub mod table;

use std::sync::Arc;

use self::mailbox::Posted;
use super::endpoint::lane::{Arrival, Lane};
use super::frame::{Carrier, Packet};
use super::path::Path;
use super::receipt::Receipt;
use super::slots::{SlotSet, WireSlot};
use super::{Wire, unexpected_packet};
use crate::base::direction::Direction;
use crate::base::error::Result;

/// Each chunk is an MPI message of its own, from one of the sender's slots to one of the receiver's.
pub struct NetworkWire(pub Arc<SlotSet>);

impl Wire for NetworkWire {
    fn path(&self) -> Path {
        Path::Network
    }

    fn slots(&self) -> &Arc<SlotSet> {
        &self.0
    }

    fn send(&self, lane: &Lane, slot: WireSlot) -> Result<Receipt> {
        let tag = lane.endpoint.mailbox.take_chunk_tag()?;
        lane.send(Packet::Chunk(Carrier::Network { len: slot.len(), tag: tag.number }))?;
        let (call, receipt) = Posted::chunk_send(lane.peer(), tag, slot);
        lane.post_chunk(Direction::Read, call);
        Ok(receipt)
    }

    fn slot_for(&self, chunk: &Arrival) -> Result<Option<WireSlot>> {
        match chunk.carrier().len() {
            len if len <= self.0.len => self.0.take_or_allocate(len),
            _ => Err(unexpected_packet(chunk.sender)),
        }
    }

    fn receive(&self, lane: &Lane, chunk: &mut Arrival, slot: &WireSlot) -> Result<Receipt> {
        let tag = chunk.take_network_tag().ok_or_else(|| unexpected_packet(chunk.sender))?;
        let (call, receipt) = Posted::chunk_receive(chunk.sender, tag, slot.clone());
        lane.post_chunk(Direction::Write, call);
        Ok(receipt)
    }
}
