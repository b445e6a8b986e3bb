//! The messages from one rank that have been matched with their receives.

use std::collections::VecDeque;

use super::operation::{Envelope, Operation};
use super::path::Path;
use super::protocol::ControlMessage;
use super::region::TransferGroup;
use super::rendezvous_recv::{PeerSlots, RendezvousRecv};
use super::resources::Resources;
use crate::base::error::Error;

/// How many entries of a `PollQueue`, besides the oldest, one call polls.
const POLLS_PER_CALL: usize = 32;

pub struct PostedReceive {
    pub operation: Operation,
    /// For a long message, a fence that ends when the earlier work on the destination has.
    pub earlier: Option<TransferGroup>,
}

/// What the first control message of a send contained.
pub enum Payload {
    Eager(Vec<u8>),
    /// The length of the message.
    Rendezvous(usize),
    /// The reason why the send failed.
    SendFailed(Vec<u8>),
}

/// Entries that usually finish oldest first, polled at a cost that ignores how many there are.
struct PollQueue<T> {
    entries: VecDeque<T>,
    cursor: usize,
}

impl<T> Default for PollQueue<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), cursor: 0 }
    }
}

impl<T> PollQueue<T> {
    /// Removes one finished entry. It polls the oldest, and then the next few of the others in turn.
    fn pop_finished<R>(&mut self, mut poll: impl FnMut(&mut T) -> Option<R>) -> Option<(T, R)> {
        if let Some(result) = poll(self.entries.front_mut()?) {
            return Some((self.entries.pop_front()?, result));
        }
        let others = self.entries.len() - 1;
        for _ in 0..others.min(POLLS_PER_CALL) {
            self.cursor = self.cursor % others + 1;
            if let Some(result) = poll(&mut self.entries[self.cursor]) {
                return Some((self.entries.swap_remove_back(self.cursor)?, result));
            }
        }
        None
    }
}

#[derive(Default)]
pub struct RecvQueue {
    /// Eager messages that are being written to their destinations.
    eager: PollQueue<(Envelope, Operation, TransferGroup)>,
    /// Long messages that wait for earlier work, or for the current rendezvous to end.
    waiting: PollQueue<(Envelope, Operation, Payload, TransferGroup)>,
    rendezvous: Option<RendezvousRecv>,
    peer_slots: PeerSlots,
}

impl RecvQueue {
    pub fn add(
        &mut self,
        resources: &mut Resources,
        receive: PostedReceive,
        envelope: Envelope,
        payload: Payload,
    ) {
        let PostedReceive { operation, earlier } = receive;
        let expected = operation.region.len();
        let sent = match &payload {
            Payload::Eager(bytes) => bytes.len(),
            Payload::Rendezvous(len) => *len,
            Payload::SendFailed(reason) => return operation.fail(envelope.failure(reason)),
        };
        match (payload, earlier) {
            _ if sent != expected => resources.complete_receive(
                envelope,
                operation,
                Err(Error::MessageLength { sent, expected }),
            ),
            (Payload::Eager(bytes), None) => {
                self.write_eager(resources, envelope, operation, &bytes)
            }
            (payload, earlier) => {
                let earlier = earlier.unwrap_or_else(|| TransferGroup::of([]));
                self.waiting.entries.push_back((envelope, operation, payload, earlier))
            }
        }
    }

    fn write_eager(
        &mut self,
        resources: &Resources,
        envelope: Envelope,
        operation: Operation,
        bytes: &[u8],
    ) {
        let write = match resources.staging.eager_slot(&operation.region) {
            Ok(mut slot) => {
                slot.fill(bytes);
                operation.copy_eager(&slot, true)
            }
            Err(error) => TransferGroup::of([Err(error)]),
        };
        self.eager.entries.push_back((envelope, operation, write));
    }

    pub fn is_idle(&self) -> bool {
        self.eager.entries.is_empty() && self.waiting.entries.is_empty() && !self.is_streaming()
    }

    pub fn is_streaming(&self) -> bool {
        self.rendezvous.is_some()
    }

    pub fn handle(&mut self, resources: &mut Resources, message: ControlMessage, body: &[u8]) {
        if let Some(rendezvous) = &mut self.rendezvous {
            rendezvous.handle(resources, &mut self.peer_slots, message, body);
        }
    }

    /// Fails the current rendezvous, because its sender will send no more chunks.
    pub fn abandon(&mut self, error: &Error) {
        if let Some(rendezvous) = &mut self.rendezvous {
            rendezvous.abandon(error.clone());
        }
    }

    pub fn advance(&mut self, resources: &mut Resources) {
        while let Some(((envelope, operation, _), written)) =
            self.eager.pop_finished(|(.., write)| write.poll())
        {
            let outcome = written.inspect_err(|error| operation.region.poison(error));
            resources.complete_receive(envelope, operation, outcome.map(|()| Path::Network));
        }
        if let Some(ended) =
            self.rendezvous.take_if(|current| current.advance(resources, &mut self.peer_slots))
        {
            ended.end(resources);
        }
        while self.rendezvous.is_none()
            && let Some(((envelope, operation, payload, _), earlier)) =
                self.waiting.pop_finished(|(.., fence)| fence.poll())
        {
            match (earlier, payload) {
                (Ok(()), Payload::Eager(bytes)) => {
                    self.write_eager(resources, envelope, operation, &bytes)
                }
                (Ok(()), _) => {
                    self.rendezvous = Some(RendezvousRecv::accept(
                        resources,
                        &self.peer_slots,
                        envelope,
                        operation,
                    ))
                }
                (Err(error), _) => resources.complete_receive(envelope, operation, Err(error)),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_queue_costs_few_polls_a_call_and_every_entry_gets_its_turn() {
        let mut queue = PollQueue { entries: (0..1000).collect(), cursor: 0 };
        for finished in [999, 1, 500, 0] {
            let found = (0..1000 / POLLS_PER_CALL + 1).find_map(|_| {
                let mut polls = 0;
                let found = queue.pop_finished(|entry| {
                    polls += 1;
                    (*entry == finished).then_some(())
                });
                assert!(polls <= POLLS_PER_CALL + 1);
                found
            });
            assert_eq!(found, Some((finished, ())));
        }
    }
}
