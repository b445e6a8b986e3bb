//! Collectives, whose ranks are places in an app's memory.

use std::iter::repeat;

use super::boundary::{array, guard, reference};
use super::{cl_int, cl_uint};
use crate::api::buffer::extent::Extent;
use crate::base::error::{About, DESTINATION, ENDS, Error, Result, SOURCE};
use crate::base::units::{add, mul};
use crate::core::flow::Reducer;
use crate::core::moves::Moves;
use crate::ffi::engine::clferry_engine;
use crate::ffi::places::{Places, clferry_place};
use crate::ops::collective::{Arithmetic, Reduction, flows};

const CLFERRY_INT32: cl_uint = 1;
const CLFERRY_UINT32: cl_uint = 2;
const CLFERRY_INT64: cl_uint = 3;
const CLFERRY_UINT64: cl_uint = 4;
const CLFERRY_FLOAT: cl_uint = 5;
const CLFERRY_DOUBLE: cl_uint = 6;

const CLFERRY_SUM: cl_uint = 11;
const CLFERRY_PRODUCT: cl_uint = 12;
const CLFERRY_MIN: cl_uint = 13;
const CLFERRY_MAX: cl_uint = 14;

pub fn arithmetic(data_type: cl_uint, operation: cl_uint) -> Result<Arithmetic> {
    let reduction = match operation {
        CLFERRY_SUM => Reduction::Sum,
        CLFERRY_PRODUCT => Reduction::Product,
        CLFERRY_MIN => Reduction::Min,
        CLFERRY_MAX => Reduction::Max,
        _ => {
            return Err(Error::Invalid(format!(
                "the argument 'operation' is {operation}, which is no operation"
            )));
        }
    };
    Ok(match data_type {
        CLFERRY_INT32 => Arithmetic::of::<i32>(reduction),
        CLFERRY_UINT32 => Arithmetic::of::<u32>(reduction),
        CLFERRY_INT64 => Arithmetic::of::<i64>(reduction),
        CLFERRY_UINT64 => Arithmetic::of::<u64>(reduction),
        CLFERRY_FLOAT => Arithmetic::of::<f32>(reduction),
        CLFERRY_DOUBLE => Arithmetic::of::<f64>(reduction),
        _ => {
            return Err(Error::Invalid(format!(
                "the argument 'data_type' is {data_type}, which is no type"
            )));
        }
    })
}

impl Arithmetic {
    /// A rank's part is computed on the OpenCL device of its destination, or else on that of a source.
    fn reducer(&self, rank: usize, srcs: &[&Extent], dsts: &[&Extent]) -> Result<Reducer> {
        let mut ends = dsts[rank..=rank].iter().chain(&srcs[rank..]).chain(srcs).chain(dsts);
        let device = ends.find_map(|end| end.region.storage.opencl());
        let device = device.ok_or_else(|| {
            Error::Invalid("a reduction needs a place on an OpenCL device".into())
        })?;
        self.reducer_on(&dsts[rank].core, &device.context)
    }
}

/// The places of one call, as extents whose elements have this many bytes.
struct Ranks {
    places: Places,
    element: usize,
}

impl Ranks {
    unsafe fn adopt(&mut self, place: &clferry_place, len: usize) -> Result<Extent> {
        Ok(Extent { len, ..unsafe { self.places.extent(place, mul(len, self.element)?) }? })
    }

    unsafe fn source(&mut self, src: *const clferry_place, len: usize) -> Result<Extent> {
        unsafe { self.adopt(reference(src, "src")?, len) }.about(SOURCE)
    }

    unsafe fn destination(&mut self, dst: *const clferry_place, len: usize) -> Result<Extent> {
        unsafe { self.adopt(reference(dst, "dst")?, len) }.about(DESTINATION)
    }

    /// `end` is 0 for the sources and 1 for the destinations.
    unsafe fn each(
        &mut self,
        end: usize,
        places: *const clferry_place,
        count: usize,
        lens: impl Iterator<Item = usize>,
    ) -> Result<Vec<Extent>> {
        let places =
            unsafe { array(places, count, ["srcs", "dsts"][end]) }?.iter().zip(lens).enumerate();
        places
            .map(|(rank, (place, len))| {
                unsafe { self.adopt(place, len) }.about(format_args!("{} {rank}", ENDS[end]))
            })
            .collect()
    }
}

