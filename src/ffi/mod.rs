//! The C API, which `include/clferry.h` declares and documents.
//!
//! The safety rules of every function are the header's. Each unsafe block rests on them.
#![allow(unsafe_code, non_camel_case_types, clippy::undocumented_unsafe_blocks)]

mod boundary;
mod collectives;
mod copy;
mod cuda;
mod engine;
mod exchange;
mod feed;
mod host;
#[cfg(target_os = "linux")]
mod mpi;
mod replica;
mod shapes;
mod version;

use std::ffi::c_void;

type cl_int = i32;
type cl_uint = u32;
type cl_bool = cl_uint;
type cl_ulong = u64;
type cl_context = *mut c_void;
type cl_command_queue = *mut c_void;
type cl_mem = *mut c_void;
type cl_event = *mut c_void;
