//! Collectives, whose ranks are places in an app's memory.

use super::boundary::{array, guard, reference};
use super::engine::clferry_engine;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::untyped::header::*;
use crate::untyped::{Collective, Lengths, arithmetic};

unsafe fn run(
    engine: *mut clferry_engine,
    collective: Collective,
    ends: [*const clferry_place; 2],
    count: usize,
    lengths: Lengths<'_>,
) -> Result<()> {
    let ferry = unsafe { clferry_engine::at(engine) }?;
    let places = |end: Direction| match collective.has_single(end) {
        true => unsafe { reference(ends[end.index()], ["src", "dst"][end.index()]) }
            .map(std::slice::from_ref),
        false => unsafe { array(ends[end.index()], count, ["srcs", "dsts"][end.index()]) },
    };
    let (srcs, dsts) = (places(Direction::Read)?, places(Direction::Write)?);
    ferry.run(unsafe { ferry.untyped.prepare_collective(collective, srcs, dsts, lengths) }?)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_broadcast(
    engine: *mut clferry_engine,
    src: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        run(engine, Collective::Broadcast, [src, dsts], count, Lengths::Equal(size))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_scatter(
    engine: *mut clferry_engine,
    src: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    sizes: *const usize,
) -> cl_int {
    guard(|| unsafe {
        run(
            engine,
            Collective::Scatter,
            [src, dsts],
            count,
            Lengths::Each(array(sizes, count, "sizes")?),
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_gather(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dst: *const clferry_place,
    count: usize,
    sizes: *const usize,
) -> cl_int {
    guard(|| unsafe {
        run(
            engine,
            Collective::Gather,
            [srcs, dst],
            count,
            Lengths::Each(array(sizes, count, "sizes")?),
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_all_gather(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    sizes: *const usize,
) -> cl_int {
    guard(|| unsafe {
        run(
            engine,
            Collective::AllGather,
            [srcs, dsts],
            count,
            Lengths::Each(array(sizes, count, "sizes")?),
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_all_to_all(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        run(engine, Collective::AllToAll, [srcs, dsts], count, Lengths::Equal(size))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_reduce(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dst: *const clferry_place,
    count: usize,
    length: usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    guard(|| unsafe {
        let collective = Collective::Reduce(arithmetic(data_type, operation)?);
        run(engine, collective, [srcs, dst], count, Lengths::Equal(length))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_all_reduce(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    length: usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    guard(|| unsafe {
        let collective = Collective::AllReduce(arithmetic(data_type, operation)?);
        run(engine, collective, [srcs, dsts], count, Lengths::Equal(length))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_reduce_scatter(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    lengths: *const usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    guard(|| unsafe {
        let collective = Collective::ReduceScatter(arithmetic(data_type, operation)?);
        run(
            engine,
            collective,
            [srcs, dsts],
            count,
            Lengths::Each(array(lengths, count, "lengths")?),
        )
    })
}
