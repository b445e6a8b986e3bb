//! An app's own contexts, queues and buffers.
#![allow(unsafe_code)]

mod adopt;
mod backlog;
#[cfg(feature = "cuda")]
mod cuda;
mod fence;
mod given;
mod raw;

pub use self::adopt::{IdleContexts, Queue};
#[cfg(feature = "cuda")]
pub use self::cuda::CudaBuffer;
pub use self::raw::{Enqueued, RawEnd};
