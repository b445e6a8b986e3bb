//! Control messages and chunks over a duplicate of the app's communicator.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use bytemuck::Pod;
use rustc_hash::{FxHashMap, FxHashSet};

use super::backend::{Backend, Call, CallKind, InFlight, Membership};
use super::protocol::ControlMessage;
use super::slots::Slot;
use crate::base::error::{Error, Result};

const CONTROL_TAG: i32 = 0;
const CHUNK_TAG: i32 = 1;
/// The rest of the tags that every MPI has are for the channels of exchanges.
pub const CHANNEL_TAGS: Range<i32> = 2..32768;

/// How many outgoing control messages one round tests, so that its cost ignores the backlog.
const TESTS_PER_ROUND: usize = 8;

pub struct Transport {
    pub backend: Rc<dyn Backend>,
    is_freed: bool,
    /// Control messages that are being received, in one queue for each sender that has any. A long
    /// one may not complete until its sender calls MPI again, and must not delay other senders.
    inbox: FxHashMap<i32, VecDeque<InFlight<Vec<u8>>>>,
    /// Control messages that are being sent, with their destinations.
    outbox: VecDeque<(i32, InFlight<Vec<u8>>)>,
    /// Ranks that have panicked. Nothing is sent to them, since they would never receive it.
    panicked: FxHashSet<i32>,
    /// The number of control messages that this rank has sent to itself and not yet received.
    pub pending_to_self: usize,
    pub rank: i32,
    pub size: i32,
    pub membership: Membership,
}

pub fn check_running(backend: &dyn Backend) -> Result<()> {
    backend
        .is_running()
        .then_some(())
        .ok_or_else(|| Error::Invalid("MPI has been finalised".into()))
}

/// Waits for a step of making a communicator, and calls `meanwhile` until all ranks have taken it.
pub fn wait_for<T>(meanwhile: impl Fn(), mut poll: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(done) = poll() {
            return done;
        }
        meanwhile();
        std::thread::yield_now();
    }
}

impl Transport {
    /// Duplicates the app's communicator. This is collective, and calls `meanwhile` until all ranks
    /// have arrived.
    pub fn new(backend: Rc<dyn Backend>, meanwhile: impl Fn()) -> Self {
        // SAFETY: a barrier uses no memory.
        let mut barrier = unsafe { InFlight::start(&backend, Call::new(CallKind::Barrier, 0), ()) };
        wait_for(meanwhile, || barrier.test());
        let membership @ Membership { rank, size, .. } = backend.duplicate();
        let (is_freed, inbox, outbox, panicked, pending_to_self) = Default::default();
        Self { backend, is_freed, inbox, outbox, panicked, pending_to_self, rank, size, membership }
    }

    pub fn check_running(&self) -> Result<()> {
        if self.is_freed {
            return Err(Error::Invalid("the communicator has been destroyed".into()));
        }
        check_running(&*self.backend)
    }

    pub fn free(&mut self) {
        self.is_freed = true;
        self.backend.free();
    }

    /// Gathers one value from every rank on this node, in rank order. This is collective.
    pub fn gather_on_node<T: Pod>(&self, own: T) -> Vec<T> {
        let mut all = vec![own; self.membership.node_size as usize + 1];
        let (dst, src) = all
            .split_last_mut()
            .map(|(src, dst)| (dst.as_mut_ptr().cast(), (&raw const *src).cast()))
            .expect("it has one more");
        let call = Call { src, dst, ..Call::new(CallKind::AllGatherOnNode, size_of::<T>()) };
        // SAFETY: the vector has a value for each rank, and then this rank's own.
        let mut gathering = unsafe { InFlight::start(&self.backend, call, all) };
        let mut all = wait_for(|| (), || gathering.test());
        all.pop();
        all
    }

    pub fn send_control(&mut self, to: i32, message: ControlMessage) {
        self.send_control_with(to, message, &[]);
    }

