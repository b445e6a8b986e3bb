//! An exchange, which also carries every single copy, because its wait can be interrupted.

use std::ffi::CStr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use crate::c_api::*;
#[cfg(target_os = "linux")]
use crate::comm::*;
use crate::engine::Engine;
use crate::gil;
use crate::layout::Layout;

/// A wait checks for Ctrl-C this often.
const SIGNAL_INTERVAL_MS: u32 = 50;
/// Past these, making the array contiguous first is far quicker than the moves would be.
const MAX_RECTS: usize = 1 << 16;
const MAX_PIECES: usize = 1 << 22;
/// The code that `_errors.py` turns into a `LayoutError`.
const BAD_LAYOUT: i32 = -9001;

#[pyclass(frozen, module = "clferry._native")]
pub struct Exchange {
    handle: Handle,
    /// What keeps its moves' memory alive. It is dropped only once the last run has ended.
    storages: Mutex<Vec<Py<PyAny>>>,
}

impl Exchange {
    fn storages(&self) -> MutexGuard<'_, Vec<Py<PyAny>>> {
        self.storages.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(py: Python<'_>, engine: &Engine) -> PyResult<Self> {
        let mut handle = 0;
        check(py, unsafe { clferry_exchange_create(engine.handle, &mut handle) })
            .map(|()| Self { handle, storages: Mutex::default() })
    }

    fn keep(&self, storages: Vec<Py<PyAny>>) {
        self.storages().extend(storages);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.storages().iter().try_for_each(|storage| visit.call(storage))
    }

    /// Adds the moves between two arrays of one shape. Each end is the place of its first element,
    /// and its strides in bytes.
    fn add(
        &self,
        py: Python<'_>,
        src: (Place, Vec<isize>),
        dst: (Place, Vec<isize>),
        shape: Vec<usize>,
        item_size: usize,
    ) -> PyResult<()> {
        if item_size == 0 || shape.contains(&0) {
            return Ok(());
        }
        let layout = Layout::new(&shape, item_size, [&src.1, &dst.1]);
        let (count, is_linear) = (layout.count(), layout.region[1] == 1);
        if count > if is_linear { MAX_PIECES } else { MAX_RECTS } {
            let problem = format!(
                "these strides would need {count} separate moves. Give both arrays the same order of \
                 axes and the same direction along each, or copy to a contiguous array first"
            );
            return Err(exception(py, BAD_LAYOUT, problem));
        }
        let lowest = [src.0.moved(layout.lowest[0]), dst.0.moved(layout.lowest[1])];
        let at = |offsets: [usize; 2]| [0, 1].map(|end| lowest[end].moved(offsets[end] as isize));
        let piece = |offsets, len| Piece(at(offsets)[0], at(offsets)[1], len);
        call(py, || unsafe {
            if is_linear {
                let pieces: Vec<_> =
                    layout.offsets().map(|offsets| piece(offsets, layout.region[0])).collect();
                return clferry_exchange_add(self.handle, pieces.as_ptr(), pieces.len());
            }
            // An empty move at the far ends checks the bounds, so that no later rectangle is refused.
            let mut code = clferry_exchange_add(self.handle, &piece(layout.spans, 0), 1);
            for offsets in layout.offsets().take(if code == 0 { count } else { 0 }) {
                let [src, dst] = [0, 1].map(|end| {
                    Rect(at(offsets)[end], [0; 3], layout.pitches[0][end], layout.pitches[1][end])
                });
                code = code.min(clferry_exchange_add_rect(self.handle, &src, &dst, &layout.region));
            }
            code
        })
    }

    /// Makes each run follow the queue or the stream of a place, without moving any of its bytes.
    fn follow(&self, py: Python<'_>, place: Place) -> PyResult<()> {
        call(py, || unsafe { clferry_exchange_add(self.handle, &Piece(place, place, 0), 1) })
    }

