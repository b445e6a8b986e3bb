//! Collectives across ranks: their checks, their job, and the votes before and after that.

mod by_messages;
mod by_mpi;
mod encoding;

use std::sync::{Arc, TryLockError};

use cl3::error_codes::CL_INVALID_OPERATION;

use self::by_messages::ByMessages;
use self::by_mpi::ByMpi;
use super::comm::Comm;
use super::vote::Ballot;
use crate::api::buffer::extent::check_same_length;
use crate::base::direction::Direction;
use crate::base::error::{About, Error, Result};
use crate::base::units::mul;
use crate::driver::opencl::Queue;
use crate::memory::access::Accesses;
use crate::memory::region::Region;
use crate::memory::storage::streams_of;
use crate::planner::arithmetic::Arithmetic;
use crate::planner::route::Route;
use crate::schedule::{Caller, JobClass, JobSpec, Launch, Report};

#[derive(Clone, Copy)]
#[doc(hidden)]
pub enum Collective {
    Broadcast { root: i32 },
    AllGather,
    AllToAll,
    AllReduce(Arithmetic),
}

/// A rank's memory, and the app's queues whose earlier work comes first. A broadcast has one region twice.
pub struct Ends {
    pub src: Region,
    pub dst: Region,
    pub queues: Vec<Arc<Queue>>,
}

/// A collective whose arguments have been checked on this rank.
#[derive(Clone)]
struct Arguments {
    collective: Collective,
    src: Region,
    dst: Region,
    /// The bytes of one rank's part.
    part: usize,
    is_in_place: bool,
    rank: usize,
    ranks: usize,
}

impl Collective {
    /// How many parts the source and the destination have.
    pub fn parts(self, ranks: usize) -> [usize; 2] {
        match self {
            Self::Broadcast { .. } | Self::AllReduce(_) => [1, 1],
            Self::AllGather => [1, ranks],
            Self::AllToAll => [ranks, ranks],
        }
    }

    /// How many bytes MPI is given for each byte of a part.
    fn widening(self) -> usize {
        match self {
            Self::AllReduce(arithmetic) => {
                encoding::for_mpi(arithmetic).element() / arithmetic.element()
            }
            _ => 1,
        }
    }

    fn ballot(self) -> Ballot {
        let (subject, argument) = match self {
            Self::Broadcast { root } => (1, root.into()),
            Self::AllGather => (2, 0),
            Self::AllToAll => (3, 0),
            Self::AllReduce(arithmetic) => {
                (4, (arithmetic.data_type as i64) << 8 | i64::from(arithmetic.reduction.number()))
            }
        };
        Ballot { subject, argument, ..Ballot::default() }
    }
}

impl Arguments {
    fn check(comm: &Comm, collective: Collective, src: Region, dst: Region) -> Result<Self> {
        let (rank, ranks) = (comm.rank() as usize, comm.size() as usize);
        if let Collective::Broadcast { root } = collective {
            comm.check_rank(root)?;
        }
        let [src_parts, dst_parts] = collective.parts(ranks);
        let part = src.len / src_parts;
        check_same_length(mul(part, dst_parts)?, dst.len).in_bytes()?;
        let filled_by_src =
            if src_parts == dst_parts { dst.clone() } else { dst.part(rank * part, part) };
        let is_in_place = src.is_same_as(&filled_by_src);
        if !is_in_place && src.access(Direction::Read).conflicts_with(&dst.access(Direction::Write))
        {
            let offsets =
                |region: &Region| region.storage.allocation.offsets_of(&region.in_space());
            return Err(Error::source_overlaps(offsets(&src), offsets(&dst)));
        }
        Ok(Self { collective, src, dst, part, is_in_place, rank, ranks })
    }

    /// The region that this rank reads, or that it writes. A broadcast does only one of the two.
    fn region(&self, direction: Direction) -> Option<&Region> {
        match self.collective {
            Collective::Broadcast { root }
                if direction.is_write() == (root as usize == self.rank) =>
            {
                None
            }
            _ => Some([&self.src, &self.dst][direction.index()]),
        }
    }