/// Runs the moves that `describe` makes of a call's places.
unsafe fn run(
    engine: *mut clferry_engine,
    element: usize,
    describe: impl FnOnce(&mut Ranks) -> Result<Moves>,
) -> Result<()> {
    let ferry = unsafe { clferry_engine::at(engine) }?;
    let mut ranks = Ranks { places: Places::new(ferry), element };
    let plan = ferry.engine.0.prepare(&describe(&mut ranks)?)?;
    ferry.run(&ranks.places.queues, plan)
}

fn refs(extents: &[Extent]) -> Vec<&Extent> {
    extents.iter().collect()
}

/// Each rank's length, and their sum.
unsafe fn lengths<'a>(
    start: *const usize,
    count: usize,
    name: &str,
) -> Result<(impl Iterator<Item = usize> + use<'a>, usize)> {
    let all: &'a [usize] = unsafe { array(start, count, name) }?;
    Ok((all.iter().copied(), all.iter().copied().try_fold(0, add)?))
}

fn require_ranks(count: usize) -> Result<()> {
    if count > 0 {
        Ok(())
    } else {
        Err(Error::Invalid("the argument 'count' is 0, but a reduction needs a source".into()))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_broadcast(
    engine: *mut clferry_engine,
    src: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        run(engine, 1, |ranks| {
            flows::broadcast(
                &ranks.source(src, size)?,
                &refs(&ranks.each(1, dsts, count, repeat(size))?),
            )
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_scatter(
    engine: *mut clferry_engine,
    src: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    sizes: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let (sizes, total) = lengths(sizes, count, "sizes")?;
        run(engine, 1, |ranks| {
            flows::scatter(&ranks.source(src, total)?, &refs(&ranks.each(1, dsts, count, sizes)?))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_gather(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dst: *const clferry_place,
    count: usize,
    sizes: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let (sizes, total) = lengths(sizes, count, "sizes")?;
        run(engine, 1, |ranks| {
            flows::gather(
                "gather",
                &refs(&ranks.each(0, srcs, count, sizes)?),
                &[&ranks.destination(dst, total)?],
            )
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_all_gather(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    sizes: *const usize,
) -> cl_int {
    guard(|| unsafe {
        let (sizes, total) = lengths(sizes, count, "sizes")?;
        run(engine, 1, |ranks| {
            let (srcs, dsts) =
                (ranks.each(0, srcs, count, sizes)?, ranks.each(1, dsts, count, repeat(total))?);
            flows::gather("all-gather", &refs(&srcs), &refs(&dsts))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_all_to_all(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let total = repeat(mul(count, size)?);
        run(engine, 1, |ranks| {
            let (srcs, dsts) =
                (ranks.each(0, srcs, count, total.clone())?, ranks.each(1, dsts, count, total)?);
            flows::all_to_all(&refs(&srcs), &refs(&dsts))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_reduce(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dst: *const clferry_place,
    count: usize,
    length: usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    guard(|| unsafe {
        let arithmetic = require_ranks(count).and(arithmetic(data_type, operation))?;
        run(engine, arithmetic.element, |ranks| {
            let (srcs, dst) =
                (ranks.each(0, srcs, count, repeat(length))?, ranks.destination(dst, length)?);
            let (srcs, dsts) = (refs(&srcs), [&dst]);
            flows::reduce_scatter("reduce", &srcs, &dsts, |rank| {
                arithmetic.reducer(rank, &srcs, &dsts)
            })
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_all_reduce(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    length: usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    guard(|| unsafe {
        let arithmetic = require_ranks(count).and(arithmetic(data_type, operation))?;
        run(engine, arithmetic.element, |ranks| {
            let (srcs, dsts) = (
                ranks.each(0, srcs, count, repeat(length))?,
                ranks.each(1, dsts, count, repeat(length))?,
            );
            let (srcs, dsts) = (refs(&srcs), refs(&dsts));
            flows::all_reduce(&srcs, &dsts, |rank| arithmetic.reducer(rank, &srcs, &dsts))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_reduce_scatter(
    engine: *mut clferry_engine,
    srcs: *const clferry_place,
    dsts: *const clferry_place,
    count: usize,
    lengths: *const usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    guard(|| unsafe {
        let arithmetic = require_ranks(count).and(arithmetic(data_type, operation))?;
        let (lengths, total) = self::lengths(lengths, count, "lengths")?;
        run(engine, arithmetic.element, |ranks| {
            let (srcs, dsts) =
                (ranks.each(0, srcs, count, repeat(total))?, ranks.each(1, dsts, count, lengths)?);
            let (srcs, dsts) = (refs(&srcs), refs(&dsts));
            flows::reduce_scatter("reduce-scatter", &srcs, &dsts, |rank| {
                arithmetic.reducer(rank, &srcs, &dsts)
            })
        })
    })
}
