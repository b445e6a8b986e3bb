//! A long collective among a few ranks of one node, as messages between all pairs. Those go through
//! shared pinned memory, which is several times as quick as MPI's own copies between processes.

use std::sync::Arc;

use super::{Arguments, Collective};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::units::KIB;
use crate::core::channel::first_cause;
use crate::core::flow::Flow;
use crate::core::moves::{Moves, Operation};
use crate::core::plan::Plan;
use crate::core::reducer::Reducer;
use crate::memory::region::Region;
use crate::ops::mpi::comm::Comm;
use crate::ops::mpi::message::Messenger;
use crate::planner::arithmetic::Arithmetic;
use crate::planner::chunks::share;
use crate::planner::route::Route;
use crate::route::pipeline::join_isolated;
use crate::route::remote::cargo::Cargo;
use crate::route::task::Task;
use crate::wire::COLLECTIVE_TAG;
use crate::wire::Rank;
use crate::wire::endpoint::Endpoint;
use crate::wire::endpoint::lane::{Envelope, Lane, Pattern};

/// Below this, a handshake with each rank costs more than MPI's copies.
const MIN_PART: usize = 256 * KIB;

/// Past this, MPI's trees and rings beat a message for each pair.
const MAX_RANKS: usize = 16;

/// Some messages, then this rank's own moves, and then perhaps more messages.
pub struct ByMessages {
    /// The other rank and the cargo of each message.
    messages: Vec<(Rank, Cargo)>,
    /// How many of them come before the moves.
    first_round: usize,
    moves: Plan,
}

/// What this rank sends to a rank, or receives from it, if anything.
type Parts<'a> = &'a dyn Fn(usize) -> Option<Region>;

impl ByMessages {
    /// `None` if this rank cannot do it this way.
    pub fn prepare(comm: &Comm, arguments: &Arguments) -> Option<Self> {
        let &Arguments { collective, ref src, ref dst, part, is_in_place, rank, ranks } = arguments;
        if !comm.endpoint.is_on_one_node() || !(2..=MAX_RANKS).contains(&ranks) || part < MIN_PART {
            return None;
        }
        let nth = |region: &Region, rank: usize| Some(region.part(rank * part, part));
        let keep = |kept: Option<Region>| Some(Flow::copy(kept?, vec![nth(dst, rank)?]));
        let prepared = match collective {
            Collective::Broadcast { root } => {
                let root = root as usize;
                let round: [Parts; 2] = [&|_| nth(src, 0).filter(|_| rank == root), &|from| {
                    nth(dst, 0).filter(|_| from == root)
                }];
                Self::of_rounds(comm, round, None, None)
            }
            Collective::AllGather => Self::of_rounds(
                comm,
                [&|_| nth(src, 0), &|from| nth(dst, from)],
                keep(nth(src, 0)),
                None,
            ),
            Collective::AllToAll if is_in_place => return None,
            Collective::AllToAll => Self::of_rounds(
                comm,
                [&|to| nth(src, to), &|from| nth(dst, from)],
                keep(nth(src, rank)),
                None,
            ),
            Collective::AllReduce(arithmetic) => {
                return Self::all_reduce(comm, arguments, arithmetic);
            }
        };
        prepared.ok()
    }

    /// Each rank combines its share from the first rank to the last, and sends that to all.
    fn all_reduce(comm: &Comm, arguments: &Arguments, arithmetic: Arithmetic) -> Option<Self> {
        let &Arguments { ref src, ref dst, part, rank, ranks, .. } = arguments;
        let (reducer, element) =
            (Reducer::beside(&comm.core, &dst.storage, arithmetic)?.ok()?, arithmetic.element());
        let share_of = |region: &Region, rank| {
            let elements = share(part / element, rank, ranks);
            region.part(elements.start * element, elements.len() * element)
        };
        let result = share_of(dst, rank);
        let scratch = reducer.allocate(result.len * (ranks - 1)).ok()?;
        let arrived = |from: usize| match from == rank {
            true => share_of(src, rank),
            false => scratch.part((from - usize::from(from > rank)) * result.len, result.len),
        };
        let reduction = Flow {
            srcs: (0..ranks).map(arrived).collect(),
            dsts: vec![result.clone()],
            reducer: Some(reducer),
        };
        let collect: [Parts; 2] = [&|to| Some(share_of(src, to)), &|from| Some(arrived(from))];
        let spread: [Parts; 2] = [&|_| Some(result.clone()), &|from| Some(share_of(dst, from))];
        Self::of_rounds(comm, collect, Some(reduction), Some(spread)).ok()
    }

    fn of_rounds(
        comm: &Comm,
        first: [Parts; 2],
        flow: Option<Flow>,
        second: Option<[Parts; 2]>,
    ) -> Result<Self> {
        let (rank, ranks) = (comm.rank(), comm.size());
        let round = |parts: [Parts; 2]| {
            let mut messages = Vec::new();
            for peer in (1..ranks).map(|distance| (rank + distance) % ranks) {
                for direction in Direction::BOTH {
                    if let Some(region) = parts[direction.index()](peer as usize) {
                        messages.push((
                            peer,
                            comm.messenger.prepare(Cargo::of_region(direction, &region))?,
                        ));
                    }
                }
            }
            Result::Ok(messages)
        };
        let (mut messages, mut moves) =
            (round(first)?, Moves::new(Operation::Collective("collective")));
        let first_round = messages.len();
        messages.extend(second.map(round).transpose()?.into_iter().flatten());
        flow.map(|flow| moves.add_flow(flow)).transpose()?;
        Ok(Self { messages, first_round, moves: comm.core.prepare(&moves)? })
    }

    /// The lanes of both rounds are opened at once, so that closing them fails every message that another
    /// rank waits for.
    pub fn open_lanes(&self, endpoint: &Arc<Endpoint>) -> Arc<[Lane]> {
        let open = |&(peer, ref cargo): &(Rank, Cargo)| match cargo.direction {
            Direction::Read => {
                endpoint.open_send(Envelope { peer, tag: COLLECTIVE_TAG, len: cargo.len })
            }
            Direction::Write => {
                endpoint.open_receive(Pattern { rank: Some(peer), tag: Some(COLLECTIVE_TAG) })
            }
        };
        self.messages.iter().map(open).collect()
    }

    pub async fn run(&self, task: &Task, messenger: &Messenger, lanes: &[Lane]) -> Result<()> {
        let message = |index: usize| async move {
            let (lane, cargo) = (&lanes[index], &self.messages[index].1);
            let outcome = match cargo.direction {
                Direction::Read => messenger.send(task, lane, cargo).await,
                Direction::Write => messenger.receive(task, lane, cargo).await,
            };
            let outcome = outcome.map(|path| task.note_rerouted(Route::Network, path.route()));
            lane.close(outcome.as_ref().copied());
            outcome
        };
        first_cause(join_isolated(task, (0..self.first_round).map(message)).await)?;
        self.moves.run(task, &[]).await?;
        first_cause(join_isolated(task, (self.first_round..lanes.len()).map(message)).await)
    }
}
