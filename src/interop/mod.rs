//! An app's own contexts, queues and buffers.
#![allow(unsafe_code)]

mod adopt;
mod backlog;
#[cfg(feature = "cuda")]
mod cuda;
mod exported;
pub mod fence;
#[cfg(feature = "opencl3")]
mod opencl3;
mod queue;
mod raw;

#[cfg(feature = "cuda")]
pub use self::cuda::CudaBuffer;
pub use self::queue::Queue;
pub use self::raw::{Enqueued, RawEnd};
