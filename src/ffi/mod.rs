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
mod prototypes;
mod replica;
mod shapes;
mod version;

// `prototypes` needs these names.
use std::ffi::{c_char, c_void};

use self::boundary::{clferry_last_error, clferry_last_link_bytes, clferry_last_route};
use self::{collectives::*, copy::*, cuda::*, engine::*, exchange::*, feed::*, host::*};
use self::{replica::*, shapes::*, version::*};
use crate::untyped::header::*;
