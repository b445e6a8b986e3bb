//! The engine: its shared state, and the devices that it opens.

mod builder;
mod calibrate;
mod copy;
mod estimate;

use std::fmt;
use std::sync::Arc;

pub use self::builder::EngineBuilder;
#[cfg(target_os = "linux")]
pub(crate) use self::builder::from_environment;
pub use self::calibrate::Calibration;
pub use self::estimate::Estimate;
use crate::api::device::Device;
#[cfg(doc)]
use crate::base::error::Error;
use crate::base::error::Result;
use crate::core::Core;
use crate::driver::info::DeviceInfo;
use crate::driver::list::devices;
use crate::planner::select::select;
use crate::schedule::Counters;

/// Moves data between the devices that it has opened.
///
/// Work that touches the same bytes, where either piece writes them, runs in the order submitted.
/// All other work overlaps. Clones are the same engine, and any thread may use one. Work that is
/// in flight when the last clone, device and buffer drop still runs to its end.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Core>);

impl Engine {
    /// An engine with the default settings; see [`EngineBuilder::build`].
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Settings to change before building an engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// Makes a context on the device that `selector` names; see [`find`].
    ///
    /// Opening a device again gives a second context, which counts as another device.
    pub fn open(&self, selector: &str) -> Result<Device> {
        Device::open(&self.0, find(selector)?)
    }

    /// What the engine has done so far, and what it holds now.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// engine.open("0")?.upload(&[0u8; 64])?;
    /// assert_eq!(engine.counters().bytes_moved, 64);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn counters(&self) -> Counters {
        self.0.scheduler.counters()
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("id", &self.0.id).finish_non_exhaustive()
    }
}

/// The one device that `selector` names, in any letter case.
///
/// | Selector | Device |
/// |---|---|
/// | `2` | that index in [`devices`] |
/// | `gpu:0`, `cpu:0`, `other:0` | the first of that kind |
/// | `nvidia:1`, `amd:0`, `intel:0` | counted among that maker's, GPUs first |
/// | `gpu`, `nvidia` and so on | the only one of that kind or maker |
/// | `3090` | the only one with this in its name |
/// | `pocl`, `rusticl:1` | by the platform's name, if no device has this in its own |
/// | a UUID, or its first eight digits | the one with that UUID |
/// | `0000:3b:00.0`, `3b:00.0` | the one at that PCI address |
///
/// ```
/// let first = clferry::find("0")?;
/// println!("{} has {} bytes", first.name, first.memory);
/// assert!(clferry::find("no such card").is_err());
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// # Errors
/// [`Error::UnknownDevice`] or [`Error::AmbiguousDevice`], which list the candidates.
pub fn find(selector: &str) -> Result<&'static DeviceInfo> {
    select(devices()?, selector)
}
