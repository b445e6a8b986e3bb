//! Sends and receives.

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};
use std::time::Duration;

use rustc_hash::FxHashSet;

use super::comm::{clferry_comm, usable};
use crate::base::error::{Error, Result};
use crate::ffi::boundary::{self, array, guard, reference, result, store};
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

/// Waits for the request at `index`, frees it, and sets it to null.
unsafe fn finish_entry(
    requests: *mut *mut clferry_request,
    index: usize,
    status: *mut clferry_status,
) -> Result<()> {
    let request = unsafe { requests.add(index).replace(null_mut()) };
    unsafe { finish(request, status, &mut 0, |request| Some(request.wait())) }
}

/// The entries that are not null, with their positions, if this thread may wait for all of them.
unsafe fn pending<'a>(
    requests: *mut *mut clferry_request,
    count: usize,
) -> Result<Vec<(usize, &'a Request)>> {
    let entries = unsafe { array(requests, count, "requests") }?.iter().enumerate();
    let pending: Vec<_> =
        entries.filter_map(|(index, entry)| Some((index, unsafe { entry.as_ref() }?))).collect();
    let mut seen = FxHashSet::default();
    if let Some((index, _)) =
        pending.iter().find(|(_, request)| !seen.insert(std::ptr::from_ref(*request)))
    {
        return Err(Error::Invalid(format!("request {index} is in the list twice")));
    }
    pending.iter().try_for_each(|(_, request)| request.check_thread()).map(|()| pending)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_request_wait_all(
    requests: *mut *mut clferry_request,
    count: usize,
    statuses: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let indices: Vec<_> =
            pending(requests, count)?.into_iter().map(|(index, _)| index).collect();
        let status = |index| if statuses.is_null() { statuses } else { statuses.add(index) };
        indices
            .into_iter()
            .map(|index| finish_entry(requests, index, status(index)))
            .fold(Ok(()), Result::and)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_request_wait_any(
    requests: *mut *mut clferry_request,
    count: usize,
    index: *mut usize,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let index = NonNull::new(index).ok_or_else(|| boundary::null("index"))?;
        index.write(count);
        let (indices, pending): (Vec<_>, Vec<_>) = pending(requests, count)?.into_iter().unzip();
        let Some(first) = Request::first_to_end(&pending, None)? else { return Ok(()) };
        index.write(indices[first]);
        finish_entry(requests, indices[first], status)
    })
}

/// Says whether there was a message before `timeout` had passed.
unsafe fn probe(
    comm: *mut clferry_comm,
    (rank, tag): (c_int, c_int),
    timeout: Option<Duration>,
    (status, size): (*mut clferry_status, *mut usize),
) -> Result<bool> {
    let Some(found) = unsafe { usable(comm) }?.probe(rank, tag, timeout)? else { return Ok(false) };
    unsafe {
        store(status, found.0);
        store(size, found.1);
    }
    Ok(true)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_probe(
    comm: *mut clferry_comm,
    rank: c_int,
    tag: c_int,
    status: *mut clferry_status,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe { probe(comm, (rank, tag), None, (status, size)).map(drop) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_iprobe(
    comm: *mut clferry_comm,
    rank: c_int,
    tag: c_int,
    found: *mut cl_bool,
    status: *mut clferry_status,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe {
        let found = NonNull::new(found).ok_or_else(|| boundary::null("found"))?;
        found.write(0);
        found.write(probe(comm, (rank, tag), Some(Duration::ZERO), (status, size))?.into());
        Ok(())
    })
}
