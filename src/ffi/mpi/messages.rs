//! Sends and receives.

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use super::comm::{clferry_comm, usable};
use crate::base::error::Result;
use crate::ffi::boundary::{self, guard, reference, result, store};
use crate::ops::mpi::Status;
use crate::schedule::Caller;
use crate::untyped::Request;
use crate::untyped::header::*;

pub type clferry_request = Request;

/// A place, its size in bytes, and the rank and the tag at the other end.
type RawEnd = (*const clferry_place, usize, c_int, c_int);

/// Returns the requests of the send and of the receive.
unsafe fn start(
    comm: *mut clferry_comm,
    [src, dst]: [Option<RawEnd>; 2],
    caller: Caller,
) -> Result<[Request; 2]> {
    let comm = unsafe { usable(comm) }?;
    let checked = |end: Option<RawEnd>, name| match end {
        Some((place, size, rank, tag)) if !comm.is_null_rank(rank) => {
            Ok(Some((unsafe { reference(place, name) }?, size, rank, tag)))
        }
        _ => Result::Ok(None),
    };
    unsafe { comm.start([checked(src, "src")?, checked(dst, "dst")?], caller) }
}

unsafe fn report(request: &Request, found: Option<Status>, status: *mut clferry_status) {
    if let Some(found) = found {
        boundary::note_transfer(found.path.route(), found.link_bytes);
    }
    unsafe { store(status, request.other_end(found)) };
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_send(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
) -> cl_int {
    guard(|| unsafe {
        let [send, _] = start(comm, [Some((src, size, rank, tag)), None], Caller::Waits)?;
        send.wait().map(|found| report(&send, found, null_mut()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_recv(
    comm: *mut clferry_comm,
    dst: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let [_, receive] = start(comm, [None, Some((dst, size, rank, tag))], Caller::Waits)?;
        receive.wait().map(|found| report(&receive, found, status))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_sendrecv(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    src_size: usize,
    to: c_int,
    send_tag: c_int,
    dst: *const clferry_place,
    dst_size: usize,
    from: c_int,
    recv_tag: c_int,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let ends = [Some((src, src_size, to, send_tag)), Some((dst, dst_size, from, recv_tag))];
        let [send, receive] = start(comm, ends, Caller::Waits)?;
        send.wait().and(receive.wait()).map(|found| report(&receive, found, status))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_isend(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
    request: *mut *mut clferry_request,
) -> cl_int {
    guard(|| unsafe {
        let made = result(request, "request")?;
        let [send, _] = start(comm, [Some((src, size, rank, tag)), None], Caller::Returns)?;
        *made = Box::into_raw(Box::new(send));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_irecv(
    comm: *mut clferry_comm,
    dst: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
    request: *mut *mut clferry_request,
) -> cl_int {
    guard(|| unsafe {
        let made = result(request, "request")?;
        let [_, receive] = start(comm, [None, Some((dst, size, rank, tag))], Caller::Returns)?;
        *made = Box::into_raw(Box::new(receive));
        Ok(())
    })
}

/// If `wait` says that the message has ended, this frees the request, sets `ended` and gives the result.
unsafe fn finish(
    request: *mut clferry_request,
    status: *mut clferry_status,
    ended: &mut cl_bool,
    wait: impl FnOnce(&Request) -> Option<Result<Option<Status>>>,
) -> Result<()> {
    let pending = unsafe { reference(request, "request") }?;
    pending.check_thread()?;
    let Some(outcome) = wait(pending) else { return Ok(()) };
    *ended = 1;
    let request = unsafe { Box::from_raw(request) };
    outcome.map(|found| unsafe { report(&request, found, status) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_request_wait(
    request: *mut clferry_request,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe { finish(request, status, &mut 0, |request| Some(request.wait())) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_request_test(
    request: *mut clferry_request,
    ended: *mut cl_bool,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let mut ended = NonNull::new(ended).ok_or_else(|| boundary::null("ended"))?;
        ended.write(0);
        finish(request, status, ended.as_mut(), |request| request.wait_timeout(Duration::ZERO))
    })
}
