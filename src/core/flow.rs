//! The moves of a collective that have several ends: one source, or a reduction of several, goes
//! to some destinations.

use std::sync::Arc;

use crate::base::error::Result;
use crate::base::units::{MIB, PAGE};
use crate::core::Core;
use crate::core::alloc::MemoryKind;
use crate::core::routing::Router;
use crate::driver::cache::{Cache, Cached};
use crate::driver::opencl::{Arg, Context, Kernel, QueueRole};
use crate::memory::region::Region;
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::route::Route;
use crate::route::chunk_end::ChunkEnd;
use crate::route::pipeline::pipeline;
use crate::route::staged::ReadLimit;
use crate::route::task::Task;
use crate::route::{Chunk, staged};

/// A chunk of a reduction goes through three steps, so more must be in flight than for a copy.
const CHUNKING: Chunking = Chunking { chunk: 8 * MIB, depth: 6 };

/// The most scratch memory that one chunk of a reduction takes, for all its sources.
const MAX_SCRATCH: usize = 32 * MIB;

/// All its regions have the same length.
#[derive(Clone)]
pub struct Flow {
    pub srcs: Vec<Region>,
    pub dsts: Vec<Region>,
    pub reducer: Option<Reducer>,
}

/// Where and how several sources become one.
#[derive(Clone)]
pub struct Reducer {
    pub core: Arc<Core>,
    pub scratch: Arc<Scratch>,
    pub kernel: Arc<Kernel>,
    /// The size of an element.
    pub element: usize,
}

/// The memory in which one device collects the sources of reductions.
pub struct Scratch {
    cache: Cache<Region>,
    pub context: Arc<Context>,
}

impl Scratch {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { cache: Cache::keeping(128 * MIB), context: context.clone() }
    }
}

impl Reducer {
    fn take_scratch(&self, len: usize) -> Result<Cached<'_, Region>> {
        let Scratch { cache, context } = &*self.scratch;
        cache.take(len, |len| self.core.alloc(context, len, MemoryKind::Shareable))
    }
}

impl Flow {
    /// A destination that is the source itself already has the bytes.
    pub fn copy(src: Region, mut dsts: Vec<Region>) -> Self {
        dsts.retain(|dst| !dst.is_same_as(&src));
        Self { srcs: vec![src], dsts, reducer: None }
    }

    pub fn len(&self) -> usize {
        self.srcs[0].len
    }
}

pub(super) struct PlannedFlow {
    flow: Flow,
    pub chunking: Chunking,
    /// For a reduction, the route from each source to the scratch memory.
    collect: Vec<RouteChoice>,
    /// The route to each destination.
    spread: Vec<RouteChoice>,
}

impl PlannedFlow {
    /// The flow runs beside `all` the flows of its collective, and shares the pool with them.
    pub fn new(flow: &Flow, all: &[Flow], router: &mut Router<'_>) -> Result<Self> {
        let (len, parts) = (flow.len(), flow.srcs.len());
        let slot = router
            .core
            .pool()
            .max_slot_len()
            .min((MAX_SCRATCH / parts.next_power_of_two()).max(PAGE));
        let chunk =
            CHUNKING.overlapped(len * all.len(), slot).chunk.min(len.next_multiple_of(PAGE));
        let scratch =
            flow.reducer.as_ref().map(|reducer| reducer.take_scratch(chunk * parts)).transpose()?;
        let hub = &scratch.as_deref().unwrap_or(&flow.srcs[0]).storage;
        let mut route = |src, dst| router.linear([src, dst], chunk.min(len), len);
        let collected = flow.srcs.iter().filter(|_| scratch.is_some());
        Ok(Self {
            collect: collected.map(|src| route(&src.storage, hub)).collect::<Result<_>>()?,
            spread: flow.dsts.iter().map(|dst| route(hub, &dst.storage)).collect::<Result<_>>()?,
            chunking: Chunking { chunk, depth: (CHUNKING.depth / all.len()).max(2) },
            flow: flow.clone(),
        })
    }

    pub fn chunks(&self) -> usize {
        self.chunking.count(self.flow.len())
    }

    /// The route and the length of each copy, those into scratch memory included.
    pub fn copies(&self) -> impl Iterator<Item = (Route, usize)> {
        self.collect.iter().chain(&self.spread).map(|choice| (choice.route, self.flow.len()))
    }

    /// Returns how many bytes have arrived.
    pub async fn run_chunk(&self, task: &Task, index: usize) -> Result<usize> {
        let bytes = self.chunking.nth(self.flow.len(), index);
        let (len, stride, parts) = (bytes.len(), self.chunking.chunk, self.flow.srcs.len());
        let scratch = self
            .flow
            .reducer
            .as_ref()
            .map(|reducer| reducer.take_scratch(stride * parts))
            .transpose()?;
        let mut src = ChunkEnd::of(&self.flow.srcs[0], bytes.start);
        if let Some((reducer, scratch)) = self.flow.reducer.as_ref().zip(scratch.as_deref()) {
            let reads = &ReadLimit::for_moves(parts);
            let collect = (0..parts).map(|part| {
                let (src, dst) = (
                    ChunkEnd::of(&self.flow.srcs[part], bytes.start),
                    ChunkEnd::of(scratch, part * stride),
                );
                Chunk { task, src, dst, len, choice: &self.collect[part] }.run(reads)
            });
            pipeline(task, parts, collect).await?;
            let device = scratch.storage.opencl().expect("it was allocated on a device");
            let (queue, count) = (device.context.queue(QueueRole::Compute)?, len / reducer.element);
            let args = [
                Arg::Mem(&device.mem),
                Arg::U32(count),
                Arg::U32(parts),
                Arg::U64(stride / reducer.element),
            ];
            let items = device.context.grid_for(count);
            task.run(&queue, |commands| commands.launch(&reducer.kernel, args, items)).await?;
            src = ChunkEnd::of(scratch, 0);
        }
        let to = |index: usize| Chunk {
            task,
            src,
            dst: ChunkEnd::of(&self.flow.dsts[index], bytes.start),
            len,
            choice: &self.spread[index],
        };
        spread(task, (0..self.spread.len()).map(to).collect()).await?;
        Ok(len * (self.collect.len() + self.spread.len()))
    }
}

/// Runs chunks that have the same source. Those that are staged share one read.
async fn spread(task: &Task, chunks: Vec<Chunk<'_>>) -> Result<()> {
    let (staged, others): (Vec<Chunk<'_>>, Vec<_>) =
        chunks.into_iter().partition(|chunk| chunk.choice.route == Route::Staged);
    let count = others.len() + usize::from(!staged.is_empty());
    let (staged, others, reads) = (&staged, &others, &ReadLimit::for_moves(count));
    let copies = (0..count).map(|index| async move {
        match others.get(index) {
            Some(chunk) => chunk.run(reads).await,
            None => staged::fan_out(task, staged).await,
        }
    });
    pipeline(task, count, copies).await
}
