//! A communicator, and the requests of its messages.

use std::ffi::{CStr, CString, c_char};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

use crate::c_api::*;
use crate::engine::Engine;
use crate::gil;
use crate::mpi4py::Backend;

const CL_INVALID_OPERATION: i32 = -59;

/// A wait spins for this long, and then sleeps between polls.
const SPIN: Duration = Duration::from_millis(10);

unsafe extern "C" {
    safe fn clferry_last_route() -> *const c_char;
    fn clferry_comm_create_over(engine: Handle, backend: &Backend, comm: &mut Handle) -> i32;
    fn clferry_comm_destroy(comm: Handle);
    fn clferry_isend(
        comm: Handle,
        src: &Place,
        size: usize,
        rank: i32,
        tag: i32,
        request: &mut Handle,
    ) -> i32;
    fn clferry_irecv(
        comm: Handle,
        dst: &Place,
        size: usize,
        rank: i32,
        tag: i32,
        request: &mut Handle,
    ) -> i32;
    fn clferry_request_test(request: Handle, ended: &mut u32, status: &mut [i32; 2]) -> i32;
    fn clferry_comm_broadcast(comm: Handle, place: &Place, size: usize, root: i32) -> i32;
    fn clferry_comm_all_gather(comm: Handle, src: &Place, dst: &Place, size: usize) -> i32;
    fn clferry_comm_all_to_all(comm: Handle, src: &Place, dst: &Place, size: usize) -> i32;
    fn clferry_comm_all_reduce(
        comm: Handle,
        src: &Place,
        dst: &Place,
        length: usize,
        kind: u32,
        operation: u32,
    ) -> i32;
    pub fn clferry_exchange_add_send(
        exchange: Handle,
        comm: Handle,
        src: &Rect,
        region: &[usize; 3],
        rank: i32,
        tag: i32,
    ) -> i32;
    pub fn clferry_exchange_add_recv(
        exchange: Handle,
        comm: Handle,
        dst: &Rect,
        region: &[usize; 3],
        rank: i32,
        tag: i32,
    ) -> i32;
    pub fn clferry_exchange_add_rank_halos(
        exchange: Handle,
        comm: Handle,
        grid: &Grid,
        cell_size: usize,
        block: &Place,
        tag: i32,
    ) -> i32;
}

/// Closing is collective, so dropping one does not close it.
#[pyclass(frozen, module = "clferry._native")]
pub struct Comm {
    /// It is 0 once closed.
    handle: AtomicUsize,
    owner: ThreadId,
}

impl Comm {
    pub fn handle(&self, py: Python<'_>) -> PyResult<Handle> {
        let problem = match self.handle.load(Relaxed) {
            0 => "the communicator has been closed",
            _ if thread::current().id() != self.owner => {
                "only the thread that made a communicator may use it"
            }
            handle => return Ok(handle),
        };
        Err(exception(py, CL_INVALID_OPERATION, problem.into()))
    }
}

#[pymethods]
impl Comm {
    #[new]
    fn new(
        engine: &Engine,
        mpi: &Bound<'_, PyAny>,
        comm: &Bound<'_, PyAny>,
        refusal: Option<String>,
    ) -> PyResult<Self> {
        let (refusal, mut handle) = (refusal.map(CString::new).transpose()?, 0);
        let backend = &Backend::new(mpi, comm, refusal.as_deref())?;
        call(mpi.py(), || unsafe {
            clferry_comm_create_over(engine.handle, backend, &mut handle)
        })?;
        Ok(Self { handle: handle.into(), owner: thread::current().id() })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.handle.load(Relaxed) != 0 {
            let handle = self.handle(py)?;
            self.handle.store(0, Relaxed);
            gil::released(py, || unsafe { clferry_comm_destroy(handle) });
        }
        Ok(())
    }

    /// `owner` keeps the memory alive.
    fn post(
        &self,
        place: Place,
        size: usize,
        rank: i32,
        tag: i32,
        is_received: bool,
        owner: Bound<'_, PyAny>,
    ) -> PyResult<Request> {
        let (comm, mut request) = (self.handle(owner.py())?, 0);
        let post = if is_received { clferry_irecv } else { clferry_isend };
        call(owner.py(), || unsafe { post(comm, &place, size, rank, tag, &mut request) })?;
        Ok(Request { pending: Mutex::new(Some((request, owner.unbind()))) })
    }

    /// `arguments` are a broadcast's root, or a reduction's type and operation.
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        src: Place,
        dst: Place,
        size: usize,
        arguments: (i32, i32),
    ) -> PyResult<()> {
        let (comm, (first, second)) = (self.handle(py)?, arguments);
        call(py, || unsafe {
            match name {
                "broadcast" => clferry_comm_broadcast(comm, &dst, size, first),
                "all_gather" => clferry_comm_all_gather(comm, &src, &dst, size),
                "all_to_all" => clferry_comm_all_to_all(comm, &src, &dst, size),
                _ => clferry_comm_all_reduce(comm, &src, &dst, size, first as u32, second as u32),
            }
        })
    }
}

/// Python wraps it, and does not wait again once it has ended.
#[pyclass(frozen, module = "clferry._native")]
pub struct Request {
    pending: Mutex<Option<(Handle, Py<PyAny>)>>,
}

#[pymethods]
impl Request {
    /// The other end's rank and tag, the path and the link's bytes, or `None` if `timeout` seconds
    /// pass first.
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<(i32, i32, String, usize)>> {
        let (began, mut ended, mut status) = (Instant::now(), 0, [0; 2]);
        let busy = || {
            exception(py, CL_INVALID_OPERATION, "another thread is waiting for the request".into())
        };
        let mut pending = self.pending.try_lock().map_err(|_| busy())?;
        while let Some((request, _)) = *pending {
            let code = gil::released(py, || unsafe {
                clferry_request_test(request, &mut ended, &mut status)
            });
            pending.take_if(|_| ended != 0);
            check(py, code)?;
            if ended != 0 {
                let path = unsafe { CStr::from_ptr(clferry_last_route()) };
                return Ok(Some((
                    status[0],
                    status[1],
                    path.to_string_lossy().into(),
                    crate::c_api::clferry_last_link_bytes(),
                )));
            }
            if began.elapsed().as_secs_f64() >= timeout {
                break;
            }
            py.check_signals()?;
            let pause =
                (began.elapsed().saturating_sub(SPIN) / 256).min(Duration::from_micros(100));
            gil::released(py, || {
                if pause.is_zero() { thread::yield_now() } else { thread::sleep(pause) }
            });
        }
        Ok(None)
    }
}

impl Drop for Request {
    /// The message goes on, so its memory has to stay.
    fn drop(&mut self) {
        std::mem::forget(self.pending.get_mut().map(Option::take));
    }
}
