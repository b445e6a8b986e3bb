//! The declarations of `clferry.h`. Handles and addresses are plain numbers here, as in Python.

use std::ffi::{CStr, c_char};

use pyo3::prelude::*;

pub type Handle = usize;
pub const NO_DEVICE: i32 = -1;
const CLFERRY_CUDA: usize = 2;

#[derive(Clone, Copy, FromPyObject)]
#[repr(C)]
pub struct Place(pub Handle, pub Handle, pub usize, pub usize);

impl Place {
    /// The place that is `distance` bytes further on, or back.
    pub fn moved(self, distance: isize) -> Self {
        match self {
            // These pointers may lie anywhere in their memory, so there may be bytes before them.
            Self(queue, kind @ (0 | CLFERRY_CUDA), start, offset) if distance < 0 => {
                Self(queue, kind, start.wrapping_add_signed(distance), offset)
            }
            Self(queue, mem, start, offset) => {
                Self(queue, mem, start, offset.wrapping_add_signed(distance))
            }
        }
    }
}

/// A place, an origin, and the pitches of rows and of slices.
#[derive(Clone, Copy, FromPyObject)]
#[repr(C)]
pub struct Rect(pub Place, pub [usize; 3], pub usize, pub usize);

#[repr(C)]
pub struct Piece(pub Place, pub Place, pub usize);

/// The size, the blocks, the halo, the periodicity, and whether corners are filled.
#[derive(FromPyObject)]
#[repr(C)]
pub struct Grid(pub [usize; 3], pub [usize; 3], pub [usize; 3], pub [u32; 3], pub u32);

type Places = *const Place;

unsafe extern "C" {
    safe fn clferry_last_error() -> *const c_char;
    pub safe fn clferry_last_link_bytes() -> usize;
    pub fn clferry_create_with(engine: &mut Handle, options: *const u64) -> i32;
    pub fn clferry_destroy(engine: Handle);
    pub fn clferry_alloc_host(engine: Handle, queue: Handle, size: usize, host: &mut usize) -> i32;
    pub fn clferry_free_host(engine: Handle, host: usize) -> i32;

    pub fn clferry_broadcast(
        engine: Handle,
        src: Places,
        dsts: Places,
        count: usize,
        size: usize,
    ) -> i32;
    pub fn clferry_scatter(
        engine: Handle,
        src: Places,
        dsts: Places,
        count: usize,
        sizes: *const usize,
    ) -> i32;
    pub fn clferry_gather(
        engine: Handle,
        srcs: Places,
        dst: Places,
        count: usize,
        sizes: *const usize,
    ) -> i32;
    pub fn clferry_all_gather(
        engine: Handle,
        srcs: Places,
        dsts: Places,
        count: usize,
        sizes: *const usize,
    ) -> i32;
    pub fn clferry_all_to_all(
        engine: Handle,
        srcs: Places,
        dsts: Places,
        count: usize,
        size: usize,
    ) -> i32;
    pub fn clferry_reduce(
        engine: Handle,
        srcs: Places,
        dst: Places,
        count: usize,
        length: usize,
        kind: u32,
        operation: u32,
    ) -> i32;
    pub fn clferry_all_reduce(
        engine: Handle,
        srcs: Places,
        dsts: Places,
        count: usize,
        length: usize,
        kind: u32,
        operation: u32,
    ) -> i32;
    pub fn clferry_reduce_scatter(
        engine: Handle,
        srcs: Places,
        dsts: Places,
        count: usize,
        lengths: *const usize,
        kind: u32,
        operation: u32,
    ) -> i32;

    pub fn clferry_exchange_create(engine: Handle, exchange: &mut Handle) -> i32;
    pub fn clferry_exchange_add(exchange: Handle, pieces: *const Piece, count: usize) -> i32;
    pub fn clferry_exchange_add_rect(
        exchange: Handle,
        src: &Rect,
        dst: &Rect,
        region: &[usize; 3],
    ) -> i32;
    pub fn clferry_exchange_add_image(
        exchange: Handle,
        src: &Rect,
        dst: &Rect,
        region: &[usize; 3],
    ) -> i32;
    pub fn clferry_exchange_add_halos(
        exchange: Handle,
        grid: &Grid,
        cell_size: usize,
        blocks: Places,
    ) -> i32;
    pub fn clferry_grid_block(
        grid: &Grid,
        block: usize,
        origin: &mut [usize; 3],
        size: &mut [usize; 3],
    ) -> i32;
    pub fn clferry_exchange_start(exchange: Handle) -> i32;
    pub fn clferry_exchange_wait_for(exchange: Handle, milliseconds: u32, ended: &mut u32) -> i32;
    pub fn clferry_exchange_cancel(exchange: Handle) -> i32;
    pub fn clferry_exchange_report(
        exchange: Handle,
        route: &mut *const c_char,
        bytes: &mut usize,
        seconds: &mut f64,
    ) -> i32;
    pub fn clferry_exchange_destroy(exchange: Handle);
}

/// The package's exception for a code.
pub fn exception(py: Python<'_>, code: i32, message: String) -> PyErr {
    let made = py
        .import("clferry._errors")
        .and_then(|errors| errors.call_method1("from_code", (code, message)));
    made.map_or_else(|error| error, PyErr::from_value)
}

/// Turns the code of this thread's last call into an exception.
pub fn check(py: Python<'_>, code: i32) -> PyResult<()> {
    match code {
        0 => Ok(()),
        _ => Err(exception(
            py,
            code,
            unsafe { CStr::from_ptr(clferry_last_error()) }.to_string_lossy().into(),
        )),
    }
}

/// Makes a call that may take a while, and lets other Python threads run meanwhile.
pub fn call(py: Python<'_>, function: impl FnOnce() -> i32 + Send) -> PyResult<()> {
    check(py, crate::gil::released(py, function))
}
