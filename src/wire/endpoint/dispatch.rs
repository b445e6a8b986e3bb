//! The state of all lanes, and what each frame that arrives does to it.

use std::collections::VecDeque;
use std::task::Waker;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::channels::Channels;
use super::closing::Closing;
use super::lane::{Envelope, Pattern};
use super::matching::{Matcher, ReceiveKey};
use super::outbox::Outbox;
use crate::base::error::{Error, Result};
use crate::base::sync::unique_id;
use crate::wire::frame::{Frame, LaneId, Packet};
use crate::wire::receipt::Receipt;
use crate::wire::shm::rings::Rings;
use crate::wire::{Rank, Tag, unexpected_packet};

pub struct State {
    pub size: Rank,
    pub outbox: Outbox,
    /// By this rank's ID for them.
    pub lanes: FxHashMap<LaneId, LaneState>,
    /// This rank's ID for each lane that it receives, by the sender and the sender's ID.
    incoming: FxHashMap<(Rank, LaneId), LaneId>,
    pub matcher: Matcher<LaneId, LaneId, Tag>,
    /// How many of the lanes are messages that no receive has matched.
    unexpected: usize,
    /// For each rank, the sends that it has not heard of, oldest first. A send is announced with its
    /// first packet, or when a later send is, so that a source which is not ready holds up no other.
    pub unannounced: FxHashMap<Rank, VecDeque<LaneId>>,
    /// For each sender, the lanes that want to receive in chunks. Only the first has its turn.
    pub turns: FxHashMap<Rank, VecDeque<LaneId>>,
    /// What each chunk holds until its receiver returns it.
    pub loans: FxHashMap<(Rank, u64), Box<dyn Send>>,
    pub channels: Channels,
    pub closing: Closing,
    /// Whether the communicator's thread is looking for a message.
    pub is_probing: bool,
}

pub struct LaneState {
    pub stage: Stage,
    /// It is `None` for a receive that has not met its message.
    pub envelope: Option<Envelope>,
    pub packets: VecDeque<Packet>,
    /// How the lane has ended for a reason outside its job. The first reason stands.
    pub ending: Option<Result<()>>,
    pub waker: Option<Waker>,
}

#[derive(Clone)]
pub enum Stage {
    Unannounced,
    Sending,
    /// A receive that waits for its message.
    Posted(ReceiveKey<Tag>),
    /// A receive that has failed for this reason. It still takes its message, and refuses that.
    Refusing(String),
    /// A message that waits for its receive, with the sender's ID.
    Unexpected(LaneId),
    Receiving(LaneId),
    /// The other rank has heard the last of this lane.
    Detached,
}

impl LaneState {
    fn new(stage: Stage, envelope: Option<Envelope>) -> Self {
        Self { stage, envelope, packets: VecDeque::new(), ending: None, waker: None }
    }

    pub fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    pub fn end(&mut self, ending: Result<()>) {
        self.ending.get_or_insert(ending);
        self.wake();
    }

    pub fn peer(&self) -> Option<Rank> {
        match (&self.stage, self.envelope) {
            (Stage::Posted(((rank, _), _)), _) => rank.map(|rank| rank as Rank),
            (_, envelope) => envelope.map(|envelope| envelope.peer),
        }
    }
}

impl State {
    pub fn new(size: Rank, outbox: Outbox) -> Self {
        Self {
            size,
            outbox,
            lanes: FxHashMap::default(),
            incoming: FxHashMap::default(),
            matcher: Matcher::new(),
            unexpected: 0,
            unannounced: FxHashMap::default(),
            turns: FxHashMap::default(),
            loans: FxHashMap::default(),
            channels: Channels::default(),
            closing: Closing::default(),
            is_probing: false,
        }
    }

    pub fn has_work(&self) -> bool {
        self.lanes.len() > self.unexpected
            || self.outbox.has_backlog()
            || self.closing.has_begun
            || self.is_probing
    }

    /// Whether a job has a lane with such a rank, or with any rank.
    pub fn has_lane_with(&self, is_such: impl Fn(Rank) -> bool) -> bool {
        let is_live =
            |lane: &&LaneState| !matches!(lane.stage, Stage::Unexpected(_) | Stage::Detached);
        self.lanes.values().filter(is_live).any(|lane| lane.peer().is_none_or(&is_such))
    }

    /// Takes the frames from this node, and says whether anything moved.
    pub fn poll(&mut self) -> bool {
        let mut frames = SmallVec::<[_; 4]>::new();
        let collect = |sender, bytes: &[u8]| frames.push((sender, Frame::decode(bytes.into())));
        let mut progressed = self.outbox.rings.as_mut().is_some_and(|rings| rings.poll(collect));
        frames.into_iter().for_each(|(sender, frame)| self.dispatch(sender, frame));
        if let Some((rank, collectives)) =
            self.outbox.rings.as_mut().and_then(Rings::take_abandoned)
        {
            let reason = "it has given up its communicator".into();
            self.note_cut_off(rank, Error::Remote { rank, reason }, collectives);
        }
        while let Some(frame) = self.outbox.to_self.pop_front() {
            self.dispatch(self.outbox.rank, Some(frame));
            progressed = true;
        }
        self.fail_receive_that_no_rank_can_meet();
        progressed
    }

