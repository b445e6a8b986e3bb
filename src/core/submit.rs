//! The one way in which a plan becomes a job.

use std::borrow::Borrow;
use std::sync::Arc;

use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::core::channel::{Channel, Neighbour};
use crate::core::moves::Move;
use crate::core::plan::Plan;
use crate::driver::mark::Mark;
use crate::route::app_queues::AppQueues;
use crate::route::app_streams::AppStreams;
use crate::schedule::transfer::Transfer;
use crate::schedule::{Caller, Launch, Report};
use crate::wire::endpoint::lane::Lane;
use crate::wire::polling::{Poller, poll_all};

/// A plan, or a shared handle to one.
pub trait OwnsPlan: Borrow<Plan> + Send + 'static {}

impl<T: Borrow<Plan> + Send + 'static> OwnsPlan for T {}

impl Plan {
    /// A launch that follows the work that the app has put in the plan's queues and streams so far. If
    /// a driver fails here, that is the plan's run, and its neighbours hear of it.
    pub fn launch(&self, caller: Caller) -> Result<Launch> {
        if let Some(homes) = self.homes() {
            let app_queues = Some(AppQueues::new(homes.clone()));
            return Ok(Launch { caller, app_queues, ..Launch::default() });
        }
        let launch = match self.to_enqueue {
            Some(count) => AppStreams::new(&self.app_streams, count).map(|streams| Launch {
                caller,
                app_streams: Some(streams),
                ..Launch::default()
            }),
            None => Launch::after(&self.app_streams, &self.app_queues, caller),
        };
        launch.inspect_err(|error| {
            for Neighbour { channel, cargoes, .. } in &self.neighbours {
                channel.fail_step(cargoes[0].len, error);
                poll_all(Poller::App);
            }
        })
    }
}

impl Core {
    /// Puts the plan in the order, as one job.
    pub fn submit(&self, plan: impl OwnsPlan, launch: Launch) -> Result<Transfer> {
        let spec = plan.borrow().spec.clone();
        let launch = Launch { required_queues: plan.borrow().required_queues.clone(), ..launch };
        if !plan.borrow().neighbours.is_empty() {
            return self.submit_step(plan, launch);
        }
        // A future that holds only the graph's state is a fraction of the size, and quicker to make.
        if launch.app_queues.is_some() {
            return self.scheduler.submit(spec, launch, |task| async move {
                let plan: &Plan = plan.borrow();
                plan.graph().expect("only a graph runs in the app's queues").run(&task).await?;
                plan.probes.start();
                Ok(())
            });
        }
        self.scheduler.submit(spec, launch, |task| async move {
            let plan: &Plan = plan.borrow();
            plan.run(&task, &[]).await
        })
    }

    /// Opens the lanes of a step with other ranks. However the job ends, they tell the neighbours.
    fn submit_step(&self, plan: impl OwnsPlan, launch: Launch) -> Result<Transfer> {
        let Plan { spec, neighbours, .. } = plan.borrow();
        let claim = self.scheduler.claim(&spec.accesses)?;
        let channels: Vec<_> =
            neighbours.iter().map(|neighbour| neighbour.channel.clone()).collect();
        if launch.marks.iter().any(Mark::is_deferred) {
            channels.iter().for_each(|channel| channel.endpoint.note_deferred_work());
        }
        let lanes: Arc<[_]> = neighbours
            .iter()
            .map(|neighbour| neighbour.channel.open_step(neighbour.cargoes[0].len))
            .collect();
        let lanes_to_close = lanes.clone();
        let epilogue = move |outcome: Result<_, &Error>| {
            close_step(&channels, &lanes_to_close, outcome.map(drop))
        };
        let launch = Launch { claim: Some(claim), epilogue: Some(Box::new(epilogue)), ..launch };
        self.scheduler.submit(spec.clone(), launch, |task| async move {
            let plan: &Plan = plan.borrow();
            plan.run(&task, &lanes).await
        })
    }

    /// Runs the plan as a command in the app's queues, and returns when it has ended. Its ends may be
    /// borrowed memory.
    pub fn run(&self, plan: impl OwnsPlan) -> Result<Transfer> {
        let launch = plan.borrow().launch(Caller::Waits)?;
        let transfer = self.submit(plan, launch)?;
        transfer.clone().wait_borrowed().map(|_| transfer)
    }

    /// Submits the plan of an asynchronous call. If it names an app's queue it is run at once
    /// instead, so that it acts like a command in that queue.
    pub fn start_plan(&self, plan: impl OwnsPlan) -> Result<Transfer> {
        if !plan.borrow().app_queues.is_empty() {
            return self.run(plan);
        }
        let launch = plan.borrow().launch(Caller::Returns)?;
        self.submit(plan, launch)
    }

    /// Prepares one move, and runs it.
    pub fn copy_and_wait(&self, operation: &'static str, mv: Move) -> Result<Report> {
        self.run(self.prepare_one(operation, mv, self.forced)?)?.wait()
    }

    /// Prepares one move, and starts it.
    pub fn copy(&self, operation: &'static str, mv: Move) -> Result<Transfer> {
        self.start_plan(self.prepare_one(operation, mv, self.forced)?)
    }
}

fn close_step(channels: &[Arc<Channel>], lanes: &[[Lane; 2]], outcome: Result<(), &Error>) {
    lanes.as_flattened().iter().for_each(|lane| lane.close(outcome));
    // If one channel has ended, the other neighbours would wait for steps that never come.
    if outcome.is_err()
        && let Some(error) = channels.iter().find_map(|channel| channel.failure())
    {
        channels.iter().for_each(|channel| channel.end(&error));
    }
}
