//! The sender's side of one rendezvous, from `ClearToSend` to the receiver's final answer.

use super::compression::{Encoder, Segment};
use std::collections::VecDeque;

use super::backend::InFlight;
use super::operation::{Envelope, Operation};
use super::path::Path;
use super::protocol::ControlMessage;
use super::region::TransferGroup;
use super::resources::Resources;
use super::slots::{Slot, SlotSet};
use super::staging::SlotTimeout;
use crate::base::error::{Error, Result};
use crate::planner::chunks::Chunking;

/// For each path, whether one receiver has mapped our slots; `None` until it has been asked to.
pub type PeerMappings = [Option<bool>; Path::ALL.len()];

pub struct RendezvousSend {
    envelope: Envelope,
    operation: Operation,
    /// Starts as the receiver's best path, and falls back until both ends can use it.
    path: Path,
    /// The longest chunk that the receiver takes over the network.
    max_chunk: usize,
    handshake: Handshake,
    encoder: Option<Encoder>,
    /// What is being cut into chunks, and where the next of them starts. Without an encoder it is the
    /// whole message.
    segment: Option<(Segment, usize)>,
    /// Each with the `Compressed` message that must precede it, if any.
    reading: VecDeque<(Slot, TransferGroup, Option<ControlMessage>)>,
    sending: VecDeque<InFlight<Slot>>,
    /// Shared slots that a `Chunk` has named, and that the receiver has not freed yet.
    lent: VecDeque<Slot>,
    slot_timeout: SlotTimeout,
    local_result: Result<()>,
    remote_result: Option<Result<()>>,
}

/// The progress of sharing our slots for `path`. A `Slot` here holds a probe's test data.
enum Handshake {
    Start,
    #[cfg(feature = "cuda")]
    WritingSample(Slot, TransferGroup, Vec<u8>),
    AwaitingReply(#[allow(dead_code, reason = "kept from other messages")] Option<Slot>),
    Answered(bool),
    Complete,
}

impl RendezvousSend {
    pub fn new(
        envelope: Envelope,
        operation: Operation,
        path: Path,
        max_chunk: usize,
        encoder: Option<Encoder>,
    ) -> Self {
        let segment =
            Segment::whole(&operation.region).filter(|_| encoder.is_none()).map(|whole| (whole, 0));
        let (reading, sending, lent, slot_timeout) = Default::default();
        Self {
            envelope,
            operation,
            path,
            max_chunk,
            handshake: Handshake::Start,
            encoder,
            segment,
            reading,
            sending,
            lent,
            slot_timeout,
            local_result: Ok(()),
            remote_result: None,
        }
    }

    pub fn handle(&mut self, message: ControlMessage, body: &[u8]) {
        match message {
            ControlMessage::Shared { usable } => self.handshake = Handshake::Answered(usable),
            ControlMessage::SlotFreed => {
                self.lent.pop_front().map_or((), |slot| self.note_sent(&slot))
            }
            ControlMessage::RecvFailed { .. } => {
                self.remote_result = Some(Err(self.envelope.failure(body)))
            }
            _ => self.remote_result = Some(Ok(())),
        }
    }

    /// Moves the chunks along, and returns whether the message has ended.
    pub fn advance(&mut self, resources: &mut Resources, mappings: &mut PeerMappings) -> bool {
        if self.local_result.is_ok() && !self.negotiate_path(resources, mappings) {
            return false;
        }
        while let Some(slot) = self.sending.front_mut().and_then(InFlight::test) {
            self.sending.pop_front();
            self.note_sent(&slot);
            resources.steps += 1;
        }
        self.send_finished_chunks(resources);
        while self.local_result.is_ok() && self.read_next(resources) {
            resources.steps += 1;
        }
        self.remote_result.is_some()
            && self.reading.is_empty()
            && self.sending.is_empty()
            && self.encoder.as_mut().is_none_or(Encoder::is_idle)
    }

    fn note_sent(&mut self, slot: &Slot) {
        self.encoder.iter_mut().for_each(|encoder| encoder.note_sent(slot.len()));
    }

    /// Fails the message at this end, and tells the receiver.
    fn abort(&mut self, resources: &mut Resources, error: Error) {
        let reason = error.to_string();
        resources.transport.send_control_with(
            self.envelope.peer,
            ControlMessage::Abort,
            reason.as_bytes(),
        );
        self.local_result = Err(error);
    }

    /// Fails the message because its receiver has gone. Only the reads that have begun are awaited.
    pub fn abandon(&mut self, error: Error) {
        self.sending.clear();
        self.lent.clear();
        if self.remote_result.is_none() {
            self.local_result = self.local_result.clone().and(Err(error.clone()));
            self.remote_result = Some(Err(error));
        }
    }

    pub fn end(self) {
        self.operation.end(
            self.envelope,
            self.local_result.and(self.remote_result.unwrap_or(Ok(()))).map(|()| self.path),
        );
    }

