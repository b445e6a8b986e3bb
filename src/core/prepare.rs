//! Turns moves into a plan. It groups them by pair of devices, packs the short ones, and chooses routes.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::core::channel::{self, Neighbour};
use crate::core::flow::PlannedFlow;
use crate::core::graph::{GraphMoves, MAX_GRAPH_MOVES, PlannedGraph};
use crate::core::moves::{Lifespan, Move, Moves, Operation, RankMoves};
use crate::core::plan::{Pipeline, Plan, Stage, Step};
use crate::core::routing::Router;
use crate::core::{Core, conflicts, snapshots};
use crate::driver::rect::Rect;
use crate::memory::access::Access;
use crate::memory::storage::{Storage, streams_of};
use crate::planner::batch::{LONG_PIECE, LONG_PINNED_PIECE, PackedChunk, Piece};
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::route::Route;
use crate::planner::{batch, rect};
use crate::route::chunk_end::ChunkEnd;
use crate::route::remote::cargo::Cargo;
use crate::schedule::{JobClass, JobSpec};

/// The moves from one location to another.
#[derive(Default)]
struct Pair<'a> {
    pieces: Vec<Piece>,
    rects: Vec<&'a Move>,
}

impl Core {
    /// `forced` is the engine's forced route, or `None` for a move that is a step of something larger.
    pub fn prepare_one(
        &self,
        operation: &'static str,
        mv: Move,
        forced: Option<Route>,
    ) -> Result<Plan> {
        if mv.storages[0].allocation.space == mv.storages[1].allocation.space
            && let Some([first, second]) =
                mv.access(Direction::Read).bytes.first_overlap(&mv.access(Direction::Write).bytes)
        {
            let allocation = &mv.storages[0].allocation;
            return Err(Error::source_overlaps(
                allocation.offsets_of(&first),
                allocation.offsets_of(&second),
            ));
        }
        let mut router = Router::new(self, forced);
        let choice = router.for_move(&mv, mv.len())?;
        let compressor = router.compressor(&mv, &choice);
        Ok(Plan::of_one(operation, mv, choice, compressor, router.probes))
    }

    /// It takes O(n log n) for n pieces and rows, and builds the kernels that the moves need.
    pub fn prepare(&self, moves: &Moves) -> Result<Plan> {
        self.prepare_in_place_of(moves, None)
    }

    /// As `prepare`, with the staging memory of an old plan that will not run again.
    pub(super) fn prepare_in_place_of(&self, moves: &Moves, old: Option<&Plan>) -> Result<Plan> {
        let (accesses, overwritten) = conflicts::check(moves)?;
        let staging = old.and_then(|old| old.graph()?.staging.clone());
        let mut router =
            Router { operation: moves.operation, staging, ..Router::new(self, self.forced) };
        let (mut snapshots, mut split) = (None, None);
        let mut stage = match router.whole_graph(moves, &overwritten)? {
            Some(graph) => Stage { graph: Some(Box::new(graph)), ..Stage::default() },
            None if overwritten.is_empty() => router.stage(moves)?,
            None => {
                let [set_aside, rest] = split.insert(snapshots::split(moves, &overwritten)?);
                let mut unforced = Router { operation: moves.operation, ..Router::new(self, None) };
                snapshots = Some(Box::new(unforced.stage(set_aside)?));
                router.stage(rest)?
            }
        };
        let neighbours = self.neighbours(split.as_ref().map_or(moves, |[_, rest]| rest))?;
        for flow in &moves.flows {
            let planned = PlannedFlow::new(flow, &moves.flows, &mut router)?;
            stage.pipelines.push(Pipeline::new([Step::Flow(Box::new(planned))]));
        }
        let (route, bytes) = main_route_and_bytes(&stage, moves.operation == Operation::Batch);
        if let Some(forced) = self.forced.filter(|forced| forced.is_peer())
            && moves.operation.is_exchange()
            && moves.are_all_within_contexts()
        {
            let reason = "each of its moves stays in one context";
            return Err(Error::RouteUnavailable { route: forced.name(), reason });
        }
        let to_enqueue = runs_in_streams(moves, &accesses)
            .then(|| bytes + neighbours.iter().map(Neighbour::to_enqueue).sum::<usize>());
        let (route, class) = if !neighbours.is_empty() {
            (Route::Network, JobClass::Remote)
        } else if stage.graph.as_ref().is_some_and(|graph| graph.homes.is_some())
            || to_enqueue.is_some()
        {
            (route, JobClass::InAppQueues)
        } else {
            // Plans on the same set of devices share a class.
            let locations = moves.storages().map(|storage| storage.location()).sorted().dedup();
            let devices = locations.fold(0, |hash: u64, id| hash.rotate_left(16) ^ id);
            (route, JobClass::copy(devices, u64::MAX, bytes))
        };
        let bytes = bytes + neighbours.iter().map(Neighbour::bytes).sum::<usize>();
        Ok(Plan {
            spec: JobSpec { operation: moves.operation.name(), route, bytes, class, accesses },
            snapshots,
            neighbours,
            moves: stage,
            app_streams: streams_of(moves.storages()),
            to_enqueue,
            app_queues: moves.app_queues.clone(),
            required_queues: moves
                .storages()
                .filter_map(|storage| Some(storage.opencl()?.required_queue()?.id))
                .sorted()
                .dedup()
                .collect(),
            probes: router.probes,
        })
    }

