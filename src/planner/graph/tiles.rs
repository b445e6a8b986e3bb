//! Cuts moves within one device into tiles, which one launch of `move_tiles` in `kernels/pack.cl` copies.

use bytemuck::{Pod, Zeroable};

use super::{Place, Request};
use crate::base::direction::Direction;
use crate::base::units::MIB;
use crate::planner::batch::BUFFERS_PER_LAUNCH;
use crate::planner::rect::{cut, simplify};

/// The work-items of a GPU that copy one tile together. A CPU gives each tile to one work-item.
const LANES: usize = 64;

/// The widest access of a lane.
const WORD: usize = 16;

/// Up to this many bytes, a GPU has lanes enough for each to make only one access, and so to wait only once.
const FILLS_GPU: usize = 4 * MIB;

/// The accesses of each lane otherwise.
const MAX_ROUNDS: usize = 4;

/// Keeps the tables of one node within 40 MiB.
const MAX_TILES: usize = 1 << 20;

/// Evenly spaced rows, at the source and at the destination.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    /// The top byte is the buffer's index in its launch, and the rest is the offset in that buffer.
    pub places: [u64; 2],
    pub pitches: [u64; 2],
    pub width: u32,
    pub rows: u16,
    /// How many lanes copy one row together.
    pub lanes_per_row: u16,
}

#[derive(Debug)]
pub struct Launch {
    pub buffers: Vec<usize>,
    pub tiles: Vec<Tile>,
    /// The work-items for each tile.
    pub lanes: usize,
}

/// A kernel must not be given both a buffer and a sub-buffer of it.
fn are_aliases(request: &Request<'_>, first: usize, second: usize) -> bool {
    let both = request.buffers.get(first).zip(request.buffers.get(second));
    both.is_some_and(|(first, second)| first.space == second.space && first.handle != second.handle)
}

pub(super) fn can_move(request: &Request<'_>, ends: &[Place; 2]) -> bool {
    let is_open = |direction: Direction| {
        let buffer = ends[direction.index()].buffer;
        buffer >= request.buffers.len() || request.abilities.by_kernel(buffer, direction)
    };
    Direction::BOTH.into_iter().all(is_open)
        && !are_aliases(request, ends[0].buffer, ends[1].buffer)
}

/// It is `None` if a kernel cannot make some move, or if there would be too many tiles.
pub(super) fn launches(
    request: &Request<'_>,
    side: usize,
    mut moves: Vec<[Place; 2]>,
) -> Option<Vec<Launch>> {
    let lanes = if request.sides[side].is_cpu { 1 } else { LANES };
    let bytes: usize = moves.iter().map(|ends| ends[0].rect.bytes()).sum();
    let rounds = if lanes > 1 && bytes <= FILLS_GPU { 1 } else { MAX_ROUNDS };
    let (mut launches, mut tile_count) = (Vec::<Launch>::new(), 0);
    moves.sort_by_key(|ends| ends.map(|end| end.buffer));
    for ends in &moves {
        if !can_move(request, ends) {
            return None;
        }
        let mut launch = launches
            .pop_if(|launch| launch.has_room_for(request, ends))
            .unwrap_or(Launch { buffers: Vec::new(), tiles: Vec::new(), lanes });
        tile_count += launch.add(ends, rounds, MAX_TILES - tile_count)?;
        launches.push(launch);
    }
    Some(launches)
}

impl Launch {
    fn has_room_for(&self, request: &Request<'_>, ends: &[Place; 2]) -> bool {
        let new = ends.iter().filter(|end| !self.buffers.contains(&end.buffer));
        let has_alias =
            |end: &Place| self.buffers.iter().any(|&known| are_aliases(request, known, end.buffer));
        self.buffers.len() + new.count() <= BUFFERS_PER_LAUNCH && !ends.iter().any(has_alias)
    }

    /// Returns how many tiles the move has, unless that is more than `room`.
    fn add(&mut self, ends: &[Place; 2], rounds: usize, room: usize) -> Option<usize> {
        let arguments = ends.map(|end| {
            let known = self.buffers.iter().position(|&buffer| buffer == end.buffer);
            self.buffers.extend(known.is_none().then_some(end.buffer));
            known.unwrap_or(self.buffers.len() - 1) as u64
        });
        let rects = simplify(ends.map(|end| end.rect));
        let [width, height, _] = rects[0].size;
        let lanes_per_row = (width / WORD).next_power_of_two().min(LANES);
        let rows = height.min(rounds * LANES / lanes_per_row);
        let (count, nth) = cut(rects, (rounds * LANES * WORD).min(width * rows));
        if count > room {
            return None;
        }
        self.tiles.extend((0..count).map(nth).map(|rects| Tile {
            places: [0, 1].map(|end| arguments[end] << 56 | rects[end].offset as u64),
            pitches: rects.map(|rect| rect.row_pitch as u64),
            width: rects[0].size[0] as u32,
            rows: rects[0].size[1] as u16,
            lanes_per_row: lanes_per_row.min(self.lanes) as u16,
        }));
        Some(count)
    }
}
