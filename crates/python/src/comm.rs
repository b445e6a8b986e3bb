//! A communicator, and the requests of its messages.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use clferry::untyped::header::clferry_status;
use clferry::untyped::{self, Caller, RankCollective, arithmetic};
use pyo3::exceptions::PyResourceWarning;
use pyo3::prelude::*;

use crate::convert::{Place, call, exception, exception_for};
use crate::engine::Engine;
use crate::gil::{self, DroppedWithoutGil};
use crate::mpi4py::Mpi4py;
use crate::wait;

const CL_INVALID_OPERATION: i32 = -59;

type OpenComm = Arc<DroppedWithoutGil<untyped::Comm>>;

/// Its requests and its exchanges keep it alive. It holds `None` once it has been closed.
#[pyclass(frozen, module = "clferry._native")]
pub struct Comm(Mutex<Option<OpenComm>>);

/// A place, its size in bytes, the rank and the tag at the other end, and what keeps the memory alive.
type MessageEnd = (Place, usize, i32, i32, Py<PyAny>);

impl Comm {
    fn state(&self) -> MutexGuard<'_, Option<OpenComm>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn unless_closed(&self, py: Python<'_>) -> PyResult<OpenComm> {
        self.state().clone().ok_or_else(|| {
            exception_for(py, CL_INVALID_OPERATION, "the communicator has been closed".into())
        })
    }

    pub fn open(&self, py: Python<'_>) -> PyResult<OpenComm> {
        let open = self.unless_closed(py)?;
        open.check_usable().map_err(|error| exception(py, error))?;
        Ok(open)
    }
}

#[pymethods]
impl Comm {
    #[new]
    fn new(engine: &Engine, mpi: &Bound<'_, PyAny>, comm: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (backend, constants) = (Box::new(Mpi4py::new(mpi, comm)), Mpi4py::constants(mpi)?);
        call(mpi.py(), || untyped::Comm::new(&engine.0, backend, constants))
            .map(|comm| Self(Mutex::new(Some(Arc::new(DroppedWithoutGil::new(comm))))))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let Some(open) = self.state().clone().filter(|_| !untyped::is_forked()) else {
            return Ok(());
        };
        call(py, || open.check_thread().map(|()| open.close()))?;
        self.give_up();
        Ok(())
    }

    /// Leaves without waiting for the other ranks, unless it has been closed.
    fn give_up(&self) {
        let open = self.state().take();
        drop(open);
    }

    /// Starts a send, a receive or both, and returns a request for each that was given.
    fn start(
        comm: &Bound<'_, Self>,
        send: Option<MessageEnd>,
        receive: Option<MessageEnd>,
    ) -> PyResult<Vec<Request>> {
        let (py, ends) = (comm.py(), [send, receive]);
        let open = comm.get().open(py)?;
        let requests = call(py, || {
            let places = ends.each_ref().map(|end| end.as_ref().map(|end| end.0.raw()));
            let described = [0, 1].map(|index| {
                let (_, size, rank, tag, _) = ends[index].as_ref()?;
                Some((places[index].as_ref()?, *size, *rank, *tag))
            });
            unsafe { open.start(described, Caller::Returns) }
        })?;
        let wrap = |(request, end): (_, Option<MessageEnd>)| {
            let owner = Mutex::new(Some(end?.4));
            Some(Request {
                request: DroppedWithoutGil::new(request),
                owner,
                _comm: comm.clone().unbind(),
            })
        };
        Ok(requests.into_iter().zip(ends).filter_map(wrap).collect())
    }

    /// A waiting message's rank, tag and bytes, or `None` if `timeout` seconds pass first.
    fn probe(
        &self,
        py: Python<'_>,
        rank: i32,
        tag: i32,
        timeout: f64,
    ) -> PyResult<Option<(i32, i32, usize)>> {
        let open = self.open(py)?;
        let found =
            wait::interruptibly(py, timeout, |time| open.probe(rank, tag, Some(time)).transpose())?;
        Ok(found.map(|(status, bytes)| (status.rank, status.tag, bytes)))
    }

