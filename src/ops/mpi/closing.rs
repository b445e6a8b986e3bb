//! Knows which ranks have closed their communicator, and when this one may free its own.
//!
//! Only neighbours tell each other, so that a large job opens no connection for each pair of ranks. A
//! rank makes another its neighbour, with a `Hello`, when it first waits for something from it. The
//! ranks then vote until none has anything left to send or to wait for.

use rustc_hash::FxHashSet;

use super::protocol::ControlMessage;
use super::transport::Transport;
use super::vote::{Ballot, CLOSING, Vote};

#[derive(Default)]
pub struct Closing {
    neighbours: FxHashSet<i32>,
    /// The ranks that will start no more sends.
    closed_ranks: FxHashSet<i32>,
    /// How many of the ranks after this one are known to have closed, with none between them open.
    closed_in_a_row: i32,
    has_closed: bool,
    vote: Option<Vote>,
    all_are_ready: bool,
}

impl Closing {
    pub fn is_closed(&self, rank: i32) -> bool {
        self.closed_ranks.contains(&rank)
    }

    /// Asks a rank to say when it closes.
    pub fn watch(&mut self, transport: &mut Transport, rank: i32) {
        if !self.neighbours.contains(&rank) {
            transport.send_control(rank, ControlMessage::Hello);
            self.add_neighbour(transport, rank);
        }
    }

    pub fn add_neighbour(&mut self, transport: &mut Transport, rank: i32) {
        if self.neighbours.insert(rank) && self.has_closed {
            transport.send_control(rank, ControlMessage::Close);
        }
    }

    pub fn note_closed(&mut self, rank: i32) {
        self.closed_ranks.insert(rank);
    }

    /// Whether all other ranks have closed. They are watched one at a time, until one has not.
    pub fn is_alone(&mut self, transport: &mut Transport) -> bool {
        while self.closed_in_a_row + 1 < transport.size {
            let next = (transport.rank + 1 + self.closed_in_a_row) % transport.size;
            if !self.is_closed(next) {
                self.watch(transport, next);
                return false;
            }
            self.closed_in_a_row += 1;
        }
        true
    }

    /// Tells the neighbours that this rank starts no more sends.
    pub fn close(&mut self, transport: &mut Transport) {
        if !self.has_closed {
            self.neighbours.insert(transport.rank);
            self.neighbours
                .iter()
                .for_each(|&rank| transport.send_control(rank, ControlMessage::Close));
            self.has_closed = true;
        }
    }

    /// Whether no rank will send anything more. `is_idle` says that this one's messages have ended.
    pub fn has_finished(&mut self, transport: &mut Transport, is_idle: bool) -> bool {
        // A rank that has panicked never votes, so all the others tell each other.
        if transport.panicked_rank().is_some() {
            (0..transport.size).for_each(|rank| self.watch(transport, rank));
            self.all_are_ready = true;
        }
        let is_ready = self.has_closed
            && is_idle
            && self.neighbours.is_subset(&self.closed_ranks)
            && transport.flush();
        if !self.all_are_ready {
            let ballot = Ballot { subject: CLOSING, ..Ballot::default() };
            if let Some([_, most]) =
                self.vote.get_or_insert_with(|| Vote::start(transport, ballot, is_ready)).poll()
            {
                self.vote = None;
                self.all_are_ready = most.subject == CLOSING && most.rank_not_ready().is_none();
            }
        }
        self.all_are_ready && is_ready
    }
}