    /// `frame` is `None` if the bytes were no frame.
    pub fn dispatch(&mut self, sender: Rank, frame: Option<Frame>) {
        self.outbox.traffic += 1;
        self.note_neighbour(sender);
        match frame {
            Some(Frame::Announce { lane, tag, len, first }) => {
                self.take_announcement(lane, Envelope { peer: sender, tag, len });
                if let Some(packet) = first {
                    self.deliver(sender, self.incoming.get(&(sender, lane)).copied(), packet);
                }
            }
            Some(Frame::ToReceiver(lane, packet)) => {
                self.deliver(sender, self.incoming.get(&(sender, lane)).copied(), packet);
            }
            Some(Frame::ToSender(lane, packet)) => self.deliver(sender, Some(lane), packet),
            Some(Frame::Return { loan }) => drop(self.loans.remove(&(sender, loan))),
            Some(Frame::EndChannel { tag, reason }) => self.note_channel_ended(sender, tag, reason),
            Some(Frame::Hello) => {}
            Some(Frame::Close) => self.note_closed(sender),
            Some(Frame::Gone { reason, collectives }) => {
                self.note_gone(sender, Error::Remote { rank: sender, reason }, collectives);
            }
            None => self.note_cut_off(sender, unexpected_packet(sender), 0),
        }
    }

    fn deliver(&mut self, sender: Rank, lane: Option<LaneId>, packet: Packet) {
        let is_open = |lane: &&mut LaneState| {
            lane.peer() == Some(sender) && !matches!(lane.stage, Stage::Detached)
        };
        let Some(lane) = lane.and_then(|lane| self.lanes.get_mut(&lane)).filter(is_open) else {
            return self.outbox.discard(sender, packet);
        };
        match packet {
            Packet::Done => lane.end(Ok(())),
            Packet::Failed { reason } => lane.end(Err(Error::Remote { rank: sender, reason })),
            Packet::WrongLength { expected } => {
                let sent = lane.envelope.map_or(0, |envelope| envelope.len);
                lane.end(Err(Error::MessageLength { sent, expected }));
            }
            packet => {
                lane.packets.push_back(packet);
                lane.wake();
            }
        }
    }

    fn take_announcement(&mut self, senders_id: LaneId, envelope: Envelope) {
        let Envelope { peer, tag, .. } = envelope;
        let receive = self.matcher.take_receive(peer.into(), tag);
        let refusal = match receive.and_then(|id| Some((id, self.lanes.get_mut(&id)?))) {
            Some((id, LaneState { stage: Stage::Refusing(reason), .. })) => {
                let reason = std::mem::take(reason);
                self.lanes.remove(&id);
                reason
            }
            Some((id, lane)) => {
                (lane.stage, lane.envelope) = (Stage::Receiving(senders_id), Some(envelope));
                lane.wake();
                self.incoming.insert((peer, senders_id), id);
                return;
            }
            // The sender hears from `EndChannel` that nothing will take this step.
            None if self.channels.is_ended_here(peer, tag) => return,
            None if self.closing.has_begun => super::closing::CLOSED.into(),
            None => {
                let id = unique_id();
                self.lanes
                    .insert(id, LaneState::new(Stage::Unexpected(senders_id), Some(envelope)));
                self.incoming.insert((peer, senders_id), id);
                self.matcher.add_message(peer.into(), tag, id);
                self.unexpected += 1;
                return;
            }
        };
        self.outbox.send(peer, Frame::ToSender(senders_id, Packet::Failed { reason: refusal }));
    }

    pub fn open_send(&mut self, envelope: Envelope) -> LaneId {
        let id = unique_id();
        let mut lane = LaneState::new(Stage::Unannounced, Some(envelope));
        match self.why_nothing_reaches(envelope.peer, envelope.tag) {
            Some(error) => (lane.stage, lane.ending) = (Stage::Detached, Some(Err(error))),
            None => self.unannounced.entry(envelope.peer).or_default().push_back(id),
        }
        self.lanes.insert(id, lane);
        id
    }

    pub fn open_receive(&mut self, Pattern { rank, tag }: Pattern) -> LaneId {
        let pattern = (rank.map(Tag::from), tag);
        if let Some(id) = self.matcher.take_message(pattern) {
            self.adopt_unexpected(id);
            return id;
        }
        let id = unique_id();
        let key = self.matcher.add_receive(pattern, id);
        self.lanes.insert(id, LaneState::new(Stage::Posted(key), None));
        match self.why_nothing_comes(rank, tag) {
            Some(error) => self.withdraw(id, &error),
            None => rank.into_iter().for_each(|rank| self.watch(rank)),
        }
        id
    }

    /// Makes a message that has been taken out of the matcher a lane of this rank's.
    pub fn adopt_unexpected(&mut self, id: LaneId) {
        if let Some(lane) = self.lanes.get_mut(&id)
            && let Stage::Unexpected(senders_id) = lane.stage
        {
            lane.stage = Stage::Receiving(senders_id);
            self.unexpected -= 1;
        }
    }