    fn add_image(&self, py: Python<'_>, src: Rect, dst: Rect, region: [usize; 3]) -> PyResult<()> {
        call(py, || unsafe { clferry_exchange_add_image(self.handle, &src, &dst, &region) })
    }

    fn add_halos(
        &self,
        py: Python<'_>,
        grid: Grid,
        cell_size: usize,
        blocks: Vec<Place>,
    ) -> PyResult<()> {
        let count: usize = grid.1.iter().product();
        if blocks.len() != count {
            return Err(PyValueError::new_err(format!(
                "{} arrays were given for a grid of {count} blocks",
                blocks.len()
            )));
        }
        call(py, || unsafe {
            clferry_exchange_add_halos(self.handle, &grid, cell_size, blocks.as_ptr())
        })
    }

    #[cfg(target_os = "linux")]
    fn add_message(
        &self,
        comm: &Bound<'_, Comm>,
        end: Rect,
        region: [usize; 3],
        rank: i32,
        tag: i32,
        is_received: bool,
    ) -> PyResult<()> {
        let (py, comm) = (comm.py(), comm.get().handle(comm.py())?);
        let add = if is_received { clferry_exchange_add_recv } else { clferry_exchange_add_send };
        call(py, || unsafe { add(self.handle, comm, &end, &region, rank, tag) })
    }

    #[cfg(target_os = "linux")]
    fn add_rank_halos(
        &self,
        comm: &Bound<'_, Comm>,
        grid: Grid,
        cell_size: usize,
        block: Place,
        tag: i32,
    ) -> PyResult<()> {
        let (py, comm) = (comm.py(), comm.get().handle(comm.py())?);
        call(py, || unsafe {
            clferry_exchange_add_rank_halos(self.handle, comm, &grid, cell_size, &block, tag)
        })
    }

    fn start(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || unsafe { clferry_exchange_start(self.handle) })
    }

    /// The route, the bytes, the seconds and the link's bytes, or `None` if `timeout` seconds pass first.
    fn wait(&self, py: Python<'_>, timeout: f64) -> PyResult<Option<(String, usize, f64, usize)>> {
        let (began, mut ended) = (Instant::now(), 0);
        loop {
            let left = timeout - began.elapsed().as_secs_f64();
            let milliseconds = ((left * 1e3).ceil() as u32).min(SIGNAL_INTERVAL_MS);
            call(py, || unsafe {
                clferry_exchange_wait_for(self.handle, milliseconds, &mut ended)
            })?;
            if ended != 0 {
                let (mut route, mut bytes, mut seconds) = (c"".as_ptr(), 0, 0.0);
                check(py, unsafe {
                    clferry_exchange_report(self.handle, &mut route, &mut bytes, &mut seconds)
                })?;
                return Ok(Some((
                    unsafe { CStr::from_ptr(route) }.to_string_lossy().into(),
                    bytes,
                    seconds,
                    clferry_last_link_bytes(),
                )));
            }
            if milliseconds < SIGNAL_INTERVAL_MS {
                return Ok(None);
            }
            py.check_signals()?;
        }
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || unsafe { clferry_exchange_cancel(self.handle) })
    }
}

impl Drop for Exchange {
    /// It waits for a run in flight, which may itself be waiting for another Python thread.
    fn drop(&mut self) {
        let destroy = || unsafe { clferry_exchange_destroy(self.handle) };
        if gil::is_exiting() { destroy() } else { Python::attach(|py| gil::released(py, destroy)) }
    }
}

/// The origin and the size of a block of a grid.
#[pyfunction]
pub fn grid_block(py: Python<'_>, grid: Grid, block: usize) -> PyResult<([usize; 3], [usize; 3])> {
    let (mut origin, mut size) = ([0; 3], [0; 3]);
    check(py, unsafe { clferry_grid_block(&grid, block, &mut origin, &mut size) })
        .map(|()| (origin, size))
}
