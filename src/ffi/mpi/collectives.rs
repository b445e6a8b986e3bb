//! Collectives across ranks.

use std::ffi::c_int;

use super::comm::{Comm, clferry_comm};
use crate::base::error::{About, DESTINATION, Error, Result, SOURCE};
use crate::base::units::mul;
use crate::ffi::boundary::{guard, reference};
use crate::ffi::collectives::arithmetic;
use crate::ffi::places::clferry_place;
use crate::ffi::{cl_int, cl_uint};
use crate::ops::mpi::collective::{Collective, Ends};

/// `described` is the collective and the bytes of one rank's part. The other ranks hear of any error.
unsafe fn run(
    comm: *mut clferry_comm,
    [src, dst]: [*const clferry_place; 2],
    described: Result<(Collective, usize)>,
) -> cl_int {
    guard(|| unsafe {
        let comm = Comm::at(comm)?;
        let collective = described.as_ref().map_or(Collective::AllGather, |described| described.0);
        let ends = described.and_then(|(_, part)| {
            let (mut places, parts) = (comm.places(), collective.parts(comm.inner.size() as usize));
            let mut adopt = |place, name, parts| {
                Ok::<_, Error>(places.extent(reference(place, name)?, mul(part, parts)?)?.region)
            };
            // The destination is the longer, and a pointer that both name is adopted at its first use.
            let (dst, src) = (
                adopt(dst, "dst", parts[1]).about(DESTINATION)?,
                adopt(src, "src", parts[0]).about(SOURCE)?,
            );
            Ok(Ends {
                src,
                dst,
                queues: places.queues.iter().map(|own| own.queue.clone()).collect(),
            })
        });
        comm.inner.collective(collective, ends)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_broadcast(
    comm: *mut clferry_comm,
    place: *const clferry_place,
    size: usize,
    root: c_int,
) -> cl_int {
    unsafe { run(comm, [place; 2], Ok((Collective::Broadcast { root }, size))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_all_gather(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    dst: *const clferry_place,
    size: usize,
) -> cl_int {
    unsafe { run(comm, [src, dst], Ok((Collective::AllGather, size))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_all_to_all(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    dst: *const clferry_place,
    size: usize,
) -> cl_int {
    unsafe { run(comm, [src, dst], Ok((Collective::AllToAll, size))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_all_reduce(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    dst: *const clferry_place,
    length: usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    let described = arithmetic(data_type, operation)
        .and_then(|own| Ok((Collective::AllReduce(own), mul(length, own.element)?)));
    unsafe { run(comm, [src, dst], described) }
}
