//! Runs one list of moves again and again. An exchange is a plan and its latest transfer.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use cl3::error_codes::CL_INVALID_OPERATION;

use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::channel::{Channel, check_thread};
use crate::core::moves::{Moves, Operation};
use crate::core::plan::Plan;
use crate::core::reusable::ReusablePlan;
use crate::planner::route::Route;
use crate::schedule::transfer::Transfer;
use crate::schedule::{Caller, Report};
use crate::wire::polling::{Poller, poll_all};

pub struct Exchange {
    state: Mutex<State>,
    pub core: Arc<Core>,
}

struct State {
    moves: Arc<Moves>,
    /// Prepared by the first run after a move was added.
    plan: Option<ReusablePlan>,
    run: Run,
}

/// Where the latest run stands.
#[derive(Clone)]
enum Run {
    /// A blocking run is waiting for the app's queues, and has no job yet.
    Draining {
        is_cancelled: bool,
    },
    Started(Transfer),
    /// The caller has been told how it ended.
    Ended(Result<Report>),
}

/// The report of an exchange that has not run.
const NOTHING_MOVED: Report = Report {
    route: Route::Local,
    bytes: 0,
    link_bytes: 0,
    elapsed: Duration::ZERO,
    queued: Duration::ZERO,
};

impl State {
    fn check_thread(&self) -> Result<()> {
        process::refuse_if_forked()?;
        self.moves.channels().try_for_each(|channel| check_thread(&channel.endpoint))
    }

    fn check_idle(&self) -> Result<()> {
        self.check_thread()?;
        if matches!(self.run, Run::Ended(_)) {
            return Ok(());
        }
        let problem = "the exchange has been started, and has not been waited for";
        Err(Error::bad_handle(CL_INVALID_OPERATION, problem))
    }

    /// The plan for the next run. Even a start that fails here has paired the exchange with its
    /// neighbours', which would otherwise wait, and take this rank's next exchange for this one.
    fn plan(&mut self, core: &Core) -> Result<Arc<Plan>> {
        let opened = self.moves.channels().map(Channel::open).fold(Ok(()), Result::and);
        let plan = opened
            .and_then(|()| {
                self.moves
                    .channels()
                    .try_for_each(|channel| channel.endpoint.mailbox.check_running())
            })
            .and_then(|()| match self.plan.take() {
                Some(plan) => Ok(plan),
                None => ReusablePlan::new(core, self.moves.clone()),
            });
        let plan = plan.inspect_err(|error| self.end_channels(error))?;
        Ok(self.plan.insert(plan).current(core))
    }

    /// Records how a start has turned out. If it has failed, waiting gives the same error.
    fn note_start(&mut self, started: Result<Transfer>) -> Result<()> {
        self.run = started.clone().map_or_else(|error| Run::Ended(Err(error)), Run::Started);
        started.map(drop)
    }

    fn end_channels(&self, error: &Error) {
        if self.moves.channels().any(Channel::is_open) {
            self.moves.channels().for_each(|channel| channel.end(error));
            poll_all(Poller::App);
        }
    }
}

impl Exchange {
    pub fn new(core: &Arc<Core>) -> Self {
        let moves = Arc::new(Moves::new(Operation::Exchange));
        let state = State { moves, plan: None, run: Run::Ended(Ok(NOTHING_MOVED)) };
        Self { state: Mutex::new(state), core: core.clone() }
    }

    fn lock_idle(&self) -> Result<MutexGuard<'_, State>> {
        let state = lock(&self.state);
        state.check_idle().map(|()| state)
    }

    /// Lets `add` add moves. If it fails, none of them is added.
    pub fn add(&self, add: impl FnOnce(&mut Moves) -> Result<()>) -> Result<()> {
        let state = &mut *self.lock_idle()?;
        state.plan = None;
        Arc::get_mut(&mut state.moves).expect("only the plan shares them").add_all_or_none(add)
    }

    pub fn start(&self) -> Result<()> {
        let mut state = self.lock_idle()?;
        let started = state.plan(&self.core).and_then(|plan| {
            let launch = plan.launch(Caller::Returns)?;
            self.core.submit(plan, launch)
        });
        state.note_start(started)
    }

    /// A caller that is going to wait anyway can wait for the queues itself, which saves the markers.
    pub fn run(&self) -> Result<Report> {
        let mut state = self.lock_idle()?;
        let plan = state.plan(&self.core);
        state.run = Run::Draining { is_cancelled: false };
        // The lock is not held while waiting, so that another thread can cancel.
        drop(state);
        let drained = plan.and_then(|plan| Ok((plan.launch(Caller::Waits)?, plan)));
        let mut state = lock(&self.state);
        let started = match state.run {
            Run::Draining { is_cancelled: true } => Err(Error::Cancelled),
            _ => drained.and_then(|(launch, plan)| self.core.submit(plan, launch)),
        };
        state.note_start(started)?;
        drop(state);
        self.wait()
    }

    pub fn wait(&self) -> Result<Report> {
        loop {
            if let Some(outcome) = self.finish(|transfer| Some(transfer.clone().wait_borrowed())) {
                return outcome;
            }
            thread::sleep(Duration::from_micros(100));
        }
    }

    pub fn try_wait(&self) -> Option<Result<Report>> {
        self.finish(Transfer::try_wait)
    }

    /// As `wait`, but `None` if `timeout` passes first.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        self.finish(|transfer| transfer.wait_timeout(timeout))
    }

    /// How the latest run has ended, if `wait` finds that it has. It is `None` too while another thread's
    /// blocking run waits for the app's queues.
    fn finish(
        &self,
        wait: impl FnOnce(&Transfer) -> Option<Result<Report>>,
    ) -> Option<Result<Report>> {
        let state = lock(&self.state);
        let transfer = match (state.check_thread(), &state.run) {
            (Err(error), _) => return Some(Err(error)),
            (_, Run::Ended(outcome)) => return Some(outcome.clone()),
            (_, Run::Draining { .. }) => return None,
            (_, Run::Started(transfer)) => transfer.clone(),
        };
        drop(state);
        let outcome = wait(&transfer)?;
        let run = &mut lock(&self.state).run;
        if matches!(run, Run::Started(latest) if Arc::ptr_eq(&latest.job, &transfer.job)) {
            *run = Run::Ended(outcome.clone());
        }
        Some(outcome)
    }

    pub fn cancel(&self) {
        if process::is_forked() {
            return;
        }
        let state = &mut *lock(&self.state);
        match &mut state.run {
            Run::Draining { is_cancelled } => *is_cancelled = true,
            Run::Started(transfer) => transfer.cancel(),
            Run::Ended(_) => return,
        }
        state.end_channels(&Error::Cancelled);
    }

    /// How the latest run ended, if it has been waited for.
    pub fn outcome(&self) -> Result<Report> {
        drop(self.lock_idle()?);
        self.wait()
    }
}

impl Drop for Exchange {
    /// Its moves may use the caller's own memory, so they must not outlast it.
    fn drop(&mut self) {
        if process::is_forked() {
            return;
        }
        let state = lock(&self.state);
        let has_neighbours = state.moves.channels().next().is_some();
        let is_cut_off =
            state.moves.channels().any(|channel| channel.endpoint.mailbox.check_running().is_err());
        let could_hang =
            has_neighbours && thread::panicking() || is_cut_off || state.check_thread().is_err();
        let run = state.run.clone();
        drop(state);
        if could_hang {
            self.cancel();
        }
        if let Run::Started(transfer) = run {
            let _ = transfer.wait();
        }
        lock(&self.state).end_channels(&Error::Invalid("it has been destroyed".into()));
    }
}
