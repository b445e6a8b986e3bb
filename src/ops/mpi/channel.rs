//! What one exchange has in common with one neighbour: a buffer for each direction, and at each step
//! one MPI message each way.
//!
//! The two sides agree once. Each sends an `Offer` with what it sends and expects, and gives an `Answer`
//! to the other's. A step's message is a header and the packed bytes. On one node the bytes stay in the
//! sender's shared memory, and only the header is sent.
//!
//! Nothing is acknowledged. A side's message for a step shows that it has finished the step before, so
//! two shared buffers that take turns are never written while they are read. That is why a message goes
//! both ways even if one has no bytes.

use std::cell::OnceCell;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use rustc_hash::FxHasher;

use super::backend::{CallKind, InFlight};
use super::path::Path;
use super::protocol::ControlMessage;
use super::region::Region;
use super::resources::Resources;
use super::slots::{Slot, SlotSet};
use crate::base::error::{Error, Result};
use crate::base::units::PAGE;
use crate::core::exchange::Exchange;
use crate::core::moves::{Moves, Operation};
use crate::core::plan::Plan;
use crate::schedule::Report;
use crate::schedule::transfer::Transfer;

/// A header is one of the three statuses below, and then the reason for a failure, padded with zeros.
pub const HEADER_LEN: usize = 256;
const BYTES_FOLLOW: u8 = 0;
const READ_FAILED: u8 = 1;
/// The side has ended the channel. It receives and discards until the other has said so too.
const LAST: u8 = 2;

const ENDED: &str = "it has cancelled or destroyed its exchange, or that has failed";

/// The pieces that go one way, each with its tag, in the order in which they are packed.
pub type Pieces = Vec<(i32, Region)>;

/// What must be equal at both ends of one direction. The pieces of one tag may be cut differently.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Signature {
    bytes: u64,
    hash: u64,
}

impl Signature {
    fn of(pieces: &Pieces) -> Self {
        let (mut bytes, mut hasher) = (0, FxHasher::default());
        for alike in pieces.chunk_by(|a, b| a.0 == b.0) {
            bytes += alike.iter().map(|piece| piece.1.len() as u64).sum::<u64>();
            (alike[0].0, bytes).hash(&mut hasher);
        }
        Self { bytes, hash: hasher.finish() }
    }

    fn buffer_len(self) -> usize {
        (HEADER_LEN + self.bytes as usize).next_multiple_of(PAGE)
    }
}

/// The body of an `Offer`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Offer {
    sends: Signature,
    receives: Signature,
    /// The MPI tag with which it wants each step's message.
    tag: i32,
    /// 1 if it has passed a descriptor for its two buffers.
    is_shared: u32,
}

/// What a neighbour has said about one channel.
#[derive(Default)]
pub struct Replies {
    pub offer: Option<Offer>,
    /// The path by which it takes our bytes, or `None` within if it refuses the channel.
    pub answer: Option<Option<Path>>,
}

/// A step's local moves, with the packing of all that it sends. Its channels share it.
pub struct Packing {
    pub exchange: Rc<Exchange>,
    pub outcome: OnceCell<Result<Report>>,
}

impl Packing {
    fn poll(&self) -> Option<&Result<Report>> {
        self.outcome
            .get()
            .or_else(|| self.exchange.try_wait().map(|ended| self.outcome.get_or_init(|| ended)))
    }
}

struct Step {
    packing: Rc<Packing>,
    is_sent: bool,
    /// How the neighbour's message turned out, once it has arrived.
    arrival: Option<Result<()>>,
    unpacking: Option<Result<Transfer>>,
}

/// The buffers of a channel, which exist before the neighbour hears of it.
pub struct Buffers {
    pub outgoing: SlotSet,
    incoming: SlotSet,
    signatures: [Signature; 2],
}

