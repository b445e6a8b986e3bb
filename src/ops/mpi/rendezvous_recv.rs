//! The receiver's side of one rendezvous.
//!
//! After a failure it still receives every chunk, without writing it, so none is left inside MPI.

use super::compression::Decoder;
use super::region::Region;
use crate::route::codec::Stream;
use std::collections::VecDeque;
use std::sync::Arc;

use super::backend::InFlight;
use super::operation::{Envelope, Operation};
use super::path::Path;
use super::protocol::ControlMessage;
use super::region::TransferGroup;
use super::resources::Resources;
use super::slots::{Slot, SlotSet};
use super::staging::SlotTimeout;
use crate::base::error::{Error, Result};

/// Our mappings of the slots that one sender has shared.
#[derive(Default)]
pub struct PeerSlots {
    ring: Option<Arc<SlotSet>>,
    device_slots: Option<Arc<SlotSet>>,
}

enum Chunk {
    /// A chunk of this length waits inside MPI until a slot is free for it.
    Announced(usize),
    Receiving(InFlight<Slot>),
    /// It waits for the chunks before it. The flag is as for `Writing`.
    Arrived(Slot, bool),
    /// The chunks before it complete a stream, which stands for this many bytes.
    Decodable(Stream, usize),
    /// It is being written to the destination. The flag is set if it lies in the sender's slot.
    Writing(TransferGroup, bool),
}

pub struct RendezvousRecv {
    envelope: Envelope,
    operation: Operation,
    path: Path,
    /// The unfinished chunks, each with the message or the stream that it belongs to, and its offset there.
    chunks: VecDeque<(Region, usize, Chunk)>,
    decoder: Option<Decoder>,
    /// A stream whose chunks are being announced, how many of its bytes have been, and its plain length.
    stream: Option<(Stream, usize, usize)>,
    announced: usize,
    aborted: bool,
    wrote: bool,
    slot_timeout: SlotTimeout,
    outcome: Result<()>,
    #[cfg(feature = "cuda")]
    probe: Option<super::device_slots::Probe>,
}

impl RendezvousRecv {
    pub fn accept(
        resources: &mut Resources,
        peer_slots: &PeerSlots,
        envelope: Envelope,
        operation: Operation,
    ) -> Self {
        let mut best = resources.best_path(envelope.peer, &operation.region);
        // The sender's device slots are mapped only for the GPU that first received through them.
        if peer_slots
            .device_slots
            .as_ref()
            .is_some_and(|device_slots| !device_slots.are_on_device_of(&operation.region.storage))
        {
            best = best.min(Path::SharedRing);
        }
        let decoder = Decoder::new(&operation.region);
        resources.transport.send_control(
            envelope.peer,
            ControlMessage::ClearToSend {
                id: envelope.id,
                best,
                max_chunk: resources.staging.recv_slots.len,
                decodes: decoder.is_some(),
            },
        );
        Self {
            envelope,
            operation,
            path: Path::Network,
            chunks: VecDeque::new(),
            decoder,
            stream: None,
            announced: 0,
            aborted: false,
            wrote: false,
            slot_timeout: SlotTimeout::default(),
            outcome: Ok(()),
            #[cfg(feature = "cuda")]
            probe: None,
        }
    }

    pub fn handle(
        &mut self,
        resources: &mut Resources,
        peer_slots: &mut PeerSlots,
        message: ControlMessage,
        body: &[u8],
    ) {
        match message {
            #[cfg(feature = "cuda")]
            ControlMessage::Share { path: Path::SharedDevice, slots, len, sample } => {
                let descriptor = resources.fd_channel.take(self.envelope.peer, 0);
                self.probe = Some(super::device_slots::Probe::start(
                    &self.operation.region,
                    descriptor,
                    [slots, len, sample],
                    body,
                ));
            }
            ControlMessage::Share { path, slots, len, .. } => {
                let ring =
                    resources.fd_channel.take(self.envelope.peer, 0).and_then(|descriptor| {
                        resources.staging.map_ring(body, &descriptor, slots, len)
                    });
                peer_slots.ring = self.answer(
                    resources,
                    path,
                    ring.map_err(|error| Error::Invalid(error.to_string())),
                );
            }
            ControlMessage::Compressed { len, stream_len, element } => {
                let decoder =
                    self.decoder.as_mut().expect("only a receiver that decodes is sent streams");
                self.stream = Some((decoder.next_stream(stream_len, element), 0, len));
                self.operation.saved_bytes += len - stream_len;
            }
            ControlMessage::Chunk { path, index, len } => {
                let chunk = match [&None, &peer_slots.ring, &peer_slots.device_slots][path as usize]
                {
                    Some(slots) => {
                        let slot = slots
                            .at(index, len)
                            .pinned_for(&resources.core, &self.operation.region.storage);
                        Chunk::Arrived(slot, true)
                    }
                    None => Chunk::Announced(len),
                };
                self.add(chunk, len);
                self.path = self.path.max(path);
            }
            _ => {
                self.aborted = true;
                self.outcome = self.outcome.clone().and(Err(self.envelope.failure(body)));
            }
        }
    }

