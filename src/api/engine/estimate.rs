//! What a copy would cost, without making it.

use std::time::Duration;

use super::Engine;
use crate::api::buffer::Buffer;
use crate::api::buffer::extent::Extent;
use crate::api::device::Device;
use crate::base::error::Result;
use crate::core::alloc::MemoryKind;
use crate::planner::route::{Candidate, Route, choose, explain};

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
            self.0
                .check_owns(&device.core)
                .and_then(|()| self.0.alloc(&device.context, 0, MemoryKind::Plain))
        });
        let (src, dst) = (src?, dst?);
        let storages = [&*src.storage, &*dst.storage];
        // These stand-ins are plain, but a peer copy would reach real buffers where they lie.
        let (ends, tuning) =
            (self.0.probed_ends(storages, [true; 2], bytes), self.0.tunings.get(storages));
        let route = choose(&ends, bytes, &tuning, self.0.forced)?;
        let time = Duration::try_from_secs_f64(tuning.seconds(route, &ends, bytes))
            .unwrap_or(Duration::MAX);
        Ok(Estimate { route, time })
    }

    /// How each route stands for a copy between two devices' buffers, and which it would take.
    ///
    /// It waits for the probe of a peer route that has not had one.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (x, y) = (a.alloc::<u8>(1 << 20)?, b.alloc::<u8>(1 << 20)?);
    /// for candidate in engine.explain(&x, &y)? {
    ///     println!("{}: {:?}, {}", candidate.route, candidate.estimate, candidate.reason);
    /// }
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn explain<T>(&self, src: &Buffer<T>, dst: &Buffer<T>) -> Result<Vec<Candidate>> {
        let one = Extent::linear_move(&self.0, &src.extent, &dst.extent)?;
        let storages = one.storages.each_ref().map(|storage| &**storage);
        let ends = self.0.probed_ends(
            storages,
            storages.map(|end| end.is_reachable_by_peers()),
            one.len(),
        );
        Ok(explain(&ends, one.len(), &self.0.tunings.get(storages), self.0.forced))
    }
}
