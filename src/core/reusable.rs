//! A plan that is run many times, and is prepared again when a better one has become possible.

use std::sync::{Arc, Mutex};

use crate::base::error::Result;
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::moves::Moves;
use crate::core::plan::Plan;

pub struct ReusablePlan(Mutex<State>);

struct State {
    plan: Arc<Plan>,
    /// Kept only while the plan may become outdated.
    moves: Option<Arc<Moves>>,
}

impl Plan {
    fn may_become_outdated(&self) -> bool {
        self.probes.may_improve() || self.graph().is_some()
    }

    /// Whether the probe of a peer route has ended, or a driver has refused a rectangle.
    fn is_outdated(&self) -> bool {
        self.probes.may_improve() && self.probes.have_ended()
            || self.graph().is_some_and(|graph| graph.is_outdated())
    }
}

impl State {
    fn new(plan: Plan, moves: Arc<Moves>) -> Self {
        Self { moves: plan.may_become_outdated().then_some(moves), plan: Arc::new(plan) }
    }

    /// The old plan still works if a better one cannot be prepared.
    fn prepare_again(&mut self, core: &Core, moves: Arc<Moves>) {
        if let Ok(better) = core.prepare_in_place_of(&moves, Some(&self.plan)) {
            *self = Self::new(better, moves);
        }
    }
}

impl ReusablePlan {
    pub fn new(core: &Core, moves: Arc<Moves>) -> Result<Self> {
        Ok(Self(Mutex::new(State::new(core.prepare(&moves)?, moves))))
    }

    /// The plan for the next run.
    pub fn current(&self, core: &Core) -> Arc<Plan> {
        let state = &mut *lock(&self.0);
        if let Some(moves) = state.moves.take_if(|_| state.plan.is_outdated()) {
            state.prepare_again(core, moves);
        }
        state.plan.clone()
    }

    /// Plans for other moves that have the same effect.
    pub fn replace_moves(&self, core: &Core, moves: Arc<Moves>) {
        lock(&self.0).prepare_again(core, moves);
    }

    /// As for [`Plan::keeps_memory`].
    pub fn keeps_memory(&self) -> bool {
        lock(&self.0).plan.keeps_memory()
    }
}
