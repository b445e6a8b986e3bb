//! A step of an exchange as a graph of commands, with the buffers, kernels and staging memory that they use.

mod run;
pub mod staging;

use std::iter;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;

use self::staging::Staging;
use super::chunk_end::{PACK_SOURCE, is_refused_rectangle, mem_of, unless_rejected};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::units::KIB;
use crate::driver::info::DeviceKind;
use crate::driver::opencl::{Arg, BoundKernel, Commands, Context, Mem, QueueRole};
use crate::driver::span::Span;
use crate::memory::storage::Storage;
use crate::planner::batch::BUFFERS_PER_LAUNCH;
use crate::planner::graph::tiles::Launch;
use crate::planner::graph::{Command, Graph, Place, Stage};
use crate::planner::route::Route;

/// Up to this many staged bytes, a GPU's driver sees a read end sooner than polling does. A longer step
/// also has other reads that may end first.
const MAX_BLOCKING: usize = 512 * KIB;

/// What the planner's numbers stand for.
pub struct Bindings {
    pub buffers: Vec<Arc<Storage>>,
    /// For each side, one of its buffers and its group.
    pub sides: Vec<(Arc<Storage>, usize)>,
    /// The bytes of the staged moves, and of the local ones.
    pub loads: [(Route, usize); 2],
}

/// Only one run at a time may enqueue its commands, although the tails of earlier runs may be pending.
pub struct CommandGraph {
    // Fields drop in this order, and the contexts in `bindings` must go last.
    nodes: Vec<BoundNode>,
    scratch: Vec<Mem>,
    pub staging: Option<Arc<Staging>>,
    graph: Graph,
    pub bindings: Bindings,
    /// Whether some driver lets only one queue at a time write a buffer.
    needs_locks: bool,
    /// Whether writes that are made before a join have to wait for markers. If not, the end of the graph's
    /// own marks and sends shows all that they need to know of the app's earlier work.
    needs_markers: bool,
    /// Whether a caller that waits does so inside the driver, and not by polling.
    blocks_for_reads: bool,
    /// Whether each side's driver took rectangles when the graph was planned.
    took_rectangles: Vec<bool>,
}

struct BoundNode {
    /// One for each of its kernel commands, with the table that it reads.
    kernels: Vec<(BoundKernel, Mem)>,
    /// The buffers that it uses, if they need locks.
    locked: Vec<usize>,
}

impl CommandGraph {
    /// Allocates the scratch memory and builds the kernels. It is `None` if a compiler rejects those.
    pub fn bind(
        graph: Graph,
        bindings: Bindings,
        staging: Option<Arc<Staging>>,
    ) -> Result<Option<Self>> {
        let contexts =
            || bindings.sides.iter().map(|(storage, _)| &storage.expect_opencl().context);
        let allocate = |&(side, len): &(usize, usize)| {
            Mem::create(&bindings.sides[side].0.expect_opencl().context, len)
        };
        let opens =
            |side| graph.nodes.iter().any(|node| node.side == side && is_opening(node.stage));
        // The first run pays for the queues that later runs may need.
        for context in contexts().filter(|context| context.concurrent_ranges) {
            context.queue(QueueRole::Write)?;
        }
        let mut bound = Self {
            nodes: Vec::new(),
            scratch: graph.scratch.iter().map(allocate).try_collect()?,
            staging,
            needs_locks: contexts().any(|context| !context.concurrent_ranges),
            needs_markers: !(0..bindings.sides.len()).all(opens),
            // Polling would take a core from a CPU device.
            blocks_for_reads: graph.staging_len <= MAX_BLOCKING
                || contexts().all(|context| context.info().kind == DeviceKind::Cpu),
            took_rectangles: contexts().map(|one| one.takes_rectangles.load(Relaxed)).collect(),
            graph,
            bindings,
        };
        for node in &bound.graph.nodes {
            let mut kernels = Vec::new();
            for command in &node.commands {
                let Command::Kernel(launch) = command else { continue };
                let context = bound.context(node.side);
                match unless_rejected(context, bound.bind_launch(context, launch))? {
                    Some(kernel) => kernels.push(kernel),
                    None => return Ok(None),
                }
            }
            let places = node.places.iter().flatten().filter(|_| bound.needs_locks);
            let locked = places.map(|place| place.buffer).sorted().dedup().collect();
            bound.nodes.push(BoundNode { kernels, locked });
        }
        Ok(Some(bound))
    }

