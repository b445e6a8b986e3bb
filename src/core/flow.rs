//! The moves of a collective that have several ends: one source, or a reduction of several, goes
//! to some destinations.

use crate::base::error::Result;
use crate::base::units::{MIB, PAGE};
use crate::core::reducer::Reducer;
use crate::core::routing::Router;
use crate::memory::region::Region;
use crate::planner::arithmetic::ReduceLaunch;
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
        let longest = (MAX_SCRATCH / parts.next_power_of_two()).max(PAGE);
        let slot = router.core.pool().max_slot_len().min(longest);
        // Within one CUDA context there is no link to keep busy, and each chunk costs a wait.
        let first = &flow.srcs[0].storage;
        let mut ends = flow.srcs.iter().chain(&flow.dsts);
        let is_in_one_stream = flow.reducer.is_some()
            && first.cuda().is_some()
            && ends.all(|end| end.storage.location() == first.location());
        let chunk = if is_in_one_stream {
            longest
        } else {
            CHUNKING.overlapped(len * all.len(), slot).chunk
        };
        let chunk = chunk.min(len.next_multiple_of(PAGE));
        let scratch =
            flow.reducer.as_ref().map(|reducer| reducer.take_scratch(chunk * parts)).transpose()?;
        let hub = &scratch.as_deref().unwrap_or(&flow.srcs[0]).storage;
        let mut route = |src, dst| router.linear([src, dst], chunk.min(len), len);
        let collected = flow.srcs.iter().filter(|_| scratch.is_some());
        // The scratch memory of the chunks in flight should fit in what a device keeps.
        let depth = (CHUNKING.depth / all.len()).min(4 * longest / chunk).max(2);
        Ok(Self {
            collect: collected.map(|src| route(&src.storage, hub)).collect::<Result<_>>()?,
            spread: flow.dsts.iter().map(|dst| route(hub, &dst.storage)).collect::<Result<_>>()?,
            chunking: Chunking { chunk, depth },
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
        let to_each_destination = |src| {
            self.flow.dsts.iter().zip(&self.spread).map(move |(dst, choice)| Chunk {
                task,
                src,
                dst: ChunkEnd::of(dst, bytes.start),
                len,
                choice,
            })
        };
        let Some(reducer) = &self.flow.reducer else {
            let src = ChunkEnd::of(&self.flow.srcs[0], bytes.start);
            spread(task, to_each_destination(src).collect()).await?;
            return Ok(len * self.spread.len());
        };
        let scratch = &*reducer.take_scratch(stride * parts)?;
        let from_each_source = (0..parts).map(|part| Chunk {
            task,
            src: ChunkEnd::of(&self.flow.srcs[part], bytes.start),
            dst: ChunkEnd::of(scratch, part * stride),
            len,
            choice: &self.collect[part],
        });
        let is_enqueued = |chunk: &Chunk<'_>| reducer.enqueues(chunk.choice.route);
        let (before, collected): (Vec<_>, Vec<_>) = from_each_source.partition(is_enqueued);
        let (after, others): (Vec<_>, Vec<_>) =
            to_each_destination(ChunkEnd::of(scratch, 0)).partition(is_enqueued);
        let (collected, reads) = (&collected, &ReadLimit::for_moves(parts));
        pipeline(task, parts, (0..collected.len()).map(|part| collected[part].run(reads))).await?;
        let (reduction, element) = (reducer.arithmetic.reduction, reducer.arithmetic.element());
        let launch =
            ReduceLaunch { reduction, count: len / element, parts, stride: stride / element };
        reducer.run(task, scratch, launch, [&before, &after]).await?;
        spread(task, others).await?;
        Ok(len * (parts + self.spread.len()))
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
