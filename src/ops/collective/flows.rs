//! What each collective asks of its buffers' lengths, and the moves that it is made of.
//!
//! A list of buffers has one for each rank, and is not empty. Lengths count elements.

use std::ops::Range;

use crate::api::buffer::extent::{Extent, check_same_length};
use crate::base::error::{Error, Result};
use crate::core::flow::{Flow, Reducer};
use crate::core::moves::{Moves, Operation};
use crate::memory::region::Region;
use crate::planner::chunks::share;

/// Each work-item of a reduction loops over the sources, and some drivers end long loops early.
const MAX_SOURCES: usize = 8192;

fn elements(extent: &Extent, range: Range<usize>) -> Region {
    let size = extent.region.len.checked_div(extent.len).unwrap_or(0);
    extent.region.part(range.start * size, range.len() * size)
}

/// Cuts `whole` into consecutive parts of these lengths, which must add up to its own.
fn split(
    whole: &Extent,
    lens: impl Iterator<Item = usize> + Clone,
    is_source: bool,
) -> Result<Vec<Region>> {
    let (total, mut at) = (lens.clone().sum(), 0);
    if is_source {
        check_same_length(whole.len, total)
    } else {
        check_same_length(total, whole.len)
    }?;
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

pub fn broadcast(src: &Extent, dsts: &[&Extent]) -> Result<Moves> {
    dsts.iter().try_for_each(|dst| check_same_length(src.len, dst.len))?;
    moves_of(
        "broadcast",
        [Flow::copy(src.region.clone(), dsts.iter().map(|dst| dst.region.clone()).collect())],
    )
}

pub fn scatter(src: &Extent, dsts: &[&Extent]) -> Result<Moves> {
    let parts = split(src, dsts.iter().map(|dst| dst.len), true)?;
    moves_of(
        "scatter",
        parts.into_iter().zip(dsts).map(|(part, dst)| Flow::copy(part, vec![dst.region.clone()])),
    )
}

/// Joins the sources in each destination. With several destinations it is an all-gather.
pub fn gather(name: &'static str, srcs: &[&Extent], dsts: &[&Extent]) -> Result<Moves> {
    let cut = |dst: &&Extent| split(dst, srcs.iter().map(|src| src.len), false);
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
    let mut flows = Vec::new();
    for (rank, dst) in dsts.iter().enumerate() {
        let shares = srcs.iter().map(|src| share(src.len, rank, dsts.len()));
        let parts = split(dst, shares.clone().map(|share| share.len()), false)?;
        let sent = srcs.iter().zip(shares).map(|(src, share)| elements(src, share));
        flows.extend(sent.zip(parts).map(|(src, part)| Flow::copy(src, vec![part])));
    }
    moves_of("all-to-all", flows)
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
    let (mut flows, mut at) = (Vec::new(), 0);
    for (rank, dst) in dsts.iter().enumerate() {
        flows.push(reduced(srcs, at..at + dst.len, vec![dst.region.clone()], reducer(rank)?));
        at += dst.len;
    }
    moves_of(name, flows)
}

/// Each rank computes its share of the result, and sends that to all.
pub fn all_reduce(
    srcs: &[&Extent],
    dsts: &[&Extent],
    reducer: impl Fn(usize) -> Result<Reducer>,
) -> Result<Moves> {
    check_reducible(srcs)?;
    dsts.iter().try_for_each(|dst| check_same_length(srcs[0].len, dst.len))?;
    let flow = |rank| {
        let share = share(srcs[0].len, rank, srcs.len());
        let parts = dsts.iter().map(|dst| elements(dst, share.clone())).collect();
        Ok(reduced(srcs, share, parts, reducer(rank)?))
    };
    moves_of("all-reduce", (0..srcs.len()).map(flow).collect::<Result<Vec<_>>>()?)
}