    /// Continues the handshake, and returns whether both ends have agreed on a path.
    fn negotiate_path(&mut self, resources: &mut Resources, mappings: &mut PeerMappings) -> bool {
        loop {
            self.handshake = match std::mem::replace(&mut self.handshake, Handshake::Start) {
                Handshake::Start => {
                    self.path = self
                        .path
                        .min(resources.best_path(self.envelope.peer, &self.operation.region));
                    #[cfg(feature = "cuda")]
                    if self.path == Path::SharedDevice
                        && !resources.device_slots.open(&resources.staging, &self.operation.region)
                    {
                        self.path = Path::SharedRing;
                    }
                    match (self.path, mappings[self.path as usize]) {
                        (Path::Network, _) | (_, Some(true)) => Handshake::Complete,
                        (Path::SharedRing, None) => {
                            let id = resources.staging.ring_id;
                            self.share(resources, None, &id)
                        }
                        #[cfg(feature = "cuda")]
                        (Path::SharedDevice, None)
                            if let Some((slot, transfers, probe_info)) =
                                resources.device_slots.sample(&resources.core) =>
                        {
                            Handshake::WritingSample(slot, transfers, probe_info)
                        }
                        _ => {
                            self.path = Path::ALL[self.path as usize - 1];
                            Handshake::Start
                        }
                    }
                }
                #[cfg(feature = "cuda")]
                Handshake::WritingSample(slot, mut transfers, probe_info) => match transfers.poll()
                {
                    Some(Ok(())) => self.share(resources, Some(slot), &probe_info),
                    Some(Err(error)) => self.sharing_failed(&error),
                    None => {
                        self.handshake = Handshake::WritingSample(slot, transfers, probe_info);
                        return false;
                    }
                },
                Handshake::Answered(usable) => {
                    mappings[self.path as usize] = Some(usable);
                    Handshake::Start
                }
                waiting @ (Handshake::AwaitingReply(_) | Handshake::Complete) => {
                    self.handshake = waiting;
                    return matches!(self.handshake, Handshake::Complete);
                }
            };
        }
    }

    fn slots<'a>(&self, resources: &'a Resources) -> &'a SlotSet {
        #[cfg(feature = "cuda")]
        if let Some(device_slots) =
            resources.device_slots.slots().filter(|_| self.path == Path::SharedDevice)
        {
            return device_slots;
        }
        &resources.staging.send_slots
    }

    fn share(&self, resources: &mut Resources, sample: Option<Slot>, body: &[u8]) -> Handshake {
        let (slots, peer) = (self.slots(resources), self.envelope.peer);
        let descriptor = slots
            .descriptor
            .as_ref()
            .ok_or_else(|| std::io::Error::other("the system gave no shared memory"));
        if let Err(error) = descriptor.and_then(|descriptor| {
            resources.fd_channel.send(&resources.node_peers[&peer], 0, descriptor)
        }) {
            return self.sharing_failed(&error);
        }
        let message = ControlMessage::Share {
            path: self.path,
            slots: slots.count(),
            len: slots.len,
            sample: sample.as_ref().map_or(0, |slot| slot.index),
        };
        resources.transport.send_control_with(peer, message, body);
        Handshake::AwaitingReply(sample)
    }

    fn sharing_failed(&self, error: &dyn std::error::Error) -> Handshake {
        log::warn!("messages to rank {} do not go by {}: {error}", self.envelope.peer, self.path);
        Handshake::Answered(false)
    }

    /// Starts to read the next chunk, and returns false if there is none yet, or no slot for it.
    fn read_next(&mut self, resources: &mut Resources) -> bool {
        // A message that stays in the GPUs' memory is faster than the kernels.
        if self.path == Path::SharedDevice && self.encoder.take().is_some() {
            self.segment = Segment::whole(&self.operation.region).map(|whole| (whole, 0));
        }
        if self.segment.is_none() {
            match self.encoder.as_mut().and_then(Encoder::next) {
                Some(Ok(segment)) => self.segment = Some((segment, 0)),
                Some(Err(error)) => self.abort(resources, error),
                None => {}
            }
        }
        let (region, slots) = (&self.operation.region, self.slots(resources));
        let Some((Segment { source, compressed }, next)) = &mut self.segment else { return false };
        let chunk = match self.path {
            Path::Network => {
                Chunking::STAGED.overlapped(region.len(), slots.len.min(self.max_chunk)).chunk
            }
            Path::SharedRing => Chunking::STAGED.overlapped(region.len(), slots.len).chunk,
            Path::SharedDevice => slots.len,
        };
        let len = chunk.min(source.len() - *next);
        let idle = self.reading.is_empty() && self.sending.is_empty() && self.lent.is_empty();
        let Some(mut slot) = self.slot_timeout.acquire(slots, region, len, self.max_chunk, idle)
        else {
            return false;
        };
        slot.path = slot.path.min(self.path);

        let transfers = source.copy_chunk(*next, &slot, false);
        let announcement = compressed.take().map(|(element, len)| {
            self.operation.saved_bytes += len - source.len();
            ControlMessage::Compressed { len, stream_len: source.len(), element }
        });
        *next += slot.len();
        self.segment.take_if(|(segment, next)| *next == segment.source.len());
        self.reading.push_back((slot, transfers, announcement));
        true
    }

    /// Hands the chunks that have been read to the receiver, in order.
    fn send_finished_chunks(&mut self, resources: &mut Resources) {
        let peer = self.envelope.peer;
        while let Some(read) = self.reading.front_mut().and_then(|first| first.1.poll())
            && let Some((slot, _, announcement)) = self.reading.pop_front()
        {
            resources.steps += 1;
            if self.local_result.is_err() {
                continue;
            }
            if let Err(error) = read {
                self.abort(resources, error);
                continue;
            }
            announcement
                .into_iter()
                .for_each(|message| resources.transport.send_control(peer, message));
            resources.transport.send_control(
                peer,
                ControlMessage::Chunk { path: slot.path, index: slot.index, len: slot.len() },
            );
            match slot.path {
                Path::Network => self.sending.push_back(resources.transport.send_chunk(peer, slot)),
                _ => self.lent.push_back(slot),
            }
        }
    }
}
