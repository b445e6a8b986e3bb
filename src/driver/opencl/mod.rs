//! OpenCL, loaded at run time, with handles that release themselves.
#![allow(unsafe_code)]

#[macro_use]
mod call;
mod commands;
mod context;
mod discover;
mod event;
mod extensions;
mod image;
mod kernel;
mod memory;
#[cfg(feature = "cuda")]
mod ownership;
mod pin;
mod queue;

pub use call::exclusively;
pub use commands::{Commands, Mapped};
pub use context::{Context, PinScope, QueueRole};
pub use discover::{enumerate, kind_of};
pub use event::{Event, UserEvent};
pub use image::ImageLayout;
pub use kernel::{Arg, BoundKernel, Kernel};
pub use memory::Mem;
#[cfg(feature = "cuda")]
pub use ownership::Ownership;
pub use pin::{Fetch, Pin, SharedPin};
pub use queue::Queue;

/// A raw OpenCL handle: `cl_context`, `cl_mem` and so on.
pub type Raw = *mut std::ffi::c_void;
