//! A long collective among a few ranks of one node, as messages between all pairs. Those go through
//! shared pinned memory, which is several times as quick as MPI's own copies between processes.

use super::{Collective, Job};
use crate::base::error::Result;
use crate::base::units::KIB;
use crate::core::alloc::MemoryKind;
use crate::core::flow::{Flow, Reducer};
use crate::core::moves::{Move, Moves, Operation};
use crate::memory::region::Region as MemoryRegion;
use crate::ops::mpi::communicator::Communicator;
use crate::ops::mpi::path::Path;
use crate::ops::mpi::region::Region;
use crate::planner::chunks::share;

/// Below this, a rendezvous with each rank costs more than MPI's copies.
const MIN_PART: usize = 256 * KIB;

/// Past this, MPI's trees and rings beat a message for each pair.
const MAX_RANKS: usize = 16;

pub struct ByMessages {
    /// For a reduction: its kernel, and device memory for each rank's part of this rank's share.
    reduction: Option<(Reducer, MemoryRegion)>,
}

impl ByMessages {
    /// `None` if this rank cannot do it this way.
    pub fn prepare(comm: &Communicator, job: &Job) -> Option<Self> {
        let progress = comm.progress.borrow();
        let resources = &progress.resources;
        let is_one_node =
            resources.node_peers.len() + 1 == job.ranks && resources.best > Path::Network;
        (is_one_node && (2..=MAX_RANKS).contains(&job.ranks) && job.part >= MIN_PART)
            .then_some(())?;
        let reduction = match job.collective {
            Collective::AllToAll if job.is_in_place => return None,
            Collective::AllReduce(arithmetic) => {
                let (core, context) = (&comm.core, &job.dst.storage.opencl()?.context);
                let reducer = arithmetic.reducer_on(core, context).ok()?;
                let own = share(job.part / arithmetic.element, job.rank, job.ranks).len()
                    * arithmetic.element;
                Some((reducer, core.alloc(context, own * (job.ranks - 1), MemoryKind::Plain).ok()?))
            }
            _ => None,
        };
        Some(Self { reduction })
    }

    /// After a failure it still sends and receives every message, since the other ranks do.
    pub fn run(self, comm: &Communicator, job: &Job) -> Result<()> {
        let Job { ref src, ref dst, part, rank: own, ranks, .. } = *job;
        let nth = |region: &MemoryRegion, rank: usize| region.part(rank * part, part);
        let keep = |from: &MemoryRegion| match job.is_in_place {
            true => Ok(()),
            false => comm.core.copy_and_wait("copy", Move::linear(from, &nth(dst, own))).map(drop),
        };
        match job.collective {
            Collective::Broadcast { root } => {
                let root = root as usize;
                swap(
                    comm,
                    |_| (own == root).then(|| src.clone()),
                    |from| (from == root).then(|| dst.clone()),
                )
            }
            Collective::AllGather => {
                keep(src).and(swap(comm, |_| Some(src.clone()), |from| Some(nth(dst, from))))
            }
            Collective::AllToAll => keep(&nth(src, own)).and(swap(
                comm,
                |to| Some(nth(src, to)),
                |from| Some(nth(dst, from)),
            )),
            // Each rank combines its share from the first rank to the last, and sends that to all.
            Collective::AllReduce(arithmetic) => {
                let (reducer, scratch) = self.reduction.expect("`prepare` has made it");
                let share_of = |region: &MemoryRegion, rank| {
                    let elements = share(part / arithmetic.element, rank, ranks);
                    region.part(
                        elements.start * arithmetic.element,
                        elements.len() * arithmetic.element,
                    )
                };
                let result = share_of(dst, own);
                let arrived = |from: usize| match from == own {
                    true => share_of(src, own),
                    false => {
                        scratch.part((from - usize::from(from > own)) * result.len, result.len)
                    }
                };
                let reduced = swap(comm, |to| Some(share_of(src, to)), |from| Some(arrived(from)))
                    .and_then(|()| {
                        let mut moves = Moves::new(Operation::Collective("all-reduce"));
                        let (srcs, dsts) =
                            ((0..ranks).map(arrived).collect(), vec![result.clone()]);
                        moves.add_flow(Flow { srcs, dsts, reducer: Some(reducer) })?;
                        comm.core.run(comm.core.prepare(&moves)?).map(drop)
                    });
                reduced.and(swap(comm, |_| Some(result.clone()), |from| Some(share_of(dst, from))))
            }
        }
    }
}

/// Sends to and receives from each other rank what the two functions give for it.
fn swap(
    comm: &Communicator,
    sent: impl Fn(usize) -> Option<MemoryRegion>,
    received: impl Fn(usize) -> Option<MemoryRegion>,
) -> Result<()> {
    let (own, ranks, mut requests) = (comm.rank(), comm.size(), Vec::new());
    for other in (1..ranks).map(|distance| (own + distance) % ranks) {
        for (region, is_received) in
            [(received(other as usize), true), (sent(other as usize), false)]
        {
            let region = region.map(|region| Region::contiguous(&comm.core, region));
            requests
                .extend(region.map(|region| comm.post_for_collective(region, other, is_received)));
        }
    }
    let outcomes: Vec<_> = requests.into_iter().map(|request| request?.wait().map(drop)).collect();
    outcomes.into_iter().collect()
}
