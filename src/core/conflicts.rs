//! Finds the moves of one list that use the same bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashSet;

use crate::base::direction::Direction;
use crate::base::error::{ENDS, Error, Result};
use crate::core::moves::{Move, Moves, Operation};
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

    /// Their indices follow those of the copies, and name only the rank.
    fn add_rank_moves(&mut self, moves: &'a Moves, direction: Direction) {
        for (index, rank) in (moves.count() as u32..).zip(&moves.ranks) {
            for alike in rank.items[direction.index()].chunk_by(|a, b| a.buffer == b.buffer) {
                let storage = &moves.buffers[alike[0].buffer as usize];
                let uses = self.of(storage);
                for item in alike {
                    let rect = storage.in_space(item.rect());
                    if rect.is_contiguous() {
                        uses.add_range(rect.bounds(), direction, index);
                    } else {
                        uses.add_rect(rect, direction, index);
                    }
                }
            }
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
        all.add_rank_moves(moves, direction);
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
            if first.direction.is_write() || !moves.operation.is_exchange() {
                if let [allocation] = space.allocations[..] {
                    first.bytes = allocation.offsets_of(&first.bytes);
                    second.bytes = allocation.offsets_of(&second.bytes);
                }
                return Err(overlap_error(moves, first, second));
            }
            overwritten.insert(id);
        }
    }
    replaced.into_iter().for_each(|src| all.add_region(src, Direction::Read));
    Ok((all.into_accesses(), overwritten))
}

fn overlap_error(moves: &Moves, first: Use, second: Use) -> Error {
    let name = |used: &Use| match (used.index as usize).checked_sub(moves.count()) {
        Some(rank) => format!("a piece that comes from rank {}", moves.ranks[rank].channel.peer),
        None => format!("the {} of piece {}", ENDS[used.direction.index()], used.index),
    };
    let subject = match moves.operation {
        Operation::Collective(_) => "a destination and another of the collective's buffers".into(),
        _ => format!("{} and {}", name(&first), name(&second)),
    };
    Error::Overlap { first: first.bytes, second: second.bytes, subject }
}
