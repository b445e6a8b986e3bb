//! Finds the moves of an exchange that one graph of commands can make, and has that graph planned.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::core::moves::Move;
use crate::core::routing::Router;
use crate::driver::info::DeviceKind;
use crate::driver::opencl::Queue;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::storage::Storage;
use crate::planner::batch::LONG_PIECE;
use crate::planner::choice::WORTH_MAPPING;
use crate::planner::graph::{Abilities, Buffer, Graph, Place, Request, Side};
use crate::planner::rect::PackMethod;
use crate::planner::route::Route;
use crate::route::app_queues::Homes;
use crate::route::chunk_end::ChunkEnd;
use crate::route::graph::staging::Staging;
use crate::route::graph::{Bindings, CommandGraph};

/// More moves than this are packed a chunk at a time, which takes less memory.
pub(super) const MAX_GRAPH_MOVES: usize = 1 << 16;

/// Moves between OpenCL buffers, each with its route, which is `staged` or `local`.
pub(super) type GraphMoves = Vec<(Move, Route)>;

/// A graph, and the app's queues if it runs in them.
pub struct PlannedGraph {
    pub commands: CommandGraph,
    pub homes: Option<Arc<Homes>>,
}

fn is_on_cpu(storage: &Storage) -> bool {
    storage.expect_opencl().context.info().kind == DeviceKind::Cpu
}

impl Router<'_> {
    /// The route of these moves between two locations, if a graph can take it.
    pub(super) fn graph_route(&mut self, moves: &[Move]) -> Option<Route> {
        let suits = |storage: &Arc<Storage>| {
            storage.opencl().is_some_and(|OpenClMemory { mem, context, .. }| {
                mem.image.is_none() && !context.info().quirks.single_threaded
            })
        };
        if !moves.iter().flat_map(|mv| &mv.storages).all(suits) {
            return None;
        }
        // The longest move decides, since it has most to gain from a route that needs no staging.
        let longest = moves.iter().max_by_key(|mv| mv.len())?;
        let is_whole = longest.is_linear() && (moves.len() == 1 || longest.len() >= LONG_PIECE);
        let bytes = if is_whole { longest.len() } else { moves.iter().map(Move::len).sum() };
        let are_cpus = longest.storages.iter().all(|end| is_on_cpu(end));
        match self.route(longest.storages.each_ref(), is_whole, bytes).ok()? {
            Route::Staged if is_whole && self.core.compression.applies_to(bytes) => None,
            Route::Mapped if self.forced.is_none() && bytes < WORTH_MAPPING && are_cpus => {
                Some(Route::Staged)
            }
            route @ (Route::Staged | Route::Local) => Some(route),
            _ => None,
        }
    }

    /// With `app_queues`, the graph is all of its plan, and runs in those queues if they are exactly the
    /// queues of its buffers. It is `None` if the moves are better made one by one.
    pub(super) fn graph(
        &self,
        moves: &GraphMoves,
        overwritten: &FxHashSet<u64>,
        app_queues: Option<&[Arc<Queue>]>,
    ) -> Result<Option<PlannedGraph>> {
        let is_tied = self.forced != Some(Route::Staged);
        let in_app_queues = app_queues.is_some_and(|queues| can_run_in(queues, moves, is_tied));
        if moves.len() < if in_app_queues { 1 } else { 2 } {
            return Ok(None);
        }
        let mut ends = Ends { in_app_queues, is_tied, ..Ends::default() };
        let [staged, local] = [Route::Staged, Route::Local].map(|wanted| {
            let by_route = moves.iter().filter(|(_, route)| *route == wanted);
            by_route.map(|(mv, _)| [0, 1].map(|end| ends.place(mv, end))).collect_vec()
        });
        let bytes = |moves: &[[Place; 2]]| moves.iter().map(|ends| ends[0].rect.bytes()).sum();
        let loads = [(Route::Staged, bytes(&staged)), (Route::Local, bytes(&local))];
        if !self.core.pool().could_lend_whole_arena(loads[0].1) {
            return Ok(None);
        }
        let Some(graph) = Graph::plan(Request {
            sides: &ends.sides,
            buffers: &ends.buffers,
            abilities: &ends,
            staged,
            local,
            overwritten: overwritten.iter().copied().collect(),
            in_app_queues,
        }) else {
            return Ok(None);
        };
        let mut staging = None;
        if graph.staging_len > 0 {
            staging = self.staging_for(&graph, &ends)?;
            if staging.is_none() {
                return Ok(None);
            }
        }
        let homes = in_app_queues.then(|| Arc::new(ends.homes()));
        let groups = ends.sides.iter().map(|side| side.group);
        let sides = ends.side_storages.into_iter().zip(groups).collect();
        let bindings = Bindings { buffers: ends.storages, sides, loads };
        let commands = CommandGraph::bind(graph, bindings, staging)?;
        Ok(commands.map(|commands| PlannedGraph { commands, homes }))
    }

    fn staging_for(&self, graph: &Graph, ends: &Ends) -> Result<Option<Arc<Staging>>> {
        let targets = ends.side_storages.iter().filter_map(|side| side.pin_target()).collect_vec();
        if let Some(kept) = self.staging.iter().find(|old| old.serves(graph.staging_len, &targets))
        {
            return Ok(Some(kept.clone()));
        }
        // Only a step that can be joined has writes under way when the next begins.
        let sets = if ends.in_app_queues { 2 } else { 1 };
        Ok(Staging::allocate(self.core.pool(), graph.staging_len, sets, &targets)?.map(Arc::new))
    }
}

