//! Runs one list of moves again and again. An exchange is a plan and its latest transfer.

use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use cl3::error_codes::CL_INVALID_OPERATION;

use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::channel::{Channel, check_thread};
use crate::core::moves::{Lifespan, Moves, Operation};
use crate::core::plan::Plan;
use crate::core::reusable::ReusablePlan;
use crate::planner::route::Route;
use crate::route::app_queues::Commitment;
use crate::schedule::transfer::Transfer;
use crate::schedule::{Caller, Report};
use crate::wire::polling::{Poller, poll_all};

pub struct Exchange {
    state: Mutex<State>,
    pub core: Arc<Core>,
}

struct State {
    /// Prepared by the first run after a move was added.
    plan: Option<ReusablePlan>,
    /// How many runs have been planned since a move was added, up to two.
    run_count: usize,
    /// The moves with their pageable ends pinned, from the second of those runs on.
    pinned_moves: Option<Arc<Moves>>,
    run: Run,
    /// The joined run before the latest, until the caller has been told how its queued writes ended.
    previous: Option<Transfer>,
    /// Cancelled runs whose reads of the app's own memory may still be queued.
    cancelled: Vec<Transfer>,
    moves: Arc<Moves>,
}

/// Where the latest run stands.
#[derive(Clone)]
enum Run {
    /// A blocking run is waiting for the app's queues, and has no job yet.
    Draining {
        is_cancelled: bool,
    },
    Started(Transfer),
    /// Its last writes may still be in the app's queues.
    Joined(Transfer),
    /// The caller has been told how it ended.
    Ended(Result<Report>),
}

