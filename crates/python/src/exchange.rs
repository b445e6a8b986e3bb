//! An exchange, which also carries every single copy, because its wait can be interrupted.

use std::sync::{Mutex, MutexGuard, PoisonError};

#[cfg(target_os = "linux")]
use clferry::untyped::Direction;
use clferry::untyped::header::clferry_piece;
use clferry::untyped::{Cell, Lifespan};
use clferry::{Error, Report, untyped};
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

#[cfg(target_os = "linux")]
use crate::comm::Comm;
use crate::convert::{Block, Field, Grid, Memory, Place, Rect, call, exception, exception_for};
use crate::engine::Engine;
use crate::gil::DroppedWithoutGil;
use crate::layout::Layout;
use crate::wait;

/// Past these, making the array contiguous first is far quicker than the moves would be.
const MAX_RECTS: usize = 1 << 16;
const MAX_PIECES: usize = 1 << 22;
/// The code that `_errors.py` turns into a `LayoutError`.
const BAD_LAYOUT: i32 = -9001;

#[pyclass(frozen, module = "clferry._native")]
pub struct Exchange {
    exchange: DroppedWithoutGil<untyped::Exchange>,
    /// What keeps its moves' memory and communicators alive. It is dropped only once the last run has ended.
    storages: Mutex<Vec<Py<PyAny>>>,
}

impl Exchange {
    fn storages(&self) -> MutexGuard<'_, Vec<Py<PyAny>>> {
        self.storages.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cfg(target_os = "linux")]
    fn add_message(
        &self,
        comm: &Bound<'_, Comm>,
        (end, region, is_transposed): (Rect, [usize; 3], bool),
        direction: Direction,
        rank: i32,
        tag: i32,
    ) -> PyResult<()> {
        let open = comm.get().open(comm.py())?;
        call(comm.py(), || unsafe {
            open.add_to(&self.exchange, (&end.raw(), region, is_transposed), direction, rank, tag)
        })
    }
}

