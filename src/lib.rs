//! Moves data between compute devices of any vendor at the speed of the link.
//!
//! OpenCL has no copy between contexts. An [`Engine`] gives you one: it keeps a context per device
//! and one pool of pinned host memory, overlaps reads with writes, and picks the cheapest [`Route`].
//!
//! ```
//! let engine = clferry::Engine::new()?;
//! let (a, b) = (engine.open("0")?, engine.open("0")?); // or "gpu:0" and "gpu:1"
//! let x = a.upload(&[1.0f32, 2.0, 3.0])?;
//! let y = b.alloc::<f32>(x.len())?;
//! let report = engine.copy(&x, &y)?.wait()?;
//! println!("{} bytes by {} in {:?}", report.bytes, report.route, report.elapsed);
//! assert_eq!(y.to_vec()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), clferry::Error>(())
//! ```
//!
//! Raw OpenCL handles appear as `*mut c_void`, which is what `opencl3`, `ocl` and `cl-sys` use.

// The lower layers are the same for all features, so some of their items go unused without them.
#![cfg_attr(not(all(feature = "cuda", feature = "mpi")), allow(dead_code))]

#[cfg(all(any(feature = "cuda", feature = "mpi"), not(target_os = "linux")))]
compile_error!("the features `cuda` and `mpi` share memory by file descriptor, and need Linux");

#[cfg(all(windows, target_pointer_width = "32"))]
compile_error!(
    "32-bit Windows is not supported, because `cl3` uses the wrong calling convention there"
);

mod api;
mod base;
mod core;
mod driver;
mod ffi;
mod interop;
mod memory;
mod ops;
mod planner;
mod probe;
mod route;
mod schedule;
mod trace;
#[doc(hidden)]
pub mod untyped;
mod wire;

pub use crate::api::batch::{Batch, PreparedBatch};
pub use crate::api::block::Block;
pub use crate::api::buffer::{AnyBuffer, Buffer, Endpoint, HostBuffer};
pub use crate::api::device::{Device, Placement};
pub use crate::api::engine::{Calibration, Engine, EngineBuilder, Estimate, find};
pub use crate::api::exchange::Exchange;
pub use crate::api::image::{Image, ImageEnd};
pub use crate::api::kernel::{Kernel, KernelArg};
pub use crate::api::scope::Scope;
pub use crate::base::error::{BoxError, Error, Result};
pub use crate::driver::info::{DeviceInfo, DeviceKind};
pub use crate::driver::list::devices;
pub use crate::interop::{Enqueued, Queue, RawEnd};
pub use crate::ops::collective::{Group, Number};
pub use crate::ops::feed::Feed;
#[cfg(feature = "mpi")]
pub use crate::ops::mpi;
pub use crate::ops::replica::{Replica, ReplicaCounters};
pub use crate::planner::arithmetic::Reduction;
pub use crate::planner::blocks::Cells;
pub use crate::planner::compression::Compression;
pub use crate::planner::halo::{Decomposition, GridBlock};
pub use crate::planner::rect::Grid;
pub use crate::planner::route::{Candidate, Route};
pub use crate::schedule::transfer::Transfer;
pub use crate::schedule::{Counters, Report};
#[cfg(feature = "cuda")]
pub use crate::{driver::cuda::PointerKind, interop::CudaBuffer};

/// The features that this build has for moving data, with commas between them, such as `"cuda,mpi"`.
pub const FEATURES: &str = match base::FEATURES.to_str() {
    Ok(text) => text,
    Err(_) => unreachable!(),
};
