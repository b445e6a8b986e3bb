//! A communicator over an MPI that the caller supplies, with MPI's own wildcards and null rank.

use std::time::Duration;

use super::engine::Engine;
use super::exchange::{Exchange, block_len};
use super::header::{clferry_grid, clferry_place, clferry_rect, clferry_status};
use super::places::Places;
use crate::base::direction::Direction;
use crate::base::error::{About, DESTINATION, ENDS, Error, Result, SOURCE};
use crate::base::units::mul;
use crate::core::channel::check_thread;
use crate::ops::mpi::collective::{Collective, Ends};
use crate::ops::mpi::request::Message;
use crate::ops::mpi::{Region, Status, comm};
use crate::planner::halo::{Decomposition, GridBlock};
use crate::schedule::Caller;
use crate::wire::mpi::backend::{Backend, MpiConstants};

/// Dropping it gives it up, unless it has been closed.
pub struct Comm {
    comm: comm::Comm,
    engine: Engine,
    constants: MpiConstants,
}

/// A message to or from the null rank has ended from the start.
pub struct Request {
    message: Option<Message>,
    constants: MpiConstants,
}

/// A place, its size in bytes, and the rank and the tag at the other end.
type MessageEnd<'a> = (&'a clferry_place, usize, i32, i32);

impl Comm {
    pub fn new(
        engine: &Engine,
        backend: Box<dyn Backend>,
        constants: MpiConstants,
    ) -> Result<Self> {
        Ok(Self {
            comm: comm::Comm::new(&engine.typed.0, backend, None)?,
            engine: engine.clone(),
            constants,
        })
    }

    /// Whether this thread may use the communicator now.
    pub fn check_usable(&self) -> Result<()> {
        self.comm.check_usable()
    }

    pub fn check_thread(&self) -> Result<()> {
        check_thread(&self.comm.endpoint)
    }

    pub fn close(&self) {
        self.comm.close();
    }

    pub fn is_null_rank(&self, rank: i32) -> bool {
        rank == self.constants.proc_null
    }

