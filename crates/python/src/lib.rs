//! `clferry._native`: the library for the Python package, and the cutting of strided arrays into moves.
//!
//! It takes raw addresses, so it is private to the package, whose Python code keeps them valid.
#![allow(unsafe_code)]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each calls the library on handles that the package keeps alive"
)]

#[cfg(target_os = "linux")]
mod comm;
mod convert;
mod dlpack;
mod engine;
mod exchange;
mod gil;
mod layout;
#[cfg(target_os = "linux")]
mod mpi4py;
mod wait;

use pyo3::buffer::PyUntypedBuffer;
use pyo3::prelude::*;
use pyo3::types::PyDict;

/// The address of the first element of an object that has the buffer protocol.
#[pyfunction]
fn address_of(view: &Bound<'_, PyAny>) -> PyResult<usize> {
    PyUntypedBuffer::get(view).map(|buffer| buffer.buf_ptr().expose_provenance())
}

/// The fields of each `clferry.Device`.
#[pyfunction]
fn devices(py: Python<'_>) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let all = convert::call(py, clferry::devices)?;
    let describe = |info: &clferry::DeviceInfo| {
        let fields = PyDict::new(py);
        macro_rules! set {
            ($($field:ident),*) => { $(fields.set_item(stringify!($field), &info.$field)?;)* };
        }
        set!(index, name, vendor, platform, driver, memory, max_allocation);
        set!(shares_host_memory, uuid, pci_address, has_opencl, cuda_ordinal);
        fields.set_item("kind", info.kind.to_string()).map(|()| fields)
    };
    all.iter().map(describe).collect()
}

/// Whether only one thread at a time may be inside the driver of the platform with this name.
#[pyfunction]
fn is_single_threaded(platform: &str) -> bool {
    let all = clferry::devices().unwrap_or_default();
    all.iter().any(|info| info.platform == platform.trim() && info.is_single_threaded())
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<dlpack::DLPackTensor>()?;
    module.add_class::<engine::Engine>()?;
    module.add_class::<exchange::Exchange>()?;
    #[cfg(target_os = "linux")]
    module.add_class::<comm::Comm>().and_then(|()| module.add_class::<comm::Request>())?;
    module.add_function(wrap_pyfunction!(address_of, module)?)?;
    module.add_function(wrap_pyfunction!(layout::cut, module)?)?;
    module.add_function(wrap_pyfunction!(devices, module)?)?;
    module.add_function(wrap_pyfunction!(is_single_threaded, module)?)?;
    module.add_function(wrap_pyfunction!(gil::prepare_for_exit, module)?)?;
    module.add_function(wrap_pyfunction!(gil::forget_threads, module)?)?;
    module.add_function(wrap_pyfunction!(exchange::grid_block, module)?)
}
