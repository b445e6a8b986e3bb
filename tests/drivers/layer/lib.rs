//! An OpenCL layer for tests, loaded through `OPENCL_LAYERS`. Over PoCL, it fails, delays or holds
//! back calls, poses as other drivers, and counts live objects. `rules.rs` says how it is told.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc, clippy::too_many_arguments)]
// Every unsafe block forwards the caller's arguments, or reads them as the OpenCL API defines.
#![allow(clippy::undocumented_unsafe_blocks, clippy::unwrap_used)]

/// Calls the driver beneath.
macro_rules! next {
    ($name:ident($($arg:expr),* $(,)?)) => {
        unsafe { ($crate::NEXT.get().unwrap().$name.unwrap())($($arg),*) }
    };
}

mod commands;
mod compiler;
mod host_memory;
mod objects;
mod peers;
mod persona;
mod pins;
mod rules;

use std::ffi::c_void;
use std::sync::OnceLock;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::cl_layer::{CL_LAYER_API_VERSION, CL_LAYER_API_VERSION_100};

type Raw = *mut c_void;

static NEXT: OnceLock<cl_icd_dispatch> = OnceLock::new();
static OURS: OnceLock<cl_icd_dispatch> = OnceLock::new();

/// Answers a `clGet…Info` call.
fn answer(value: &[u8], room: usize, to: Raw, size: *mut usize) -> i32 {
    if !to.is_null() {
        if room < value.len() {
            return opencl_sys::CL_INVALID_VALUE;
        }
        unsafe { to.cast::<u8>().copy_from(value.as_ptr(), value.len()) };
    }
    put(size, value.len());
    0
}

/// Writes an optional result.
fn put<T>(to: *mut T, value: T) {
    if !to.is_null() {
        unsafe { to.write(value) };
    }
}

/// The loader's first question.
#[unsafe(no_mangle)]
pub extern "C" fn clGetLayerInfo(what: u32, room: usize, to: Raw, size: *mut usize) -> i32 {
    match what {
        CL_LAYER_API_VERSION => answer(&CL_LAYER_API_VERSION_100.to_ne_bytes(), room, to, size),
        _ => opencl_sys::CL_INVALID_VALUE,
    }
}

/// Takes the table beneath and gives ours.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayer(
    entries: u32,
    target: *const usize,
    our_entries: *mut u32,
    ours: *mut *const cl_icd_dispatch,
) -> i32 {
    let entries = (entries as usize).min(size_of::<cl_icd_dispatch>() / size_of::<usize>());
    let mut table: cl_icd_dispatch = unsafe { std::mem::zeroed() };
    unsafe { (&raw mut table).cast::<usize>().copy_from(target, entries) };
    NEXT.get_or_init(|| table);
    commands::install(&mut table);
    objects::install(&mut table);
    peers::install(&mut table);
    persona::install(&mut table);
    // A process may have two loaders, and each calls this.
    if OURS.get().is_none() {
        rules::tell(&std::env::var("TEST_LAYER").unwrap_or_default());
        if rules::setting("peaks").is_some() {
            unsafe { libc::atexit(rules::print_peaks) };
        }
    }
    put(our_entries, entries as u32);
    put(ours, OURS.get_or_init(|| table));
    0
}

/// The loader in PyOpenCL's wheel rejects a layer that lacks this function or the next.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayerWithProperties(
    entries: u32,
    target: *const usize,
    our_entries: *mut u32,
    ours: *mut *const cl_icd_dispatch,
    _properties: Raw,
) -> i32 {
    unsafe { clInitLayer(entries, target, our_entries, ours) }
}

/// There is nothing to clean up.
#[unsafe(no_mangle)]
pub extern "C" fn clDeinitLayer() -> i32 {
    0
}
