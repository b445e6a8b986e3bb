//! A communicator over an MPI that the caller supplies, with MPI's own wildcards and null rank.

use std::time::Duration;

use super::blocks::{Block, BlockMemory, Cell, field_of, with_shape};
use super::engine::Engine;
use super::exchange::Exchange;
use super::header::{clferry_grid, clferry_place, clferry_rect, clferry_status};
use super::places::Places;
use crate::base::direction::Direction;
use crate::base::error::{About, DESTINATION, ENDS, Error, Result, SOURCE};
use crate::base::units::mul;
use crate::core::channel::check_thread;
use crate::ops::mpi::collective::{Collective, Ends};
use crate::ops::mpi::request::Message;
use crate::ops::mpi::{Probed, Region, Status, comm};
use crate::planner::blocks::Field;
use crate::planner::halo::{Decomposition, GridBlock};
use crate::route::remote::item::Walk;
use crate::schedule::{Caller, Report};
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
        let send = send.as_ref().map(|(src, rank, tag)| (src, *rank, *tag));
        let receive = receive.as_ref().map(|(dst, rank, tag)| {
            let (from, tag) = self.pattern(*rank, *tag);
            (dst, from, tag)
        });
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
    ) -> Result<Report> {
        self.comm.check_usable_for_collective()?;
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
    /// If it `is_transposed`, the first row of every slice travels first.
    pub unsafe fn add_to(
        &self,
        exchange: &Exchange,
        (end, size, is_transposed): (&clferry_rect, [usize; 3], bool),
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
            let walk = if is_transposed { Walk::Transposed } else { Walk::Straight };
            self.comm.add_to(&exchange.runs, (&region, walk), direction, rank, tag)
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
        cell: Cell,
        block: &BlockMemory,
        tag: i32,
    ) -> Result<()> {
        let grid = self.among_ranks(grid)?;
        let field = &field_of(&grid, cell);
        exchange.add_with(|places| {
            let place = |shape| unsafe { places.block(field, block, shape) };
            self.comm.add_halos(&exchange.runs, (&grid, field), place, tag)
        })
    }

    /// This is collective. If the `arguments` are an error, the other ranks hear of that.
    pub unsafe fn add_blocks(
        &self,
        arguments: Result<(&Exchange, Field, impl Iterator<Item = Block>)>,
        tag: i32,
    ) -> Result<()> {
        let (exchange, field, blocks) = match arguments {
            Ok(arguments) => arguments,
            Err(error) => return self.comm.add_blocks(Err(error), tag),
        };
        exchange.add_with(|places| {
            let blocks = unsafe { places.blocks(&field, blocks.map(with_shape)) };
            self.comm.add_blocks(blocks.map(|blocks| (&exchange.runs, field, blocks)), tag)
        })
    }

    /// The rank, the tag and the size of a message that waits for its receive, or `None` if `timeout` passes first.
    pub fn probe(
        &self,
        rank: i32,
        tag: i32,
        timeout: Option<Duration>,
    ) -> Result<Option<(clferry_status, usize)>> {
        self.check_usable()?;
        let MpiConstants { any_tag, .. } = self.constants;
        if self.is_null_rank(rank) {
            return Ok(Some((clferry_status { rank, tag: any_tag }, 0)));
        }
        let (rank, tag) = self.pattern(rank, tag);
        let found = self.comm.probe(rank, tag, timeout)?;
        Ok(found.map(|Probed { peer, tag, bytes }| (clferry_status { rank: peer, tag }, bytes)))
    }

    /// A receive's rank and tag, with `None` for a wildcard.
    fn pattern(&self, rank: i32, tag: i32) -> (Option<i32>, Option<i32>) {
        let MpiConstants { any_source, any_tag, .. } = self.constants;
        ((rank != any_source).then_some(rank), (tag != any_tag).then_some(tag))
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

    /// The position of the first of some requests to end, or `None` if `timeout` passes first. That request
    /// has yet to be waited for.
    pub fn first_to_end(requests: &[&Self], timeout: Option<Duration>) -> Result<Option<usize>> {
        match requests.iter().map(|request| request.message.as_ref()).collect::<Option<Vec<_>>>() {
            Some(messages) => Message::first_to_end(&messages, timeout),
            None => Ok(requests.iter().position(|request| request.message.is_none())),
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
