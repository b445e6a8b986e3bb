//! Measures a pair of devices, so that plans rest on this machine's figures.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::base::error::{Error, Result};
use crate::base::units::{KIB, MIB};
use crate::core::Core;
use crate::core::alloc::MemoryKind;
use crate::driver::opencl::Context;
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::cost::{Curve, Tuning};
use crate::planner::route::{Route, explain};
use crate::probe::trial::Trial;

/// Long enough that the first read and the last write hardly count.
const LONGEST: usize = 128 * MIB;
/// The time for finding the best chunks, and again for timing the routes.
const STAGE_TIME: Duration = Duration::from_millis(250);

/// Stores the results in the core, and returns the chunking at which staged copies ran fastest.
pub fn run(core: &Core, contexts: [&Arc<Context>; 2]) -> Result<Chunking> {
    let trial_of = |len| {
        let [src, dst] =
            contexts.map(|context| core.alloc_zeroed(context, len, MemoryKind::Shareable));
        Ok::<_, Error>(Trial::between(core, src?, dst?))
    };
    // The longest copy is one of which about forty fit in a stage's time.
    let seconds = trial_of(4 * MIB)?.best_of(2, Route::Staged, 4 * MIB)?;
    let affordable = (4 * MIB) as f64 * STAGE_TIME.as_secs_f64() / 40.0 / seconds;
    let room = contexts[0].info().max_allocation.min(contexts[1].info().max_allocation);
    let len = (affordable as usize).clamp(MIB, LONGEST).min(room.try_into().unwrap_or(LONGEST));
    let trial = trial_of(1 << len.ilog2())?;

    let chunking = trial.best_chunking()?;
    let mut tuning = Tuning { staged_chunking: Some(chunking), curves: Vec::new() };
    tuning.curves = trial.curves(&tuning)?;
    // One pair of devices can be two contexts or one, and so have routes that were not timed now.
    let storages = [&*trial.src.storage, &*trial.dst.storage];
    let mut earlier = core.tunings.get(storages).curves.clone();
    earlier.retain(|old| tuning.curves.iter().all(|new| new.0 != old.0));
    tuning.curves.extend(earlier);
    core.tunings.set(storages, tuning);
    Ok(chunking)
}

impl Trial<'_> {
    /// The median time of each case, from as many interleaved rounds as there is time for.
    fn medians(&self, cases: &[(usize, RouteChoice)]) -> Result<Vec<f64>> {
        let began = Instant::now();
        let mut samples = vec![Vec::new(); cases.len()];
        for round in 0..9 {
            if round > 0 && began.elapsed() * (round + 1) > STAGE_TIME * round {
                break;
            }
            for (&(len, choice), samples) in cases.iter().zip(&mut samples) {
                // Short copies after a long one find the caches cold, and speed up for several runs.
                let warm_ups = (MIB / len).min(4);
                (0..warm_ups).try_for_each(|_| self.time(len, choice).map(drop))?;
                for _ in 0..warm_ups.max(1) {
                    samples.push(self.time(len, choice)?);
                }
            }
        }
        let median = |mut samples: Vec<f64>| {
            samples.sort_by(f64::total_cmp);
            samples[(samples.len() - 1) / 2]
        };
        Ok(samples.into_iter().map(median).collect())
    }

    fn best_chunking(&self) -> Result<Chunking> {
        let (len, slot) = (self.src.len, self.core.pool().max_slot_len());
        let staged = self.choice(Route::Staged, len, &Tuning::default())?;
        let chunkings = [(1, 4), (1, 6), (2, 3), (2, 4), (4, 3), (4, 4), (8, 3), (8, 4)]
            .map(|(mib, depth)| Chunking { chunk: (mib * MIB).min(slot), depth });
        let times =
            self.medians(&chunkings.map(|chunking| (len, RouteChoice { chunking, ..staged })))?;
        // Judge by the steady rate, without the one chunk's time in which nothing overlaps.
        let steady = |i: &usize| times[*i] / (len + chunkings[*i].chunk.min(len)) as f64;
        let best = (0..chunkings.len()).min_by(|a, b| steady(a).total_cmp(&steady(b)));
        Ok(best.map_or(Chunking::STAGED, |best| chunkings[best]))
    }

    fn curves(&self, tuning: &Tuning) -> Result<Vec<(Route, Curve)>> {
        let usable = explain(&self.ends, self.src.len, tuning, None).into_iter();
        let routes: Vec<_> = usable.filter(|c| c.estimate.is_some()).map(|c| c.route).collect();
        let mut sizes = vec![4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB];
        sizes.retain(|&size| size * 4 <= self.src.len);
        sizes.push(self.src.len);
        let mut cases = Vec::new();
        // The routes follow each other at each size, so that they meet the host in one state.
        for &size in &sizes {
            for &route in &routes {
                cases.push((size, self.choice(route, size, tuning)?));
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