#[pymethods]
impl Exchange {
    #[new]
    fn new(engine: &Engine, is_reused: bool) -> Self {
        let lifespan = if is_reused { Lifespan::ManyRuns } else { Lifespan::OneRun };
        Self {
            exchange: DroppedWithoutGil::new(untyped::Exchange::new(&engine.0, lifespan)),
            storages: Mutex::default(),
        }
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
            return Err(exception_for(py, BAD_LAYOUT, problem));
        }
        let lowest = [src.0.moved(layout.lowest[0]), dst.0.moved(layout.lowest[1])];
        let at = |offsets: [usize; 2]| [0, 1].map(|end| lowest[end].moved(offsets[end] as isize));
        let piece = |offsets, size| {
            let [src, dst] = at(offsets).map(Place::raw);
            clferry_piece { src, dst, size }
        };
        call(py, || unsafe {
            if is_linear {
                let pieces: Vec<_> =
                    layout.offsets().map(|offsets| piece(offsets, layout.region[0])).collect();
                return self.exchange.add(&pieces);
            }
            // An empty move at the far ends checks the bounds, so that no later rectangle is refused.
            self.exchange.add(&[piece(layout.spans, 0)])?;
            layout.offsets().try_for_each(|offsets| {
                let [src, dst] = [0, 1].map(|end| {
                    Rect(at(offsets)[end], [0; 3], layout.pitches[0][end], layout.pitches[1][end])
                        .raw()
                });
                self.exchange.add_rect(&src, &dst, layout.region)
            })
        })
    }

    /// Makes each run follow the queue or the stream of a place, without moving any of its bytes.
    fn follow(&self, py: Python<'_>, place: Place) -> PyResult<()> {
        call(py, || unsafe {
            self.exchange.add(&[clferry_piece { src: place.raw(), dst: place.raw(), size: 0 }])
        })
    }

    fn add_image(&self, py: Python<'_>, src: Rect, dst: Rect, region: [usize; 3]) -> PyResult<()> {
        call(py, || unsafe { self.exchange.add_image(&src.raw(), &dst.raw(), region) })
    }

    fn add_blocks(&self, py: Python<'_>, field: Field, blocks: Vec<Block>) -> PyResult<()> {
        call(py, || unsafe {
            self.exchange.add_blocks(&field.raw(), blocks.into_iter().map(Block::raw))
        })
    }

    fn add_halos(
        &self,
        py: Python<'_>,
        grid: Grid,
        cell: Cell,
        blocks: Vec<Memory>,
    ) -> PyResult<()> {
        call(py, || {
            let counted = |count| match blocks.len() {
                given if given == count => Ok(blocks.into_iter().map(Memory::raw)),
                given => Err(Error::Invalid(format!(
                    "{given} arrays were given for a grid of {count} blocks"
                ))),
            };
            unsafe { self.exchange.add_halos(&grid.raw(), cell, counted) }
        })
    }

    /// `arguments` are the field, the blocks and the tag. The other ranks hear if a number does not fit its type.
    #[cfg(target_os = "linux")]
    fn add_rank_blocks(
        &self,
        comm: &Bound<'_, Comm>,
        arguments: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        let (py, open) = (comm.py(), comm.get().open(comm.py())?);
        let (field, blocks, tag): (Field, Vec<Block>, i32) =
            arguments.extract().inspect_err(|_| _ = comm.get().refuse_collective(py))?;
        call(py, || unsafe {
            open.add_blocks(
                Ok((&self.exchange, field.raw(), blocks.into_iter().map(Block::raw))),
                tag,
            )
        })
    }

    #[cfg(target_os = "linux")]
    fn add_send(
        &self,
        comm: &Bound<'_, Comm>,
        end: (Rect, [usize; 3], bool),
        rank: i32,
        tag: i32,
    ) -> PyResult<()> {
        self.add_message(comm, end, Direction::Read, rank, tag)
    }

    #[cfg(target_os = "linux")]
    fn add_recv(
        &self,
        comm: &Bound<'_, Comm>,
        end: (Rect, [usize; 3], bool),
        rank: i32,
        tag: i32,
    ) -> PyResult<()> {
        self.add_message(comm, end, Direction::Write, rank, tag)
    }

    #[cfg(target_os = "linux")]
    fn add_rank_halos(
        &self,
        comm: &Bound<'_, Comm>,
        grid: Grid,
        cell: Cell,
        block: Memory,
        tag: i32,
    ) -> PyResult<()> {
        let open = comm.get().open(comm.py())?;
        call(comm.py(), || unsafe {
            open.add_halos(&self.exchange, &grid.raw(), cell, &block.raw(), tag)
        })
    }

    fn start(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.exchange.runs.start())
    }

    fn join(&self, py: Python<'_>) -> PyResult<()> {
        wait::interruptibly(py, f64::INFINITY, |time| self.exchange.runs.join_timeout(time))
            .map(drop)
    }

    /// The route, the bytes, the seconds and the link's bytes, or `None` if `timeout` seconds pass first.
    fn wait(
        &self,
        py: Python<'_>,
        timeout: f64,
    ) -> PyResult<Option<(&'static str, usize, f64, usize)>> {
        let report =
            wait::interruptibly(py, timeout, |time| self.exchange.runs.wait_timeout(time))?;
        Ok(report.map(|Report { route, bytes, link_bytes, elapsed, queued, .. }| {
            (route.name(), bytes, elapsed.saturating_sub(queued).as_secs_f64(), link_bytes)
        }))
    }

    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || {
            self.exchange.runs.cancel();
            Ok(())
        })
    }
}

/// The origin and the size of a block of a grid.
#[pyfunction]
pub fn grid_block(py: Python<'_>, grid: Grid, block: usize) -> PyResult<([usize; 3], [usize; 3])> {
    let found = untyped::grid_block(&grid.raw(), block).map_err(|error| exception(py, error))?;
    Ok((found.origin, found.size))
}
