//! What a route and the scheduler tell each other, and the things that a route can wait for.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Poll;
use std::time::Instant;

use smallvec::SmallVec;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::{lock, poll_again, unique_id};
use crate::driver::info::DeviceInfo;
use crate::driver::opencl::{Commands, Context, Queue, QueueRole};
use crate::driver::span::Span;
use crate::driver::{Pending, Step, cuda};
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::lock::BufferLock;
use crate::memory::pool::pinner::PinTarget;
use crate::memory::pool::{Account, Pool, Slot};
use crate::planner::choice::Memcpy;
use crate::planner::route::Route;
use crate::route::app_queues::AppQueues;
use crate::route::app_streams::AppStreams;
use crate::route::streams::Streams;
use crate::route::threads::{PART, Threads};
use crate::trace::Trace;

/// What all routes of an engine share.
pub struct Resources {
    pub pool: Pool,
    pub threads: Threads,
    pub trace: Option<&'static Trace>,
    pub cuda: cuda::Contexts,
}

/// The state of one job in progress. Apart from `stop` and `bytes`, it is used only by the thread
/// that is polling the job, under the job's lock.
pub struct Task {
    pub resources: Arc<Resources>,
    pub account: Account,
    /// Its number in the timeline, if there is one.
    pub id: u64,
    /// A route that was planned, and the one taken in its place.
    rerouted: OnceLock<[Route; 2]>,
    /// All its commands in one context and direction share a queue, so they end in the order enqueued.
    queues: Mutex<SmallVec<[QueueInRole; 2]>>,
    stop: AtomicBool,
    /// A chunk has failed, so the chunks beside it begin nothing more.
    has_failed: AtomicBool,
    bytes: AtomicUsize,
    saved_bytes: AtomicUsize,
    steps: AtomicU64,
    wrote: AtomicBool,
    writing: AtomicUsize,
    borrowing: AtomicUsize,
    awaited_device: Mutex<Option<&'static DeviceInfo>>,
    /// Set for a job that puts its commands into the app's own queues.
    pub app_queues: Option<AppQueues>,
    pub streams: Streams,
    /// Set for a job whose streams wait for the app's.
    pub app_streams: Option<AppStreams>,
}

/// Adds one to a counter for as long as it lives.
pub struct CountGuard<'a>(&'a AtomicUsize);

type QueueInRole = (QueueRole, Arc<Queue>);

impl Drop for CountGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Task {
    pub fn new(
        resources: Arc<Resources>,
        app_queues: Option<AppQueues>,
        app_streams: Option<AppStreams>,
    ) -> Self {
        Self {
            id: resources.trace.map_or(0, |_| unique_id()),
            resources,
            account: Account::default(),
            rerouted: OnceLock::new(),
            queues: Mutex::default(),
            stop: false.into(),
            has_failed: false.into(),
            bytes: 0.into(),
            saved_bytes: 0.into(),
            steps: 0.into(),
            wrote: false.into(),
            writing: 0.into(),
            borrowing: 0.into(),
            awaited_device: Mutex::default(),
            app_queues,
            streams: Streams::default(),
            app_streams,
        }
    }

    /// Records that a move took another route than the planned one.
    pub fn note_rerouted(&self, planned: Route, taken: Route) {
        if taken != planned {
            let _ = self.rerouted.set([planned, taken]);
        }
    }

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

    /// As `stop`, but only for the innermost work that is [`isolated`](Self::isolated).
    pub fn note_failure(&self) {
        self.has_failed.store(true, Relaxed);
    }

    pub fn check_cancelled(&self) -> Result<()> {
        let is_stopped = self.stop.load(Relaxed) || self.has_failed.load(Relaxed);
        if is_stopped { Err(Error::Cancelled) } else { Ok(()) }
    }

    /// Runs work that neither stops for a failure beside it, nor stops anything when it fails itself.
    /// Another rank is waiting for such work.
    pub async fn isolated<T>(&self, work: impl Future<Output = T>) -> T {
        let (mut work, mut has_failed) = (pin!(work), false);
        poll_fn(|context| {
            let outside = self.has_failed.swap(has_failed, Relaxed);
            let polled = work.as_mut().poll(context);
            has_failed = self.has_failed.swap(outside, Relaxed);
            polled
        })
        .await
    }