impl Buffers {
    pub fn new(sends: &Pieces, receives: &Pieces, may_share: bool) -> Result<Self> {
        let signatures = [sends, receives].map(Signature::of);
        let [out_len, in_len] = signatures.map(Signature::buffer_len);
        let shared = may_share.then(|| SlotSet::shareable(2, out_len).ok()).flatten();
        let outgoing = shared.map_or_else(|| SlotSet::private(1, out_len), Ok)?;
        Ok(Self { outgoing, incoming: SlotSet::private(1, in_len)?, signatures })
    }
}

/// Adds the moves between pieces and their places in a buffer, and pins that for their devices.
pub fn add_packing(
    moves: &mut Moves,
    pieces: &Pieces,
    buffer: &Slot,
    to_pieces: bool,
) -> Result<()> {
    let mut at = HEADER_LEN;
    for (_, piece) in pieces {
        buffer.pin_for(&piece.core, &piece.storage);
        moves.add(piece.move_with(&buffer.region.storage, at, to_pieces))?;
        at += piece.len();
    }
    Ok(())
}

pub struct Channel {
    peer: i32,
    /// Two ranks pair their channels in the order in which they open them.
    number: u64,
    pub tag: i32,
    buffers: Rc<Buffers>,
    receives: Rc<Pieces>,
    pub replies: Replies,
    /// Our answer, as in `Replies`.
    answer: Option<Option<Path>>,
    /// The neighbour's two buffers, if they are shared.
    shared: Option<SlotSet>,
    /// One for each buffer that the neighbour's bytes may lie in.
    unpacking_plans: [Option<Arc<Plan>>; 2],
    finished_steps: usize,
    step: Option<Step>,
    /// How the latest step ended.
    pub outcome: Result<()>,
    /// Why the channel takes no more steps.
    pub ended: Option<Error>,
    sending: Option<InFlight<Slot>>,
    receiving: Option<InFlight<Slot>>,
    has_sent_last: bool,
    has_received_last: bool,
}

impl Channel {
    pub fn open(
        resources: &mut Resources,
        (peer, number, tag): (i32, u64, i32),
        buffers: Rc<Buffers>,
        receives: Rc<Pieces>,
        replies: Replies,
    ) -> Self {
        let pass = |descriptor| {
            resources.fd_channel.send(&resources.node_peers[&peer], number, descriptor)
        };
        let is_shared = buffers.outgoing.descriptor.as_ref().is_some_and(|own| {
            pass(own)
                .inspect_err(|error| {
                    log::warn!("an exchange with rank {peer} goes by network: {error}")
                })
                .is_ok()
        });
        let [sends, expected] = buffers.signatures;
        let offer = Offer { sends, receives: expected, tag, is_shared: is_shared.into() };
        resources.transport.send_control_with(
            peer,
            ControlMessage::Offer { number },
            bytemuck::bytes_of(&offer),
        );
        let (answer, shared, unpacking_plans, finished_steps, step, ended) = Default::default();
        let (sending, receiving, has_sent_last, has_received_last) = Default::default();
        Self {
            peer,
            number,
            tag,
            buffers,
            receives,
            replies,
            answer,
            shared,
            unpacking_plans,
            finished_steps,
            step,
            outcome: Ok(()),
            ended,
            sending,
            receiving,
            has_sent_last,
            has_received_last,
        }
    }

    pub fn start_step(&mut self, packing: Rc<Packing>) {
        self.step = Some(Step { packing, is_sent: false, arrival: None, unpacking: None });
    }

    pub fn has_answered(&self) -> bool {
        self.answer.is_some()
    }

    pub fn is_in_step(&self) -> bool {
        self.step.is_some()
    }

    /// A step that is under way fails, as soon as no device uses its memory any more.
    pub fn end(&mut self, error: Error) {
        self.ended.get_or_insert(error);
    }

    /// The less direct of the two directions' paths, once both sides have accepted.
    pub fn path(&self) -> Option<Path> {
        Some(self.answer??.min(self.replies.answer??))
    }

    /// Whether the neighbour or the app may be waiting for this channel.
    pub fn is_busy(&self) -> bool {
        let owes_a_message = self.answer.is_none() || self.path().is_some() && !self.has_sent_last;
        self.is_in_step() || self.sending.is_some() || self.ended.is_some() && owes_a_message
    }