    pub fn send_control_with(&mut self, to: i32, message: ControlMessage, body: &[u8]) {
        if self.has_panicked(to) {
            return;
        }
        self.pending_to_self += usize::from(to == self.rank);
        let bytes = message.encode(body);
        let call = Call {
            peer: to,
            tag: CONTROL_TAG,
            src: bytes.as_ptr(),
            ..Call::new(CallKind::Send, bytes.len())
        };
        // SAFETY: the call uses the vector's bytes.
        self.outbox.push_back((to, unsafe { InFlight::start(&self.backend, call, bytes) }));
    }

    /// Stops sending to a rank that has panicked, and abandons the sends to it that are under way.
    pub fn disconnect(&mut self, rank: i32) {
        self.panicked.insert(rank);
        self.outbox.retain(|(to, _)| *to != rank);
    }

    pub fn has_panicked(&self, rank: i32) -> bool {
        self.panicked.contains(&rank)
    }

    pub fn panicked_rank(&self) -> Option<i32> {
        self.panicked.iter().next().copied()
    }

    /// Whether no control message is partly sent or partly received.
    pub fn is_idle(&self) -> bool {
        self.inbox.is_empty() && self.outbox.is_empty()
    }

    /// Returns the next control message, with its sender and body. Each sender's arrive in order.
    pub fn receive_control(&mut self) -> Option<(i32, ControlMessage, Vec<u8>)> {
        if let Some((from, receive)) = self.probe_control() {
            self.inbox.entry(from).or_default().push_back(receive);
        }
        let (from, mut body) = self.inbox.iter_mut().find_map(|(from, queue)| {
            let bytes = queue.front_mut()?.test()?;
            queue.pop_front();
            Some((*from, bytes))
        })?;
        if self.inbox[&from].is_empty() {
            self.inbox.remove(&from);
        }
        let message = ControlMessage::decode(&mut body);
        self.pending_to_self -= usize::from(from == self.rank);
        Some((from, message, body))
    }

    /// Only this thread receives on the duplicate, so the receive gets the message that was probed.
    fn probe_control(&self) -> Option<(i32, InFlight<Vec<u8>>)> {
        let (from, len) = self.backend.probe(CONTROL_TAG)?;
        let mut bytes = vec![0; len];
        let call = Call {
            peer: from,
            tag: CONTROL_TAG,
            dst: bytes.as_mut_ptr(),
            ..Call::new(CallKind::Receive, len)
        };
        // SAFETY: the call uses the vector's bytes.
        Some((from, unsafe { InFlight::start(&self.backend, call, bytes) }))
    }

    /// Frees some control messages that have been sent, and returns whether none is left.
    pub fn flush(&mut self) -> bool {
        for _ in 0..self.outbox.len().min(TESTS_PER_ROUND) {
            let oldest = self.outbox.pop_front();
            self.outbox.extend(oldest.and_then(|mut send| send.1.test().is_none().then_some(send)));
        }
        self.outbox.is_empty()
    }

    /// Sends in synchronous mode, so that a fast sender cannot flood a slow receiver.
    pub fn send_chunk(&self, to: i32, slot: Slot) -> InFlight<Slot> {
        self.post(CallKind::SynchronousSend, to, CHUNK_TAG, slot)
    }

    pub fn receive_chunk(&self, from: i32, slot: Slot) -> InFlight<Slot> {
        self.post(CallKind::Receive, from, CHUNK_TAG, slot)
    }

    /// Starts to send a slot, or to receive into it.
    pub fn post(&self, kind: CallKind, peer: i32, tag: i32, slot: Slot) -> InFlight<Slot> {
        let start = slot.span().start();
        let call = Call { peer, tag, src: start, dst: start, ..Call::new(kind, slot.len()) };
        // SAFETY: the call uses the slot's bytes, and nothing writes them meanwhile.
        unsafe { InFlight::start(&self.backend, call, slot) }
    }
}
