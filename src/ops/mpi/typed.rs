//! The calls for exchanges and collectives across ranks, on typed buffers.

use super::collective::{Collective, Ends};
use super::communicator::Communicator;
use super::region::Region;
use crate::api::block::{Block, PlacedBlock};
use crate::api::buffer::Endpoint;
use crate::api::buffer::extent::{Extent, check_same_length};
use crate::api::exchange::Exchange;
use crate::base::direction::Direction;
#[cfg(doc)]
use crate::base::error::Error;
use crate::base::error::Result;
use crate::ops::collective::Number;
use crate::planner::arithmetic::{Arithmetic, Reduction};
use crate::planner::blocks::Field;
use crate::planner::halo::Decomposition;
use crate::route::remote::item::Walk;

/// All that an exchange sends to one neighbour travels together, however many pieces it has. Only the
/// communicator's thread may then use the exchange.
///
/// Two ranks pair their exchanges in the order in which they first start them. That start checks that
/// each tag has the same bytes at both ends, and no message can be added after it. A mismatch or a cancel
/// ends the exchange for good, on its neighbours too.
impl Exchange {
    /// Adds a piece that is sent to `rank`. The pieces of one tag are joined in the order added.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a bad rank or tag.
    pub fn add_send(
        &mut self,
        comm: &Communicator,
        src: impl Into<Region>,
        rank: i32,
        tag: i32,
    ) -> Result<()> {
        comm.comm.add_to(&self.0, (&src.into(), Walk::Straight), Direction::Read, rank, tag)
    }

    /// Adds a piece that is received from `rank`, as for [`add_send`](Self::add_send).
    pub fn add_recv(
        &mut self,
        comm: &Communicator,
        dst: impl Into<Region>,
        rank: i32,
        tag: i32,
    ) -> Result<()> {
        comm.comm.add_to(&self.0, (&dst.into(), Walk::Straight), Direction::Write, rank, tag)
    }

    /// Adds all that fills the halo of one field, of which `block` is [this rank's](Communicator::block).
    pub fn add_rank_halos<T>(
        &mut self,
        comm: &Communicator,
        grid: &Decomposition,
        block: &impl Endpoint<T>,
        tag: i32,
    ) -> Result<()> {
        let place = |shape| PlacedBlock::in_buffer::<T>(&self.0.core, block.extent(), shape);
        comm.comm.add_halos(&self.0, (grid, &grid.field(size_of::<T>())), place, tag)
    }

    /// As [`add_blocks`](Self::add_blocks), among the blocks of all ranks. Every rank calls this with its own
    /// blocks, which may be none. If any rank fails, all get an error, and nothing is added.
    pub fn add_rank_blocks<T>(
        &mut self,
        comm: &Communicator,
        blocks: &[Block<T>],
        period: [usize; 3],
        corners: bool,
        tag: i32,
    ) -> Result<()> {
        let (field, placed) =
            (Field::new(size_of::<T>(), period, corners), Block::place_all(&self.0.core, blocks));
        comm.comm.add_blocks(placed.map(|blocks| (&self.0, field, blocks)), tag)
    }
}

/// Every rank makes the same collective call, which returns when it has ended. If the ranks' arguments
/// differ, or one fails, all get an error. A source may be the very part of the destination that it fills.
impl Communicator {
    /// Copies the root's `buffer` to every other rank's.
    pub fn broadcast<T>(&self, buffer: &impl Endpoint<T>, root: i32) -> Result<()> {
        self.collective(Collective::Broadcast { root }, self.ends(buffer.extent(), buffer.extent()))
    }

    /// Joins all ranks' sources, one after the other, in each destination.
    pub fn all_gather<T>(&self, src: &impl Endpoint<T>, dst: &impl Endpoint<T>) -> Result<()> {
        self.collective(Collective::AllGather, self.ends(src.extent(), dst.extent()))
    }

    /// Each buffer has an equal part for each rank. Part j of rank i's source becomes part i of rank j's
    /// destination.
    pub fn all_to_all<T>(&self, src: &impl Endpoint<T>, dst: &impl Endpoint<T>) -> Result<()> {
        let whole_parts = src.extent().len.next_multiple_of(self.size() as usize);
        let ends = check_same_length(src.extent().len, whole_parts)
            .and(self.ends(src.extent(), dst.extent()));
        self.collective(Collective::AllToAll, ends)
    }

    /// Combines all ranks' sources, element by element, into each destination.
    pub fn all_reduce<T: Number>(
        &self,
        reduction: Reduction,
        src: &impl Endpoint<T>,
        dst: &impl Endpoint<T>,
    ) -> Result<()> {
        let data_type = T::DATA_TYPE;
        let ends = Arithmetic::new(reduction, data_type).and(self.ends(src.extent(), dst.extent()));
        self.collective(Collective::AllReduce(Arithmetic { reduction, data_type }), ends)
    }

    fn collective(&self, collective: Collective, ends: Result<Ends>) -> Result<()> {
        self.comm.collective(collective, ends).map(drop)
    }

    fn ends(&self, src: &Extent, dst: &Extent) -> Result<Ends> {
        self.comm.core.check_owns(&src.core).and(self.comm.core.check_owns(&dst.core))?;
        let queues =
            [src, dst].into_iter().filter_map(|end| end.region.storage.app_queue().cloned());
        Ok(Ends { src: src.region.clone(), dst: dst.region.clone(), queues: queues.collect() })
    }
}
