//! Knows which ranks have closed their communicator or given it up, and closes this rank's.

use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;

use super::Endpoint;
use super::dispatch::{LaneState, Stage, State};
use super::outbox::Gone;
use crate::base::error::{Error, Result};
use crate::wire::frame::{Frame, LaneId};
use crate::wire::mpi::mailbox::destroyed_error;
use crate::wire::polling::{self, Poller};
use crate::wire::{Rank, Tag};

pub const CLOSED: &str = "it has closed its communicator";

/// How long a rank that gives up waits for its last frames to leave.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub fn no_sender_is_left() -> Error {
    Error::Invalid("no rank is left that could send this message".into())
}

#[derive(Default)]
pub struct Closing {
    pub has_begun: bool,
    /// Why the endpoint carries nothing any more.
    shut: Option<Error>,
    /// The ranks that will announce no more sends.
    closed_ranks: FxHashSet<Rank>,
    /// How many of the ranks after this rank are known to have closed, with none between them open.
    closed_in_a_row: Rank,
    /// A receive for which the communicator's thread waits, and which it therefore cannot send itself.
    pub awaited_receive: Option<LaneId>,
}

impl State {
    /// Why a send to this rank is bound to fail, if it is.
    pub fn why_nothing_reaches(&self, rank: Rank, tag: Tag) -> Option<Error> {
        let gone = || self.outbox.gone.get(&rank).map(|gone| gone.error.clone());
        self.closing.shut.clone().or_else(|| self.channels.neighbours_end(rank, tag)).or_else(gone)
    }

    /// Why no new message will meet such a receive, if none will.
    pub fn why_nothing_comes(&self, rank: Option<Rank>, tag: Option<Tag>) -> Option<Error> {
        let Some(rank) = rank else { return self.closing.shut.clone() };
        let has_closed = self.closing.closed_ranks.contains(&rank);
        let closed = || has_closed.then(|| Error::Remote { rank, reason: CLOSED.into() });
        self.why_nothing_reaches(rank, tag.unwrap_or(0)).or_else(closed)
    }

    /// Asks a rank to say when it closes.
    pub fn watch(&mut self, rank: Rank) {
        if !self.outbox.neighbours.contains(&rank) {
            self.outbox
                .send(rank, if self.closing.has_begun { Frame::Close } else { Frame::Hello });
        }
    }

    /// A rank that this rank hears from for the first time may have missed its `Close`.
    pub fn note_neighbour(&mut self, rank: Rank) {
        if self.outbox.neighbours.insert(rank) && self.closing.has_begun {
            self.outbox.send(rank, Frame::Close);
        }
    }

    pub fn note_closed(&mut self, rank: Rank) {
        self.closing.closed_ranks.insert(rank);
        while let Some(receive) = self.matcher.cancel_one_from(rank.into()) {
            let error = self.why_nothing_comes(Some(rank), None).expect("the rank has closed");
            self.withdraw(receive, &error);
        }
    }

    pub fn note_gone(&mut self, rank: Rank, error: Error, collectives: u64) {
        for lane in self.lanes.values_mut() {
            if matches!(lane.stage, Stage::Unannounced | Stage::Sending)
                && lane.peer() == Some(rank)
            {
                lane.end(Err(error.clone()));
            }
        }
        self.loans.retain(|&(borrower, _), _| borrower != rank);
        self.outbox.rings.iter_mut().for_each(|rings| rings.forget(rank));
        self.outbox.gone.insert(rank, Gone { error, collectives });
        self.note_closed(rank);
    }

    /// For a rank whose frames have stopped before its `Gone`, or make no sense.
    pub fn note_cut_off(&mut self, rank: Rank, error: Error, collectives: u64) {
        self.abort_lanes_with(Some(rank), &error);
        // A message that has been announced may lack its bytes for good.
        for lane in self.lanes.values_mut().filter(|lane| lane.peer() == Some(rank)) {
            lane.end(Err(error.clone()));
        }
        self.note_gone(rank, error, collectives);
    }

    /// Whether all other ranks have closed. They are watched one at a time, until one has not.
    fn is_alone(&mut self) -> bool {
        while self.closing.closed_in_a_row + 1 < self.size {
            let next = (self.outbox.rank + 1 + self.closing.closed_in_a_row) % self.size;
            if !self.closing.closed_ranks.contains(&next) {
                self.watch(next);
                return false;
            }
            self.closing.closed_in_a_row += 1;
        }
        true
    }

