//! Collectives across ranks: their checks, and the votes before and after them.

mod by_messages;
mod by_mpi;
mod float_keys;

use std::sync::Arc;

use self::by_messages::ByMessages;
use self::by_mpi::ByMpi;
use super::communicator::Communicator;
use super::vote::{Ballot, CLOSING, Vote};
use crate::api::buffer::extent::check_same_length;
use crate::base::direction::Direction;
use crate::base::error::{About, Error, Result};
use crate::base::units::mul;
use crate::driver::cuda::Mark;
use crate::driver::opencl::Queue;
use crate::memory::region::Region as MemoryRegion;
use crate::memory::reservation::refuse_reserved;
use crate::ops::collective::Arithmetic;

#[derive(Clone, Copy)]
pub enum Collective {
    Broadcast { root: i32 },
    AllGather,
    AllToAll,
    AllReduce(Arithmetic),
}

/// A rank's memory, and the app's queues whose earlier work comes first. A broadcast has one region twice.
pub struct Ends {
    pub src: MemoryRegion,
    pub dst: MemoryRegion,
    pub queues: Vec<Arc<Queue>>,
}

/// A collective whose arguments have been checked on this rank.
struct Job {
    collective: Collective,
    src: MemoryRegion,
    dst: MemoryRegion,
    /// Where the app's CUDA streams stood at the call.
    marks: Vec<Mark>,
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

    fn ballot(self) -> Ballot {
        let (subject, argument) = match self {
            Self::Broadcast { root } => (1, root.into()),
            Self::AllGather => (2, 0),
            Self::AllToAll => (3, 0),
            Self::AllReduce(own) => (4, i64::from(own.data_type << 8 | own.operation())),
        };
        Ballot { subject, argument, ..Ballot::default() }
    }
}

impl Job {
    fn new(
        comm: &Communicator,
        collective: Collective,
        Ends { src, dst, queues }: Ends,
    ) -> Result<Self> {
        let (rank, ranks) = (comm.rank() as usize, comm.size() as usize);
        if let Collective::Broadcast { root } = collective {
            comm.check_rank(root)?;
        }
        let [src_parts, dst_parts] = collective.parts(ranks);
        let part = src.len / src_parts;
        check_same_length(mul(part, dst_parts)?, dst.len).in_bytes()?;
        let own = if src_parts == dst_parts { dst.clone() } else { dst.part(rank * part, part) };
        let is_in_place = src.is_same_as(&own);
        let (read, written) = (src.access(Direction::Read), dst.access(Direction::Write));
        if !is_in_place
            && read.allocation.id == written.allocation.id
            && let Some([first, second]) = read.bytes.first_overlap(&written.bytes)
        {
            return Err(Error::source_overlaps(first, second));
        }
        refuse_reserved(&[read, written])?;
        let marks =
            src.storage.mark_streams().chain(dst.storage.mark_streams()).collect::<Result<_>>()?;
        queues.iter().try_for_each(|queue| queue.drain())?;
        Ok(Self { collective, src, dst, marks, part, is_in_place, rank, ranks })
    }
}

impl Communicator {
    /// A rank whose arguments are wrong still calls this, so that the others do not wait for it.
    pub(crate) fn collective(&self, collective: Collective, ends: Result<Ends>) -> Result<()> {
        self.progress.check_running()?;
        let prepared = ends.and_then(|ends| {
            let job = Job::new(self, collective, ends)?;
            Ok((ByMessages::prepare(self, &job), ByMpi::prepare(self, &job)?, job))
        });
        let ballot =
            prepared.as_ref().map_or(collective.ballot(), |(by_messages, by_mpi, job)| Ballot {
                bytes: job.part as i64,
                can_use_messages: by_messages.is_some().into(),
                chunk: by_mpi.chunk as i64,
                ..collective.ballot()
            });
        let (agreed, (by_messages, by_mpi, job)) = self.vote(ballot, prepared)?;
        let outcome = match by_messages.filter(|_| agreed.can_use_messages == 1) {
            Some(by_messages) => {
                drop(by_mpi);
                by_messages.run(self, &job)
            }
            None => by_mpi.run(self, &job, agreed.chunk as usize),
        };
        let is_written =
            !matches!(collective, Collective::Broadcast { root } if root == self.rank());
        self.vote(collective.ballot(), outcome).map(drop).inspect_err(|error| {
            if is_written && !job.dst.storage.allocation.is_app_owned {
                job.dst.access(Direction::Write).poison(error);
            }
        })
    }

    /// The least of each field, if all ranks agree and none has failed.
    fn vote<T>(&self, ballot: Ballot, own: Result<T>) -> Result<(Ballot, T)> {
        let mut vote =
            Vote::start(&self.progress.borrow().resources.transport, ballot, own.is_ok());
        let (counted, own) = (self.poll_collective(|| vote.poll()), own?);
        let [least, most] = counted?;
        let problem = if least.subject == CLOSING {
            "another rank has closed its communicator".into()
        } else if let Some(rank) = most.rank_not_ready() {
            let reason = "its part of the collective failed".into();
            return Err(Error::Remote { rank, reason });
        } else if (least.subject, least.argument) != (most.subject, most.argument) {
            "the ranks differ in their collective, or in its root, type or operation".into()
        } else if least.bytes != most.bytes {
            format!("the ranks' parts differ in size, from {} to {} bytes", least.bytes, most.bytes)
        } else {
            return Ok((least, own));
        };
        Err(Error::Invalid(problem))
    }

    /// Polls until `done` gives a value, or a rank has panicked.
    fn poll_collective<T>(&self, mut done: impl FnMut() -> Option<T>) -> Result<T> {
        self.progress.poll_until(true, || {
            self.progress.activate();
            let mut progress = self.progress.borrow_mut();
            progress.is_in_collective = true;
            let panicked =
                progress.resources.transport.panicked_rank().map(|rank| progress.gone(rank));
            drop(progress);
            let ended = panicked.map(Err).or_else(|| done().map(Ok));
            ended.inspect(|_| self.progress.borrow_mut().is_in_collective = false)
        })?
    }
}