    /// Starts a send, a receive, or both. Both are checked before either begins. The place of an end
    /// whose rank is the null rank is not looked at.
    pub unsafe fn start(
        &self,
        ends: [Option<MessageEnd<'_>>; 2],
        caller: Caller,
    ) -> Result<[Request; 2]> {
        self.check_usable()?;
        let mut places = Places::retaining(&self.engine);
        let mut adopt = |end: usize| {
            let Some((place, size, rank, tag)) = ends[end].filter(|end| !self.is_null_rank(end.2))
            else {
                return Ok(None);
            };
            let region = Region::whole(&unsafe { places.extent(place, size) }.about(ENDS[end])?);
            Result::Ok(Some((region.following(places.queue_of(place)), rank, tag)))
        };
        let (send, receive) = (adopt(0)?, adopt(1)?);
        let MpiConstants { any_source, any_tag, .. } = self.constants;
        let unless = |value, wildcard| (value != wildcard).then_some(value);
        let send = send.as_ref().map(|(src, rank, tag)| (src, *rank, *tag));
        let receive = receive
            .as_ref()
            .map(|(dst, rank, tag)| (dst, unless(*rank, any_source), unless(*tag, any_tag)));
        let messages = match (send, receive) {
            (Some(send), Some(receive)) => self.comm.start_both(send, receive, caller)?.map(Some),
            (Some((src, to, tag)), None) => {
                [Some(self.comm.start_send(src, to, tag, caller)?), None]
            }
            (None, Some((dst, from, tag))) => {
                [None, Some(self.comm.start_receive(dst, from, tag, caller)?)]
            }
            (None, None) => [None, None],
        };
        Ok(messages.map(|message| Request { message, constants: self.constants }))
    }

    /// `arguments` are the collective, its source and destination, and the bytes of one rank's part. If
    /// they are an error, the other ranks hear of that.
    pub unsafe fn collective(
        &self,
        arguments: Result<(Collective, [&clferry_place; 2], usize)>,
    ) -> Result<()> {
        self.check_usable()?;
        let collective = arguments.as_ref().map_or(Collective::AllGather, |arguments| arguments.0);
        let ends = arguments.and_then(|(_, [src, dst], part)| {
            let (mut places, parts) =
                (Places::retaining(&self.engine), collective.parts(self.comm.size() as usize));
            let mut adopt = |place, parts| {
                Ok::<_, Error>(unsafe { places.extent(place, mul(part, parts)?) }?.region)
            };
            // The destination is the longer, and a pointer that both name is adopted at its first use.
            let dst = adopt(dst, parts[1]).about(DESTINATION)?;
            let src = adopt(src, parts[0]).about(SOURCE)?;
            Ok(Ends {
                src,
                dst,
                queues: places.queues.iter().map(|queue| queue.queue.clone()).collect(),
            })
        });
        self.comm.collective(collective, ends)
    }

    /// Adds a rectangle that is read and sent to `rank`, or that is written with what comes from there.
    pub unsafe fn add_to(
        &self,
        exchange: &Exchange,
        (end, size): (&clferry_rect, [usize; 3]),
        direction: Direction,
        rank: i32,
        tag: i32,
    ) -> Result<()> {
        if self.is_null_rank(rank) {
            return Ok(());
        }
        exchange.add_with(|places| {
            let (extent, grid) =
                unsafe { places.rect(end, size) }.about(ENDS[direction.index()])?;
            let region = Region::within(&extent, extent.locate(grid, size, 1)?);
            self.comm.add_to(&exchange.runs, &region, direction, rank, tag)
        })
    }

    /// A Cartesian communicator gives the blocks that the grid leaves at 0, and the periodicity.
    fn among_ranks(&self, grid: &clferry_grid) -> Result<Decomposition> {
        let mut grid = *grid;
        if let Some(topology) = self.comm.topology()? {
            grid.periodic = topology.periodic.map(Into::into);
            for (count, ranks) in
                grid.blocks.iter_mut().zip(topology.counts).filter(|pair| *pair.0 == 0)
            {
                *count = ranks;
            }
        }
        grid.decomposition()
    }

    pub fn block(&self, grid: &clferry_grid) -> Result<GridBlock> {
        self.comm.block(&self.among_ranks(grid)?)
    }

    pub unsafe fn add_halos(
        &self,
        exchange: &Exchange,
        grid: &clferry_grid,
        cell_size: usize,
        block: &clferry_place,
        tag: i32,
    ) -> Result<()> {
        let grid = self.among_ranks(grid)?;
        let len = block_len(&self.comm.block(&grid)?, cell_size)?;
        exchange.add_with(|places| {
            let block = unsafe { places.extent(block, len) }.about("the block")?;
            self.comm.add_halos(&exchange.runs, &grid, &block, cell_size, tag)
        })
    }
}

impl Request {
    /// The status is `None` for the null rank.
    pub fn wait(&self) -> Result<Option<Status>> {
        self.message.as_ref().map(Message::wait).transpose()
    }

    /// As `wait`, but `None` if `timeout` passes first.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Option<Status>>> {
        match &self.message {
            Some(message) => Some(message.wait_timeout(timeout)?.map(Some)),
            None => Some(Ok(None)),
        }
    }

    pub fn check_thread(&self) -> Result<()> {
        self.message.as_ref().map_or(Ok(()), Message::check_thread)
    }

    /// The other end of the message that has this status.
    pub fn other_end(&self, status: Option<Status>) -> clferry_status {
        match status {
            Some(Status { peer, tag, .. }) => clferry_status { rank: peer, tag },
            None => clferry_status { rank: self.constants.proc_null, tag: self.constants.any_tag },
        }
    }

    /// Drops `owner` once the message has ended, whatever becomes of this handle.
    pub fn keep_until_ended(&self, owner: impl Send + 'static) {
        if let Some(message) = &self.message {
            message.keep_until_ended(owner);
        }
    }
}
