//! Turns moves into a plan. It groups them by pair of devices, packs the short ones, and chooses routes.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::MIB;
use crate::core::flow::PlannedFlow;
use crate::core::moves::{Move, Moves, Operation};
use crate::core::plan::{Pipeline, Plan, Step};
use crate::core::routing::Router;
use crate::core::{Core, conflicts};
use crate::driver::rect::Rect;
use crate::memory::storage::Storage;
use crate::planner::batch::{PackedChunk, Piece};
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::route::Route;
use crate::planner::{batch, rect};
use crate::route::chunk_end::ChunkEnd;
use crate::schedule::{JobClass, JobSpec};

/// From this length on, a piece's own commands cost less than packing it.
const LONG_PIECE: usize = MIB;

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
        one: Move,
        forced: Option<Route>,
    ) -> Result<Plan> {
        if one.storages[0].allocation.space == one.storages[1].allocation.space
            && let Some([first, second]) =
                one.access(Direction::Read).bytes.first_overlap(&one.access(Direction::Write).bytes)
        {
            let allocation = &one.storages[0].allocation;
            return Err(Error::source_overlaps(
                allocation.offsets_of(&first),
                allocation.offsets_of(&second),
            ));
        }
        let mut router = Router::new(self, forced);
        let choice = router.for_move(&one, one.len())?;
        let compressor = router.compressor(&one, &choice);
        Ok(Plan::of_one(operation, one, choice, compressor, router.probes))
    }

    /// It takes O(n log n) for n pieces and rows, and builds the kernels that the moves need.
    pub fn prepare(&self, moves: &Moves) -> Result<Plan> {
        let (accesses, overwritten) = conflicts::check(moves)?;
        let mut router = Router::new(self, self.forced);
        router.forces_local_moves = moves.operation == Operation::Batch;
        let (snapshots, mut pipelines) = if overwritten.is_empty() {
            (Vec::new(), router.pipelines(moves)?)
        } else {
            let [snapshots, rest] = conflicts::split_at_snapshots(moves, &overwritten)?;
            (Router::new(self, None).pipelines(&snapshots)?, router.pipelines(&rest)?)
        };
        for flow in &moves.flows {
            let planned = PlannedFlow::new(flow, &moves.flows, &mut router)?;
            pipelines.push(Pipeline::new([Step::Flow(Box::new(planned))]));
        }
        let (route, bytes) = main_route_and_bytes(&pipelines, router.forces_local_moves);
        // Plans on the same set of devices share a class.
        let locations = moves.storages().map(|storage| storage.location()).sorted().dedup();
        let class = JobClass::copy(
            locations.fold(0, |hash, id| hash.rotate_left(16) ^ id),
            u64::MAX,
            bytes,
        );
        let with_streams = moves.storages().filter(|storage| !storage.streams.is_empty());
        Ok(Plan {
            spec: JobSpec { operation: moves.operation.name(), route, bytes, class, accesses },
            snapshots,
            pipelines: pipelines.into(),
            with_streams: with_streams
                .cloned()
                .sorted_by_key(Arc::as_ptr)
                .dedup_by(Arc::ptr_eq)
                .collect(),
            app_queues: moves.app_queues.clone(),
            probes: router.probes,
        })
    }
}

/// The route that carries the most bytes, and the bytes of all routes. Unless `counts_local`, moves
/// within a device name the route only if there are no others.
fn main_route_and_bytes(pipelines: &[Pipeline], counts_local: bool) -> (Route, usize) {
    let mut loads = SmallVec::<[(Route, usize); 2]>::new();
    for step in pipelines.iter().flat_map(Pipeline::steps) {
        step.for_each_copy(|route, bytes| match loads.iter_mut().find(|load| load.0 == route) {
            Some(load) => load.1 += bytes,
            None => loads.push((route, bytes)),
        });
    }
    let main =
        loads.iter().max_by_key(|&&(route, bytes)| (counts_local || route != Route::Local, bytes));
    let when_empty = if counts_local { Route::Staged } else { Route::Local };
    (main.map_or(when_empty, |load| load.0), loads.iter().map(|load| load.1).sum())
}

impl Router<'_> {
    /// One pipeline for each pair of locations, so that unrelated pairs never wait for each other.
    fn pipelines(&mut self, moves: &Moves) -> Result<Vec<Pipeline>> {
        let mut pairs = BTreeMap::<[u64; 2], Pair<'_>>::new();
        for alike in moves.pieces.chunk_by(|a, b| a.buffers == b.buffers) {
            let locations =
                alike[0].buffers.map(|buffer| moves.buffers[buffer as usize].location());
            pairs.entry(locations).or_default().pieces.extend(alike);
        }
        for (one, _) in &moves.rects {
            pairs
                .entry(one.storages.each_ref().map(|end| end.location()))
                .or_default()
                .rects
                .push(one);
        }
        let buffers = moves.buffers.iter().cloned().collect();
        pairs.into_values().map(|pair| self.pipeline(pair, moves, &buffers)).collect()
    }

    fn pipeline(
        &mut self,
        Pair { mut pieces, rects }: Pair<'_>,
        moves: &Moves,
        buffers: &Arc<[Arc<Storage>]>,
    ) -> Result<Pipeline> {
        batch::merge(&mut pieces);
        let total =
            pieces.iter().map(|piece| piece.len).chain(rects.iter().map(|one| one.len())).sum();
        let least = LONG_PIECE.min(self.core.pool().max_slot_len());
        let mut long: Vec<_> = pieces.extract_if(.., |piece| piece.len >= least).collect();
        if pieces.len() == 1 {
            long.append(&mut pieces);
        }
        let mut steps = self.pack(&pieces, buffers)?;
        for one in long.iter().map(|piece| moves.move_of(piece)).chain(rects.into_iter().cloned()) {
            let choice = self.for_move(&one, total)?;
            let compressor = self.compressor(&one, &choice);
            steps.push(Step::of(one, choice, compressor));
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
    fn for_move(&mut self, one: &Move, total: usize) -> Result<RouteChoice> {
        let storages = one.storages.each_ref();
        if one.is_linear() {
            return self.linear(storages, one.len(), total);
        }
        let ends = |rects: [Rect; 2]| [0, 1].map(|end| ChunkEnd::rows(storages[end], rects[end]));
        let touches_host = storages.iter().any(|storage| storage.is_host());
        let chunking = if touches_host { Chunking::THREADED } else { Chunking::STAGED };
        let mut chunking = chunking.overlapped(total, self.core.pool().max_slot_len());
        // A chunk must not end within a pixel.
        chunking.chunk -= chunking.chunk % one.pixel_size().unwrap_or(1);
        self.packed(storages, ends(rect::cut(one.rects, chunking.chunk).1(0)), one.len(), chunking)
    }
}