impl Run {
    fn transfer(&self) -> Option<&Transfer> {
        match self {
            Self::Started(transfer) | Self::Joined(transfer) => Some(transfer),
            Self::Draining { .. } | Self::Ended(_) => None,
        }
    }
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
        if matches!(self.run, Run::Joined(_) | Run::Ended(_)) {
            return Ok(());
        }
        let problem = "the exchange has been started, and has been neither joined nor waited for";
        Err(Error::bad_handle(CL_INVALID_OPERATION, problem))
    }

    /// Lets a new run follow a joined run, unless that is known to have failed.
    fn follow_joined(&mut self) -> Result<()> {
        let Run::Joined(joined) = &self.run else { return Ok(()) };
        match joined.job.is_tail_due().then(|| joined.try_wait()).flatten() {
            Some(Err(error)) => {
                self.end(Err(error.clone()));
                return Err(error);
            }
            Some(Ok(_)) => {}
            None => self.previous = Some(joined.clone()),
        }
        Ok(())
    }

    fn is_latest(&self, transfer: &Transfer) -> bool {
        self.run.transfer().is_some_and(|latest| Arc::ptr_eq(&latest.job, &transfer.job))
    }

    /// Records what the caller is told of the latest run.
    fn end(&mut self, outcome: Result<Report>) {
        // Commands that the run has left behind may yet use the plan's own memory.
        let is_abandoned = matches!(outcome, Err(Error::Cancelled | Error::TimedOut { .. }));
        self.plan.take_if(|plan| is_abandoned && plan.keeps_memory());
        if let Some(transfer) = self.run.transfer().filter(|run| run.job.has_borrowing_tail()) {
            self.cancelled.retain(|run| run.job.has_borrowing_tail());
            self.cancelled.push(transfer.clone());
        }
        self.run = Run::Ended(outcome);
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
                None => {
                    let moves = self.pinned_moves.as_ref().unwrap_or(&self.moves);
                    ReusablePlan::new(core, moves.clone())
                }
            });
        let plan = plan.inspect_err(|error| self.end_channels(error))?;
        // Pinning costs as much as several runs, so an exchange that runs only once does without.
        if self.run_count == 1 {
            self.pinned_moves = core.pin_ends(&self.moves).map(Arc::new);
            self.pinned_moves.iter().for_each(|moves| plan.replace_moves(core, moves.clone()));
        }
        self.run_count = (self.run_count + 1).min(2);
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
    pub fn new(core: &Arc<Core>, lifespan: Lifespan) -> Self {
        let moves = Arc::new(Moves::new(Operation::Exchange(lifespan)));
        let state = State {
            moves,
            plan: None,
            run_count: 0,
            pinned_moves: None,
            run: Run::Ended(Ok(NOTHING_MOVED)),
            previous: None,
            cancelled: Vec::new(),
        };
        Self { state: Mutex::new(state), core: core.clone() }
    }

    fn lock_idle(&self) -> Result<MutexGuard<'_, State>> {
        let state = lock(&self.state);
        state.check_idle().map(|()| state)
    }

    /// Lets `add` add moves. If it fails, none of them is added.
    pub fn add(&self, add: impl FnOnce(&mut Moves) -> Result<()>) -> Result<()> {
        let state = &mut *self.lock_idle()?;
        (state.plan, state.pinned_moves, state.run_count) = (None, None, 0);
        Arc::get_mut(&mut state.moves).expect("only the plan shares them").add_all_or_none(add)
    }

    pub fn start(&self) -> Result<()> {
        let mut state = self.lock_idle()?;
        state.follow_joined()?;
        let started = state.plan(&self.core).and_then(|plan| {
            let launch = plan.launch(Caller::Returns)?;
            self.core.submit(plan, launch)
        });
        state.note_start(started)
    }

    /// A caller that is going to wait anyway can wait for the queues itself, which saves the markers.
    pub fn run(&self) -> Result<Report> {
        let mut state = self.lock_idle()?;
        state.follow_joined()?;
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
        // Writes in the app's queues could not time out.
        if !self.core.has_short_timeout {
            self.settle_without_limit(Commitment::Waits)?;
        }
        self.wait()
    }

    pub fn join(&self) -> Result<()> {
        self.settle_without_limit(Commitment::Joins)
    }

    /// As `join`, but `None` if `timeout` passes first.
    pub fn join_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        self.settle(Commitment::Joins, Instant::now().checked_add(timeout))
    }

    pub fn wait(&self) -> Result<Report> {
        until_some(|| self.finish(|transfer| Some(transfer.clone().wait_borrowed())))
    }

    pub fn try_wait(&self) -> Option<Result<Report>> {
        self.finish(Transfer::try_wait)
    }

    /// As `wait`, but `None` if `timeout` passes first.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<Report>> {
        let deadline = Instant::now().checked_add(timeout);
        self.finish(|transfer| transfer.wait_until(deadline))
    }

    /// The latest run, and the joined run before it.
    fn runs(&self) -> Result<(Run, Option<Transfer>)> {
        let state = lock(&self.state);
        state.check_thread().map(|()| (state.run.clone(), state.previous.clone()))
    }

    fn settle_without_limit(&self, commitment: Commitment) -> Result<()> {
        until_some(|| self.settle(commitment, None))
    }

    /// Waits for the latest run as far as `commitment` says, and for all of the run before it.
    fn settle(&self, commitment: Commitment, deadline: Option<Instant>) -> Option<Result<()>> {
        let finish = || Some(self.finish(|transfer| transfer.wait_until(deadline))?.map(drop));
        let Ok((run, previous)) = self.runs() else { return finish() };
        let Some(transfer) = run.transfer() else { return finish() };
        if matches!(run, Run::Joined(_)) && transfer.job.is_tail_due() {
            transfer.try_wait();
        }
        let mut outcome = transfer.commit(commitment, deadline)?;
        // By now its writes have usually ended, since they were ahead of the latest run's reads.
        if let Some(previous) = previous {
            outcome = outcome.and(previous.commit(Commitment::Waits, deadline)?);
        }
        if outcome.is_err() || transfer.job.has_ended() {
            return finish();
        }
        let state = &mut *lock(&self.state);
        if state.is_latest(transfer) {
            (state.run, state.previous) = (Run::Joined(transfer.clone()), None);
        }
        Some(Ok(()))
    }

    /// How the latest run has ended, if `wait` finds that it has, or else how the queued writes of the run
    /// before it have failed. It is `None` too while another thread's blocking run waits for the app's queues.
    fn finish(&self, wait: impl Fn(&Transfer) -> Option<Result<Report>>) -> Option<Result<Report>> {
        let (run, previous) = match self.runs() {
            Ok(runs) => runs,
            Err(error) => return Some(Err(error)),
        };
        let earlier = match &previous {
            Some(previous) => wait(previous)?.map(drop),
            None => Ok(()),
        };
        let outcome = match &run {
            Run::Draining { .. } => return None,
            Run::Started(transfer) | Run::Joined(transfer) => earlier.and(wait(transfer)?),
            Run::Ended(outcome) => earlier.and(outcome.clone()),
        };
        let state = &mut *lock(&self.state);
        let is_unchanged = match run.transfer() {
            Some(transfer) => state.is_latest(transfer),
            None => previous.is_some() && matches!(state.run, Run::Ended(_)),
        };
        if is_unchanged {
            state.previous = None;
            state.end(outcome.clone());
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
            Run::Joined(_) | Run::Ended(_) => return,
        }
        state.end_channels(&Error::Cancelled);
    }

    /// How the latest run ended, if it has been joined or waited for.
    pub fn outcome(&self) -> Result<Report> {
        drop(self.lock_idle()?);
        self.wait()
    }
}

/// Asks again until another thread's blocking run has a job to wait for.
fn until_some<T>(mut ask: impl FnMut() -> Option<T>) -> T {
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        thread::sleep(Duration::from_micros(100));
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
        let runs = state.cancelled.iter().chain(&state.previous).chain(state.run.transfer());
        let runs: Vec<_> = runs.cloned().collect();
        drop(state);
        if could_hang {
            self.cancel();
        }
        for transfer in runs {
            let _ = transfer.wait();
            if transfer.job.has_borrowing_tail() {
                self.core.scheduler.wait_for_tail(&transfer.job);
            }
        }
        lock(&self.state).end_channels(&Error::Invalid("it has been destroyed".into()));
    }
}
