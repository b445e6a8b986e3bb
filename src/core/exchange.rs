//! Runs one list of moves again and again, each time after the earlier work in an app's queues.

use std::any::Any;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cl3::error_codes::CL_INVALID_OPERATION;
use smallvec::SmallVec;

use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::gate::Gate;
use crate::core::moves::{Moves, Operation};
use crate::core::plan::Plan;
use crate::core::reusable::ReusablePlan;
use crate::driver::cuda::Mark;
use crate::driver::opencl::{Event, Queue};
use crate::planner::route::Route;
use crate::schedule::Report;
use crate::schedule::transfer::Transfer;

pub struct Exchange {
    state: Mutex<State>,
    pub core: Arc<Core>,
}

struct State {
    moves: Arc<Moves>,
    /// Prepared by the first run after a move was added.
    plan: Option<ReusablePlan>,
    run: Run,
    messages: Option<Box<dyn Messages>>,
}

/// What an exchange sends to other processes and receives from them. If it has any, they take over its
/// runs, and make its local moves too.
pub trait Messages: Any + Send {
    /// Refuses if a run has not been waited for, or if this thread may not use them.
    fn check_idle(&self) -> Result<()>;
    /// The local moves are about to change.
    fn forget_plans(&mut self);
    /// `blocks` says that the caller is going to wait at once.
    fn start(&mut self, local: &Moves, blocks: bool) -> Result<()>;
    /// How the latest run ended, or `None` if `timeout` passes first.
    fn wait(&mut self, timeout: Duration) -> Option<Result<Report>>;
    fn cancel(&mut self);
}

/// The report of an exchange that has not run.
pub const NOTHING_MOVED: Report = Report {
    route: Route::Local,
    bytes: 0,
    link_bytes: 0,
    elapsed: Duration::ZERO,
    queued: Duration::ZERO,
};

pub fn still_running_error() -> Error {
    Error::bad_handle(
        CL_INVALID_OPERATION,
        "the exchange has been started, and has not been waited for",
    )
}

/// Where the latest run stands.
#[derive(Clone)]
enum Run {
    /// It was started, but a driver that takes one thread at a time must not be called behind the
    /// app's back. So the moves are made when the app waits.
    Deferred(Arc<Plan>, Vec<Mark>),
    Started(Transfer),
    /// The caller has been told how it ended.
    Ended(Result<Report>),
}

impl State {
    fn refuse_if_running(&self) -> Result<()> {
        process::refuse_if_forked()?;
        match (&self.run, &self.messages) {
            (Run::Ended(_), messages) => messages.as_ref().map_or(Ok(()), |own| own.check_idle()),
            _ => Err(still_running_error()),
        }
    }

    /// Begins a run with the current plan. If that fails, waiting gives the same error.
    fn begin(
        &mut self,
        core: &Core,
        begin: impl FnOnce(Arc<Plan>, Vec<Mark>, &[Arc<Queue>]) -> Result<Run>,
    ) -> Result<()> {
        self.refuse_if_running()?;
        let begun = self.plan(core).and_then(|plan| {
            let marks = plan.mark_streams()?;
            begin(plan, marks, &self.moves.app_queues)
        });
        self.run = begun.clone().unwrap_or_else(|error| Run::Ended(Err(error)));
        begun.map(drop)
    }

    fn plan(&mut self, core: &Core) -> Result<Arc<Plan>> {
        let plan =
            self.plan.take().map_or_else(|| ReusablePlan::new(core, self.moves.clone()), Ok)?;
        Ok(self.plan.insert(plan).current(core))
    }
}

fn markers(queues: &[Arc<Queue>]) -> Result<Vec<Event>> {
    queues.iter().map(|queue| queue.marker()).collect()
}

impl Exchange {
    pub fn new(core: &Arc<Core>) -> Self {
        Self::of(core, Moves::new(Operation::Exchange))
    }

    pub fn of(core: &Arc<Core>, moves: Moves) -> Self {
        let state = State {
            moves: moves.into(),
            plan: None,
            run: Run::Ended(Ok(NOTHING_MOVED)),
            messages: None,
        };
        Self { state: Mutex::new(state), core: core.clone() }
    }

