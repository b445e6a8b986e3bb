//! The sends to one rank. They are announced in the order posted, and kept until that rank answers.

use super::compression::Encoder;
use crate::planner::compression::Speeds;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::operation::{Envelope, Operation};
use super::path::Path;
use super::protocol::{ControlMessage, EAGER_LIMIT};
use super::region::TransferGroup;
use super::rendezvous_send::{PeerMappings, RendezvousSend};
use super::resources::Resources;
use super::slots::Slot;
use crate::base::error::Error;

#[derive(Default)]
pub struct SendQueue {
    /// Eager messages whose read is running, and long ones that wait for earlier work.
    unannounced: VecDeque<(Envelope, Operation, Option<Slot>, TransferGroup)>,
    announced: FxHashMap<u64, (Envelope, Operation)>,
    /// Only the first is streaming. The receiver may accept a second before the first has ended
    /// here.
    accepted: VecDeque<RendezvousSend>,
    mappings: PeerMappings,
    /// What compressed messages to this rank have measured.
    speeds: Arc<Mutex<Speeds>>,
}

impl SendQueue {
    pub fn add(&mut self, resources: &Resources, envelope: Envelope, operation: Operation) {
        let (region, queue) = (&operation.region, operation.region.wait_for_queue());
        // A short message that cannot be read yet takes a rendezvous too.
        let is_eager = region.len() <= EAGER_LIMIT && queue.is_none();
        let (slot, transfers) = match is_eager.then(|| resources.staging.eager_slot(region)) {
            Some(Ok(slot)) => {
                let transfers = operation.copy_eager(&slot, false);
                (Some(slot), transfers)
            }
            Some(Err(error)) => (None, TransferGroup::of([Err(error)])),
            None => (None, region.wait_for_earlier_work(false).after(queue)),
        };
        self.unannounced.push_back((envelope, operation, slot, transfers));
    }

    pub fn has_announced_all(&self) -> bool {
        self.unannounced.is_empty()
    }

    pub fn is_idle(&self) -> bool {
        self.has_announced_all() && self.announced.is_empty() && self.accepted.is_empty()
    }

    pub fn is_streaming(&self) -> bool {
        !self.accepted.is_empty()
    }

    pub fn handle(&mut self, message: ControlMessage, body: Vec<u8>) {
        let id = match message {
            ControlMessage::ClearToSend { id, .. }
            | ControlMessage::Done { id }
            | ControlMessage::Mismatch { id, .. }
            | ControlMessage::RecvFailed { id } => Some(id),
            _ => None,
        };
        let Some((envelope, operation)) = id.and_then(|id| self.announced.remove(&id)) else {
            return self
                .accepted
                .back_mut()
                .map_or((), |rendezvous| rendezvous.handle(message, &body));
        };
        match message {
            ControlMessage::ClearToSend { best, max_chunk, decodes, .. } => {
                let encoder = decodes.then(|| Encoder::new(&operation.region, &self.speeds));
                self.accepted.push_back(RendezvousSend::new(
                    envelope,
                    operation,
                    best,
                    max_chunk,
                    encoder.flatten(),
                ))
            }
            ControlMessage::Mismatch { expected, .. } => {
                let sent = operation.region.len();
                operation.fail(Error::MessageLength { sent, expected });
            }
            ControlMessage::RecvFailed { .. } => operation.fail(envelope.failure(&body)),
            _ => operation.end(envelope, Ok(Path::Network)),
        }
    }

    /// Fails the announced sends, because their receiver will never answer.
    pub fn abandon(&mut self, error: &Error) {
        self.announced.drain().for_each(|(_, (_, operation))| operation.fail(error.clone()));
        self.accepted.iter_mut().for_each(|rendezvous| rendezvous.abandon(error.clone()));
    }

    pub fn advance(&mut self, resources: &mut Resources) {
        while let Some(ready) = self.unannounced.front_mut().and_then(|first| first.3.poll())
            && let Some((envelope, operation, slot, _)) = self.unannounced.pop_front()
        {
            let (Envelope { peer, tag, id }, len) = (envelope, operation.region.len());
            resources.steps += 1;
            match (ready, slot) {
                (Ok(()), Some(slot)) => resources.transport.send_control_with(
                    peer,
                    ControlMessage::Eager { id, tag },
                    slot.bytes(),
                ),
                (Ok(()), None) => resources
                    .transport
                    .send_control(peer, ControlMessage::RequestToSend { id, tag, len }),
                (Err(error), _) => {
                    resources.transport.send_control_with(
                        peer,
                        ControlMessage::SendFailed { id, tag },
                        error.to_string().as_bytes(),
                    );
                    operation.fail(error);
                    continue;
                }
            }
            self.announced.insert(id, (envelope, operation));
        }
        while let Some(rendezvous) = self
            .accepted
            .pop_front_if(|rendezvous| rendezvous.advance(resources, &mut self.mappings))
        {
            rendezvous.end();
        }
    }
}
