//! Measures a pair of devices on request.

use std::time::{Duration, Instant};

use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::base::error::Result;
use crate::planner::chunks::Chunking;
use crate::probe::calibrate;

/// What [`Engine::calibrate`] found.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Calibration {
    /// The chunk size, in bytes, at which long staged copies ran fastest.
    pub chunk: usize,
    /// How many such chunks were in flight.
    pub depth: usize,
    /// How long measuring took.
    pub elapsed: Duration,
}

impl Engine {
    /// Measures copies from one device to another, in under a second, and plans with the results
    /// from then on: for these devices in this direction, in any of this engine's contexts.
    ///
    /// The engine works without it, on built-in costs. It needs up to 128 MiB on each device while
    /// it runs, and other work at the same time skews it. Nothing is stored. A peer route that has not
    /// had its probe gets that first, which takes longer.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let found = engine.calibrate(&a, &b)?;
    /// println!("best at {} chunks of {} bytes", found.depth, found.chunk);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn calibrate(&self, from: &Device, to: &Device) -> Result<Calibration> {
        let began = Instant::now();
        self.0.check_owns(&from.core).and(self.0.check_owns(&to.core))?;
        let Chunking { chunk, depth } = calibrate::run(&self.0, [&from.context, &to.context])?;
        Ok(Calibration { chunk, depth, elapsed: began.elapsed() })
    }
}