    /// `arguments` are a broadcast's root, or a reduction's type and operation. `size` is in bytes.
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        src: Place,
        dst: Place,
        size: usize,
        arguments: (i32, i32),
    ) -> PyResult<()> {
        let (open, (first, second)) = (self.unless_closed(py)?, arguments);
        let collective = match name {
            "broadcast" => Ok(RankCollective::Broadcast { root: first }),
            "all_gather" => Ok(RankCollective::AllGather),
            "all_to_all" => Ok(RankCollective::AllToAll),
            _ => arithmetic(first as u32, second as u32).map(RankCollective::AllReduce),
        };
        call(py, || {
            let places = [src.raw(), dst.raw()];
            unsafe {
                open.collective(collective.map(|collective| (collective, places.each_ref(), size)))
            }
        })
        .map(drop)
    }

    /// Takes part in a collective whose arguments this rank has refused, so that the others do not wait.
    pub fn refuse_collective(&self, py: Python<'_>) -> PyResult<()> {
        let open = self.unless_closed(py)?;
        let _ = gil::released(py, || unsafe { open.collective(Err(clferry::Error::Cancelled)) });
        Ok(())
    }
}

impl Drop for Comm {
    /// Closing is collective, so a drop only gives the communicator up.
    fn drop(&mut self) {
        if !gil::is_exiting() && !untyped::is_forked() && self.state().is_some() {
            Python::attach(|py| {
                let problem =
                    c"unclosed clferry.Communicator; use `with`, or call close() on all ranks";
                // Warnings may be set to raise, and an exception may be on its way already.
                let pending = PyErr::take(py);
                if let Err(error) = PyErr::warn(py, &py.get_type::<PyResourceWarning>(), problem, 1)
                {
                    error.write_unraisable(py, None);
                }
                pending.into_iter().for_each(|pending| pending.restore(py));
            });
        }
    }
}

#[pyclass(frozen, module = "clferry._native")]
pub struct Request {
    request: DroppedWithoutGil<untyped::Request>,
    /// What keeps the message's memory alive, until the message has been seen to end.
    owner: Mutex<Option<Py<PyAny>>>,
    _comm: Py<Comm>,
}

#[pymethods]
impl Request {
    /// The position of the first to end. The list is not empty.
    #[staticmethod]
    fn first_to_end(py: Python<'_>, requests: Vec<Py<Self>>) -> PyResult<Option<usize>> {
        let requests: Vec<_> = requests.iter().map(|request| &*request.get().request).collect();
        wait::interruptibly(py, f64::INFINITY, |time| {
            untyped::Request::first_to_end(&requests, Some(time)).transpose()
        })
    }

    /// The other end's rank and tag, the path and the link's bytes, or `None` if `timeout` seconds
    /// pass first.
    fn wait(
        &self,
        py: Python<'_>,
        timeout: f64,
    ) -> PyResult<Option<(i32, i32, &'static str, usize)>> {
        self.request.check_thread().map_err(|error| exception(py, error))?;
        let wait_at_most = |time| Some(Ok(self.request.wait_timeout(time)?));
        let Some(outcome) = wait::interruptibly(py, timeout, wait_at_most)? else {
            return Ok(None);
        };
        let owner = self.owner.lock().map(|mut owner| owner.take());
        drop(owner);
        let status = outcome.map_err(|error| exception(py, error))?;
        let clferry_status { rank, tag } = self.request.other_end(status);
        let (path, link_bytes) =
            status.map_or(("", 0), |status| (status.path.name(), status.link_bytes));
        Ok(Some((rank, tag, path, link_bytes)))
    }
}

impl Drop for Request {
    /// The message goes on, so its memory has to stay.
    fn drop(&mut self) {
        if let Ok(Some(owner)) = self.owner.get_mut().map(Option::take) {
            self.request.keep_until_ended(owner);
        }
    }
}
