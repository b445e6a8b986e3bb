//! Reads a sample from another process's device slots, in a core and a context of its own.

use crate::base::error::{Error, Result};
use crate::core::device_slots::SlotTrial;
use crate::planner::route::Route;
use crate::probe::support;
use crate::probe::trial::Trial;

pub fn run(trial: &SlotTrial) -> Result<()> {
    let &SlotTrial { gpu, sample, is_same_gpu, timeout, .. } = trial;
    let core = &support::private_core(Route::Local, timeout)?;
    let remote = trial.map_sample(core)?;
    let (len, local) = (remote.len, core.alloc_cuda(gpu, remote.len)?);
    let direct = Trial::between(core, remote, local.clone()).best_of(3, Route::Local, len)?;
    if !sample.is_in(core, &local)? {
        return Err(Error::Invalid(support::WRONG_BYTES.into()));
    }
    // On a single GPU the time is mostly spent waiting for the other process's time slice, so
    // comparing speeds would mean nothing.
    if is_same_gpu {
        return Ok(());
    }
    let staging = Trial::between(core, local, core.alloc_cuda(gpu, len)?);
    if direct > staging.best_of(3, Route::Staged, len)? {
        return Err(Error::Invalid("its probe measured slower than staging".into()));
    }
    Ok(())
}