    /// Sends a packet to the lane's other end. It fails if that end would not hear it.
    pub fn send(&mut self, id: LaneId, packet: Packet) -> Result<Receipt> {
        let lane = self.lanes.get_mut(&id).ok_or(Error::Cancelled)?;
        let (peer, frame) = match (&lane.stage, lane.envelope) {
            (Stage::Unannounced, Some(Envelope { peer, tag, len })) => {
                lane.stage = Stage::Sending;
                self.announce_before(peer, Some(id));
                (peer, Frame::Announce { lane: id, tag, len, first: Some(packet) })
            }
            (Stage::Sending, Some(envelope)) => (envelope.peer, Frame::ToReceiver(id, packet)),
            (&Stage::Receiving(senders_id), Some(envelope)) => {
                (envelope.peer, Frame::ToSender(senders_id, packet))
            }
            _ => return Err(lane.ending.clone().and_then(Result::err).unwrap_or(Error::Cancelled)),
        };
        Ok(self.outbox.send(peer, frame))
    }

    /// Announces the sends to `peer` that came before `last`, or all of them.
    pub fn announce_before(&mut self, peer: Rank, last: Option<LaneId>) {
        let Some(waiting) = self.unannounced.get_mut(&peer) else { return };
        while let Some(id) = waiting.pop_front().filter(|&id| Some(id) != last) {
            if let Some(lane @ LaneState { stage: Stage::Unannounced, .. }) =
                self.lanes.get_mut(&id)
                && let Some(Envelope { tag, len, .. }) = lane.envelope
            {
                lane.stage = Stage::Sending;
                self.outbox.send(peer, Frame::Announce { lane: id, tag, len, first: None });
            }
        }
    }

    /// Fails a receive that no message will meet any more.
    pub fn withdraw(&mut self, id: LaneId, error: &Error) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        match lane.stage {
            Stage::Posted(key) => {
                self.matcher.cancel(key);
                lane.stage = Stage::Detached;
                lane.end(Err(error.clone()));
            }
            Stage::Refusing(_) => drop(self.lanes.remove(&id)),
            _ => {}
        }
    }

    /// Ends a lane at both ends. A receive that has not met its message leaves a stand-in to refuse it.
    pub fn abort(&mut self, id: LaneId, error: &Error) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        if let Stage::Posted(key) = lane.stage {
            let stand_in = unique_id();
            self.matcher.replace_receive(key, stand_in);
            self.lanes.insert(stand_in, LaneState::new(Stage::Refusing(error.to_string()), None));
        } else if lane.ending.is_none() {
            let packet = match *error {
                Error::MessageLength { expected, .. } => Packet::WrongLength { expected },
                _ => Packet::Failed { reason: error.to_string() },
            };
            let _ = self.send(id, packet);
        }
        self.detach(id);
        if let Some(lane) = self.lanes.get_mut(&id) {
            lane.end(Err(error.clone()));
        }
    }

    /// Aborts the lanes with one rank, or all lanes.
    pub fn abort_lanes_with(&mut self, rank: Option<Rank>, error: &Error) {
        let is_chosen = |lane: &LaneState| rank.is_none() || lane.peer() == rank;
        let chosen: Vec<_> =
            self.lanes.iter().filter(|(_, lane)| is_chosen(lane)).map(|(&id, _)| id).collect();
        for id in chosen {
            match self.lanes.get(&id).map(|lane| &lane.stage) {
                Some(Stage::Posted(_) | Stage::Refusing(_)) => self.withdraw(id, error),
                Some(Stage::Unexpected(_)) | None => {}
                Some(_) => self.abort(id, error),
            }
        }
    }

    /// Takes a lane out of all the tables by which frames find it, and drops its packets.
    pub fn detach(&mut self, id: LaneId) {
        let Some(lane) = self.lanes.get_mut(&id) else { return };
        let stage = std::mem::replace(&mut lane.stage, Stage::Detached);
        let Some(Envelope { peer, .. }) = lane.envelope else { return };
        lane.packets.drain(..).for_each(|packet| self.outbox.discard(peer, packet));
        let Stage::Receiving(senders_id) = stage else { return };
        self.incoming.remove(&(peer, senders_id));
        if let Some(turns) = self.turns.get_mut(&peer)
            && turns.front() == Some(&id)
        {
            // Lanes that ended while they waited leave the queue only here.
            let is_open = |id: &LaneId| {
                matches!(self.lanes.get(id), Some(LaneState { stage: Stage::Receiving(_), .. }))
            };
            while turns.pop_front_if(|id| !is_open(id)).is_some() {}
            if let Some(next) = turns.front().and_then(|next| self.lanes.get_mut(next)) {
                next.wake();
            }
        }
    }

    /// Forgets a lane that its job has finished with.
    pub fn close(&mut self, id: LaneId, outcome: Result<(), &Error>) {
        match outcome {
            Ok(()) => self.detach(id),
            Err(error) => self.abort(id, error),
        }
        self.lanes.remove(&id);
    }
}
