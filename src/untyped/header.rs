//! The types and constants of the C API.
//!
//! scripts/declarations.py writes this from the C headers.
#![allow(non_camel_case_types)]

use std::ffi::c_void;

pub type cl_int = i32;
pub type cl_uint = u32;
pub type cl_bool = u32;
pub type cl_long = i64;
pub type cl_ulong = u64;
pub type cl_context = *mut c_void;
pub type cl_command_queue = *mut c_void;
pub type cl_mem = *mut c_void;
pub type cl_event = *mut c_void;

pub const CLFERRY_VERSION_MAJOR: cl_uint = 0;
pub const CLFERRY_VERSION_MINOR: cl_uint = 2;
pub const CLFERRY_VERSION_PATCH: cl_uint = 0;
pub const CLFERRY_PINNED_BUDGET: cl_ulong = 1;
pub const CLFERRY_TIMEOUT_MS: cl_ulong = 2;
pub const CLFERRY_ROUTE: cl_ulong = 3;
pub const CLFERRY_COPY_THREADS: cl_ulong = 4;
pub const CLFERRY_PEER_ROUTES: cl_ulong = 5;
pub const CLFERRY_COMPRESS: cl_ulong = 6;
pub const CLFERRY_ROUTE_STAGED: cl_ulong = 1;
pub const CLFERRY_ROUTE_LOCAL: cl_ulong = 2;
pub const CLFERRY_ROUTE_MAPPED: cl_ulong = 3;
pub const CLFERRY_ROUTE_CUDA_PEER: cl_ulong = 4;
pub const CLFERRY_ROUTE_AMD_PEER: cl_ulong = 5;
pub const CLFERRY_COMPRESS_OFF: cl_ulong = 0;
pub const CLFERRY_COMPRESS_AUTO: cl_ulong = 1;
pub const CLFERRY_COMPRESS_ALWAYS: cl_ulong = 2;
pub const CLFERRY_SVM: usize = 1;
pub const CLFERRY_CUDA: usize = 2;
pub const CLFERRY_INT32: cl_uint = 1;
pub const CLFERRY_UINT32: cl_uint = 2;
pub const CLFERRY_INT64: cl_uint = 3;
pub const CLFERRY_UINT64: cl_uint = 4;
pub const CLFERRY_FLOAT: cl_uint = 5;
pub const CLFERRY_DOUBLE: cl_uint = 6;
pub const CLFERRY_FLOAT16: cl_uint = 7;
pub const CLFERRY_BFLOAT16: cl_uint = 8;
pub const CLFERRY_SUM: cl_uint = 11;
pub const CLFERRY_PRODUCT: cl_uint = 12;
pub const CLFERRY_MIN: cl_uint = 13;
pub const CLFERRY_MAX: cl_uint = 14;
pub const CLFERRY_MEAN: cl_uint = 15;
pub const CLFERRY_CANCELLED: cl_int = -9000;
pub const CLFERRY_ACCESS_READ: cl_uint = 1;
pub const CLFERRY_ACCESS_MODIFY: cl_uint = 2;
pub const CLFERRY_ACCESS_OVERWRITE: cl_uint = 3;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_place {
    pub queue: cl_command_queue,
    pub mem: cl_mem,
    pub host: *mut c_void,
    pub offset: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_rect {
    pub place: clferry_place,
    pub origin: [usize; 3],
    pub row_pitch: usize,
    pub slice_pitch: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_piece {
    pub src: clferry_place,
    pub dst: clferry_place,
    pub size: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_box {
    pub origin: [cl_long; 3],
    pub size: [usize; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_block {
    pub place: clferry_place,
    pub stored: clferry_box,
    pub owned: clferry_box,
    pub wanted: clferry_box,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_grid {
    pub size: [usize; 3],
    pub blocks: [usize; 3],
    pub halo: [usize; 3],
    pub periodic: [cl_bool; 3],
    pub corners: cl_bool,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_status {
    pub rank: i32,
    pub tag: i32,
}
