//! Collectives across ranks.

use std::ffi::c_int;

use super::comm::{clferry_comm, usable};
use crate::base::error::Result;
use crate::base::units::mul;
use crate::ffi::boundary::{guard, note_transfer, reference};
use crate::ops::mpi::collective::Collective;
use crate::untyped::arithmetic;
use crate::untyped::header::*;

/// `described` is the collective and the bytes of one rank's part. The other ranks hear of any error.
unsafe fn run(
    comm: *mut clferry_comm,
    [src, dst]: [*const clferry_place; 2],
    described: Result<(Collective, usize)>,
) -> cl_int {
    guard(|| unsafe {
        let with_places = |(collective, part)| {
            Ok((collective, [reference(src, "src")?, reference(dst, "dst")?], part))
        };
        let report = usable(comm)?.collective(described.and_then(with_places))?;
        note_transfer(report.route, report.link_bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_broadcast(
    comm: *mut clferry_comm,
    place: *const clferry_place,
    size: usize,
    root: c_int,
) -> cl_int {
    unsafe { run(comm, [place; 2], Ok((Collective::Broadcast { root }, size))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_all_gather(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    dst: *const clferry_place,
    size: usize,
) -> cl_int {
    unsafe { run(comm, [src, dst], Ok((Collective::AllGather, size))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_all_to_all(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    dst: *const clferry_place,
    size: usize,
) -> cl_int {
    unsafe { run(comm, [src, dst], Ok((Collective::AllToAll, size))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_all_reduce(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    dst: *const clferry_place,
    length: usize,
    data_type: cl_uint,
    operation: cl_uint,
) -> cl_int {
    let described = arithmetic(data_type, operation).and_then(|arithmetic| {
        Ok((Collective::AllReduce(arithmetic), mul(length, arithmetic.element())?))
    });
    unsafe { run(comm, [src, dst], described) }
}