    /// Lets `add` add messages. The first time, they are made by `make`, and kept only if `add` succeeds.
    pub fn with_messages(
        &self,
        make: impl FnOnce() -> Box<dyn Messages>,
        add: impl FnOnce(&mut dyn Messages) -> Result<()>,
    ) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.refuse_if_running()?;
        if let Some(messages) = &mut state.messages {
            return add(&mut **messages);
        }
        let mut first = make();
        add(&mut *first).map(|()| state.messages = Some(first))
    }

    /// Leaves a call to the messages, if there are any. The lock is held while they wait, since no other
    /// thread may use them anyway.
    fn by_messages<T>(&self, call: impl FnOnce(&mut dyn Messages, &Moves) -> T) -> Option<T> {
        let State { moves, messages, .. } = &mut *lock(&self.state);
        messages.as_mut().map(|messages| call(&mut **messages, moves))
    }

    /// Lets `add` add moves. If it fails, none of them is added.
    pub fn add(&self, add: impl FnOnce(&mut Moves) -> Result<()>) -> Result<()> {
        let state = &mut *lock(&self.state);
        state.refuse_if_running()?;
        state.plan = None;
        state.messages.iter_mut().for_each(|messages| messages.forget_plans());
        Arc::get_mut(&mut state.moves).expect("only the plan shares them").add_all_or_none(add)
    }

    pub fn start(&self) -> Result<()> {
        if let Some(started) = self.by_messages(|messages, local| messages.start(local, false)) {
            return started;
        }
        lock(&self.state).begin(&self.core, |plan, marks, queues| {
            if queues.iter().any(|queue| queue.info().quirks.single_threaded) {
                return Ok(Run::Deferred(plan, marks));
            }
            self.submit_after(markers(queues)?, plan, marks).map(Run::Started)
        })
    }

    fn submit_after(
        &self,
        events: Vec<Event>,
        plan: Arc<Plan>,
        marks: Vec<Mark>,
    ) -> Result<Transfer> {
        // Idle queues answer at once, and the moves then need no job to stand in for them.
        if events.iter().all(|event| matches!(event.is_complete(), Ok(true))) {
            return self.core.submit_marked(plan, marks);
        }
        let (gate, core) = (Gate::Closed(events, plan, marks), self.core.clone());
        self.core.scheduler.submit(gate.spec(Default::default()), |task| async move {
            gate.pass(&core, &task, || false).await
        })
    }

    /// A caller that is going to wait anyway can wait for the queues itself, which saves the markers.
    pub fn run(&self) -> Result<Report> {
        self.by_messages(|messages, local| messages.start(local, true)).unwrap_or_else(|| {
            lock(&self.state).begin(&self.core, |plan, marks, _| Ok(Run::Deferred(plan, marks)))
        })?;
        self.wait()
    }

    pub fn wait(&self) -> Result<Report> {
        process::refuse_if_forked()?;
        if let Some(outcome) =
            self.by_messages(|messages, _| messages.wait(Duration::MAX)).flatten()
        {
            return outcome;
        }
        // The lock is not held while waiting, so that another thread can cancel.
        let mut state = lock(&self.state);
        if let Run::Deferred(..) = state.run {
            let queues = SmallVec::<[_; 4]>::from(&state.moves.app_queues[..]);
            drop(state);
            let drained = queues.iter().try_for_each(|queue| queue.drain());
            state = lock(&self.state);
            if let Run::Deferred(plan, marks) = &state.run {
                state.run = drained
                    .and_then(|()| self.core.submit_awaited(plan.clone(), marks.clone()))
                    .map_or_else(|error| Run::Ended(Err(error)), Run::Started);
            }
        }
        let transfer = match &state.run {
            Run::Ended(outcome) => return outcome.clone(),
            Run::Started(transfer) => transfer.clone(),
            Run::Deferred(..) => unreachable!("it was submitted above"),
        };
        drop(state);
        let outcome = transfer.clone().wait_borrowed();
        let run = &mut lock(&self.state).run;
        if matches!(run, Run::Started(latest) if Arc::ptr_eq(&latest.job, &transfer.job)) {
            *run = Run::Ended(outcome.clone());
        }
        outcome
    }

    pub fn try_wait(&self) -> Option<Result<Report>> {
        if let Err(error) = process::refuse_if_forked() {
            return Some(Err(error));
        }
        if let Some(outcome) = self.by_messages(|messages, _| messages.wait(Duration::ZERO)) {
            return outcome;
        }
        let state = lock(&self.state);
        let is_over = match &state.run {
            Run::Deferred(..) => {
                let passed = |markers: Vec<Event>| {
                    markers.iter().all(|marker| marker.is_complete().unwrap_or(true))
                };
                markers(&state.moves.app_queues).map_or(true, passed)
            }
            Run::Started(transfer) => transfer.try_wait().is_some(),
            Run::Ended(_) => true,
        };
        drop(state);
        is_over.then(|| self.wait())
    }

    /// As `wait`, but `None` if `timeout` passes first.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        if let Err(error) = process::refuse_if_forked() {
            return Some(Err(error));
        }
        if let Some(outcome) = self.by_messages(|messages, _| messages.wait(timeout)) {
            return outcome;
        }
        let (run, began) = (lock(&self.state).run.clone(), Instant::now());
        if let Run::Started(transfer) = run {
            return transfer.wait_timeout(timeout).map(|_| self.wait());
        }
        loop {
            let outcome = self.try_wait();
            if outcome.is_some() || began.elapsed() >= timeout {
                return outcome;
            }
            std::thread::sleep((began.elapsed() / 16).min(timeout / 16));
        }
    }

    pub fn cancel(&self) {
        self.by_messages(|messages, _| messages.cancel());
        match &mut lock(&self.state).run {
            run @ Run::Deferred(..) => *run = Run::Ended(Err(Error::Cancelled)),
            Run::Started(transfer) => transfer.cancel(),
            Run::Ended(_) => {}
        }
    }

    /// How the latest run ended, if it has been waited for.
    pub fn outcome(&self) -> Result<Report> {
        let refused = lock(&self.state).refuse_if_running();
        refused.and_then(|()| self.wait())
    }
}

impl Drop for Exchange {
    /// Its moves may use the caller's own memory, so they must not outlast it.
    fn drop(&mut self) {
        if !process::is_forked() {
            lock(&self.state).messages = None;
        }
        let _ = self.wait();
    }
}
