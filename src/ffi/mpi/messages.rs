//! Sends and receives.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::comm::{Comm, clferry_comm};
use crate::base::error::{About, DESTINATION, Result, SOURCE};
use crate::ffi::boundary::{self, guard, reference, result, store};
use crate::ffi::places::{Places, clferry_place};
use crate::ffi::{cl_bool, cl_int};
use crate::ops::mpi::thread_bound::ThreadBound;
use crate::ops::mpi::{Region, Request, Status};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_status {
    rank: c_int,
    tag: c_int,
}

/// A message to or from `MPI_PROC_NULL` has no request, and has ended from the start.
pub struct clferry_request {
    request: ThreadBound<Option<Request<'static>>>,
    if_null: clferry_status,
}

impl Comm {
    /// `None` for `MPI_PROC_NULL`, whose place is not looked at.
    unsafe fn region(
        &self,
        places: &mut Places,
        (place, name): (*const clferry_place, &str),
        size: usize,
        rank: c_int,
    ) -> Result<Option<Region>> {
        let adopt = || unsafe {
            let place = reference(place, name)?;
            let whole = Region::whole(&places.extent(place, size)?);
            Ok(whole.following(places.queue_of(place)))
        };
        (rank != self.mpi.proc_null).then(adopt).transpose().about(if name == "src" {
            SOURCE
        } else {
            DESTINATION
        })
    }

    /// Turns the wildcards into `None`.
    fn pattern(&self, rank: c_int, tag: c_int) -> (Option<i32>, Option<i32>) {
        ((rank != self.mpi.any_source).then_some(rank), (tag != self.mpi.any_tag).then_some(tag))
    }

    fn null_status(&self) -> clferry_status {
        clferry_status { rank: self.mpi.proc_null, tag: self.mpi.any_tag }
    }

    fn hand_out(&self, request: Option<Request<'_>>) -> *mut clferry_request {
        let request = ThreadBound::new(request.map(Request::unbound));
        Box::into_raw(Box::new(clferry_request { request, if_null: self.null_status() }))
    }
}

unsafe fn report(found: Option<Status>, if_null: clferry_status, status: *mut clferry_status) {
    found.inspect(|found| boundary::note_transfer(found.path.route(), found.link_bytes));
    unsafe {
        store(
            status,
            found.map_or(if_null, |found| clferry_status { rank: found.peer, tag: found.tag }),
        )
    };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_send(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
) -> cl_int {
    guard(|| unsafe {
        let comm = Comm::at(comm)?;
        let src = comm.region(&mut comm.places(), (src, "src"), size, rank)?;
        let sent = src.map(|src| comm.inner.send(src, rank, tag)).transpose()?;
        report(sent, comm.null_status(), std::ptr::null_mut());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_recv(
    comm: *mut clferry_comm,
    dst: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let comm = Comm::at(comm)?;
        let (dst, (from, tag)) =
            (comm.region(&mut comm.places(), (dst, "dst"), size, rank)?, comm.pattern(rank, tag));
        report(
            dst.map(|dst| comm.inner.recv(dst, from, tag)).transpose()?,
            comm.null_status(),
            status,
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_sendrecv(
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
        let comm = Comm::at(comm)?;
        let (mut places, (any_from, any_tag)) = (comm.places(), comm.pattern(from, recv_tag));
        let src = comm.region(&mut places, (src, "src"), src_size, to)?;
        let received = match (src, comm.region(&mut places, (dst, "dst"), dst_size, from)?) {
            (Some(src), Some(dst)) => {
                Some(comm.inner.send_and_receive((src, to, send_tag), (dst, any_from, any_tag))?)
            }
            (Some(src), None) => comm.inner.send(src, to, send_tag).map(|_| None)?,
            (None, dst) => dst.map(|dst| comm.inner.recv(dst, any_from, any_tag)).transpose()?,
        };
        report(received, comm.null_status(), status);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_isend(
    comm: *mut clferry_comm,
    src: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
    request: *mut *mut clferry_request,
) -> cl_int {
    guard(|| unsafe {
        let (made, comm) = (result(request, "request")?, Comm::at(comm)?);
        let src = comm.region(&mut comm.places(), (src, "src"), size, rank)?;
        *made = comm.hand_out(src.map(|src| comm.inner.isend(src, rank, tag)).transpose()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_irecv(
    comm: *mut clferry_comm,
    dst: *const clferry_place,
    size: usize,
    rank: c_int,
    tag: c_int,
    request: *mut *mut clferry_request,
) -> cl_int {
    guard(|| unsafe {
        let (made, comm) = (result(request, "request")?, Comm::at(comm)?);
        let (dst, (from, tag)) =
            (comm.region(&mut comm.places(), (dst, "dst"), size, rank)?, comm.pattern(rank, tag));
        *made = comm.hand_out(dst.map(|dst| comm.inner.irecv(dst, from, tag)).transpose()?);
        Ok(())
    })
}

/// If `poll` says that the message has ended, this frees the request, sets `ended` and gives the result.
unsafe fn finish(
    request: *mut clferry_request,
    status: *mut clferry_status,
    ended: &mut cl_bool,
    poll: impl FnOnce(&Request<'_>) -> Option<Result<Status>>,
) -> Result<()> {
    let own = unsafe { reference(request, "request") }?;
    let outcome = match own.request.get()?.as_ref().map(poll) {
        Some(None) => return Ok(()),
        outcome => outcome.flatten().transpose(),
    };
    *ended = 1;
    let if_null = unsafe { Box::from_raw(request) }.if_null;
    outcome.map(|found| unsafe { report(found, if_null, status) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_request_wait(
    request: *mut clferry_request,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe { finish(request, status, &mut 0, |request| Some(request.wait())) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_request_test(
    request: *mut clferry_request,
    ended: *mut cl_bool,
    status: *mut clferry_status,
) -> cl_int {
    guard(|| unsafe {
        let mut ended = NonNull::new(ended).ok_or_else(|| boundary::null("ended"))?;
        ended.write(0);
        finish(request, status, ended.as_mut(), |request| request.try_wait())
    })
}
