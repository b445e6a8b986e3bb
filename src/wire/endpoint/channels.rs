//! Pairs this rank's exchanges with those of its neighbours.
//!
//! An exchange has a *channel* to each neighbour, which is only a tag of its own. Two ranks number their
//! channels in the order in which they open them. Each step is a message each way with that tag.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Endpoint;
use super::dispatch::{Stage, State};
use super::lane::{Envelope, Lane, Pattern};
use crate::base::error::Error;
use crate::wire::frame::{Frame, LaneId};
use crate::wire::mpi::duplex::Duplex;
use crate::wire::{COLLECTIVE_TAG, Rank, Tag};

#[derive(Default)]
pub struct Channels {
    /// The tag of the last channel that was opened to each neighbour.
    last_tags: FxHashMap<Rank, Tag>,
    /// A channel stays here until both ranks have ended it.
    all: FxHashMap<(Rank, Tag), Channel>,
}

#[derive(Default)]
struct Channel {
    is_open: bool,
    is_ended_here: bool,
    /// Why the neighbour has ended it.
    neighbours_end: Option<Error>,
    /// The lanes of the latest step: the send, and the receive.
    lanes: Option<[LaneId; 2]>,
}

impl Channels {
    pub fn is_ended_here(&self, peer: Rank, tag: Tag) -> bool {
        self.all.get(&(peer, tag)).is_some_and(|channel| channel.is_ended_here)
    }

    pub fn neighbours_end(&self, peer: Rank, tag: Tag) -> Option<Error> {
        self.all.get(&(peer, tag))?.neighbours_end.clone()
    }
}

impl State {
    fn end_channel(&mut self, peer: Rank, tag: Tag, error: &Error) {
        let Some(channel) =
            self.channels.all.get_mut(&(peer, tag)).filter(|channel| channel.is_open)
        else {
            return;
        };
        (channel.is_open, channel.is_ended_here) = (false, true);
        let lanes = channel.lanes.take();
        if channel.neighbours_end.is_some() {
            self.channels.all.remove(&(peer, tag));
        }
        self.withdraw_receives(peer, tag, error);
        lanes.into_iter().flatten().for_each(|lane| self.abort(lane, error));
        while let Some(step) = self.matcher.take_message((Some(peer.into()), Some(tag))) {
            self.adopt_unexpected(step);
            self.close(step, Ok(()));
        }
        let reason = format!("its exchange has ended: {error}");
        self.outbox.send(peer, Frame::EndChannel { tag, reason });
    }

    pub fn end_all_channels(&mut self, error: &Error) {
        let keys: Vec<_> = self.channels.all.keys().copied().collect();
        keys.into_iter().for_each(|(peer, tag)| self.end_channel(peer, tag, error));
    }

    /// A step that the neighbour had sent in full can still be received.
    pub fn note_channel_ended(&mut self, peer: Rank, tag: Tag, reason: String) {
        let error = Error::Remote { rank: peer, reason };
        let channel = self.channels.all.entry((peer, tag)).or_default();
        if channel.is_ended_here {
            self.channels.all.remove(&(peer, tag));
            return;
        }
        channel.neighbours_end = Some(error.clone());
        if let Some(send) = channel.lanes.and_then(|[send, _]| self.lanes.get_mut(&send)) {
            send.stage = Stage::Detached;
            send.end(Err(error.clone()));
        }
        self.withdraw_receives(peer, tag, &error);
    }

    fn withdraw_receives(&mut self, peer: Rank, tag: Tag, error: &Error) {
        while let Some(receive) = self.matcher.take_receive(peer.into(), tag) {
            self.withdraw(receive, error);
        }
    }
}

impl Endpoint {
    /// Returns the tag of the next channel to `peer`.
    pub fn open_channel(&self, peer: Rank) -> Tag {
        self.with_state(|state| {
            let tag = state.channels.last_tags.entry(peer).or_insert(COLLECTIVE_TAG);
            *tag -= 1;
            state.channels.all.entry((peer, *tag)).or_default().is_open = true;
            *tag
        })
    }

    /// Opens the lanes of a step that sends `len` bytes: the send, and the receive.
    pub fn open_step(self: &Arc<Self>, peer: Rank, tag: Tag, len: usize) -> [Lane; 2] {
        let envelope = Envelope { peer, tag, len };
        let [send, receive] = self.with_state(|state| {
            let pattern = Pattern { rank: Some(peer), tag: Some(tag) };
            let lanes = [state.open_send(envelope), state.open_receive(pattern)];
            if let Some(channel) = state.channels.all.get_mut(&(peer, tag)) {
                channel.lanes = Some(lanes);
            }
            lanes
        });
        let mut lanes = [Lane::new(self, send, Some(envelope)), Lane::new(self, receive, None)];
        if !self.shares_memory_with(peer) {
            let duplex = Arc::new(Duplex::new(&self.mailbox));
            lanes.iter_mut().for_each(|lane| lane.duplex = Some(duplex.clone()));
        }
        lanes
    }

    /// Fails the step that is under way, and all later steps of the neighbour's.
    pub fn end_channel(&self, peer: Rank, tag: Tag, error: &Error) {
        self.with_state(|state| state.end_channel(peer, tag, error));
    }

    /// Why no later step on the channel can work, if that is known.
    pub fn channel_failure(&self, peer: Rank, tag: Tag) -> Option<Error> {
        self.with_state(|state| state.why_nothing_comes(Some(peer), Some(tag)))
    }
}