    fn neighbours(&self, moves: &Moves) -> Result<Vec<Neighbour>> {
        if moves.ranks.is_empty() {
            return Ok(Vec::new());
        }
        let buffers: Arc<[_]> = moves.buffers.iter().cloned().collect();
        let cargo = |rank: &RankMoves, direction: Direction| {
            // The pieces of one tag stay in the order added.
            let mut items = rank.items[direction.index()].clone();
            if !items.is_sorted_by_key(|item| item.tag) {
                Arc::make_mut(&mut items).sort_by_key(|item| item.tag);
            }
            let cargo = Cargo::new(direction, buffers.clone(), items)?;
            let chunk = channel::chunk_len(cargo.len);
            cargo.prepared(self.compression, chunk)
        };
        let neighbour = |rank: &RankMoves| {
            let cargoes = [cargo(rank, Direction::Read)?, cargo(rank, Direction::Write)?];
            Ok(Neighbour { channel: rank.channel.clone(), cargoes, compression: self.compression })
        };
        moves.ranks.iter().map(neighbour).collect()
    }
}

/// The route that carries the most bytes, and the bytes of all routes. Unless `counts_local`, moves
/// within a device name the route only if there are no others.
fn main_route_and_bytes(stage: &Stage, counts_local: bool) -> (Route, usize) {
    let mut loads = SmallVec::<[(Route, usize); 2]>::new();
    stage.for_each_copy(|route, bytes| match loads.iter_mut().find(|load| load.0 == route) {
        Some(load) => load.1 += bytes,
        None => loads.push((route, bytes)),
    });
    let main =
        loads.iter().max_by_key(|&&(route, bytes)| (counts_local || route != Route::Local, bytes));
    let when_empty = if counts_local { Route::Staged } else { Route::Local };
    (main.map_or(when_empty, |load| load.0), loads.iter().map(|load| load.1).sum())
}

/// Groups the moves by their two locations, and merges the pieces that continue each other.
fn pairs(moves: &Moves) -> Vec<Pair<'_>> {
    let mut pairs = BTreeMap::<[u64; 2], Pair<'_>>::new();
    for alike in moves.pieces.chunk_by(|a, b| a.buffers == b.buffers) {
        let locations = alike[0].buffers.map(|buffer| moves.buffers[buffer as usize].location());
        pairs.entry(locations).or_default().pieces.extend(alike);
    }
    for (mv, _) in &moves.rects {
        let locations = mv.storages.each_ref().map(|end| end.location());
        pairs.entry(locations).or_default().rects.push(mv);
    }
    pairs.values_mut().for_each(|pair| batch::merge(&mut pair.pieces));
    pairs.into_values().collect()
}

/// Whether the moves are a step of a time loop on CUDA memory alone, which then begins behind the app's work.
fn runs_in_streams(moves: &Moves, accesses: &[Access]) -> bool {
    let host_space = moves.buffers[0].allocation.space;
    moves.operation == Operation::Exchange(Lifespan::ManyRuns)
        && moves.app_queues.is_empty()
        && !accesses.is_empty()
        && accesses.iter().all(|access| access.allocation.space != host_space)
        && moves.storages().all(|storage| storage.cuda().is_some() || storage.is_address_space())
}

/// Only an exchange that lasts can make up for what a graph costs to build.
fn is_worth_a_graph(moves: &Moves) -> bool {
    moves.operation == Operation::Exchange(Lifespan::ManyRuns)
        && moves.pieces.len() + moves.rects.len() <= MAX_GRAPH_MOVES
}

