//! The library's places and errors as the package has them: tuples of numbers, and exceptions.

use std::ptr::with_exposed_provenance_mut;

use clferry::untyped::header::*;
use clferry::untyped::{self, BlockMemory, Cell, describe_error};
use pyo3::prelude::*;

/// A queue or stream, a memory object or its kind, a pointer, and an offset.
#[derive(Clone, Copy, FromPyObject)]
pub struct Place(usize, usize, usize, usize);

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

    pub fn raw(self) -> clferry_place {
        let Self(queue, mem, host, offset) = self;
        let [queue, mem, host] = [queue, mem, host].map(with_exposed_provenance_mut);
        clferry_place { queue, mem, host, offset }
    }
}

/// A place, an origin, and the pitches of rows and of slices.
#[derive(Clone, Copy, FromPyObject)]
pub struct Rect(pub Place, pub [usize; 3], pub usize, pub usize);

impl Rect {
    pub fn raw(self) -> clferry_rect {
        let Self(place, origin, row_pitch, slice_pitch) = self;
        clferry_rect { place: place.raw(), origin, row_pitch, slice_pitch }
    }
}

/// The size, the blocks, the halo, the periodicity, and whether corners are filled.
#[derive(Clone, Copy, FromPyObject)]
pub struct Grid([usize; 3], [usize; 3], [usize; 3], [u32; 3], u32);

impl Grid {
    pub fn raw(self) -> clferry_grid {
        let Self(size, blocks, halo, periodic, corners) = self;
        clferry_grid { size, blocks, halo, periodic, corners }
    }
}

/// A block's place, its axes from the fastest to the slowest, and their strides.
#[derive(Clone, Copy, FromPyObject)]
pub struct Memory(Place, [usize; 4], [usize; 4]);

impl Memory {
    pub fn raw(self) -> BlockMemory {
        BlockMemory { place: self.0.raw(), order: self.1, strides: Some(self.2) }
    }
}

/// A block's memory, and the origin and the size of its stored, owned and wanted cells.
#[derive(Clone, Copy, FromPyObject)]
pub struct Block(Memory, [([i64; 3], [usize; 3]); 3]);

impl Block {
    pub fn raw(self) -> untyped::Block {
        (self.0.raw(), self.1.map(|(origin, size)| clferry_box { origin, size }))
    }
}

/// A cell, the period, whether corners are filled, and the dimensions of the blocks if there are any.
#[derive(Clone, Copy, FromPyObject)]
pub struct Field(Cell, [usize; 3], bool, Option<usize>);

impl Field {
    pub fn raw(self) -> untyped::Field {
        let Self((item_size, components), period, corners, numpy_dimensions) = self;
        untyped::Field { item_size, components, period, corners, numpy_dimensions }
    }
}

/// The package's exception for a code.
pub fn exception_for(py: Python<'_>, code: i32, message: String) -> PyErr {
    let made = py
        .import("clferry._errors")
        .and_then(|errors| errors.call_method1("from_code", (code, message)));
    made.map_or_else(|error| error, PyErr::from_value)
}

pub fn exception(py: Python<'_>, error: clferry::Error) -> PyErr {
    let is_cancel = matches!(error, clferry::Error::Cancelled);
    let (code, message) = describe_error(error);
    exception_for(py, if is_cancel { CLFERRY_CANCELLED } else { code }, message)
}

/// Makes a call that may take a while, and lets other Python threads run meanwhile.
pub fn call<T: Send>(
    py: Python<'_>,
    function: impl FnOnce() -> clferry::Result<T> + Send,
) -> PyResult<T> {
    crate::gil::released(py, || clferry::untyped::panics_as_errors(function))
        .map_err(|error| exception(py, error))
}