    /// Returns whether nothing more will be sent or received. `gone` is set once the neighbour has closed
    /// its communicator, which it does only after it has answered any offer that it is going to.
    pub fn advance(&mut self, resources: &mut Resources, gone: Option<Error>) -> bool {
        let is_abandoned = resources.transport.has_panicked(self.peer)
            || gone.is_some() && self.replies.offer.is_none();
        if let Some(error) = gone.filter(|_| is_abandoned) {
            self.end(error);
        } else {
            self.agree(resources);
            if self.path().is_some() {
                self.send_if_due(resources);
                self.receive_if_due(resources);
            }
        }
        self.advance_step(resources);
        let is_drained = match (self.replies.offer, self.replies.answer, self.path()) {
            (_, _, Some(_)) => {
                self.has_sent_last && self.has_received_last && self.sending.is_none()
            }
            (offer, answer, None) => self.ended.is_some() && offer.is_some() && answer.is_some(),
        };
        (is_abandoned || is_drained) && !self.is_in_step()
    }

    fn agree(&mut self, resources: &mut Resources) {
        if let (None, Some(offer)) = (self.answer, self.replies.offer) {
            self.check(offer).unwrap_or_else(|error| self.end(error));
            if offer.is_shared == 1 {
                let descriptor = resources.fd_channel.take(self.peer, self.number);
                let map = |descriptor| SlotSet::map(&descriptor, 2, offer.sends.buffer_len());
                let may_share = resources.best > Path::Network && self.ended.is_none();
                self.shared = descriptor.and_then(map).ok().filter(|_| may_share);
            }
        }
        if self.answer.is_none() && (self.replies.offer.is_some() || self.ended.is_some()) {
            let path = self.shared.as_ref().map_or(Path::Network, |shared| shared.path);
            let path = self.ended.is_none().then_some(path);
            resources
                .transport
                .send_control(self.peer, ControlMessage::Answer { number: self.number, path });
            self.answer = Some(path);
        }
        if self.replies.answer == Some(None) {
            self.end(Error::Remote { rank: self.peer, reason: ENDED.into() });
        }
    }

