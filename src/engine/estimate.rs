//! What a copy would cost, without making it.

use std::time::Duration;

use super::Engine;
use super::copy::settled;
use crate::device::{Device, Placement};
use crate::error::Result;
use crate::plan::route::{Route, choose};
use crate::storage::View;

/// What [`Engine::estimate`] expects of a copy.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Estimate {
    /// The route that it would take.
    pub route: Route,
    /// From submission to the end, with nothing else running.
    pub time: Duration,
}

impl Engine {
    /// What copying `bytes` between buffers from [`Device::alloc`] would take, so that an app can
    /// choose between moving data and computing it again.
    ///
    /// It is a rough figure until [`calibrate`](Self::calibrate) has run for the pair. It waits for
    /// the probe of a peer route that has not had one.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let estimate = engine.estimate(&a, &b, 1 << 30)?;
    /// println!("a GiB takes {:?} by {}", estimate.time, estimate.route);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn estimate(&self, from: &Device, to: &Device, bytes: usize) -> Result<Estimate> {
        let [src, dst] = [from, to].map(|device| {
            self.check_owns(&device.engine).and_then(|()| device.unfilled(0, Placement::Plain))
        });
        let (src, dst) = (src?, dst?);
        // The stand-ins are plain, but buffers worth a peer copy would be shared.
        let ends = settled(|| self.ends_for(&src.storage, &dst.storage, bytes, false));
        let tuning = self.tuning(&src.storage, &dst.storage);
        let route = choose(&ends, bytes, &tuning, self.0.forced)?;
        let time = Duration::try_from_secs_f64(tuning.seconds(route, &ends, bytes))
            .unwrap_or(Duration::MAX);
        Ok(Estimate { route, time })
    }

    /// The same for memory that exists, with no wait. A copy that would be refused costs infinity.
    pub(crate) fn seconds(&self, src: &View, dst: &View, bytes: usize) -> f64 {
        let (ends, tuning) = (self.ends(src, dst).0, self.tuning(&src.storage, &dst.storage));
        choose(&ends, bytes, &tuning, self.0.forced)
            .map_or(f64::INFINITY, |route| tuning.seconds(route, &ends, bytes))
    }
}