    /// Finds the place of the next chunk, which has `len` bytes.
    fn add(&mut self, chunk: Chunk, len: usize) {
        let message = &self.operation.region;
        let Some((stream, filled, _)) = &mut self.stream else {
            self.chunks.push_back((message.clone(), self.announced, chunk));
            self.announced += len;
            return;
        };
        self.chunks.push_back((
            Region::contiguous(&message.core, stream.region.clone()),
            *filled,
            chunk,
        ));
        *filled += len;
        if let Some((stream, _, len)) =
            self.stream.take_if(|(stream, filled, _)| *filled == stream.region.len)
        {
            self.chunks.push_back((message.clone(), self.announced, Chunk::Decodable(stream, len)));
            self.announced += len;
        }
    }

    /// Fails the message because its sender has gone. Only the writes that have begun are awaited.
    pub fn abandon(&mut self, error: Error) {
        self.chunks.retain(|(.., chunk)| matches!(chunk, Chunk::Writing(..)));
        self.aborted = true;
        self.outcome = self.outcome.clone().and(Err(error));
    }

    /// Tells the sender whether its slots could be mapped, and returns them if so.
    fn answer(
        &self,
        resources: &mut Resources,
        path: Path,
        slots: Result<Arc<SlotSet>>,
    ) -> Option<Arc<SlotSet>> {
        let peer = self.envelope.peer;
        resources.transport.send_control(peer, ControlMessage::Shared { usable: slots.is_ok() });
        slots
            .inspect_err(|error| {
                log::warn!("messages from rank {peer} do not come by {path}: {error}")
            })
            .ok()
    }

    /// Starts the work that a chunk is ready for, if it is ready for any.
    fn start(&mut self, target: &Region, at: usize, chunk: &Chunk) -> Option<Chunk> {
        let (transfers, shared) = match (chunk, &self.decoder) {
            (Chunk::Announced(_) | Chunk::Receiving(_) | Chunk::Writing(..), _) => return None,
            _ if self.outcome.is_err() => {
                (TransferGroup::of([]), matches!(chunk, Chunk::Arrived(_, true)))
            }
            (Chunk::Arrived(slot, shared), _) => (target.copy_chunk(at, slot, true), *shared),
            (Chunk::Decodable(stream, len), decoder) => {
                (decoder.as_ref()?.decode(stream.clone(), at, *len), false)
            }
        };
        self.wrote |= self.outcome.is_ok();
        Some(Chunk::Writing(transfers, shared))
    }

    /// Moves the chunks along, and returns whether the message has ended.
    pub fn advance(
        &mut self,
        resources: &mut Resources,
        #[allow(unused)] peer_slots: &mut PeerSlots,
    ) -> bool {
        #[cfg(feature = "cuda")]
        if let Some(verdict) =
            self.probe.as_mut().and_then(|probe| probe.poll(&self.operation.region))
        {
            (self.probe, peer_slots.device_slots) =
                (None, self.answer(resources, Path::SharedDevice, verdict.map(Arc::new)));
        }
        let mut chunks = std::mem::take(&mut self.chunks);
        for (index, (.., chunk)) in chunks.iter_mut().enumerate() {
            if let Chunk::Announced(len) = *chunk {
                // MPI matches chunks in order, so none may overtake one that has no slot yet.
                let Some(slot) = self.slot_timeout.acquire(
                    &resources.staging.recv_slots,
                    &self.operation.region,
                    len,
                    len,
                    index == 0,
                ) else {
                    break;
                };
                *chunk =
                    Chunk::Receiving(resources.transport.receive_chunk(self.envelope.peer, slot));
            }
            if let Chunk::Receiving(in_flight) = chunk
                && let Some(slot) = in_flight.test()
            {
                *chunk = Chunk::Arrived(slot, false);
            }
        }
        // The work is submitted in order, since a stream's memory is used again for a later one.
        for (target, at, chunk) in
            chunks.iter_mut().filter(|(.., chunk)| !matches!(chunk, Chunk::Writing(..)))
        {
            let Some(started) = self.start(target, *at, chunk) else { break };
            *chunk = started;
        }
        while let Some((.., Chunk::Writing(transfers, shared))) = chunks.front_mut()
            && let Some(written) = transfers.poll()
        {
            if *shared {
                resources.transport.send_control(self.envelope.peer, ControlMessage::SlotFreed);
            }
            self.outcome = self.outcome.clone().and(written);
            chunks.pop_front();
            resources.steps += 1;
        }
        self.chunks = chunks;
        self.chunks.is_empty() && (self.aborted || self.announced == self.operation.region.len())
    }

    pub fn end(self, resources: &mut Resources) {
        if let (Err(error), true) = (&self.outcome, self.wrote) {
            self.operation.region.poison(error);
        }
        resources.complete_receive(self.envelope, self.operation, self.outcome.map(|()| self.path));
    }
}