    fn check(&self, offer: Offer) -> Result<()> {
        let [sends, receives] = self.buffers.signatures;
        if (sends, receives) == (offer.receives, offer.sends) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "this exchange and rank {}'s do not match: this one sends {} bytes and expects {}, and that one \
             expects {} and sends {}. Each tag must have the same bytes at both ends, and two ranks must \
             first start their exchanges in the same order",
            self.peer, sends.bytes, receives.bytes, offer.receives.bytes, offer.sends.bytes
        )))
    }

    fn send_if_due(&mut self, resources: &mut Resources) {
        self.sending.take_if(|message| message.test().is_some());
        if self.ended.is_some() {
            if !self.has_sent_last && self.sending.is_none() {
                self.has_sent_last = true;
                self.send(resources, LAST, ENDED);
            }
        } else if let Some(step) = self.step.as_mut().filter(|step| !step.is_sent)
            && let Some(packed) = step.packing.poll().cloned()
        {
            step.is_sent = true;
            match packed {
                Ok(_) => self.send(resources, BYTES_FOLLOW, ""),
                Err(error) => self.send(resources, READ_FAILED, &error.to_string()),
            }
        }
    }

    fn receive_if_due(&mut self, resources: &mut Resources) {
        // The receive is posted after our send. Otherwise MPI could fill a slow link with one rank's bytes
        // before it had agreed on the other's, and the two directions would take turns.
        let awaits = |step: &Step| step.is_sent && step.arrival.is_none();
        let is_due = self.ended.is_some() || self.step.as_ref().is_some_and(awaits);
        if is_due && self.receiving.is_none() && !self.has_received_last {
            let bytes =
                if self.shared.is_some() { 0 } else { self.buffers.signatures[1].bytes as usize };
            let slot = self.buffers.incoming.at(0, HEADER_LEN + bytes);
            // A channel that has ended may still be unpacking from that buffer.
            let is_free = self.step.as_ref().is_none_or(|step| step.unpacking.is_none());
            self.receiving = is_free
                .then(|| resources.transport.post(CallKind::Receive, self.peer, self.tag, slot));
        }
        if let Some(slot) = self.receiving.as_mut().and_then(InFlight::test) {
            self.receiving = None;
            resources.steps += 1;
            let (status, reason) = (slot.bytes()[0], &slot.bytes()[1..HEADER_LEN]);
            let reason = String::from_utf8_lossy(reason).trim_end_matches('\0').into();
            let failure = Error::Remote { rank: self.peer, reason };
            if status == LAST {
                self.has_received_last = true;
                self.end(failure);
            } else if let Some(step) = &mut self.step {
                step.arrival = Some(if status == BYTES_FOLLOW { Ok(()) } else { Err(failure) });
            }
        }
    }

    fn send(&mut self, resources: &mut Resources, status: u8, reason: &str) {
        let (Buffers { outgoing, signatures, .. }, mut header) = (&*self.buffers, [0; HEADER_LEN]);
        header
            .iter_mut()
            .zip([status].into_iter().chain(reason.bytes()))
            .for_each(|(to, byte)| *to = byte);
        let index = self.finished_steps % outgoing.count();
        outgoing.at(index, HEADER_LEN).fill(&header);
        let has_bytes = status == BYTES_FOLLOW && self.replies.answer == Some(Some(Path::Network));
        let slot = outgoing
            .at(index, HEADER_LEN + if has_bytes { signatures[0].bytes as usize } else { 0 });
        let tag = self.replies.offer.expect("an answer follows its offer").tag;
        self.sending = Some(resources.transport.post(CallKind::Send, self.peer, tag, slot));
        resources.steps += 1;
    }

    fn advance_step(&mut self, resources: &mut Resources) {
        let Some(mut step) = self.step.take() else { return };
        // Unpacking waits for the packing, since it may overwrite what this rank sends.
        if step.unpacking.is_none()
            && self.ended.is_none()
            && matches!((&step.arrival, step.packing.poll()), (Some(Ok(())), Some(Ok(_))))
        {
            // The packing has waited for the streams of the received pieces too.
            let plan = self.unpacking_plan(resources);
            step.unpacking =
                Some(plan.and_then(|plan| resources.core.submit_marked(plan, Vec::new())));
        }
        match self.outcome_of(&step) {
            None => self.step = Some(step),
            Some(outcome) => {
                (self.outcome, self.finished_steps) = (outcome, self.finished_steps + 1);
                resources.steps += 1;
            }
        }
    }

    fn outcome_of(&self, step: &Step) -> Option<Result<()>> {
        let packed = step.packing.poll()?.clone().map(drop);
        let unpacked = match &step.unpacking {
            Some(Ok(transfer)) => transfer.try_wait()?.map(drop),
            Some(Err(error)) => Err(error.clone()),
            None => Ok(()),
        };
        if let Some(error) = &self.ended {
            return Some(Err(error.clone()));
        }
        let arrival = step.arrival.clone()?;
        let is_due_to_unpack = packed.is_ok() && arrival.is_ok() && step.unpacking.is_none();
        (step.is_sent && self.sending.is_none() && !is_due_to_unpack)
            .then(|| packed.and(arrival).and(unpacked))
    }

    /// It is made when the buffer's first message has arrived, since memory may be pinned only while
    /// nobody writes it.
    fn unpacking_plan(&mut self, resources: &Resources) -> Result<Arc<Plan>> {
        let buffers = self.shared.as_ref().unwrap_or(&self.buffers.incoming);
        let index = self.finished_steps % buffers.count();
        if let Some(plan) = &self.unpacking_plans[index] {
            return Ok(plan.clone());
        }
        let mut moves = Moves::new(Operation::Exchange);
        add_packing(&mut moves, &self.receives, &buffers.at(index, buffers.len), true)?;
        Ok(self.unpacking_plans[index].insert(resources.core.prepare(&moves)?.into()).clone())
    }
}
