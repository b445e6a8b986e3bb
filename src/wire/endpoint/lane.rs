//! A job's handle to the packets of one message.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use super::Endpoint;
use super::dispatch::{LaneState, Stage};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::{lock, unique_id};
use crate::wire::frame::{Carrier, LaneId, Packet};
use crate::wire::mpi::duplex::Duplex;
use crate::wire::mpi::mailbox::{CHUNK_TAGS, Posted};
use crate::wire::receipt::Receipt;
use crate::wire::{Rank, Tag, unexpected_packet};

/// The other end of a message, its tag and its length.
#[derive(Debug, Clone, Copy)]
pub struct Envelope {
    pub peer: Rank,
    pub tag: Tag,
    pub len: usize,
}

/// The messages that a receive accepts. `None` accepts any rank, or any of the app's tags.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub rank: Option<Rank>,
    pub tag: Option<Tag>,
}

/// A lane that is dropped before it has been closed fails at the other end too.
pub struct Lane {
    pub endpoint: Arc<Endpoint>,
    id: LaneId,
    envelope: OnceLock<Envelope>,
    is_closed: AtomicBool,
    /// The two lanes of a step over the network share this.
    pub(super) duplex: Option<Arc<Duplex>>,
}

impl Endpoint {
    /// Messages to one rank meet its receives in the order of these calls.
    pub fn open_send(self: &Arc<Self>, envelope: Envelope) -> Lane {
        Lane::new(self, self.with_state(|state| state.open_send(envelope)), Some(envelope))
    }

    pub fn open_receive(self: &Arc<Self>, pattern: Pattern) -> Lane {
        Lane::new(self, self.with_state(|state| state.open_receive(pattern)), None)
    }
}

impl Lane {
    pub(super) fn new(endpoint: &Arc<Endpoint>, id: LaneId, envelope: Option<Envelope>) -> Self {
        let envelope = envelope.map_or_else(OnceLock::new, OnceLock::from);
        Self { endpoint: endpoint.clone(), id, envelope, is_closed: false.into(), duplex: None }
    }

    /// A receive knows its envelope once it has awaited [`Self::matched`].
    pub fn envelope(&self) -> Envelope {
        *self.envelope.get().expect("the lane has met its message")
    }

    pub fn peer(&self) -> Rank {
        self.envelope().peer
    }

    pub fn send(&self, packet: Packet) -> Result<Receipt> {
        self.endpoint.with_state(|state| state.send(self.id, packet))
    }

    /// Posts the MPI call that reads a chunk's slot, or writes it.
    pub fn post_chunk(&self, direction: Direction, call: Posted) {
        match &self.duplex {
            Some(duplex) => duplex.post(direction, call),
            None => self.endpoint.mailbox.post_all([call]),
        }
    }

    /// Sends a chunk, and keeps `lent` until the receiver has returned the loan.
    pub fn lend(
        &self,
        lent: Box<dyn Send>,
        carrier: impl FnOnce(u64) -> Carrier,
    ) -> Result<Receipt> {
        let (peer, loan) = (self.peer(), unique_id());
        self.endpoint.with_state(|state| {
            let receipt = state.send(self.id, Packet::Chunk(carrier(loan)))?;
            if !state.outbox.gone.contains_key(&peer) {
                state.loans.insert((peer, loan), lent);
            }
            Ok(receipt)
        })
    }