    fn accesses(&self) -> Accesses {
        let access = |direction| Some(self.region(direction)?.access(direction));
        Direction::BOTH.into_iter().filter_map(access).collect()
    }
}

/// All that this rank needs for a collective. Its job cannot be refused any more.
struct Prepared {
    arguments: Arguments,
    spec: JobSpec,
    launch: Launch,
    by_messages: Option<ByMessages>,
    by_mpi: ByMpi,
}

impl Comm {
    /// A rank whose arguments are wrong still calls this, so that the others do not wait for it.
    pub(crate) fn collective(&self, collective: Collective, ends: Result<Ends>) -> Result<Report> {
        self.check_usable_for_collective()?;
        // The ranks could take two threads' calls in different orders.
        let _voting = match self.voting.try_lock() {
            Err(TryLockError::WouldBlock) => {
                let problem = "another thread is in a collective of this communicator";
                return Err(Error::bad_handle(CL_INVALID_OPERATION, problem));
            }
            held => held,
        };
        let prepared = ends.and_then(|ends| self.prepare(collective, ends));
        let ballot = prepared.as_ref().map_or(collective.ballot(), |prepared| Ballot {
            bytes: prepared.arguments.part as i64,
            can_use_messages: prepared.by_messages.is_some().into(),
            chunk: prepared.by_mpi.chunk as i64,
            ..collective.ballot()
        });
        let (agreed, Prepared { arguments, spec, launch, by_messages, mut by_mpi }) =
            self.agree(ballot, prepared)?;
        let outcome = match by_messages.filter(|_| agreed.can_use_messages == 1) {
            Some(by_messages) => {
                drop(by_mpi);
                self.run_by_messages(by_messages, spec, launch)
            }
            None => {
                by_mpi.chunk = agreed.chunk as usize;
                self.run_by_mpi(Arc::new(by_mpi), spec, launch)
            }
        };
        // After another rank's failure, the destination holds whatever that rank had.
        self.agree(collective.ballot(), outcome).map(|(_, report)| report).inspect_err(|error| {
            let written = arguments
                .region(Direction::Write)
                .filter(|dst| !dst.storage.allocation.is_app_owned);
            written.inspect(|dst| dst.access(Direction::Write).poison(error));
        })
    }

    fn prepare(&self, collective: Collective, Ends { src, dst, queues }: Ends) -> Result<Prepared> {
        let streams = streams_of([&src.storage, &dst.storage]);
        let arguments = Arguments::check(self, collective, src, dst)?;
        let spec = JobSpec {
            operation: "collective",
            route: Route::Network,
            bytes: arguments.dst.len,
            class: JobClass::Remote,
            accesses: arguments.accesses(),
        };
        let claim = Some(self.core.scheduler.claim(&spec.accesses)?);
        let launch = Launch { claim, ..Launch::after(&streams, &queues, Caller::Waits)? };
        let (by_messages, by_mpi) =
            (ByMessages::prepare(self, &arguments), ByMpi::prepare(self, &arguments)?);
        Ok(Prepared { arguments, spec, launch, by_messages, by_mpi })
    }

    fn run_by_messages(
        &self,
        work: ByMessages,
        spec: JobSpec,
        mut launch: Launch,
    ) -> Result<Report> {
        let (lanes, messenger) = (work.open_lanes(&self.endpoint), self.messenger.clone());
        let lanes_to_close = lanes.clone();
        launch.epilogue = Some(Box::new(move |outcome| {
            lanes_to_close.iter().for_each(|lane| lane.close(outcome.map(drop)))
        }));
        let run = |task: Arc<_>| async move { work.run(&task, &messenger, &lanes).await };
        self.core.scheduler.submit(spec, launch, run)?.wait_borrowed()
    }

    fn run_by_mpi(&self, work: Arc<ByMpi>, spec: JobSpec, launch: Launch) -> Result<Report> {
        let shared = work.clone();
        let run = |task: Arc<_>| async move { shared.run(&task).await };
        let outcome = self.core.scheduler.submit(spec, launch, run)?.wait_borrowed();
        let made = work.make_remaining_calls(self);
        outcome.and_then(|report| made.map(|()| report))
    }
}
