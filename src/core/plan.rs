//! A prepared plan, and how it runs.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::core::channel::{Neighbour, first_cause};
use crate::core::flow::PlannedFlow;
use crate::core::graph::PlannedGraph;
use crate::core::moves::Move;
use crate::core::routing::Probes;
use crate::driver::cuda::AppStream;
use crate::driver::opencl::Queue;
use crate::memory::region::Region;
use crate::memory::storage::{Storage, streams_of};
use crate::planner::batch::PackedChunk;
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::route::Route;
use crate::planner::{compression, rect};
use crate::route::Chunk;
use crate::route::app_queues::Homes;
use crate::route::chunk_end::ChunkEnd;
use crate::route::codec::staged::Compressor;
use crate::route::graph::CommandGraph;
use crate::route::pipeline::{join_isolated, pipeline};
use crate::route::staged::ReadLimit;
use crate::route::task::Task;
use crate::schedule::{JobClass, JobSpec};
use crate::wire::endpoint::lane::Lane;

/// CUDA blocks the host once a stream holds about a thousand commands.
const MAX_AHEAD_IN_A_STREAM: usize = 128;

/// Moves that have been checked and have their routes. Running it decides nothing more.
pub struct Plan {
    pub spec: JobSpec,
    /// These run first, and set aside the sources that the other moves would overwrite.
    pub(super) snapshots: Option<Box<Stage>>,
    pub(super) moves: Stage,
    /// The steps with other ranks run beside those moves.
    pub(super) neighbours: Vec<Neighbour>,
    /// The app's CUDA streams, whose earlier work each run follows.
    pub(super) app_streams: Vec<AppStream>,
    /// Set if the plan's own streams wait for those, in place of the host. It counts what a run must have
    /// enqueued before it can be joined.
    pub(super) to_enqueue: Option<usize>,
    /// The app's queues in which its buffers were adopted.
    pub(super) app_queues: Vec<Arc<Queue>>,
    /// The IDs of those that its commands have to use.
    pub(super) required_queues: SmallVec<[u64; 2]>,
    pub probes: Probes,
}

/// Moves that all run at once.
#[derive(Default)]
pub(super) struct Stage {
    pub graph: Option<Box<PlannedGraph>>,
    pub pipelines: SmallVec<[Pipeline; 1]>,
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
    pub fn of(mv: Move, choice: RouteChoice, compressor: Option<Compressor>) -> Self {
        match compressor {
            Some(compressor) => Self::Compressed(mv, choice, compressor),
            None => Self::Move(mv, choice),
        }
    }

    fn chunking(&self) -> Chunking {
        match self {
            Self::Compressed(mv, ..) => compression::chunking(mv.len()),
            Self::Move(_, choice) | Self::Packed(.., choice) => choice.chunking,
            Self::Flow(flow) => flow.chunking,
        }
    }

    /// The chunks of such a move hold no memory, so a join can leave many of them behind the app's work.
    fn is_local_cuda_move(&self) -> bool {
        matches!(self, Self::Move(mv, choice) if choice.route == Route::Local && mv.storages[0].cuda().is_some())
    }

    fn chunks(&self) -> usize {
        match self {
            Self::Move(mv, _) if mv.len() == 0 => 0,
            Self::Move(mv, choice) => rect::cut(mv.rects, choice.chunking.chunk).0,
            Self::Compressed(mv, ..) => self.chunking().count(mv.len()),
            Self::Packed(..) => 1,
            Self::Flow(flow) => flow.chunks(),
        }
    }

    /// Calls `visit` with the route and the length of each copy that it makes.
    pub fn for_each_copy(&self, mut visit: impl FnMut(Route, usize)) {
        match self {
            Self::Move(mv, choice) | Self::Compressed(mv, choice, _) => {
                visit(choice.route, mv.len())
            }
            Self::Packed(chunk, _, choice) => visit(choice.route, chunk.payload),
            Self::Flow(flow) => flow.copies().for_each(|(route, bytes)| visit(route, bytes)),
        }
    }

