//! Thin wrappers over the drivers. Code here talks to them and decides nothing.

pub mod argument;
pub mod cache;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub mod cuda;
pub mod info;
pub mod list;
pub mod mark;
pub mod opencl;
pub mod quirks;
pub mod rect;
pub mod span;

use crate::base::error::Result;

/// Commands that a driver has taken and may still be running.
///
/// Dropping one blocks until they have ended, so that the memory they use cannot go first.
pub trait Pending: Send {
    /// `Some` once the driver is done with every command, and its writes are visible.
    fn poll(&mut self) -> Option<Result<()>>;

    /// The device that runs the commands.
    fn device(&self) -> &'static info::DeviceInfo;

    /// For the timeline: the id of their context, and what they mainly do.
    fn step(&self) -> (u64, Step);
}

impl<P: Pending + ?Sized> Pending for Box<P> {
    fn poll(&mut self) -> Option<Result<()>> {
        (**self).poll()
    }

    fn device(&self) -> &'static info::DeviceInfo {
        (**self).device()
    }

    fn step(&self) -> (u64, Step) {
        (**self).step()
    }
}

/// What some commands do, as seen from the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Step {
    Read,
    Write,
    Copy,
    Kernel,
    Map,
}
