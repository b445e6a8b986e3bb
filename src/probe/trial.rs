//! Times copies between two scratch buffers, by a given route.

use std::time::Instant;

use crate::base::error::Result;
use crate::core::Core;
use crate::core::moves::Move;
use crate::core::plan::Plan;
use crate::core::routing::Probes;
use crate::memory::region::Region;
use crate::planner::choice;
use crate::planner::choice::RouteChoice;
use crate::planner::cost::Tuning;
use crate::planner::route::{Ends, Route};

pub struct Trial<'a> {
    pub(super) core: &'a Core,
    pub(super) src: Region,
    pub(super) dst: Region,
    pub(super) ends: Ends,
}

impl<'a> Trial<'a> {
    pub fn between(core: &'a Core, src: Region, dst: Region) -> Self {
        let storages = [&*src.storage, &*dst.storage];
        let ends =
            core.probed_ends(storages, storages.map(|end| end.is_reachable_by_peers()), src.len);
        Self { core, src, dst, ends }
    }

    pub(super) fn choice(&self, route: Route, len: usize, tuning: &Tuning) -> Result<RouteChoice> {
        choice::linear(&self.ends, len, len, tuning, Some(route), self.core.pool().max_slot_len())
    }

    /// The seconds that the quickest of some copies takes, in the route's built-in chunks.
    pub fn best_of(&self, tries: usize, route: Route, len: usize) -> Result<f64> {
        let choice = self.choice(route, len, &Tuning::default())?;
        (0..tries).try_fold(f64::MAX, |best, _| self.time(len, choice).map(|time| time.min(best)))
    }

    pub(super) fn time(&self, len: usize, choice: RouteChoice) -> Result<f64> {
        let (began, one) =
            (Instant::now(), Move::linear(&self.src.part(0, len), &self.dst.part(0, len)));
        self.core.run(Plan::of_one("a trial copy", one, choice, None, Probes::default()))?;
        Ok(began.elapsed().as_secs_f64())
    }
}
