//! Tries a peer route with fresh random bytes, in an engine and contexts of its own.

use std::time::Duration;

use super::kit::{self, Sample};
use super::link::Side;
use crate::device::{Device, Placement};
use crate::engine::{Engine, Trial};
use crate::error::{Error, Result};
use crate::plan::cost::Curve;
use crate::plan::route::Route;
use crate::storage::View;
use crate::units::KIB;

const SHORT: usize = 4 * KIB;
const LEN: usize = Sample::LEN;

pub struct Times {
    direct: Curve,
    through_windows: Curve,
    staged: Curve,
}

impl Times {
    /// By the peer route, and by `staged`.
    pub fn seconds(&self, windows: bool, bytes: usize) -> [f64; 2] {
        [if windows { &self.through_windows } else { &self.direct }, &self.staged]
            .map(|curve| curve.seconds(bytes))
    }
}

fn refusal(route: Route, reason: &'static str) -> Error {
    Error::RouteUnavailable { route: route.name(), reason }
}

pub fn run(route: Route, sides: [Side; 2], patience: Duration) -> Result<Times> {
    #[cfg(feature = "cuda")]
    if let (Route::CudaPeer, [from, to]) = (route, sides.map(|side| side.info))
        && from.index != to.index
        && !crate::backend::cuda::can_access(from, to)
    {
        let reason = "CUDA reports no peer access this way, as with most GeForce cards, or with an IOMMU or ACS on";
        return Err(refusal(route, reason));
    }
    let engine = &kit::private_engine(route, Some(patience))?;
    let [from, to] =
        sides.map(|side| side.opencl.then(|| engine.open_described(side.info)).transpose());
    let (from, to) = (from?, to?);

    let attempt = |placement| -> Result<[Curve; 2]> {
        let src = scratch(engine, sides[0], from.as_ref(), placement)?;
        let dst = scratch(engine, sides[1], to.as_ref(), placement)?;
        let trial = Trial::between(engine, src.clone(), dst.clone());
        // Twice, so that neither end can be showing what it cached before the hand-over.
        for _ in 0..2 {
            let sent = Sample::fresh();
            sent.put_in(engine, &src)?;
            Sample::fresh().put_in(engine, &dst)?;
            trial.best_of(1, route, LEN)?;
            if !sent.is_in(engine, &dst)? {
                return Err(refusal(route, kit::WRONG_BYTES));
            }
        }
        // In turns, since a busy host's speed changes by more than the routes differ.
        let mut best = [[f64::MAX; 2]; 2];
        for _ in 0..3 {
            for (size, (tries, len)) in [(5, SHORT), (1, LEN)].into_iter().enumerate() {
                for (best, route) in best.iter_mut().zip([route, Route::Staged]) {
                    best[size] = trial.best_of(tries, route, len)?.min(best[size]);
                }
            }
        }
        Ok(best.map(|[short, long]| Curve::through(&[(SHORT, short), (LEN, long)])))
    };
    let [direct, staged] = attempt(Placement::Default)?;
    let has_windows = route == Route::CudaPeer && sides.iter().any(|side| side.opencl);
    let through_windows =
        if has_windows { attempt(Placement::Plain)?[0].clone() } else { direct.clone() };
    Ok(Times { direct, through_windows, staged })
}

fn scratch(
    #[allow(unused)] engine: &Engine,
    side: Side,
    device: Option<&Device>,
    placement: Placement<'_>,
) -> Result<View> {
    match device {
        Some(device) => device.unfilled(LEN, placement),
        #[cfg(feature = "cuda")]
        None => kit::cuda_scratch(engine, side.info),
        #[cfg(not(feature = "cuda"))]
        None => unreachable!("{} is reached through OpenCL", side.info),
    }
}
