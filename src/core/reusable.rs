//! A plan that is run many times, and takes a peer route as soon as its probe allows that.

use std::sync::{Arc, Mutex};

use crate::base::error::Result;
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::moves::Moves;
use crate::core::plan::Plan;

pub struct ReusablePlan(Mutex<State>);

struct State {
    plan: Arc<Plan>,
    /// Kept only while the plan stages moves whose peer route is still being probed.
    moves: Option<Arc<Moves>>,
}

impl ReusablePlan {
    pub fn new(core: &Core, moves: Arc<Moves>) -> Result<Self> {
        let plan = Arc::new(core.prepare(&moves)?);
        Ok(Self(Mutex::new(State { moves: plan.probes.may_improve().then_some(moves), plan })))
    }

    /// The plan for the next run.
    pub fn current(&self, core: &Core) -> Arc<Plan> {
        let state = &mut *lock(&self.0);
        // The plan that stages still works if a better one cannot be prepared.
        if let Some(moves) = state.moves.take_if(|_| state.plan.probes.have_ended())
            && let Ok(better) = core.prepare(&moves)
        {
            state.plan = Arc::new(better);
        }
        state.plan.clone()
    }
}