impl Router<'_> {
    /// The pair's moves with their route, if a graph can make them.
    fn graph_moves(&mut self, pair: &Pair<'_>, moves: &Moves) -> Option<GraphMoves> {
        let pieces = pair.pieces.iter().map(|piece| moves.move_of(piece));
        let all = pieces.chain(pair.rects.iter().map(|&mv| mv.clone())).collect_vec();
        let route = self.graph_route(&all)?;
        Some(all.into_iter().map(|mv| (mv, route)).collect())
    }

    /// One graph for all the moves, which can then run in the app's queues and needs no snapshots.
    fn whole_graph(
        &mut self,
        moves: &Moves,
        overwritten: &FxHashSet<u64>,
    ) -> Result<Option<PlannedGraph>> {
        if !is_worth_a_graph(moves) || !moves.ranks.is_empty() {
            return Ok(None);
        }
        let all: Option<Vec<_>> =
            pairs(moves).iter().map(|pair| self.graph_moves(pair, moves)).collect();
        let Some(all) = all else { return Ok(None) };
        let has_streams = moves.storages().any(|storage| !storage.streams.is_empty());
        let app_queues = (!has_streams).then_some(&moves.app_queues[..]);
        self.graph(&all.concat(), overwritten, app_queues)
    }

    /// A graph for the moves that suit one, and a pipeline for each other pair of locations, so that
    /// unrelated pairs never wait for each other. No destination overlaps a source.
    fn stage(&mut self, moves: &Moves) -> Result<Stage> {
        let (mut pairs, mut graph) = (pairs(moves), None);
        if is_worth_a_graph(moves) {
            let taken = pairs.iter().map(|pair| self.graph_moves(pair, moves)).collect_vec();
            let all = taken.iter().flatten().flatten().cloned().collect();
            graph = self.graph(&all, &FxHashSet::default(), None)?.map(Box::new);
            let mut is_taken = taken.iter().map(|pair| pair.is_some() && graph.is_some());
            pairs.retain(|_| is_taken.next() == Some(false));
        }
        let buffers = moves.buffers.iter().cloned().collect();
        let pipelines = pairs.into_iter().map(|pair| self.pipeline(pair, moves, &buffers));
        Ok(Stage { graph, pipelines: pipelines.try_collect()? })
    }

    fn pipeline(
        &mut self,
        Pair { mut pieces, rects }: Pair<'_>,
        moves: &Moves,
        buffers: &Arc<[Arc<Storage>]>,
    ) -> Result<Pipeline> {
        let total =
            pieces.iter().map(|piece| piece.len).chain(rects.iter().map(|mv| mv.len())).sum();
        let least = LONG_PIECE.min(self.core.pool().max_slot_len());
        let is_pinned = |piece: &Piece| {
            let [src, dst] = piece.buffers.map(|buffer| &buffers[buffer as usize]);
            let ends = src.towards(dst);
            ends.pinned
                && !(ends.src.on_host && ends.dst.on_host)
                && (ends.src.host || ends.dst.host)
        };
        let is_long = |piece: &mut Piece| {
            piece.len >= least || piece.len >= LONG_PINNED_PIECE && is_pinned(piece)
        };
        let mut long: Vec<_> = pieces.extract_if(.., is_long).collect();
        if pieces.len() == 1 {
            long.append(&mut pieces);
        }
        let mut steps = self.pack(&pieces, buffers)?;
        for mv in long.iter().map(|piece| moves.move_of(piece)).chain(rects.into_iter().cloned()) {
            let choice = self.for_move(&mv, total)?;
            let compressor = self.compressor(&mv, &choice);
            steps.push(Step::of(mv, choice, compressor));
        }
        Ok(Pipeline::new(steps))
    }

    fn pack(&mut self, pieces: &[Piece], buffers: &Arc<[Arc<Storage>]>) -> Result<Vec<Step>> {
        if pieces.is_empty() {
            return Ok(Vec::new());
        }
        // Padding adds up to 15 bytes to a piece.
        let (bytes, slot) =
            (pieces.iter().map(|piece| piece.len + 15).sum(), self.core.pool().max_slot_len());
        let mut chunking = Chunking::STAGED.overlapped(bytes, slot);
        chunking.chunk = chunking.chunk.max(LONG_PIECE).min(slot);
        let chunks =
            batch::pack(pieces, |buffer| buffers[buffer as usize].allocation.id, chunking.chunk);
        let plan_chunk = |chunk: PackedChunk| {
            let storages =
                chunk.ends.each_ref().map(|layout| &buffers[layout.runs[0].buffer as usize]);
            let ends = chunk.ends.each_ref().map(|layout| ChunkEnd::pieces(buffers, layout));
            let choice = self.packed(storages, ends, chunk.len, chunking)?;
            Ok(Step::Packed(Box::new(chunk), buffers.clone(), choice))
        };
        chunks.into_iter().map(plan_chunk).collect()
    }

    /// `total` counts all the bytes that go between the same two locations.
    fn for_move(&mut self, mv: &Move, total: usize) -> Result<RouteChoice> {
        let storages = mv.storages.each_ref();
        if mv.is_linear() {
            return self.linear(storages, mv.len(), total);
        }
        let ends = |rects: [Rect; 2]| [0, 1].map(|end| ChunkEnd::rows(storages[end], rects[end]));
        let touches_host = storages.iter().any(|storage| storage.is_host());
        let chunking = if touches_host { Chunking::THREADED } else { Chunking::STAGED };
        let mut chunking = chunking.overlapped(total, self.core.pool().max_slot_len());
        // A chunk must not end within a pixel.
        chunking.chunk -= chunking.chunk % mv.pixel_size().unwrap_or(1);
        let first = ends(rect::cut(mv.rects, chunking.chunk).1(0));
        let choice = self.packed(storages, first, mv.len(), chunking)?;
        // CUDA's kernel copies rows to rows, with no scratch memory to fit in.
        let is_one_kernel = choice.route == Route::Local && storages[0].cuda().is_some();
        Ok(if is_one_kernel {
            RouteChoice { chunking: Chunking::ON_DEVICE, ..choice }
        } else {
            choice
        })
    }
}
