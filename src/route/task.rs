//! What a route and the scheduler tell each other, and the things that a route can wait for.

use std::future::poll_fn;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Instant;

use super::Threads;
use crate::backend::info::DeviceInfo;
use crate::backend::opencl::{Commands, Queue};
use crate::backend::{Pending, Step};
use crate::error::{Error, Result};
use crate::plan::route::Route;
use crate::pool::{Account, Pool, Slot, User};
use crate::storage::{Mode, Root, Turn};
use crate::sync::{lock, unique_id};
use crate::trace::Trace;

/// What all routes of an engine share.
pub struct Means {
    pub pool: Pool,
    pub threads: Threads,
    pub trace: Option<&'static Trace>,
    #[cfg(feature = "cuda")]
    pub cuda: super::CudaContexts,
    #[cfg(feature = "cuda")]
    pub leak_limit: super::LeakLimit,
}

/// One piece of work in progress. All but `stop` and `bytes` is used only by the thread that is
/// polling it, under the job's lock.
pub struct Task {
    pub means: Arc<Means>,
    pub account: Account,
    /// Its number in the timeline, if there is one.
    pub id: u64,
    /// A route that was planned, and the one taken in its place.
    rerouted: OnceLock<[Route; 2]>,
    /// When it really began, if it was first polled only to wait for an app.
    pub late_start: OnceLock<Instant>,
    stop: AtomicBool,
    bytes: AtomicUsize,
    steps: AtomicU64,
    wrote: AtomicBool,
    writing: AtomicUsize,
    lending: AtomicUsize,
    waiting_on: Mutex<Option<&'static DeviceInfo>>,
}

/// Counts one use for as long as it lives.
pub struct Counted<'a>(&'a AtomicUsize);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Task {
    pub fn new(means: Arc<Means>) -> Self {
        Self {
            id: means.trace.map_or(0, |_| unique_id()),
            means,
            account: Account::default(),
            rerouted: OnceLock::new(),
            late_start: OnceLock::new(),
            stop: AtomicBool::new(false),
            bytes: AtomicUsize::new(0),
            steps: AtomicU64::new(0),
            wrote: AtomicBool::new(false),
            writing: AtomicUsize::new(0),
            lending: AtomicUsize::new(0),
            waiting_on: Mutex::new(None),
        }
    }

    /// Notes which route a copy takes, be it all of this work or a part.
    pub fn takes(&self, taken: Route, planned: Route) {
        if taken != planned {
            let _ = self.rerouted.set([planned, taken]);
        }
    }

    /// What has become of a planned route.
    pub fn route_in_place_of(&self, planned: Route) -> Route {
        self.rerouted
            .get()
            .filter(|change| change[0] == planned)
            .map_or(planned, |change| change[1])
    }

    /// Tells the route to begin nothing more.
    pub fn stop(&self) {
        self.stop.store(true, Relaxed);
    }

    pub fn go_on(&self) -> Result<()> {
        if self.stop.load(Relaxed) { Err(Error::Cancelled) } else { Ok(()) }
    }

    pub fn arrived(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn step(&self) {
        // Only one thread at a time counts, so it need not pay for a locked instruction.
        self.steps.store(self.steps() + 1, Relaxed);
    }

    /// Rises whenever anything begins or ends.
    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// Must be held while anything may write the destination.
    pub fn writing(&self) -> Result<Counted<'_>> {
        let counted = self.count(&self.writing)?;
        self.wrote.store(true, Relaxed);
        Ok(counted)
    }

    /// Must be held while anything may touch borrowed memory; it holds the timeout off.
    pub fn lending(&self) -> Result<Counted<'_>> {
        self.count(&self.lending)
    }

    /// Counts a use of anything, unless the route is to stop.
    pub fn count<'a>(&self, counter: &'a AtomicUsize) -> Result<Counted<'a>> {
        self.go_on()?;
        counter.fetch_add(1, Relaxed);
        Ok(Counted(counter))
    }

    pub fn has_written(&self) -> bool {
        self.wrote.load(Relaxed)
    }

    pub fn is_writing(&self) -> bool {
        self.writing.load(Relaxed) > 0
    }

    /// The device that the last poll was left waiting for, if giving up on it would be safe.
    pub fn take_culprit(&self) -> Option<&'static DeviceInfo> {
        lock(&self.waiting_on).take().filter(|_| self.lending.load(Relaxed) == 0)
    }

    /// Waits for something that can be given up, and gives it up when told to stop.
    pub async fn until<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        poll_fn(|_| {
            self.go_on().and_then(|()| ready()).transpose().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    pub async fn slot<'a>(&'a self, len: usize, users: &'a [User]) -> Result<Slot<'a>> {
        self.go_on()?;
        if let Some(slot) = self.means.pool.take(len, users, &self.account) {
            return Ok(slot);
        }
        let request = self.means.pool.request(len, users, &self.account);
        self.until(|| request.poll()).await
    }

    pub async fn turn<'a>(
        &self,
        claims: impl IntoIterator<Item = Option<(&'a Root, Mode)>>,
    ) -> Result<Turn<'a>> {
        let turn = Turn::request(claims);
        self.until(|| Ok(turn.has_come()?.then_some(()))).await?;
        Ok(turn)
    }

    /// Enqueues commands and waits for all that the driver took, even if it refused a later one.
    pub async fn run<'a>(
        &self,
        queue: &'a Queue,
        enqueue: impl FnOnce(&mut Commands<'a>) -> Result<()>,
    ) -> Result<()> {
        let (mut commands, began) = (Commands::new(queue), self.now());
        let enqueued = enqueue(&mut commands);
        enqueued.and(self.complete_since(&mut commands, began).await)
    }

    /// Waits for commands, which cannot be given up.
    #[cfg(feature = "cuda")]
    pub async fn complete(&self, mut pending: impl Pending) -> Result<()> {
        self.complete_since(&mut pending, self.now()).await
    }

    /// The time, if there is a timeline to put it in.
    pub fn now(&self) -> Option<Instant> {
        self.means.trace.map(|_| Instant::now())
    }

    /// Puts a step that ends now in the timeline.
    pub fn note(
        &self,
        began: Option<Instant>,
        device: Option<&DeviceInfo>,
        track: impl FnOnce() -> (u64, Step),
    ) {
        if let Some((trace, began)) = self.means.trace.zip(began) {
            trace.step(self.id, device, track(), began);
        }
    }

    async fn complete_since(
        &self,
        pending: &mut impl Pending,
        began: Option<Instant>,
    ) -> Result<()> {
        self.step();
        let outcome = poll_fn(|_| match pending.poll() {
            Some(outcome) => Poll::Ready(outcome),
            None => {
                lock(&self.waiting_on).get_or_insert(pending.device());
                Poll::Pending
            }
        })
        .await;
        self.step();
        self.note(began, Some(pending.device()), || pending.step());
        outcome
    }
}
