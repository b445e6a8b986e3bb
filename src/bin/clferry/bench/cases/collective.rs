//! The case `collective`, on `u32`s, beside the same work by blocking copies and a sum on the host.
//!
//! A size is what nccl-tests calls the size: the longest buffer of any one device.

use std::cell::RefCell;

use anyhow::Result;
use clap::ValueEnum;
use clferry::{Buffer, Group, Reduction, Transfer};
use rayon::prelude::*;

use crate::bench::app::ceiling::Ceiling;
use crate::bench::app::device::AppDevice;
use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::model::measure::{Method, measure, median_seconds};
use crate::bench::model::results::Work;
use crate::bench::model::shape::{Collective, Shape};
use crate::pattern::Pattern;
use crate::raw::Mem;
use crate::size;

const USUAL_RANKS: usize = 4;

/// `len` bytes: the sum of the sources goes to each destination. Both are ranks and offsets.
struct Flow {
    srcs: Vec<(usize, usize)>,
    dsts: Vec<(usize, usize)>,
    len: usize,
}

impl Collective {
    /// For `ranks` devices with `part` bytes each. The root is rank 0, and keeps its own data.
    fn flows(self, ranks: usize, part: usize) -> Vec<Flow> {
        let all = |offset| (0..ranks).map(|rank| (rank, offset)).collect::<Vec<_>>();
        let each = |flow: &dyn Fn(usize) -> (Vec<_>, Vec<_>)| {
            (0..ranks)
                .map(flow)
                .map(|(srcs, dsts)| Flow { srcs, dsts, len: part })
                .collect::<Vec<_>>()
        };
        let whole = |srcs, dsts| vec![Flow { srcs, dsts, len: ranks * part }];
        match self {
            Self::Broadcast => whole(vec![(0, 0)], all(0).split_off(1)),
            Self::Scatter => each(&|rank| (vec![(0, rank * part)], vec![(rank, 0)])),
            Self::Gather => each(&|rank| (vec![(rank, 0)], vec![(0, rank * part)])),
            Self::AllGather => each(&|rank| (vec![(rank, 0)], all(rank * part))),
            Self::AllToAll => (0..ranks)
                .flat_map(|to| each(&|from| (vec![(from, to * part)], vec![(to, from * part)])))
                .collect(),
            Self::Reduce => whole(all(0), vec![(0, 0)]),
            Self::ReduceScatter => each(&|rank| (all(rank * part), vec![(rank, 0)])),
            Self::AllReduce => whole(all(0), all(0)),
        }
    }

    /// Bus bandwidth over algorithm bandwidth, as nccl-tests defines it.
    fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::Broadcast | Self::Reduce => 1.0,
            Self::AllReduce => 2.0 * others,
            _ => others,
        }
    }

    fn submit(
        self,
        group: &Group,
        x: &[Buffer<u32>],
        y: &[Buffer<u32>],
    ) -> clferry::Result<Transfer> {
        let short = |all: &[Buffer<u32>]| {
            all.iter().map(|one| one.slice(..one.len() / x.len())).collect::<Result<Vec<_>, _>>()
        };
        match self {
            Self::Broadcast => group.broadcast(&x[0], &[&x[..1], &y[1..]].concat()),
            Self::Scatter => group.scatter(&x[0], &short(y)?),
            Self::Gather => group.gather(&short(x)?, &y[0]),
            Self::AllGather => group.all_gather(&short(x)?, y),
            Self::AllToAll => group.all_to_all(x, y),
            Self::Reduce => group.reduce(Reduction::Sum, x, &y[0]),
            Self::ReduceScatter => group.reduce_scatter(Reduction::Sum, x, &short(y)?),
            Self::AllReduce => group.all_reduce(Reduction::Sum, x, y),
        }
    }
}

fn add(sum: &mut [u8], term: &[u8]) {
    let (sum, term): (&mut [u32], &[u32]) =
        (bytemuck::cast_slice_mut(sum), bytemuck::cast_slice(term));
    sum.par_iter_mut()
        .zip(term)
        .with_min_len(1 << 16)
        .for_each(|(sum, term)| *sum = sum.wrapping_add(*term));
}

