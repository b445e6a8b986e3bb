//! Measures a pair of devices, so that plans rest on this machine's figures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::copy::{pair_key, settled};
use super::{Engine, Planned};
use crate::device::{Device, Placement};
use crate::error::Result;
use crate::plan::chunks::Pace;
use crate::plan::cost::{Curve, Tuning};
use crate::plan::method::{self, Method};
use crate::plan::route::{Ends, Route, explain};
use crate::storage::View;
use crate::sync::lock;
use crate::units::{KIB, MIB};

/// Long enough that the first read and the last write hardly count.
const LONGEST: usize = 128 * MIB;

/// The time for finding the pace, and the time for timing the routes.
const STAGE_TIME: Duration = Duration::from_millis(250);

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
        self.check_owns(&from.engine)?;
        self.check_owns(&to.engine)?;
        let len = self.affordable_length(from, to)?;
        let trial = Trial::new(self, from, to, len)?;
        let pace = trial.best_pace()?;
        let mut tuning = Tuning { staged_pace: Some(pace), curves: Vec::new() };
        tuning.curves = trial.curves(&tuning)?;

        let key = [from, to].map(|device| Some(device.info()));
        let key = pair_key(key);
        let mut tunings = lock(&self.0.tunings);
        // One pair of devices can be two contexts or one, and so have routes not timed now.
        let earlier = tunings.get(&key).map_or(&[][..], |earlier| &earlier.curves);
        let untimed = |old: &&(Route, Curve)| tuning.curves.iter().all(|new| new.0 != old.0);
        let kept: Vec<_> = earlier.iter().filter(untimed).cloned().collect();
        tuning.curves.extend(kept);
        tunings.insert(key, Arc::new(tuning));
        Ok(Calibration { chunk: pace.chunk, depth: pace.depth, elapsed: began.elapsed() })
    }

    /// The longest copy of which some fifty fit in a stage's time.
    fn affordable_length(&self, from: &Device, to: &Device) -> Result<usize> {
        let seconds = Trial::new(self, from, to, 4 * MIB)?.best_of(2, Route::Staged, 4 * MIB)?;
        let affordable = (4 * MIB) as f64 * STAGE_TIME.as_secs_f64() / 40.0 / seconds;
        let room = from.info().max_allocation.min(to.info().max_allocation);
        let len = (affordable as usize).clamp(MIB, LONGEST).min(room.try_into().unwrap_or(LONGEST));
        Ok(1 << len.ilog2())
    }
}

/// Two scratch buffers, between which copies are timed.
pub(crate) struct Trial<'a> {
    engine: &'a Engine,
    src: View,
    dst: View,
    ends: Ends,
}

impl<'a> Trial<'a> {
    fn new(engine: &'a Engine, from: &Device, to: &Device, len: usize) -> Result<Self> {
        let view = |device: &Device| device.zeroed(len, Placement::Default);
        Ok(Self::between(engine, view(from)?, view(to)?))
    }

    pub fn between(engine: &'a Engine, src: View, dst: View) -> Self {
        Self { engine, ends: settled(|| engine.ends(&src, &dst)), src, dst }
    }

    fn method(&self, route: Route, len: usize, tuning: &Tuning) -> Result<Method> {
        method::plan(&self.ends, len, tuning, Some(route), self.engine.pool().longest_slot())
    }

    /// The shortest of some copies by a route, at its built-in pace.
    pub fn best_of(&self, tries: usize, route: Route, len: usize) -> Result<f64> {
        let method = self.method(route, len, &Tuning::default())?;
        (0..tries).try_fold(f64::MAX, |best, _| self.time(len, method).map(|time| time.min(best)))
    }

    fn time(&self, len: usize, method: Method) -> Result<f64> {
        let began = Instant::now();
        let (src, dst) = (self.src.part(0, len), self.dst.part(0, len));
        self.engine
            .submit_copy(Planned { operation: "a trial copy", method, src, dst, proviso: None })?
            .wait()?;
        Ok(began.elapsed().as_secs_f64())
    }

    /// The median time of each case, from as many interleaved rounds as there is time for.
    fn medians(&self, cases: &[(usize, Method)]) -> Result<Vec<f64>> {
        let began = Instant::now();
        let mut samples = vec![Vec::new(); cases.len()];
        for round in 0..9 {
            if round > 0 && began.elapsed() * (round + 1) > STAGE_TIME * round {
                break;
            }
            for (&(len, method), samples) in cases.iter().zip(&mut samples) {
                // Short copies after a long one find the caches cold, and speed up for several runs.
                let warm_ups = (MIB / len).min(4);
                (0..warm_ups).try_for_each(|_| self.time(len, method).map(drop))?;
                for _ in 0..warm_ups.max(1) {
                    samples.push(self.time(len, method)?);
                }
            }
        }
        let median = |mut samples: Vec<f64>| {
            samples.sort_by(f64::total_cmp);
            samples[(samples.len() - 1) / 2]
        };
        Ok(samples.into_iter().map(median).collect())
    }

    fn best_pace(&self) -> Result<Pace> {
        let (len, slot) = (self.src.len, self.engine.pool().longest_slot());
        let staged = self.method(Route::Staged, len, &Tuning::default())?;
        let paces = [(1, 4), (1, 6), (2, 3), (2, 4), (4, 3), (4, 4), (8, 3), (8, 4)]
            .map(|(mib, depth)| Pace { chunk: (mib * MIB).min(slot), depth });
        let times = self.medians(&paces.map(|pace| (len, Method { pace, ..staged })))?;
        // Judge by the steady rate, without the one chunk's time in which nothing overlaps.
        let steady = |i: &usize| times[*i] / (len + paces[*i].chunk.min(len)) as f64;
        let best = (0..paces.len()).min_by(|a, b| steady(a).total_cmp(&steady(b)));
        Ok(best.map_or(Pace::STAGED, |best| paces[best]))
    }

    fn curves(&self, tuning: &Tuning) -> Result<Vec<(Route, Curve)>> {
        let usable = explain(&self.ends, self.src.len, tuning, None).into_iter();
        let mut routes: Vec<_> = usable.filter(|c| c.estimate.is_some()).map(|c| c.route).collect();
        // Trials force their route, which would pass over the limit on leaks.
        routes
            .retain(|&route| !self.ends.peer.is_some_and(|peer| peer.spent && peer.route == route));
        let mut sizes = vec![4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB];
        sizes.retain(|&size| size * 4 <= self.src.len);
        sizes.push(self.src.len);
        let mut cases = Vec::new();
        // The routes follow each other at each size, so that they meet the host in one state.
        for &size in &sizes {
            for &route in &routes {
                cases.push((size, self.method(route, size, tuning)?));
            }
        }
        let times = self.medians(&cases)?;
        let curve = |place: usize| {
            let own = times.iter().copied().skip(place).step_by(routes.len());
            Curve::through(&sizes.iter().copied().zip(own).collect::<Vec<_>>())
        };
        Ok(routes.iter().enumerate().map(|(place, &route)| (route, curve(place))).collect())
    }
}