    fn bind_launch(&self, context: &Context, launch: &Launch) -> Result<(BoundKernel, Mem)> {
        let Launch { buffers, tiles, lanes } = launch;
        let table = Mem::holding(context, bytemuck::cast_slice(tiles))?;
        let buffers = buffers.iter().map(|&buffer| Arg::Mem(self.mem(buffer)));
        let buffers = buffers.chain(iter::repeat(Arg::Null)).take(BUFFERS_PER_LAUNCH);
        let args = [Arg::Mem(&table), Arg::U32(*lanes), Arg::U32(tiles.len())];
        let (args, items) =
            (args.into_iter().chain(buffers), context.grid_for(tiles.len() * lanes));
        Ok((context.bind_kernel(PACK_SOURCE, c"move_tiles", args, items)?, table))
    }

    pub fn is_long(&self) -> bool {
        self.graph.is_long
    }

    /// Whether a driver has refused a rectangle since, so that a new graph would be quicker.
    pub fn is_outdated(&self) -> bool {
        let takes = |side| self.context(side).takes_rectangles.load(Relaxed);
        self.took_rectangles.iter().enumerate().any(|(side, &took)| took && !takes(side))
    }

    /// Whether no other side follows this side's queue.
    fn is_alone(&self, side: usize) -> bool {
        let sides = &self.bindings.sides;
        sides.iter().filter(|(_, group)| *group == sides[side].1).count() == 1
    }

    fn context(&self, side: usize) -> &Context {
        &self.bindings.sides[side].0.expect_opencl().context
    }

    fn mem(&self, buffer: usize) -> &Mem {
        match self.bindings.buffers.get(buffer) {
            Some(storage) => mem_of(storage),
            None => &self.scratch[buffer - self.bindings.buffers.len()],
        }
    }

    /// Enqueues the commands of a node. `staging` is the run's set, if the node needs one.
    fn enqueue<'a>(
        &self,
        index: usize,
        commands: &mut Commands<'a>,
        staging: Option<Span<'a>>,
    ) -> Result<()> {
        let (node, mut kernels) = (&self.graph.nodes[index], self.nodes[index].kernels.iter());
        if node.stage == Stage::Mark {
            return commands.mark();
        }
        for (number, command) in node.commands.iter().enumerate() {
            match *command {
                Command::Host(direction, place, at) => {
                    let host = staging.expect("the node has waited for it");
                    let host = host.part(at, place.rect.bytes());
                    self.copy_host(node.side, commands, place, host, direction)
                }
                Command::Copy(ends) => {
                    let [src, dst] = ends.map(|end| (self.mem(end.buffer), end.rect.offset));
                    commands.copy(src, dst, ends[0].rect.bytes())
                }
                Command::Kernel(_) => {
                    let (kernel, _) = kernels.next().expect("each has been bound");
                    match number + 1 < node.commands.len() {
                        true => commands.launch_ahead(kernel),
                        false => commands.launch_bound(kernel),
                    }
                }
            }?;
        }
        Ok(())
    }

    fn copy_host<'a>(
        &self,
        side: usize,
        commands: &mut Commands<'a>,
        Place { buffer, rect }: Place,
        host: Span<'a>,
        direction: Direction,
    ) -> Result<()> {
        let mem = self.mem(buffer);
        if rect.is_contiguous() {
            return commands.copy_host(mem, rect.offset, host, direction);
        }
        let outcome = commands.copy_rect_host(mem, rect, host, direction);
        if !is_refused_rectangle(self.context(side), &outcome) {
            return outcome;
        }
        rect.each_row().enumerate().try_for_each(|(number, row)| {
            commands.copy_host(mem, row.start, host.part(number * row.len(), row.len()), direction)
        })
    }
}

/// Whether nodes of this stage go into the app's queue as soon as a step starts.
fn is_opening(stage: Stage) -> bool {
    matches!(stage, Stage::Mark | Stage::Send)
}
