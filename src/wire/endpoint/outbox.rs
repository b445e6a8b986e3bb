//! Sends each frame by the way that reaches its rank, and gives back what a chunk has borrowed.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::error::Error;
use crate::base::sync::lock;
use crate::wire::Rank;
use crate::wire::frame::{Carrier, Frame, Packet};
use crate::wire::mpi::backend::CallKind;
use crate::wire::mpi::mailbox::{CHUNK_TAGS, Mailbox, Posted};
use crate::wire::receipt::Receipt;
use crate::wire::shm::FdChannel;
use crate::wire::shm::rings::Rings;
use crate::wire::slots::WireSlot;
use crate::wire::staging::SLOT_LEN;

pub struct Outbox {
    pub rank: Rank,
    pub rings: Option<Rings>,
    pub to_self: VecDeque<Frame>,
    mailbox: Arc<Mailbox>,
    fd_channel: Arc<Mutex<FdChannel>>,
    /// The ranks that a frame has gone to or come from. Only these hear that this rank closes, so that a
    /// large job opens no connection for each pair of ranks.
    pub neighbours: FxHashSet<Rank>,
    /// The ranks that answer nothing more.
    pub gone: FxHashMap<Rank, Gone>,
    /// Counts the frames that have been sent or received.
    pub traffic: u64,
    /// MPI completes each frame only once the other rank has begun to receive it.
    pub is_synchronous: bool,
}

pub struct Gone {
    pub error: Error,
    /// How many of MPI's collectives the rank had finished.
    pub collectives: u64,
}

impl Outbox {
    pub fn new(
        rank: Rank,
        rings: Option<Rings>,
        mailbox: Arc<Mailbox>,
        fd_channel: Arc<Mutex<FdChannel>>,
    ) -> Self {
        Self {
            rank,
            rings,
            to_self: VecDeque::new(),
            mailbox,
            fd_channel,
            neighbours: FxHashSet::default(),
            gone: FxHashMap::default(),
            traffic: 0,
            is_synchronous: false,
        }
    }

    /// Once the receipt is done, the frame needs nothing more of this rank.
    pub fn send(&mut self, to: Rank, frame: Frame) -> Receipt {
        self.neighbours.insert(to);
        self.traffic += 1;
        if self.gone.contains_key(&to) {
            return Receipt::default();
        }
        if to == self.rank {
            self.to_self.push_back(frame);
            return Receipt::default();
        }
        match self.rings.as_mut().filter(|rings| rings.reaches(to)) {
            Some(rings) => rings.send(to, &frame.encode()),
            None => {
                let kind =
                    if self.is_synchronous { CallKind::SynchronousSend } else { CallKind::Send };
                self.mailbox.send_frame(kind, to, frame.encode())
            }
        }
    }

    /// Whether a frame waits for room in a ring, or for this rank to read it.
    pub fn has_backlog(&self) -> bool {
        !self.to_self.is_empty() || self.rings.as_ref().is_some_and(Rings::has_backlog)
    }

    /// Drops a packet that no lane wants, and frees whatever came with it.
    pub fn discard(&mut self, sender: Rank, packet: Packet) {
        match packet {
            Packet::Chunk(carrier) => self.release(sender, &carrier),
            Packet::Share(shared) => drop(lock(&self.fd_channel).take(sender, shared.descriptor)),
            _ => {}
        }
    }

    /// Lets the sender have a chunk's slot back. A chunk that is still inside MPI is received and dropped.
    pub fn release(&mut self, sender: Rank, carrier: &Carrier) {
        match *carrier {
            Carrier::Inline { loan: None, .. } => {}
            Carrier::Inline { loan: Some(loan), .. } | Carrier::Shared { loan, .. } => {
                self.send(sender, Frame::Return { loan });
            }
            Carrier::Network { len, tag } => {
                if len <= SLOT_LEN
                    && CHUNK_TAGS.contains(&tag)
                    && let Ok(slot) = WireSlot::on_heap(len)
                {
                    self.mailbox.post_all([Posted::chunk_receive(sender, tag, slot).0]);
                }
            }
        }
    }
}
