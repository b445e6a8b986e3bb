//! All the channels of one communicator.

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::channel::{Buffers, Channel, Offer, Pieces, Replies};
use super::protocol::ControlMessage;
use super::resources::Resources;
use super::transport::CHANNEL_TAGS;
use crate::base::error::{Error, Result};

/// A neighbour's rank, and a channel's number.
type Key = (i32, u64);

#[derive(Default)]
pub struct Channels {
    /// A channel stays here after its exchange has gone, until the neighbour has ended it too.
    open: FxHashMap<Key, Rc<RefCell<Channel>>>,
    /// Replies about channels that this rank has yet to open.
    early: FxHashMap<Key, Replies>,
    /// How many channels have been opened to each neighbour.
    counts: FxHashMap<i32, u64>,
    tags: FxHashSet<i32>,
}

impl Channels {
    pub fn check_room(&self, more: usize) -> Result<()> {
        let (count, limit) = (self.open.len() + more, CHANNEL_TAGS.len());
        let what = "pairs of an exchange and a neighbour";
        if count <= limit { Ok(()) } else { Err(Error::Limit { what, count, limit }) }
    }

    pub fn open(
        &mut self,
        resources: &mut Resources,
        peer: i32,
        buffers: Rc<Buffers>,
        receives: Rc<Pieces>,
    ) -> Rc<RefCell<Channel>> {
        let number = *self.counts.entry(peer).and_modify(|count| *count += 1).or_insert(1);
        let tag =
            CHANNEL_TAGS.into_iter().find(|&tag| self.tags.insert(tag)).expect("there is room");
        let replies = self.early.remove(&(peer, number)).unwrap_or_default();
        let channel = Channel::open(resources, (peer, number, tag), buffers, receives, replies);
        self.open.entry((peer, number)).or_insert(Rc::new(channel.into())).clone()
    }

    /// Takes an `Offer` or an `Answer`.
    pub fn handle(&mut self, peer: i32, number: u64, message: ControlMessage, body: &[u8]) {
        let note = |replies: &mut Replies| match message {
            ControlMessage::Answer { path, .. } => replies.answer = Some(path),
            _ => replies.offer = Some(bytemuck::pod_read_unaligned::<Offer>(body)),
        };
        match self.open.get(&(peer, number)) {
            Some(channel) => note(&mut channel.borrow_mut().replies),
            None => note(self.early.entry((peer, number)).or_default()),
        }
    }

    /// `gone` gives the error for a neighbour that has closed its communicator.
    pub fn advance(
        &mut self,
        resources: &mut Resources,
        gone: impl Fn(&Resources, i32) -> Option<Error>,
    ) {
        self.open.retain(|&(peer, _), channel| {
            let (mut channel, gone) = (channel.borrow_mut(), gone(resources, peer));
            !(channel.advance(resources, gone) && self.tags.remove(&channel.tag))
        });
    }

    pub fn end_all(&self, error: &Error) {
        self.open.values().for_each(|channel| channel.borrow_mut().end(error.clone()));
    }

    pub fn are_busy(&self) -> bool {
        self.open.values().any(|channel| channel.borrow().is_busy())
    }

    pub fn have_answered(&self) -> bool {
        self.open.values().all(|channel| channel.borrow().has_answered())
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }
}
