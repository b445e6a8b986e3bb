//! An engine, with its pinned memory and its collectives.

use std::ptr::with_exposed_provenance_mut;
use std::time::Duration;

use clferry::untyped::{self, Collective, Direction, Lengths, arithmetic};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::convert::{Place, call, exception};
use crate::gil::{self, DroppedWithoutGil};

#[pyclass(frozen, module = "clferry._native")]
pub struct Engine(pub DroppedWithoutGil<untyped::Engine>);

/// The fields of `clferry.Settings`, which Python has checked.
#[derive(FromPyObject)]
struct Settings {
    pinned_budget: Option<usize>,
    timeout: Option<f64>,
    route: Option<String>,
    copy_threads: Option<usize>,
    #[pyo3(from_py_with = optional_truth)]
    peer_routes: Option<bool>,
    compress: Option<String>,
}

fn optional_truth(value: &Bound<'_, PyAny>) -> PyResult<Option<bool>> {
    if value.is_none() { Ok(None) } else { value.is_truthy().map(Some) }
}

fn direction(is_written: bool) -> Direction {
    if is_written { Direction::Write } else { Direction::Read }
}

impl Settings {
    fn build(self) -> clferry::Result<clferry::Engine> {
        let mut builder = clferry::Engine::builder();
        if let Some(bytes) = self.pinned_budget {
            builder = builder.pinned_budget(bytes);
        }
        if let Some(seconds) = self.timeout {
            builder = builder.timeout(Duration::try_from_secs_f64(seconds).ok());
        }
        if let Some(name) = self.route {
            builder = builder.route(name.parse()?);
        }
        if let Some(threads) = self.copy_threads {
            builder = builder.copy_threads(threads);
        }
        if let Some(allowed) = self.peer_routes {
            builder = builder.peer_routes(allowed);
        }
        if let Some(name) = self.compress {
            builder = builder.compression(name.parse()?);
        }
        builder.build()
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, settings: Settings) -> PyResult<Self> {
        untyped::log_to_stderr();
        call(py, || settings.build())
            .map(|engine| Self(DroppedWithoutGil::new(untyped::Engine::new(engine))))
    }

    /// Whether a copy that an array library makes now could overtake no work of the engine's.
    fn is_quiet(&self) -> bool {
        self.0.is_quiet()
    }

    fn is_in_use(
        &self,
        py: Python<'_>,
        place: Place,
        len: usize,
        is_written: bool,
    ) -> PyResult<bool> {
        call(py, || unsafe { self.0.is_in_use(&place.raw(), len, direction(is_written)) })
    }

    fn wait_for(&self, py: Python<'_>, place: Place, len: usize, is_written: bool) -> PyResult<()> {
        call(py, || unsafe { self.0.wait_for(&place.raw(), len, direction(is_written)) })
    }

    /// Writes a contiguous buffer to an OpenCL place, or reads that into it. It gives the route, or
    /// `None` if the place's queue has work, for which only a transfer can wait interruptibly.
    fn copy_if_idle(
        &self,
        py: Python<'_>,
        place: Place,
        host: &Bound<'_, PyAny>,
        is_written: bool,
        is_new: bool,
    ) -> PyResult<Option<&'static str>> {
        let buffer = PyUntypedBuffer::get(host)?;
        let (address, len) = (buffer.buf_ptr().expose_provenance(), buffer.len_bytes());
        let report = call(py, || unsafe {
            let host = with_exposed_provenance_mut(address);
            self.0.copy_host_inline((&place.raw(), is_new), host, len, direction(is_written))
        })?;
        Ok(report.map(|report| report.route.name()))
    }

    fn alloc_host(&self, py: Python<'_>, queue: usize, size: usize) -> PyResult<usize> {
        call(py, || {
            Ok(unsafe { self.0.alloc_host(with_exposed_provenance_mut(queue), size) }?
                .expose_provenance())
        })
    }

    fn free_host(&self, py: Python<'_>, address: usize) {
        // A forked child leaves its parent's memory alone.
        let _ = gil::released(py, || self.0.free_host(address));
    }

    /// `sizes` has each rank's bytes, or its elements in a reduction. `codes` are a reduction's type and
    /// operation.
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        srcs: Vec<Place>,
        dsts: Vec<Place>,
        sizes: Vec<usize>,
        codes: (u32, u32),
    ) -> PyResult<()> {
        let arithmetic = || arithmetic(codes.0, codes.1).map_err(|error| exception(py, error));
        let count = sizes.len();
        let (each, equal) =
            (Lengths::Each(&sizes), Lengths::Equal(sizes.first().copied().unwrap_or(0)));
        let (collective, lengths) = match name {
            "broadcast" => (Collective::Broadcast, equal),
            "scatter" => (Collective::Scatter, each),
            "gather" => (Collective::Gather, each),
            "all_gather" => (Collective::AllGather, each),
            "all_to_all" => (Collective::AllToAll, equal),
            "reduce" => (Collective::Reduce(arithmetic()?), equal),
            "all_reduce" => (Collective::AllReduce(arithmetic()?), equal),
            _ => (Collective::ReduceScatter(arithmetic()?), each),
        };
        let expected =
            Direction::BOTH.map(|end| if collective.has_single(end) { 1 } else { count });
        if count == 0 || [srcs.len(), dsts.len()] != expected {
            return Err(PyValueError::new_err(
                "a collective needs one array for each rank, and at least one rank",
            ));
        }
        call(py, || {
            let [srcs, dsts] =
                [srcs, dsts].map(|places| places.into_iter().map(Place::raw).collect::<Vec<_>>());
            self.0
                .run(unsafe { self.0.prepare_collective(collective, &srcs, &dsts, lengths) }?)
                .map(drop)
        })
    }
}