    /// Returns how many bytes have arrived.
    async fn run_chunk(&self, task: &Task, index: usize, reads: &ReadLimit) -> Result<usize> {
        let ([src, dst], len, payload, choice) = match self {
            Self::Move(mv, choice) => {
                let rects = rect::cut(mv.rects, choice.chunking.chunk).1(index);
                let len = rects[0].bytes();
                ([0, 1].map(|end| ChunkEnd::rows(&mv.storages[end], rects[end])), len, len, choice)
            }
            Self::Packed(chunk, buffers, choice) => (
                chunk.ends.each_ref().map(|layout| ChunkEnd::pieces(buffers, layout)),
                chunk.len,
                chunk.payload,
                choice,
            ),
            Self::Compressed(mv, choice, compressor) => {
                let part = self.chunking().nth(mv.len(), index);
                let ends = [0, 1].map(|end| Region {
                    storage: mv.storages[end].clone(),
                    offset: mv.rects[end].offset + part.start,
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
        let in_stream = all.steps().filter(|step| step.is_local_cuda_move()).map(Step::chunks);
        all.depth += in_stream.sum::<usize>().min(MAX_AHEAD_IN_A_STREAM);
        all
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().map(|(_, step)| step)
    }

    async fn run(&self, task: &Task) -> Result<()> {
        let reads = &ReadLimit::for_moves(self.steps.len());
        let chunks = (0..self.chunks).map(|index| async move {
            let (before, step) =
                &self.steps[self.steps.partition_point(|(before, _)| *before <= index) - 1];
            let bytes = step.run_chunk(task, index - before, reads).await?;
            task.add_bytes(bytes);
            Ok(())
        });
        pipeline(task, self.depth, chunks).await
    }
}

impl Plan {
    /// A plan of one move, whose ends do not overlap. It allocates nothing.
    pub fn of_one(
        operation: &'static str,
        mv: Move,
        choice: RouteChoice,
        compressor: Option<Compressor>,
        probes: Probes,
    ) -> Self {
        let (bytes, [from, to]) = (mv.len(), mv.storages.each_ref().map(|end| end.location()));
        let accesses = if bytes > 0 {
            Direction::BOTH.map(|end| mv.access(end)).into()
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
            snapshots: None,
            neighbours: Vec::new(),
            app_streams: streams_of(&mv.storages),
            to_enqueue: None,
            app_queues: mv.storages.iter().filter_map(|end| end.app_queue()).cloned().collect(),
            moves: Stage {
                graph: None,
                pipelines: smallvec![Pipeline::new([Step::of(mv, choice, compressor)])],
            },
            // A plan of one move that names a queue has ended when its call returns.
            required_queues: SmallVec::new(),
            probes,
        }
    }

    /// Its move, if it has only that, stages it as it is, and waits for no queue or stream.
    pub(super) fn only_staged_move(&self) -> Option<&Move> {
        let is_plain = self.snapshots.is_none()
            && self.moves.graph.is_none()
            && self.neighbours.is_empty()
            && self.app_streams.is_empty()
            && self.app_queues.is_empty();
        let [pipeline] = &self.moves.pipelines[..] else { return None };
        match &pipeline.steps[..] {
            [(_, Step::Move(mv, choice))] if is_plain && choice.route == Route::Staged => Some(mv),
            _ => None,
        }
    }

    pub(super) fn graph(&self) -> Option<&CommandGraph> {
        self.moves.graph.as_ref().map(|graph| &graph.commands)
    }

    /// Whether its runs use scratch or staging memory that it keeps from one run to the next.
    pub(super) fn keeps_memory(&self) -> bool {
        self.graph().is_some() || self.snapshots.is_some()
    }

    /// The app's queues, if the plan puts its commands there.
    pub(super) fn homes(&self) -> Option<&Arc<Homes>> {
        self.moves.graph.as_ref()?.homes.as_ref()
    }

    /// `lanes` has those of this step for each neighbour.
    pub async fn run(&self, task: &Task, lanes: &[[Lane; 2]]) -> Result<()> {
        self.probes.check_forced(task).await?;
        if let Some(snapshots) = &self.snapshots {
            Box::pin(snapshots.run(task)).await?;
            task.forget_writes();
        }
        if self.neighbours.is_empty() {
            self.moves.run(task).await?;
        } else {
            Box::pin(self.run_with_neighbours(task, lanes)).await?;
        }
        // A probe makes contexts, which would slow this very run if it started any sooner.
        self.probes.start();
        Ok(())
    }

    /// A failure with one neighbour, or of a local move, does not fail the step on the other neighbours.
    async fn run_with_neighbours(&self, task: &Task, lanes: &[[Lane; 2]]) -> Result<()> {
        let count = self.neighbours.len();
        let busiest = (0..count).max_by_key(|&index| self.neighbours[index].bytes());
        let parts = (0..count + usize::from(!self.moves.is_empty())).map(|index| async move {
            let Some(neighbour) = self.neighbours.get(index) else {
                return Box::pin(self.moves.run(task)).await;
            };
            let path = neighbour.step(task, &lanes[index]).await?;
            if Some(index) == busiest {
                task.note_rerouted(self.spec.route, path.route());
            }
            Ok(())
        });
        first_cause(join_isolated(task, parts).await)
    }
}

impl Stage {
    fn is_empty(&self) -> bool {
        self.graph.is_none() && self.pipelines.is_empty()
    }

    /// Calls `visit` with the route and the length of each copy that it makes.
    pub fn for_each_copy(&self, mut visit: impl FnMut(Route, usize)) {
        let loads = self.graph.iter().flat_map(|graph| graph.commands.bindings.loads);
        loads.filter(|&(_, bytes)| bytes > 0).for_each(|(route, bytes)| visit(route, bytes));
        self.pipelines
            .iter()
            .flat_map(Pipeline::steps)
            .for_each(|step| step.for_each_copy(&mut visit));
    }

    async fn run(&self, task: &Task) -> Result<()> {
        let count = self.pipelines.len() + usize::from(self.graph.is_some());
        let runs = (0..count).map(|index| async move {
            match (self.pipelines.get(index), &self.graph) {
                (Some(pipeline), _) => pipeline.run(task).await,
                (None, Some(graph)) => graph.commands.run(task).await,
                (None, None) => unreachable!("only a graph comes after the pipelines"),
            }
        });
        pipeline(task, count, runs).await
    }
}
