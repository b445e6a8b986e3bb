//! Deals with the moves of one list that use the same bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::base::error::{ENDS, Error, Result};
use crate::core::alloc::temporary_beside;
use crate::core::moves::{Move, Moves, Operation};
use crate::driver::rect::Rect;
use crate::memory::access::Access;
use crate::memory::allocation::Allocation;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::hazards::{Use, Uses};

/// What the moves do to each allocation, by its ID.
#[derive(Default)]
struct AllUses<'a>(BTreeMap<u64, (&'a Arc<Allocation>, Uses)>);

impl<'a> AllUses<'a> {
    fn of(&mut self, storage: &'a Storage) -> &mut Uses {
        &mut self
            .0
            .entry(storage.allocation.id)
            .or_insert_with(|| (&storage.allocation, Uses::default()))
            .1
    }

    fn add_region(&mut self, region: &'a Region, write: bool) {
        self.of(&region.storage).add_range(region.in_allocation(), write, 0);
    }
}

/// Refuses destinations that overlap each other or, except in an exchange, a source. It returns the
/// moves' exact accesses, and the IDs of the allocations in which an exchange overwrites a source.
pub(super) fn check(moves: &Moves) -> Result<(SmallVec<[Access; 2]>, FxHashSet<u64>)> {
    let mut all = AllUses::default();
    for end in 0..2 {
        for alike in moves.pieces.chunk_by(|a, b| a.buffers[end] == b.buffers[end]) {
            let storage = &moves.buffers[alike[0].buffers[end] as usize];
            let uses = all.of(storage);
            for piece in alike {
                let start = storage.base + piece.offsets[end];
                uses.add_range(start..start + piece.len, end == 1, piece.index);
            }
        }
        for (Move { storages, rects }, index) in &moves.rects {
            all.of(&storages[end]).add_rect(
                storages[end].in_allocation(rects[end]),
                end == 1,
                *index,
            );
        }
    }
    // A reduction may replace one of its own sources, since it reads each chunk before it writes it.
    let mut replaced = Vec::new();
    for flow in &moves.flows {
        flow.dsts.iter().for_each(|dst| all.add_region(dst, true));
        for src in &flow.srcs {
            if flow.dsts.iter().any(|dst| dst.is_same_as(src)) {
                replaced.push(src)
            } else {
                all.add_region(src, false)
            }
        }
    }
    let mut overwritten = FxHashSet::default();
    for (&id, (_, uses)) in &mut all.0 {
        for [first, second] in uses.conflicts() {
            if first.write || moves.operation != Operation::Exchange {
                return Err(overlap_error(moves.operation, first, second));
            }
            overwritten.insert(id);
        }
    }
    replaced.into_iter().for_each(|src| all.add_region(src, false));
    let accesses = all.0.into_values().flat_map(|(allocation, uses)| {
        uses.into_footprints().map(move |(bytes, write)| Access::new(allocation, bytes, write))
    });
    Ok((accesses.collect(), overwritten))
}

fn overlap_error(operation: Operation, first: Use, second: Use) -> Error {
    let subject = match operation {
        Operation::Collective(_) => "a destination and another of the collective's buffers".into(),
        _ => format!(
            "the {} of piece {} and the destination of piece {}",
            ENDS[usize::from(first.write)],
            first.index,
            second.index
        ),
    };
    Error::Overlap { first: first.bytes, second: second.bytes, subject }
}

/// Splits the moves into two stages. The first copies each source that lies in one of the
/// `overwritten` allocations to temporary memory on its own device, and the second reads it there.
pub(super) fn split_at_snapshots(
    moves: &Moves,
    overwritten: &FxHashSet<u64>,
) -> Result<[Moves; 2]> {
    let [mut snapshots, mut rest] = [(); 2].map(|()| Moves::new(moves.operation));
    let mut by_location = FxHashMap::<u64, Vec<Move>>::default();
    for one in moves
        .pieces
        .iter()
        .map(|piece| moves.move_of(piece))
        .chain(moves.rects.iter().map(|(one, _)| one.clone()))
    {
        if overwritten.contains(&one.storages[0].allocation.id) {
            by_location.entry(one.storages[0].location()).or_default().push(one);
        } else {
            rest.add(one)?;
        }
    }
    for mut waiting in by_location.values().map(Vec::as_slice) {
        while let Some(first) = waiting.first() {
            // As many sources as the device allows share one temporary buffer.
            let max = first.storages[0].info().map_or(u64::MAX, |info| info.max_allocation);
            let mut offsets = vec![0, first.len()];
            for one in &waiting[1..] {
                let end = offsets[offsets.len() - 1] + one.len();
                if end as u64 > max {
                    break;
                }
                offsets.push(end);
            }
            let temporary = temporary_beside(&first.storages[0], offsets[offsets.len() - 1])?;
            let (sharing, later) = waiting.split_at(offsets.len() - 1);
            for (Move { storages: [src, dst], rects: [from, to] }, offset) in
                sharing.iter().zip(offsets)
            {
                let packed = Rect::packed(from.size, offset);
                snapshots.add(Move::rect([src.clone(), temporary.clone()], [*from, packed]))?;
                rest.add(Move::rect([temporary.clone(), dst.clone()], [packed, *to]))?;
            }
            waiting = later;
        }
    }
    Ok([snapshots, rest])
}
