//! Tries a peer route with fresh random bytes, in a core and contexts of its own.

use std::time::Duration;

use crate::base::error::Result;
use crate::base::units::KIB;
use crate::core::Core;
use crate::core::alloc::MemoryKind;
use crate::core::link::{Side, Times};
use crate::core::sample::Sample;
use crate::driver::cuda;
use crate::memory::region::Region;
use crate::planner::cost::Curve;
use crate::planner::route::Route;
use crate::probe::support::{refusal, stop_if_exiting};
use crate::probe::trial::Trial;
use crate::probe::{kernels, support};

const SHORT: usize = 4 * KIB;
const LEN: usize = Sample::LEN;

pub fn run(route: Route, sides: [Side; 2], timeout: Duration) -> Result<Times> {
    let [from, to] = sides.map(|side| side.info);
    if route == Route::CudaPeer && from.index != to.index && !cuda::can_access(from, to) {
        let reason = "CUDA reports no peer access this way, as with most GeForce cards, or with an IOMMU or ACS on";
        return Err(refusal(route, reason));
    }
    let core = &support::private_core(route, Some(timeout))?;
    let open = |side: Side| {
        stop_if_exiting().and_then(|()| side.opencl.then(|| core.open(side.info)).transpose())
    };
    let contexts = [open(sides[0])?, open(sides[1])?];
    let attempt = |kind| {
        let [src, dst] = [0, 1].map(|end| {
            stop_if_exiting()?;
            contexts[end].as_ref().map_or_else(
                || core.alloc_cuda(sides[end].info, LEN),
                |context| core.alloc(context, LEN, kind),
            )
        });
        check_and_time(core, route, &src?, &dst?)
    };
    let [direct, staged] = attempt(MemoryKind::Shareable)?;
    let can_bounce = route == Route::CudaPeer && sides.iter().any(|side| side.opencl);
    let bounced = if can_bounce { attempt(MemoryKind::Plain)?[0].clone() } else { direct.clone() };
    Ok(Times { direct, bounced, staged })
}

/// Returns the times of the peer route and of staging, if the peer route delivers the right bytes.
fn check_and_time(core: &Core, route: Route, src: &Region, dst: &Region) -> Result<[Curve; 2]> {
    let trial = Trial::between(core, src.clone(), dst.clone());
    // It is checked twice, so that neither end can be showing what it cached before the copy.
    for _ in 0..2 {
        stop_if_exiting()?;
        let sent = Sample::fresh();
        sent.put_in(core, src)?;
        Sample::fresh().put_in(core, dst)?;
        trial.best_of(1, route, LEN)?;
        if !sent.is_in(core, dst)? {
            return Err(refusal(route, support::WRONG_BYTES));
        }
    }
    if route == Route::CudaPeer {
        kernels::check(&trial)?;
    }
    // The routes take turns, since a busy host's speed changes by more than they differ.
    let mut best = [[f64::MAX; 2]; 2];
    for _ in 0..3 {
        stop_if_exiting()?;
        for (size, (tries, len)) in [(5, SHORT), (1, LEN)].into_iter().enumerate() {
            for (best, route) in best.iter_mut().zip([route, Route::Staged]) {
                best[size] = trial.best_of(tries, route, len)?.min(best[size]);
            }
        }
    }
    Ok(best.map(|[short, long]| Curve::through(&[(SHORT, short), (LEN, long)])))
}
