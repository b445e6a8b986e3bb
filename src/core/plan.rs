//! A prepared plan, and the one way in which it is submitted and run.

use std::borrow::Borrow;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::core::Core;
use crate::core::flow::PlannedFlow;
use crate::core::moves::Move;
use crate::core::routing::Probes;
use crate::driver::cuda::Mark;
use crate::driver::opencl::Queue;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::batch::PackedChunk;
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::route::Route;
use crate::planner::{compression, rect};
use crate::route::Chunk;
use crate::route::chunk_end::ChunkEnd;
use crate::route::codec::staged::Compressor;
use crate::route::pipeline::pipeline;
use crate::route::staged::ReadLimit;
use crate::route::task::Task;
use crate::schedule::transfer::Transfer;
use crate::schedule::{JobClass, JobSpec, Report};

/// Moves that have been checked and have their routes. Running it decides nothing more.
pub struct Plan {
    pub spec: JobSpec,
    /// These run first, and set aside the sources that the other moves would overwrite.
    pub(super) snapshots: Vec<Pipeline>,
    /// These all run at once.
    pub(super) pipelines: SmallVec<[Pipeline; 1]>,
    /// The storages that have CUDA streams, whose earlier work each run waits for.
    pub(super) with_streams: Vec<Arc<Storage>>,
    /// The app's queues in which its buffers were adopted.
    pub(super) app_queues: Vec<Arc<Queue>>,
    pub probes: Probes,
}

/// The steps from one device to another, whose chunks start in order.
pub(super) struct Pipeline {
    /// Each step, with the number of chunks that come before it.
    steps: SmallVec<[(usize, Step); 1]>,
    chunks: usize,
    /// How many chunks are in flight at once.
    depth: usize,
}

pub(super) enum Step {
    Move(Move, RouteChoice),
    /// A contiguous staged move, in long chunks that may each be compressed.
    Compressed(Move, RouteChoice, Compressor),
    /// One chunk of short pieces, and the list of buffers that they refer to.
    Packed(Box<PackedChunk>, Arc<[Arc<Storage>]>, RouteChoice),
    Flow(Box<PlannedFlow>),
}

impl Step {
    /// The step for one move.
    pub fn of(one: Move, choice: RouteChoice, compressor: Option<Compressor>) -> Self {
        match compressor {
            Some(compressor) => Self::Compressed(one, choice, compressor),
            None => Self::Move(one, choice),
        }
    }

    fn chunking(&self) -> Chunking {
        match self {
            Self::Compressed(one, ..) => compression::chunking(one.len()),
            Self::Move(_, choice) | Self::Packed(.., choice) => choice.chunking,
            Self::Flow(flow) => flow.chunking,
        }
    }

    fn chunks(&self) -> usize {
        match self {
            Self::Move(one, _) if one.len() == 0 => 0,
            Self::Move(one, choice) => rect::cut(one.rects, choice.chunking.chunk).0,
            Self::Compressed(one, ..) => self.chunking().count(one.len()),
            Self::Packed(..) => 1,
            Self::Flow(flow) => flow.chunks(),
        }
    }

    /// Calls `visit` with the route and the length of each copy that it makes.
    pub fn for_each_copy(&self, mut visit: impl FnMut(Route, usize)) {
        match self {
            Self::Move(one, choice) | Self::Compressed(one, choice, _) => {
                visit(choice.route, one.len())
            }
            Self::Packed(chunk, _, choice) => visit(choice.route, chunk.payload),
            Self::Flow(flow) => flow.copies().for_each(|(route, bytes)| visit(route, bytes)),
        }
    }

    /// Returns how many bytes have arrived.
    async fn run_chunk(&self, task: &Task, index: usize, reads: &ReadLimit) -> Result<usize> {
        let ([src, dst], len, payload, choice) = match self {
            Self::Move(one, choice) => {
                let rects = rect::cut(one.rects, choice.chunking.chunk).1(index);
                let len = rects[0].bytes();
                ([0, 1].map(|end| ChunkEnd::rows(&one.storages[end], rects[end])), len, len, choice)
            }
            Self::Packed(chunk, buffers, choice) => (
                chunk.ends.each_ref().map(|layout| ChunkEnd::pieces(buffers, layout)),
                chunk.len,
                chunk.payload,
                choice,
            ),
            Self::Compressed(one, choice, compressor) => {
                let part = self.chunking().nth(one.len(), index);
                let ends = [0, 1].map(|end| Region {
                    storage: one.storages[end].clone(),
                    offset: one.rects[end].offset + part.start,
                    len: part.len(),
                });
                return Box::pin(compressor.copy(task, ends, choice, reads))
                    .await
                    .map(|()| part.len());
            }
            Self::Flow(flow) => return Box::pin(flow.run_chunk(task, index)).await,
        };
        Chunk { task, src, dst, len, choice }.run(reads).await.map(|()| payload)
    }
}

impl Pipeline {
    pub fn new(steps: impl IntoIterator<Item = Step>) -> Self {
        let mut all = Self { steps: SmallVec::new(), chunks: 0, depth: 0 };
        for step in steps {
            let before = all.chunks;
            all.chunks += step.chunks();
            all.depth = all.depth.max(step.chunking().depth);
            all.steps.push((before, step));
        }
        // Separate moves all start their first read at once, and a write may be under way too.
        all.depth = all.depth.max(ReadLimit::max_for(all.steps.len()) + 1);
        all
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().map(|(_, step)| step)
    }

