//! Deals with the moves of one list that use the same bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::base::direction::Direction;
use crate::base::error::{ENDS, Error, Result};
use crate::core::moves::{Move, Moves, Operation};
use crate::driver::rect::Rect;
use crate::memory::access::{Access, Accesses};
use crate::memory::allocation::Allocation;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::hazards::{self, Use, Uses};

/// What the moves do to each space, by its ID.
#[derive(Default)]
struct AllUses<'a>(BTreeMap<u64, SpaceUses<'a>>);

/// Only the space of host memory has more than one allocation.
#[derive(Default)]
struct SpaceUses<'a> {
    /// The place of each allocation in the two lists, by its ID.
    indices: BTreeMap<u64, usize>,
    allocations: Vec<&'a Arc<Allocation>>,
    uses: Vec<Uses>,
}

impl<'a> AllUses<'a> {
    fn of(&mut self, storage: &'a Storage) -> &mut Uses {
        let space = self.0.entry(storage.allocation.space).or_default();
        let index = *space.indices.entry(storage.allocation.id).or_insert(space.uses.len());
        if index == space.uses.len() {
            space.allocations.push(&storage.allocation);
            space.uses.push(Uses::default());
        }
        &mut space.uses[index]
    }

    fn add_region(&mut self, region: &'a Region, direction: Direction) {
        self.of(&region.storage).add_range(region.in_space(), direction, 0);
    }

    fn add_copies(&mut self, moves: &'a Moves, direction: Direction) {
        let end = direction.index();
        for alike in moves.pieces.chunk_by(|a, b| a.buffers[end] == b.buffers[end]) {
            let storage = &moves.buffers[alike[0].buffers[end] as usize];
            let uses = self.of(storage);
            for piece in alike {
                let start = storage.base + piece.offsets[end];
                uses.add_range(start..start + piece.len, direction, piece.index);
            }
        }
        for (Move { storages, rects }, index) in &moves.rects {
            self.of(&storages[end]).add_rect(storages[end].in_space(rects[end]), direction, *index);
        }
    }

    fn into_accesses(self) -> Accesses {
        let spaces = self.0.into_values();
        let each = spaces.flat_map(|space| space.allocations.into_iter().zip(space.uses));
        each.flat_map(|(allocation, uses)| {
            let footprints = uses.into_footprints();
            footprints.map(move |(bytes, direction)| Access::new(allocation, bytes, direction))
        })
        .collect()
    }
}

/// Refuses destinations that overlap each other or, except in an exchange, a source. It returns the
/// moves' exact accesses, and the IDs of the spaces in which an exchange overwrites a source.
pub(super) fn check(moves: &Moves) -> Result<(Accesses, FxHashSet<u64>)> {
    let mut all = AllUses::default();
    for direction in Direction::BOTH {
        all.add_copies(moves, direction);
    }
    // A reduction may replace one of its own sources, since it reads each chunk before it writes it.
    let mut replaced = Vec::new();
    for flow in &moves.flows {
        let written: FxHashSet<_> = flow.dsts.iter().map(Region::identity).collect();
        flow.dsts.iter().for_each(|dst| all.add_region(dst, Direction::Write));
        for src in &flow.srcs {
            if written.contains(&src.identity()) {
                replaced.push(src)
            } else {
                all.add_region(src, Direction::Read)
            }
        }
    }
    let mut overwritten = FxHashSet::default();
    for (&id, space) in &mut all.0 {
        for [mut first, mut second] in hazards::conflicts(&mut space.uses) {
            if first.direction.is_write() || moves.operation != Operation::Exchange {
                if let [allocation] = space.allocations[..] {
                    first.bytes = allocation.offsets_of(&first.bytes);
                    second.bytes = allocation.offsets_of(&second.bytes);
                }
                return Err(overlap_error(moves.operation, first, second));
            }
            overwritten.insert(id);
        }
    }
    replaced.into_iter().for_each(|src| all.add_region(src, Direction::Read));
    Ok((all.into_accesses(), overwritten))
}

fn overlap_error(operation: Operation, first: Use, second: Use) -> Error {
    let subject = match operation {
        Operation::Collective(_) => "a destination and another of the collective's buffers".into(),
        _ => format!(
            "the {} of piece {} and the destination of piece {}",
            ENDS[first.direction.index()],
            first.index,
            second.index
        ),
    };
    Error::Overlap { first: first.bytes, second: second.bytes, subject }
}

/// Splits the moves into two stages. The first copies each source that lies in one of the
/// `overwritten` spaces to temporary memory on its own device, and the second reads it there.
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
        if overwritten.contains(&one.storages[0].allocation.space) {
            by_location.entry(one.storages[0].location()).or_default().push(one);
        } else {
            rest.add(one)?;
        }
    }
    for mut waiting in by_location.values().map(Vec::as_slice) {
        while let Some(first) = waiting.first() {
            // As many sources as the device allows share one temporary buffer.
            let max = first.storages[0].device().map_or(u64::MAX, |info| info.max_allocation);
            let mut offsets = vec![0, first.len()];
            for one in &waiting[1..] {
                let end = offsets[offsets.len() - 1] + one.len();
                if end as u64 > max {
                    break;
                }
                offsets.push(end);
            }
            let temporary = first.storages[0].temporary(offsets[offsets.len() - 1])?;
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
