//! Collectives, whose ranks are places in an app's memory.

use super::engine::{BlockingCall, Engine};
use super::header::*;
use super::places::Places;
use crate::api::buffer::extent::Extent;
use crate::base::direction::Direction;
use crate::base::error::{About, ENDS, Error, Result};
use crate::base::units::{add, mul};
use crate::core::reducer::Reducer;
use crate::ops::collective::flows;
use crate::planner::arithmetic::{Arithmetic, DataType, Reduction};

pub fn arithmetic(data_type: u32, operation: u32) -> Result<Arithmetic> {
    let unknown = |argument, value, kind| {
        Error::Invalid(format!("the argument '{argument}' is {value}, which is no {kind}"))
    };
    let reduction = Reduction::ALL.into_iter().find(|known| known.number() == operation);
    let reduction = reduction.ok_or_else(|| unknown("operation", operation, "operation"))?;
    let found = DataType::ALL.into_iter().find(|&known| known as u32 == data_type);
    Arithmetic::new(reduction, found.ok_or_else(|| unknown("data_type", data_type, "type"))?)
}

#[derive(Clone, Copy)]
pub enum Collective {
    Broadcast,
    Scatter,
    Gather,
    AllGather,
    AllToAll,
    Reduce(Arithmetic),
    AllReduce(Arithmetic),
    ReduceScatter(Arithmetic),
}

/// The length of each rank's part: in elements for a reduction, and otherwise in bytes.
#[derive(Clone, Copy)]
pub enum Lengths<'a> {
    Equal(usize),
    Each(&'a [usize]),
}

impl Lengths<'_> {
    fn of(self, rank: usize) -> usize {
        match self {
            Self::Equal(len) => len,
            Self::Each(all) => all[rank],
        }
    }

    /// The lengths of places that hold the parts of all ranks.
    fn joined(self, ranks: usize) -> Result<Self> {
        match self {
            Self::Equal(len) => mul(ranks, len),
            Self::Each(all) => all.iter().copied().try_fold(0, add),
        }
        .map(Self::Equal)
    }
}

impl Collective {
    fn arithmetic(self) -> Option<Arithmetic> {
        match self {
            Self::Reduce(arithmetic)
            | Self::AllReduce(arithmetic)
            | Self::ReduceScatter(arithmetic) => Some(arithmetic),
            _ => None,
        }
    }

    /// Whether it has one source, or one destination, in place of one for each rank.
    pub fn has_single(self, end: Direction) -> bool {
        match end {
            Direction::Read => matches!(self, Self::Broadcast | Self::Scatter),
            Direction::Write => matches!(self, Self::Gather | Self::Reduce(_)),
        }
    }

    unsafe fn adopt(
        self,
        places: &mut Places,
        end: Direction,
        list: &[clferry_place],
        lengths: Lengths<'_>,
    ) -> Result<Vec<Extent>> {
        let (element, name) = (self.arithmetic().map_or(1, Arithmetic::element), ENDS[end.index()]);
        let adopt = |(rank, place)| {
            let len = lengths.of(rank);
            let extent = mul(len, element).and_then(|bytes| unsafe { places.extent(place, bytes) });
            let extent = if self.has_single(end) {
                extent.about(name)
            } else {
                extent.about(format_args!("{name} {rank}"))
            };
            Ok(Extent { len, ..extent? })
        };
        list.iter().enumerate().map(adopt).collect()
    }
}

/// A rank's part is computed on the device of its destination, or else on that of a source, or else on the host.
fn reducer(
    arithmetic: Arithmetic,
    rank: usize,
    srcs: &[&Extent],
    dsts: &[&Extent],
) -> Result<Reducer> {
    let mut ends = dsts[rank..=rank].iter().chain(&srcs[rank..]).chain(srcs).chain(dsts);
    ends.find_map(|end| Reducer::beside(&end.core, &end.region.storage, arithmetic))
        .unwrap_or(Ok(Reducer::on_host(arithmetic)))
}

impl Engine {
    /// A list has one place if the collective [`has_single`](Collective::has_single), and otherwise one
    /// for each rank, as `lengths` does.
    pub unsafe fn prepare_collective(
        &self,
        collective: Collective,
        srcs: &[clferry_place],
        dsts: &[clferry_place],
        lengths: Lengths<'_>,
    ) -> Result<BlockingCall> {
        let ranks = if collective.has_single(Direction::Read) { dsts.len() } else { srcs.len() };
        if ranks == 0 && collective.arithmetic().is_some() {
            return Err(Error::Invalid(
                "the argument 'count' is 0, but a reduction needs a source".into(),
            ));
        }
        let [src_lengths, dst_lengths] = match collective {
            Collective::Broadcast | Collective::Reduce(_) | Collective::AllReduce(_) => {
                [lengths; 2]
            }
            Collective::Scatter | Collective::ReduceScatter(_) => [lengths.joined(ranks)?, lengths],
            Collective::Gather | Collective::AllGather => [lengths, lengths.joined(ranks)?],
            Collective::AllToAll => [lengths.joined(ranks)?; 2],
        };
        let mut places = self.places();
        let srcs = unsafe { collective.adopt(&mut places, Direction::Read, srcs, src_lengths) }?;
        let dsts = unsafe { collective.adopt(&mut places, Direction::Write, dsts, dst_lengths) }?;
        let [srcs, dsts] = &[&srcs, &dsts].map(|extents| extents.iter().collect::<Vec<_>>());
        let reducers = |arithmetic| move |rank| reducer(arithmetic, rank, srcs, dsts);
        let moves = match collective {
            Collective::Broadcast => flows::broadcast(srcs[0], dsts),
            Collective::Scatter => flows::scatter(srcs[0], dsts),
            Collective::Gather => flows::gather("gather", srcs, dsts),
            Collective::AllGather => flows::gather("all-gather", srcs, dsts),
            Collective::AllToAll => flows::all_to_all(srcs, dsts),
            Collective::Reduce(arithmetic) => {
                flows::reduce_scatter("reduce", srcs, dsts, reducers(arithmetic))
            }
            Collective::AllReduce(arithmetic) => {
                flows::all_reduce(srcs, dsts, reducers(arithmetic))
            }
            Collective::ReduceScatter(arithmetic) => {
                flows::reduce_scatter("reduce-scatter", srcs, dsts, reducers(arithmetic))
            }
        }?;
        Ok(BlockingCall { plan: self.typed.0.prepare(&moves)?, queues: places.queues })
    }
}
