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

#[cfg(all(any(feature = "cuda", feature = "mpi"), not(target_os = "linux")))]
compile_error!("the features `cuda` and `mpi` share memory by file descriptor, and need Linux");

mod backend;
mod batch;
mod buffer;
mod collective;
mod device;
mod engine;
mod error;
mod exit;
mod feed;
mod ffi;
mod interop;
#[cfg(feature = "mpi")]
pub mod mpi;
mod peer;
mod plan;
mod pool;
mod replica;
mod route;
mod schedule;
mod scope;
mod storage;
mod sync;
mod trace;
mod transfer;
mod units;

pub use crate::backend::info::{DeviceInfo, DeviceKind};
pub use crate::backend::list::devices;
pub use crate::batch::{Batch, PreparedBatch};
pub use crate::buffer::{AnyBuffer, Buffer, Endpoint, HostBuffer};
pub use crate::collective::{Group, Number, Reduction};
pub use crate::device::{Device, Placement};
pub use crate::engine::{Calibration, Engine, EngineBuilder, Estimate, find};
pub use crate::error::{BoxError, Error, Result};
pub use crate::feed::Feed;
pub use crate::interop::{Enqueued, Queue, RawEnd};
pub use crate::plan::rect::Grid;
pub use crate::plan::route::{Candidate, Route};
pub use crate::replica::{Replica, ReplicaCounters};
pub use crate::schedule::{Counters, Report};
pub use crate::scope::Scope;
pub use crate::transfer::Transfer;
#[cfg(feature = "cuda")]
pub use crate::{backend::cuda::PointerKind, interop::CudaBuffer};