    async fn run(&self, task: &Task, counts_bytes: bool) -> Result<()> {
        let reads = &ReadLimit::for_moves(self.steps.len());
        let chunks = (0..self.chunks).map(|index| async move {
            let (before, step) =
                &self.steps[self.steps.partition_point(|(before, _)| *before <= index) - 1];
            let bytes = step.run_chunk(task, index - before, reads).await?;
            task.add_bytes(if counts_bytes { bytes } else { 0 });
            Ok(())
        });
        pipeline(task, self.depth, chunks).await
    }
}

impl Plan {
    /// A plan of one move, whose ends do not overlap. It allocates nothing.
    pub fn of_one(
        operation: &'static str,
        one: Move,
        choice: RouteChoice,
        compressor: Option<Compressor>,
        probes: Probes,
    ) -> Self {
        let (bytes, [from, to]) = (one.len(), one.storages.each_ref().map(|end| end.location()));
        let accesses = if bytes > 0 {
            Direction::BOTH.map(|end| one.access(end)).into()
        } else {
            SmallVec::new()
        };
        Self {
            spec: JobSpec {
                operation,
                route: choice.route,
                bytes,
                class: JobClass::copy(from, to, bytes),
                accesses,
            },
            snapshots: Vec::new(),
            with_streams: one
                .storages
                .iter()
                .filter(|end| !end.streams.is_empty())
                .cloned()
                .collect(),
            app_queues: one.storages.iter().filter_map(|end| end.app_queue()).cloned().collect(),
            pipelines: smallvec![Pipeline::new([Step::of(one, choice, compressor)])],
            probes,
        }
    }

    /// Marks the work that the app has put in its CUDA streams so far. This belongs inside the app's
    /// own call, however much later the plan is submitted.
    pub fn mark_streams(&self) -> Result<Vec<Mark>> {
        self.with_streams.iter().flat_map(|storage| storage.mark_streams()).collect()
    }
}

async fn run(plan: impl Borrow<Plan>, marks: Vec<Mark>, task: Arc<Task>) -> Result<()> {
    let (plan, task): (&Plan, _) = (plan.borrow(), &*task);
    for mark in &marks {
        task.poll_until(|| Ok(mark.has_passed()?.then_some(()))).await?;
    }
    plan.probes.check_forced(task).await?;
    for (stage, counts_bytes) in [(&plan.snapshots[..], false), (&plan.pipelines[..], true)] {
        if !stage.is_empty() {
            pipeline(
                task,
                stage.len(),
                (0..stage.len()).map(|index| stage[index].run(task, counts_bytes)),
            )
            .await?;
        }
    }
    // A probe makes contexts, which would slow this very run if it started any sooner.
    plan.probes.start();
    Ok(())
}

impl Core {
    /// Runs the plan after all earlier work that conflicts with it, and returns at once. The caller
    /// has seen to the order of the app's queues.
    pub fn submit(&self, plan: impl Borrow<Plan> + Send + 'static) -> Result<Transfer> {
        let marks = plan.borrow().mark_streams()?;
        self.submit_marked(plan, marks)
    }

    /// As `submit`, with the marks that were taken in the app's call. It marks no stream itself.
    pub fn submit_marked(
        &self,
        plan: impl Borrow<Plan> + Send + 'static,
        marks: Vec<Mark>,
    ) -> Result<Transfer> {
        self.scheduler.submit(plan.borrow().spec.clone(), |task| run(plan, marks, task))
    }

    /// As `submit_marked`, for a caller that waits for the transfer straight away.
    pub fn submit_awaited(
        &self,
        plan: impl Borrow<Plan> + Send + 'static,
        marks: Vec<Mark>,
    ) -> Result<Transfer> {
        self.scheduler.submit_awaited(plan.borrow().spec.clone(), |task| run(plan, marks, task))
    }

    /// Runs the plan after the earlier work in the app's queues too, and returns when it has ended.
    /// Its ends may be borrowed memory.
    pub fn run(&self, plan: impl Borrow<Plan> + Send + 'static) -> Result<Transfer> {
        let marks = plan.borrow().mark_streams()?;
        plan.borrow().app_queues.iter().try_for_each(|queue| queue.drain())?;
        let transfer = self.submit_awaited(plan, marks)?;
        transfer.clone().wait_borrowed().map(|_| transfer)
    }

    /// Submits the plan of an asynchronous call. If it names an app's queue it is run at once
    /// instead, so that it acts like a command in that queue.
    pub fn start_plan(&self, plan: impl Borrow<Plan> + Send + 'static) -> Result<Transfer> {
        if plan.borrow().app_queues.is_empty() { self.submit(plan) } else { self.run(plan) }
    }

    /// Prepares one move, and runs it.
    pub fn copy_and_wait(&self, operation: &'static str, one: Move) -> Result<Report> {
        self.run(self.prepare_one(operation, one, self.forced)?)?.wait()
    }

    /// Prepares one move, and starts it.
    pub fn copy(&self, operation: &'static str, one: Move) -> Result<Transfer> {
        self.start_plan(self.prepare_one(operation, one, self.forced)?)
    }
}