    pub fn add_bytes(&self, bytes: usize) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// How many bytes have arrived.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn add_saved_bytes(&self, bytes: usize) {
        self.saved_bytes.fetch_add(bytes, Relaxed);
    }

    /// How many bytes compression has kept off the link.
    pub fn saved_bytes(&self) -> usize {
        self.saved_bytes.load(Relaxed)
    }

    /// Records that something began or ended, which is how the scheduler sees progress.
    pub fn step(&self) {
        // Only one thread at a time counts, so it need not pay for a locked instruction.
        self.steps.store(self.steps() + 1, Relaxed);
    }

    pub fn steps(&self) -> u64 {
        self.steps.load(Relaxed)
    }

    /// The result must be held while anything may write the destination.
    pub fn writing(&self) -> Result<CountGuard<'_>> {
        self.count(&self.writing).inspect(|_| self.wrote.store(true, Relaxed))
    }

    /// As `writing`, for work that may be a read or a write.
    pub fn writing_if(&self, direction: Direction) -> Result<Option<CountGuard<'_>>> {
        direction.is_write().then(|| self.writing()).transpose()
    }

    /// The result must be held while anything may use a caller's memory. The job cannot time out then.
    pub fn borrowing(&self) -> Result<CountGuard<'_>> {
        self.count(&self.borrowing)
    }

    /// Adds one to a counter, unless the route is to stop.
    pub fn count<'a>(&self, counter: &'a AtomicUsize) -> Result<CountGuard<'a>> {
        self.check_cancelled()?;
        counter.fetch_add(1, Relaxed);
        Ok(CountGuard(counter))
    }

    pub fn has_written(&self) -> bool {
        self.wrote.load(Relaxed)
    }

    /// For work that has so far written only memory of its own.
    pub fn forget_writes(&self) {
        self.wrote.store(false, Relaxed);
        self.bytes.store(0, Relaxed);
    }

    pub fn is_writing(&self) -> bool {
        self.writing.load(Relaxed) > 0
    }

    /// Says that the job may time out if it stays left waiting for this device.
    pub(super) fn note_awaited_device(&self, device: &'static DeviceInfo) {
        lock(&self.awaited_device).get_or_insert(device);
    }

    /// The device that the last poll was left waiting for, if giving up on it would be safe.
    pub fn take_awaited_device(&self) -> Option<&'static DeviceInfo> {
        lock(&self.awaited_device).take().filter(|_| self.borrowing.load(Relaxed) == 0)
    }

    /// The queue for commands that read a buffer, or for those that write it.
    pub fn queue_for(&self, device: &OpenClMemory, direction: Direction) -> Result<Arc<Queue>> {
        let role = if direction.is_write() { QueueRole::Write } else { QueueRole::Read };
        device.required_queue().cloned().map_or_else(|| self.queue_in(&device.context, role), Ok)
    }

    pub fn queue_in(&self, context: &Context, role: QueueRole) -> Result<Arc<Queue>> {
        let mut queues = lock(&self.queues);
        if let Some((_, queue)) =
            queues.iter().find(|known| known.0 == role && known.1.context_id == context.id)
        {
            return Ok(queue.clone());
        }
        context.queue(role).inspect(|queue| queues.push((role, queue.clone())))
    }

    /// Lets other jobs have the queues and streams. A caller's handle keeps the task long after its work.
    pub fn release_queues(&self) {
        lock(&self.queues).clear();
        self.app_queues.iter().for_each(AppQueues::release_markers);
        self.streams.release();
        self.app_streams.iter().for_each(AppStreams::release);
    }

    /// Counts destination bytes, or messages with other ranks, that need nothing more of the host.
    pub fn note_enqueued(&self, count: usize) {
        self.app_streams.iter().for_each(|app_streams| app_streams.note_enqueued(count));
    }

    /// Waits for the app's earlier work, if the job has begun ahead of that. A job must not hold the
    /// pool's slots meanwhile.
    pub async fn await_app_streams(&self) -> Result<()> {
        let Some(marks) = self.app_streams.as_ref().map(AppStreams::marks) else { return Ok(()) };
        for mark in marks.iter() {
            self.poll_until(|| Ok(mark.has_passed()?.then_some(()))).await?;
        }
        Ok(())
    }

    /// Whether a join can take the job out of the order before its last commands have ended.
    pub fn can_detach(&self) -> bool {
        self.app_queues.is_some() || self.app_streams.is_some()
    }

    /// How the job has fared, once only its tail is left.
    pub fn detachment(&self) -> Option<Result<()>> {
        match (&self.app_queues, &self.app_streams) {
            (Some(app_queues), _) => app_queues.detachment().cloned(),
            (_, Some(app_streams)) => app_streams.may_detach().then_some(Ok(())),
            (None, None) => None,
        }
    }

    /// Polls `ready` until it gives a value. A cancel ends the wait.
    pub async fn poll_until<T>(&self, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        poll_fn(|context| match self.check_cancelled().and_then(|()| ready()).transpose() {
            Some(outcome) => Poll::Ready(outcome),
            None => poll_again(context),
        })
        .await
    }

    /// Waits for something from another rank, which wakes the job when it comes. A cancel ends the wait.
    pub async fn await_rank<T>(&self, event: impl Future<Output = Result<T>>) -> Result<T> {
        let mut event = pin!(event);
        let outcome = poll_fn(|context| {
            self.check_cancelled()?;
            event.as_mut().poll(context)
        })
        .await;
        self.step();
        outcome
    }

    pub async fn slot<'a>(&'a self, len: usize, targets: &'a [PinTarget]) -> Result<Slot<'a>> {
        self.check_cancelled()?;
        if let Some(slot) = self.resources.pool.take(len, targets, &self.account) {
            return Ok(slot);
        }
        let request = self.resources.pool.request(len, targets, &self.account);
        self.poll_until(|| request.poll()).await
    }

    pub async fn acquire<'a>(&self, lock: BufferLock<'a>) -> Result<BufferLock<'a>> {
        self.poll_until(|| Ok(lock.is_granted()?.then_some(()))).await.map(|()| lock)
    }

    /// Enqueues commands and waits for all that the driver took, even if it refused a later one.
    pub async fn run<'a>(
        &self,
        queue: &'a Queue,
        enqueue: impl FnOnce(&mut Commands<'a>) -> Result<()>,
    ) -> Result<()> {
        let (mut commands, began) = (Commands::new(queue), self.now());
        let enqueued = enqueue(&mut commands);
        // In an app's queue the commands may be behind the app's kernels, which can run for any time.
        enqueued.and(self.complete_since(&mut commands, began, !queue.is_app_owned).await)
    }

    /// Waits for commands. A cancel does not end the wait, since they cannot be recalled.
    pub async fn complete(&self, mut pending: impl Pending) -> Result<()> {
        self.complete_since(&mut pending, self.now(), true).await
    }

    async fn complete_since(
        &self,
        pending: &mut impl Pending,
        began: Option<Instant>,
        can_time_out: bool,
    ) -> Result<()> {
        self.step();
        let outcome = poll_fn(|context| {
            pending.poll().map_or_else(
                || {
                    if can_time_out {
                        self.note_awaited_device(pending.device());
                    }
                    poll_again(context)
                },
                Poll::Ready,
            )
        })
        .await;
        self.step();
        self.trace(began, Some(pending.device()), || pending.step());
        outcome
    }

    pub async fn copy_on_host(&self, from: Span<'_>, to: Span<'_>, memcpy: Memcpy) {
        let copy = if memcpy == Memcpy::Streaming { Span::stream_from } else { Span::copy_from };
        let part_len = if memcpy == Memcpy::OneThread { to.len().max(1) } else { PART };
        let part = |index: usize| {
            let (start, len) = (index * part_len, part_len.min(to.len() - index * part_len));
            copy(to.part(start, len), from.part(start, len));
        };
        self.run_on_host(to.len().div_ceil(part_len), &part).await;
    }

    /// Calls `part` with each number below `parts`, on the engine's threads.
    pub async fn run_on_host(&self, parts: usize, part: &(dyn Fn(usize) + Sync)) {
        let began = self.now();
        self.resources.threads.for_each(parts, part, || self.step()).await;
        self.trace(began, None, || (0, Step::Copy));
    }

    /// The time, if there is a timeline to put it in.
    pub(super) fn now(&self) -> Option<Instant> {
        self.resources.trace.map(|_| Instant::now())
    }

    /// Puts a step that ends now in the timeline.
    pub(super) fn trace(
        &self,
        began: Option<Instant>,
        device: Option<&DeviceInfo>,
        track: impl FnOnce() -> (u64, Step),
    ) {
        if let Some((trace, began)) = self.resources.trace.zip(began) {
            trace.step(self.id, device, track(), began);
        }
    }
}