pub fn run(bench: &mut Bench<'_>, bytes: usize) -> Result<()> {
    let more = (2..bench.options.ranks.map_or(USUAL_RANKS, usize::from))
        .map(|rank| AppDevice::open(bench.engine, [bench.from, bench.to][rank % 2].device.info()));
    let more: Vec<_> = more.collect::<Result<_>>()?;
    let sides: Vec<_> = [bench.from, bench.to].into_iter().chain(&more).collect();
    let (ranks, part) = (sides.len(), (bytes / sides.len() / 4).max(1) * 4);
    let (len, group) = (
        ranks * part,
        bench.engine.group(&sides.iter().map(|side| side.device.clone()).collect::<Vec<_>>())?,
    );
    let buffers = || {
        sides.iter().map(|side| side.device.alloc::<u32>(len / 4)).collect::<Result<Vec<_>, _>>()
    };
    let (x, y) = (buffers()?, buffers()?);
    let [srcs, dsts] = [&x, &y].map(|all| all.iter().map(Mem::of).collect::<Result<Vec<_>>>());
    let (srcs, dsts, plain) = (srcs?, dsts?, Pair::plain(bench.from, bench.to, len)?);
    let pinned = RefCell::new([plain.pinned(len)?, plain.pinned(len)?]);

    let chosen = &bench.options.collectives[..];
    for &collective in if chosen.is_empty() { Collective::value_variants() } else { chosen } {
        let flows = collective.flows(ranks, part);
        let serially = || {
            let [sum, term] = &mut *pinned.borrow_mut();
            for Flow { srcs: from, dsts: to, len } in &flows {
                sides[from[0].0].queue.read(&srcs[from[0].0], from[0].1, &mut sum[..*len])?;
                for &(rank, offset) in &from[1..] {
                    sides[rank].queue.read(&srcs[rank], offset, &mut term[..*len])?;
                    add(&mut sum[..*len], &term[..*len]);
                }
                to.iter().try_for_each(|&(rank, offset)| {
                    sides[rank].queue.write(&dsts[rank], offset, &sum[..*len])
                })?;
            }
            Ok(None)
        };
        // Each rank's source holds its own stretch of the pattern.
        let prepare = |pattern: Pattern| {
            let [host, _] = &mut *pinned.borrow_mut();
            (0..ranks).try_for_each(|rank| {
                pattern.fill(rank * len, host);
                sides[rank].queue.write(&srcs[rank], 0, host)
            })
        };
        let verify = |pattern: Pattern| {
            let ([sum, other], mut right) = (&mut *pinned.borrow_mut(), true);
            for flow in &flows {
                let (sum, other) = (&mut sum[..flow.len], &mut other[..flow.len]);
                pattern.fill(flow.srcs[0].0 * len + flow.srcs[0].1, sum);
                for (rank, offset) in &flow.srcs[1..] {
                    pattern.fill(rank * len + offset, other);
                    add(sum, other);
                }
                for &(rank, offset) in &flow.dsts {
                    sides[rank].queue.read(&dsts[rank], offset, other)?;
                    right &=
                        sum.par_chunks(1 << 20).zip(other.par_chunks(1 << 20)).all(|(a, b)| a == b);
                }
            }
            Ok(right)
        };
        let by_clferry = || Ok(Some(collective.submit(&group, &x, &y)?.wait()?.route));
        let runs: [(_, &dyn Fn() -> Result<_>); 2] =
            [("clferry", &by_clferry), ("pinned-serial", &serially)];
        let timings = measure(&runs.map(|(name, run)| Method {
            name,
            prepare: Box::new(prepare),
            run: Box::new(run),
            verify: Box::new(verify),
        }))?;

        let work = Work::between("collective", bench.from, bench.to, len, "pinned-serial");
        let work = Work {
            shape: Some(Shape::Collective { collective, ranks }),
            bus_factor: Some(collective.bus_factor(ranks)),
            ..work
        };
        bench.results.add(&work, &timings);
        if collective == Collective::AllReduce
            && work.same_gpu
            && timings[0].route == Some(clferry::Route::Staged)
        {
            // Each part goes to its owner, is read once more, and goes to everyone else. So every
            // byte read can overlap a write, and the remaining writes have the link to themselves.
            let (reads, writes, ceiling) =
                (ranks as f64, 2.0 * (ranks - 1) as f64, Ceiling::find(&plain)?);
            let both_ways = median_seconds(ceiling.method().run)?;
            let one_way =
                median_seconds(|| bench.to.queue.write(&plain.dst, 0, &pinned.borrow()[0]))?;
            let least = reads * both_ways + (writes - reads) * one_way;
            let (time, share) = (size::show_time(least), 100.0 * least / timings[0].quantile(0.5));
            bench.results.note(format!("The one link needs {time} for the bytes of an all-reduce of {}; clferry reaches {share:.0}% of that.", size::show(len)));
        }
    }
    Ok(())
}