    /// Whether a message from this rank or from any, as `from` says, can come only if this rank sends one more.
    pub fn has_no_sender_left(&mut self, from: Option<Rank>) -> bool {
        let rank = self.outbox.rank;
        from.is_none_or(|from| from == rank)
            && self.is_alone()
            && self.outbox.to_self.is_empty()
            && self.unannounced.get(&rank).is_none_or(|sends| sends.is_empty())
    }

    pub fn fail_receive_that_no_rank_can_meet(&mut self) {
        if let Some(id) = self.closing.awaited_receive
            && let Some(lane @ LaneState { stage: Stage::Posted(_), .. }) = self.lanes.get(&id)
            && self.has_no_sender_left(lane.peer())
        {
            self.withdraw(id, &no_sender_is_left());
        }
    }

    fn refuse_unexpected_messages(&mut self) {
        let error = Error::Invalid(CLOSED.into());
        while let Some(message) = self.matcher.take_oldest_message() {
            self.adopt_unexpected(message);
            self.close(message, Err(&error));
        }
    }
}

impl Endpoint {
    /// Tells the neighbours that this rank announces nothing more, and refuses what no receive has met.
    pub fn begin_closing(&self) {
        self.with_state(|state| {
            state.outbox.is_synchronous = true;
            state.end_all_channels(&destroyed_error());
            state.refuse_unexpected_messages();
            for peer in state.unannounced.keys().copied().collect::<Vec<_>>() {
                state.announce_before(peer, None);
            }
            state.closing.has_begun = true;
            for neighbour in state.outbox.neighbours.clone() {
                state.outbox.send(neighbour, Frame::Close);
            }
        });
    }

    /// If this closing rank has nothing left to send or to wait for, this counts the frames that it has
    /// sent and received.
    pub fn traffic_if_quiet(&self) -> Option<u64> {
        let (traffic, gone) = self.with_state(|state| {
            // A rank that has gone never votes, so all the others tell each other.
            if !state.outbox.gone.is_empty() {
                (0..state.size).for_each(|rank| state.watch(rank));
            }
            let is_under_way = |lane: &LaneState| match lane.stage {
                Stage::Sending => lane.ending.is_none(),
                Stage::Receiving(_) => true,
                _ => false,
            };
            let is_quiet = !state.outbox.has_backlog()
                && state.outbox.neighbours.is_subset(&state.closing.closed_ranks)
                && !state.lanes.values().any(is_under_way);
            is_quiet.then(|| {
                (state.outbox.traffic, state.outbox.gone.keys().copied().collect::<Vec<_>>())
            })
        })?;
        self.mailbox.has_settled(|rank| gone.contains(&rank)).then_some(traffic)
    }

    /// Fails if the latest of MPI's collectives can never end, because a rank has gone before it.
    pub fn check_collective(&self) -> Result<()> {
        let collectives = self.mailbox.collectives();
        self.with_state(|state| {
            let missing = state.outbox.gone.values().find(|gone| gone.collectives < collectives);
            match state.closing.shut.as_ref().or(missing.map(|gone| &gone.error)) {
                Some(error) => Err(error.clone()),
                None => Ok(()),
            }
        })
    }

    /// Leaves without waiting for the other ranks, and tells them to stop waiting for this rank.
    pub fn give_up(&self, reason: &str) {
        let collectives = self.mailbox.collectives();
        let error = Error::Invalid(reason.into());
        self.with_state(|state| {
            state.abort_lanes_with(None, &error);
            for rank in (0..self.size).filter(|&rank| rank != self.rank) {
                state.outbox.send(rank, Frame::Gone { reason: reason.into(), collectives });
            }
        });
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let is_flushed = || {
            let (has_backlog, gone) = self.with_state(|state| {
                (state.outbox.has_backlog(), state.outbox.gone.keys().copied().collect::<Vec<_>>())
            });
            !has_backlog
                && (!self.mailbox.may_pump_here()
                    || self.mailbox.has_settled(|rank| gone.contains(&rank)))
        };
        while self.mailbox.check_running().is_ok() && !is_flushed() && Instant::now() < deadline {
            self.poll(Poller::App);
        }
        self.with_state(|state| {
            state.outbox.rings.iter_mut().for_each(|rings| rings.abandon_backlogs(collectives))
        });
        self.shut(&destroyed_error());
    }

    /// Fails all lanes, now and later, and stops all polling.
    pub fn shut(&self, error: &Error) {
        self.mailbox.shut();
        self.with_state(|state| {
            state.closing.shut.get_or_insert_with(|| error.clone());
            state.abort_lanes_with(None, error);
            // A receiver may still be reading these slots, which other communicators share.
            state.loans.drain().for_each(std::mem::forget);
        });
        polling::unregister(self);
    }
}