/// Whether each buffer has one of the queues, and each queue a buffer. Sides that are not tied to each
/// other must not share an allocation either.
fn can_run_in(queues: &[Arc<Queue>], moves: &GraphMoves, is_tied: bool) -> bool {
    let storages = moves.iter().flat_map(|(mv, _)| &mv.storages);
    let named = storages.map(|storage| Some((storage.allocation.space, storage.app_queue()?.id)));
    let Some(named) = named.collect::<Option<FxHashSet<_>>>() else { return false };
    let spaces: FxHashSet<_> = named.iter().map(|&(space, _)| space).collect();
    queues.iter().all(|queue| named.iter().any(|&(_, id)| id == queue.id))
        && (is_tied || spaces.len() == named.len())
}

/// Numbers the buffers and the sides of a graph's moves.
#[derive(Default)]
struct Ends {
    in_app_queues: bool,
    /// Whether the app's queues of one context follow each other. They do not if staging is forced, so
    /// that they behave as the queues of two cards would.
    is_tied: bool,
    buffers: Vec<Buffer>,
    storages: Vec<Arc<Storage>>,
    /// The index of each buffer, by its handle and its side.
    indices: FxHashMap<[usize; 2], usize>,
    sides: Vec<Side>,
    /// The first buffer of each side.
    side_storages: Vec<Arc<Storage>>,
}

impl Ends {
    fn place(&mut self, mv: &Move, end: usize) -> Place {
        let storage = &mv.storages[end];
        let (side, handle) = (self.side(storage), storage.expect_opencl().mem.raw().addr());
        let buffer = *self.indices.entry([handle, side]).or_insert_with(|| {
            let (space, base) = (storage.allocation.space, storage.base);
            self.buffers.push(Buffer { side, space, base, handle });
            self.storages.push(storage.clone());
            self.buffers.len() - 1
        });
        Place { buffer, rect: mv.rects[end] }
    }

    fn side(&mut self, storage: &Arc<Storage>) -> usize {
        let key = |storage: &Storage| match storage.app_queue() {
            Some(queue) if self.in_app_queues => queue.id,
            _ => storage.location(),
        };
        if let Some(known) = self.side_storages.iter().position(|other| key(other) == key(storage))
        {
            return known;
        }
        let context = |storage: &Storage| storage.expect_opencl().context.raw();
        let is_tied_to = |other: &Arc<Storage>| {
            self.in_app_queues && self.is_tied && context(other) == context(storage)
        };
        let index = self.sides.len();
        self.sides.push(Side {
            group: self.side_storages.iter().position(is_tied_to).unwrap_or(index),
            location: storage.location(),
            is_cpu: is_on_cpu(storage),
            has_own_queues: storage.expect_opencl().required_queue().is_none(),
        });
        self.side_storages.push(storage.clone());
        index
    }

    fn homes(&self) -> Homes {
        let queues = self.side_storages.iter().filter_map(|side| side.app_queue()).cloned();
        let queues = queues.collect_vec();
        let spaces = self.buffers.iter().map(|buffer| (buffer.space, queues[buffer.side].id));
        let mut buffers = self.storages.iter().map(|storage| storage.expect_opencl());
        Homes {
            spaces: spaces.sorted().dedup().collect(),
            queues,
            borrows_memory: buffers.clone().any(|buffer| buffer.mem.is_in_host_memory()),
            holds_locks: buffers.any(|buffer| !buffer.context.concurrent_ranges),
        }
    }
}

impl Abilities for Ends {
    fn by_command(&self, Place { buffer, rect }: Place, direction: Direction) -> bool {
        let storage = &self.storages[buffer];
        let is_one_command = rect.is_contiguous()
            || ChunkEnd::Rows(storage, rect).pack_method(direction) == PackMethod::Driver;
        is_one_command && storage.expect_opencl().mem.is_open_to_host(direction)
    }

    fn by_kernel(&self, buffer: usize, direction: Direction) -> bool {
        let OpenClMemory { mem, context, .. } = self.storages[buffer].expect_opencl();
        context.builds_kernels.load(Relaxed) && mem.is_open_to_kernels(direction)
    }
}
