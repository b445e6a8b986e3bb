//! Times several methods against each other: interleaved, warmed up, and verified.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::{Context, Result};
use clferry::Route;

use crate::pattern::Pattern;

/// One way of doing a case's work.
pub struct Method<'a> {
    pub name: &'static str,
    /// Puts the pattern in the source. It is not timed.
    pub prepare: Box<dyn Fn(Pattern) -> Result<()> + 'a>,
    /// Does the work to its end, and gives the route if it is clferry's.
    pub run: Box<dyn Fn() -> Result<Option<Route>> + 'a>,
    /// Whether the destination is right for that pattern. It is not timed.
    pub verify: Box<dyn Fn(Pattern) -> Result<bool> + 'a>,
}

#[derive(Clone)]
pub struct Timing {
    pub method: &'static str,
    pub route: Option<Route>,
    /// In seconds, from the shortest to the longest.
    pub samples: Vec<f64>,
    pub verified: bool,
}

impl Timing {
    /// `None` if the samples are differences whose spread reaches zero: they are then only noise.
    pub fn median(&self) -> Option<f64> {
        (self.quantile(0.1) > 0.0).then(|| self.quantile(0.5))
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let at = share * (self.samples.len() - 1) as f64;
        let (below, above) = (self.samples[at.floor() as usize], self.samples[at.ceil() as usize]);
        below + (above - below) * at.fract()
    }
}

/// A method's turn in a round is as many runs as fit in this many seconds, and at least one.
const TURN: f64 = 0.03;
const MOST_RUNS_IN_A_TURN: usize = 50;

/// Rounds end at the first of these that is reached: a number of them, and seconds. A host's speed
/// drifts, so short work gets many short turns.
const ENOUGH: [(usize, f64); 3] = [(3, 3.0), (7, 0.5), (31, 0.0)];

pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let began = Instant::now();
    work().map(|_| began.elapsed().as_secs_f64())
}

/// Of five runs.
pub fn median_seconds<T>(work: impl Fn() -> Result<T>) -> Result<f64> {
    let mut times = (0..5).map(|_| seconds(&work)).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(times[2])
}

/// Of nine runs, for what a device can do. Other work on the host only ever makes a run slower.
pub fn best_seconds<T>(work: impl Fn() -> Result<T>) -> Result<f64> {
    (0..9).try_fold(f64::INFINITY, |best, _| Ok(seconds(&work)?.min(best)))
}

/// Each turn starts from a source that the destination has never held, and ends with a comparison
/// of every byte.
pub fn measure(methods: &[Method<'_>]) -> Result<Vec<Timing>> {
    measure_in_turns(methods, MOST_RUNS_IN_A_TURN)
}

/// With one run to a turn, for methods that a driver could skip if the source had not changed.
pub fn measure_each_afresh(methods: &[Method<'_>]) -> Result<Vec<Timing>> {
    measure_in_turns(methods, 1)
}

fn measure_in_turns(methods: &[Method<'_>], most_runs: usize) -> Result<Vec<Timing>> {
    for method in methods {
        (method.prepare)(Pattern::fresh())?;
        (method.run)().context(method.name)?;
    }
    let mut records = vec![(HashMap::<_, Vec<_>>::new(), true); methods.len()];
    let began = Instant::now();
    for round in 0.. {
        if ENOUGH
            .iter()
            .any(|&(rounds, time)| round >= rounds && began.elapsed().as_secs_f64() >= time)
        {
            break;
        }
        for (method, (by_route, verified)) in methods.iter().zip(&mut records) {
            let pattern = Pattern::fresh();
            (method.prepare)(pattern)?;
            let mut spent = 0.0;
            for _ in 0..most_runs {
                let mut route = None;
                let sample =
                    seconds(|| (method.run)().map(|taken| route = taken)).context(method.name)?;
                by_route.entry(route).or_default().push(sample);
                spent += sample;
                if spent > TURN {
                    break;
                }
            }
            *verified &= (method.verify)(pattern)?;
        }
    }
    // The planner may change its mind half-way. A figure is for one route: the one taken most.
    let timings = methods.iter().zip(records).map(|(method, (by_route, verified))| {
        let (route, mut samples) =
            by_route.into_iter().max_by_key(|(_, samples)| samples.len()).unwrap_or_default();
        samples.sort_by(f64::total_cmp);
        Timing { method: method.name, route, samples, verified }
    });
    Ok(timings.collect())
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn differences_whose_spread_reaches_zero_have_no_median() {
        let table =
            [([1.0, 2.0, 3.0], Some(2.0)), ([-1.0, 2.0, 3.0], None), ([-3.0, -2.0, -1.0], None)];
        for (samples, median) in table {
            let timing =
                Timing { method: "", route: None, samples: samples.into(), verified: true };
            assert_eq!(timing.median(), median);
        }
    }

    #[test]
    fn a_method_that_changes_route_is_reported_for_the_one_taken_most() {
        let runs = Cell::new(0);
        let run = || {
            let first = runs.replace(runs.get() + 1) < 2;
            Ok(Some(if first { Route::CudaPeer } else { Route::Staged }))
        };
        let (prepare, verify) = (Box::new(|_| Ok(())), Box::new(|_| Ok(true)));
        let timings = measure(&[Method { name: "", prepare, run: Box::new(run), verify }]).unwrap();
        assert_eq!(
            (timings[0].route, timings[0].samples.len()),
            (Some(Route::Staged), runs.get() - 2)
        );
    }
}
