//! Typed handles to memory, and what they have in common.

mod device;
pub mod extent;
mod host;
mod pinning;

pub use self::device::Buffer;
pub use self::host::HostBuffer;
use crate::api::buffer::extent::Extent;

/// Keeps the traits below from being implemented or called outside the crate.
pub(crate) trait Sealed {
    fn extent(&self) -> &Extent;
}

/// Ties a buffer to its own element type. Without it, another crate could declare a buffer to be
/// an `Endpoint` of a type of its own, whose size would then be used to compute offsets.
pub(crate) trait Holds<T> {}

/// An end of a copy of `T`s: a [`Buffer`], a [`HostBuffer`] or, with the feature `cuda`, a
/// `CudaBuffer`.
///
/// No other crate can implement it, for any element type:
///
/// ```compile_fail,E0277
/// struct Wide([u8; 4096]);
/// impl clferry::Endpoint<Wide> for clferry::Buffer<u8> {}
/// ```
///
/// ```compile_fail,E0277
/// struct Wide([u8; 4096]);
/// impl clferry::Endpoint<Wide> for clferry::HostBuffer<u8> {}
/// ```
///
/// Generic code can still take one:
///
/// ```
/// use clferry::{Endpoint, Engine, Result};
/// fn copy_now<T, E: Endpoint<T>>(engine: &Engine, src: &E, dst: &E) -> Result<usize> {
///     Ok(engine.copy(src, dst)?.wait()?.bytes)
/// }
/// # let engine = Engine::new()?;
/// # let device = engine.open("0")?;
/// assert_eq!(copy_now(&engine, &device.upload(&[1u32])?, &device.alloc(1)?)?, 4);
/// # Ok::<(), clferry::Error>(())
/// ```
#[expect(private_bounds, reason = "it is sealed")]
pub trait Endpoint<T>: Sealed + Holds<T> {}

/// A [`Buffer`] of any element type, as a kernel declares it.
#[expect(private_bounds, reason = "it is sealed")]
pub trait AnyBuffer: Sealed {}