    /// Waits until `found` gives a value, or else the lane has failed.
    async fn wait_for<T>(&self, mut found: impl FnMut(&mut LaneState) -> Option<T>) -> Result<T> {
        poll_fn(|context| {
            let mut state = lock(&self.endpoint.state);
            let Some(lane) = state.lanes.get_mut(&self.id) else {
                return Poll::Ready(Err(Error::Cancelled));
            };
            match (found(lane), &lane.ending) {
                (Some(value), _) => Poll::Ready(Ok(value)),
                (None, Some(Err(error))) => Poll::Ready(Err(error.clone())),
                (None, Some(Ok(()))) => Poll::Ready(Err(unexpected_packet(self.peer()))),
                (None, None) => {
                    lane.waker.get_or_insert_with(|| context.waker().clone());
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// Waits until a receive has met its message.
    pub async fn matched(&self) -> Result<Envelope> {
        let envelope = self.wait_for(|lane| lane.envelope).await?;
        Ok(*self.envelope.get_or_init(|| envelope))
    }

    pub async fn receive(&self) -> Result<Packet> {
        self.wait_for(|lane| lane.packets.pop_front()).await
    }

    /// Waits for the next packet, and takes it only if it is `wanted`.
    pub async fn receive_if(&self, wanted: fn(&Packet) -> bool) -> Result<Option<Packet>> {
        let take = |lane: &mut LaneState| {
            let is_wanted = wanted(lane.packets.front()?);
            Some(lane.packets.pop_front_if(|_| is_wanted))
        };
        self.wait_for(take).await
    }

    /// Waits until the receiver has said that the whole message has arrived.
    pub async fn delivered(&self) -> Result<()> {
        self.wait_for(|lane| lane.ending.as_ref()?.as_ref().ok().copied()).await
    }

    /// Waits until no earlier lane from the same sender has its turn. This lane keeps the turn until it closes.
    pub async fn turn(&self) -> Result<()> {
        let peer = self.peer();
        self.check()?;
        lock(&self.endpoint.state).turns.entry(peer).or_default().push_back(self.id);
        poll_fn(|context| {
            let state = &mut *lock(&self.endpoint.state);
            match state.lanes.get_mut(&self.id) {
                None => Poll::Ready(Err(Error::Cancelled)),
                Some(LaneState { ending: Some(Err(error)), .. }) => Poll::Ready(Err(error.clone())),
                Some(_) if state.turns[&peer].front() == Some(&self.id) => Poll::Ready(Ok(())),
                Some(lane) => {
                    lane.waker = Some(context.waker().clone());
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// Fails if the lane has.
    pub fn check(&self) -> Result<()> {
        let state = lock(&self.endpoint.state);
        let lane = state.lanes.get(&self.id).ok_or(Error::Cancelled)?;
        lane.ending.clone().unwrap_or(Ok(()))
    }

    /// Says that the communicator's thread does nothing but wait for this receive.
    pub fn note_awaited(&self) {
        lock(&self.endpoint.state).closing.awaited_receive = Some(self.id);
    }

    /// Whether it is a receive that only a later send of this rank's could meet.
    pub fn has_no_sender_left(&self) -> bool {
        self.endpoint.with_state(|state| match state.lanes.get(&self.id) {
            Some(lane @ LaneState { stage: Stage::Posted(_), .. }) => {
                state.has_no_sender_left(lane.peer())
            }
            _ => false,
        })
    }

    /// Fails the lane at both ends, and wakes the job that uses it.
    pub fn abort(&self, error: &Error) {
        self.endpoint.with_state(|state| state.abort(self.id, error));
    }

    /// Tells the other end of a failure, and drops whatever still comes. Only the first call counts.
    pub fn close(&self, outcome: Result<(), &Error>) {
        if !self.is_closed.swap(true, Relaxed) {
            self.duplex.iter().for_each(|duplex| duplex.end_pairing());
            self.endpoint.with_state(|state| state.close(self.id, outcome));
        }
    }

    pub fn arrival(&self, carrier: Carrier) -> Arrival {
        Arrival {
            endpoint: self.endpoint.clone(),
            sender: self.peer(),
            carrier,
            is_released: false,
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.close(Err(&Error::Cancelled));
    }
}

/// A chunk that has been announced. Dropping it lets the sender have its slot back.
pub struct Arrival {
    endpoint: Arc<Endpoint>,
    pub sender: Rank,
    carrier: Carrier,
    is_released: bool,
}

impl Arrival {
    pub fn carrier(&self) -> &Carrier {
        &self.carrier
    }

    /// The MPI tag of a chunk on the network, which the caller is going to receive.
    pub fn take_network_tag(&mut self) -> Option<i32> {
        let Carrier::Network { tag, .. } = self.carrier else { return None };
        self.is_released = true;
        CHUNK_TAGS.contains(&tag).then_some(tag)
    }
}

impl Drop for Arrival {
    fn drop(&mut self) {
        if !self.is_released && !matches!(self.carrier, Carrier::Inline { loan: None, .. }) {
            self.endpoint.with_state(|state| state.outbox.release(self.sender, &self.carrier));
        }
    }
}
