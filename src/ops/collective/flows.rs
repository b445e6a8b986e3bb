//! What each collective asks of its buffers' lengths, and the moves that it is made of.
//!
//! A list of buffers has one for each rank, and is not empty. Lengths count elements.

use std::ops::Range;

use crate::api::buffer::extent::{Extent, check_same_length};
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::core::flow::Flow;
use crate::core::moves::{MAX_MOVES, Move, Moves, Operation};
use crate::core::reducer::Reducer;
use crate::memory::region::Region;
use crate::planner::chunks::share;

/// Each work-item of a reduction loops over the sources, and some drivers end long loops early.
const MAX_SOURCES: usize = 8192;

/// An all-reduce reads a piece of each source for each share, and has at most about this many.
const MAX_REDUCED_PIECES: usize = 1 << 14;

fn elements(extent: &Extent, range: Range<usize>) -> Region {
    let size = extent.region.len.checked_div(extent.len).unwrap_or(0);
    extent.region.part(range.start * size, range.len() * size)
}

/// Cuts `whole` into consecutive parts of these lengths, which must add up to its own.
fn split(
    whole: &Extent,
    lens: impl Iterator<Item = usize> + Clone,
    direction: Direction,
) -> Result<Vec<Region>> {
    let (total, mut at) = (lens.clone().sum(), 0);
    let [src_len, dst_len] = direction.source_first(whole.len, total);
    check_same_length(src_len, dst_len)?;
    let part = |len| {
        at += len;
        elements(whole, at - len..at)
    };
    Ok(lens.map(part).collect())
}

fn moves_of(name: &'static str, flows: impl IntoIterator<Item = Flow>) -> Result<Moves> {
    let mut moves = Moves::new(Operation::Collective(name));
    flows.into_iter().try_for_each(|flow| moves.add_flow(flow)).map(|()| moves)
}

/// Refuses a collective that has a piece for each source and each destination, before any is made.
fn check_pairs(srcs: &[&Extent], dsts: &[&Extent]) -> Result<()> {
    let count = srcs.len().saturating_mul(dsts.len());
    if count <= MAX_MOVES {
        Ok(())
    } else {
        Err(Error::Limit { what: "pieces", count, limit: MAX_MOVES })
    }
}

pub fn broadcast(src: &Extent, dsts: &[&Extent]) -> Result<Moves> {
    dsts.iter().try_for_each(|dst| check_same_length(src.len, dst.len))?;
    moves_of(
        "broadcast",
        [Flow::copy(src.region.clone(), dsts.iter().map(|dst| dst.region.clone()).collect())],
    )
}

pub fn scatter(src: &Extent, dsts: &[&Extent]) -> Result<Moves> {
    let parts = split(src, dsts.iter().map(|dst| dst.len), Direction::Read)?;
    moves_of(
        "scatter",
        parts.into_iter().zip(dsts).map(|(part, dst)| Flow::copy(part, vec![dst.region.clone()])),
    )
}

/// Joins the sources in each destination. With several destinations it is an all-gather.
pub fn gather(name: &'static str, srcs: &[&Extent], dsts: &[&Extent]) -> Result<Moves> {
    check_pairs(srcs, dsts)?;
    let cut = |dst: &&Extent| split(dst, srcs.iter().map(|src| src.len), Direction::Write);
    let parts: Vec<_> = dsts.iter().map(cut).collect::<Result<_>>()?;
    let flow = |rank: usize| {
        Flow::copy(
            srcs[rank].region.clone(),
            parts.iter().map(|of_dst| of_dst[rank].clone()).collect(),
        )
    };
    moves_of(name, (0..srcs.len()).map(flow))
}

pub fn all_to_all(srcs: &[&Extent], dsts: &[&Extent]) -> Result<Moves> {
    check_pairs(srcs, dsts)?;
    let mut moves = Moves::new(Operation::Collective("all-to-all"));
    for (rank, dst) in dsts.iter().enumerate() {
        let shares = srcs.iter().map(|src| share(src.len, rank, dsts.len()));
        let parts = split(dst, shares.clone().map(|share| share.len()), Direction::Write)?;
        let sent = srcs.iter().zip(shares).map(|(src, share)| elements(src, share));
        for (src, part) in sent.zip(parts).filter(|(src, part)| !src.is_same_as(part)) {
            moves.add(Move::linear(&src, &part))?;
        }
    }
    Ok(moves)
}

fn check_reducible(srcs: &[&Extent]) -> Result<()> {
    if srcs.len() > MAX_SOURCES {
        return Err(Error::Limit {
            what: "sources of a reduction",
            count: srcs.len(),
            limit: MAX_SOURCES,
        });
    }
    srcs.iter().try_for_each(|src| check_same_length(src.len, srcs[0].len))
}

fn reduced(srcs: &[&Extent], range: Range<usize>, dsts: Vec<Region>, reducer: Reducer) -> Flow {
    Flow {
        srcs: srcs.iter().map(|src| elements(src, range.clone())).collect(),
        dsts,
        reducer: Some(reducer),
    }
}

/// Cuts the result among the destinations. With one destination it is a plain reduction. `reducer`
/// gives the means to compute each destination's part.
pub fn reduce_scatter(
    name: &'static str,
    srcs: &[&Extent],
    dsts: &[&Extent],
    reducer: impl Fn(usize) -> Result<Reducer>,
) -> Result<Moves> {
    check_reducible(srcs)?;
    check_same_length(srcs[0].len, dsts.iter().map(|dst| dst.len).sum())?;
    check_pairs(srcs, dsts)?;
    let (mut flows, mut start) = (Vec::new(), 0);
    for (rank, dst) in dsts.iter().enumerate().filter(|(_, dst)| dst.len > 0) {
        flows.push(reduced(srcs, start..start + dst.len, vec![dst.region.clone()], reducer(rank)?));
        start += dst.len;
    }
    moves_of(name, flows)
}

/// Each rank computes its share of the result, and sends that to all. Among very many ranks, only the
/// first few compute a share.
pub fn all_reduce(
    srcs: &[&Extent],
    dsts: &[&Extent],
    reducer: impl Fn(usize) -> Result<Reducer>,
) -> Result<Moves> {
    check_reducible(srcs)?;
    dsts.iter().try_for_each(|dst| check_same_length(srcs[0].len, dst.len))?;
    let shares = (MAX_REDUCED_PIECES / srcs.len()).clamp(1, srcs.len()).min(srcs[0].len);
    let flow = |rank| {
        let share = share(srcs[0].len, rank, shares);
        let parts = dsts.iter().map(|dst| elements(dst, share.clone())).collect();
        Ok(reduced(srcs, share, parts, reducer(rank)?))
    };
    moves_of("all-reduce", (0..shares).map(flow).collect::<Result<Vec<_>>>()?)
}
