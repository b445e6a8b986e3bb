//! An engine, with its pinned memory and its collectives.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::c_api::*;

#[pyclass(frozen, module = "clferry._native")]
pub struct Engine {
    #[pyo3(get)]
    pub handle: Handle,
}

#[pymethods]
impl Engine {
    /// `options` are the keys and values of `clferry_create_with`.
    #[new]
    fn new(py: Python<'_>, options: Vec<(u64, u64)>) -> PyResult<Self> {
        let list: Vec<_> = options.into_iter().flat_map(<[u64; 2]>::from).chain([0]).collect();
        let mut handle = 0;
        call(py, || unsafe { clferry_create_with(&mut handle, list.as_ptr()) })
            .map(|()| Self { handle })
    }

    fn alloc_host(&self, py: Python<'_>, queue: Handle, size: usize) -> PyResult<usize> {
        let mut address = 0;
        call(py, || unsafe { clferry_alloc_host(self.handle, queue, size, &mut address) })
            .map(|()| address)
    }

    fn free_host(&self, py: Python<'_>, address: usize) {
        crate::gil::released(py, || unsafe { clferry_free_host(self.handle, address) });
    }

    /// `sizes` has each rank's bytes, or its elements in a reduction. `arithmetic` is a reduction's type
    /// and operation.
    fn collective(
        &self,
        py: Python<'_>,
        name: &str,
        srcs: Vec<Place>,
        dsts: Vec<Place>,
        sizes: Vec<usize>,
        arithmetic: (u32, u32),
    ) -> PyResult<()> {
        let (count, (kind, operation)) = (sizes.len(), arithmetic);
        let expected = match name {
            "broadcast" | "scatter" => [1, count],
            "gather" | "reduce" => [count, 1],
            _ => [count, count],
        };
        if count == 0 || [srcs.len(), dsts.len()] != expected {
            return Err(PyValueError::new_err(
                "a collective needs one array for each rank, and at least one rank",
            ));
        }
        call(py, || unsafe {
            let (engine, srcs, dsts) = (self.handle, srcs.as_ptr(), dsts.as_ptr());
            match name {
                "broadcast" => clferry_broadcast(engine, srcs, dsts, count, sizes[0]),
                "scatter" => clferry_scatter(engine, srcs, dsts, count, sizes.as_ptr()),
                "gather" => clferry_gather(engine, srcs, dsts, count, sizes.as_ptr()),
                "all_gather" => clferry_all_gather(engine, srcs, dsts, count, sizes.as_ptr()),
                "all_to_all" => clferry_all_to_all(engine, srcs, dsts, count, sizes[0]),
                "reduce" => clferry_reduce(engine, srcs, dsts, count, sizes[0], kind, operation),
                "all_reduce" => {
                    clferry_all_reduce(engine, srcs, dsts, count, sizes[0], kind, operation)
                }
                _ => clferry_reduce_scatter(
                    engine,
                    srcs,
                    dsts,
                    count,
                    sizes.as_ptr(),
                    kind,
                    operation,
                ),
            }
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        unsafe { clferry_destroy(self.handle) };
    }
}
