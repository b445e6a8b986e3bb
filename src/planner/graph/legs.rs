//! Lays staged moves out in staging memory, and finds the fewest commands for one side's reads or writes.

use std::ops::Range;

use super::{ALIGNMENT, Buffer, Place, Request};
use crate::base::direction::Direction;
use crate::base::units::KIB;
use crate::driver::rect::Rect;
use crate::planner::batch::LONG_PIECE;
use crate::planner::rect::{cut, simplify};

/// Packing takes a kernel and a copy, so it pays only in place of more commands than this.
const FEW_COMMANDS: usize = 2;

/// A CPU device passes over this many bytes in the time that a command costs it.
/// For a GPU that is [`LONG_PIECE`].
const LONG_PIECE_ON_CPU: usize = 32 * KIB;

/// One read or one write: a place, and where its bytes lie in staging memory, with no gaps.
#[derive(Debug, Clone, Copy)]
pub(super) struct Leg {
    pub place: Place,
    pub staged_at: usize,
}

/// All that one side reads, or all that it writes.
pub(super) struct Legs {
    /// The moves into scratch memory before the reads, or out of it after the writes.
    pub packed: Vec<[Place; 2]>,
    pub copies: Vec<Leg>,
    pub scratch_len: usize,
}

/// Sorts the moves so that those which travel together are neighbours. It returns where each starts in
/// staging memory, and the length of that.
pub(super) fn lay_out(moves: &mut [[Place; 2]], buffers: &[Buffer]) -> (Vec<usize>, usize) {
    moves.sort_by_key(|ends| {
        let Place { buffer, rect } = ends[0];
        (ends.map(|end| buffers[end.buffer].side), rect.bytes() >= LONG_PIECE, buffer, rect.offset)
    });
    let mut len = 0usize;
    let mut next_offset = |ends: &[Place; 2]| {
        let offset = len.next_multiple_of(ALIGNMENT);
        len = offset + ends[0].rect.bytes();
        offset
    };
    (moves.iter().map(&mut next_offset).collect(), len)
}

impl Leg {
    pub fn staged(&self) -> Range<usize> {
        self.staged_at..self.staged_at + self.place.rect.bytes()
    }

    /// One leg for both, if `next` continues this leg or is one more of its evenly spaced rows.
    fn joined(&self, next: &Self) -> Option<Place> {
        let (rect, more) = (self.place.rect, next.place.rect);
        let follows = self.place.buffer == next.place.buffer && self.staged().end == next.staged_at;
        if !follows || more.rows() > 1 || rect.size[2] > 1 {
            return None;
        }
        let ([width, height, _], distance) = (rect.size, more.offset.checked_sub(rect.offset)?);
        let row_pitch = if height == 1 { distance } else { rect.row_pitch };
        let rect = if height == 1 && distance == width {
            Rect::packed([width + more.size[0], 1, 1], rect.offset)
        } else if more.size[0] == width && row_pitch > width && distance == height * row_pitch {
            let slice_pitch = row_pitch * (height + 1);
            Rect { size: [width, height + 1, 1], row_pitch, slice_pitch, ..rect }
        } else {
            return None;
        };
        Some(Place { rect, ..self.place })
    }
}

impl Legs {
    /// `legs` are in the order of staging memory, and `scratch` is the buffer to pack in, if any is needed.
    pub fn plan(
        request: &Request<'_>,
        side: usize,
        mut legs: Vec<Leg>,
        direction: Direction,
        scratch: usize,
    ) -> Self {
        let by_command = |place| request.abilities.by_command(place, direction);
        for leg in &mut legs {
            leg.place.rect = simplify([leg.place.rect; 2])[0];
        }
        legs.dedup_by(|next, last| {
            let joined = last.joined(next).filter(|&place| by_command(place));
            joined.map(|place| last.place = place).is_some()
        });
        let long = if request.sides[side].is_cpu { LONG_PIECE_ON_CPU } else { LONG_PIECE };
        let gains = |leg: &Leg| {
            leg.place.rect.bytes() < long
                && request.abilities.by_kernel(leg.place.buffer, direction)
        };
        let packs_short_legs = legs.iter().any(|leg| !by_command(leg.place))
            || legs.iter().filter(|leg| gains(leg)).count() > FEW_COMMANDS;
        let mut all = Self { packed: Vec::new(), copies: Vec::new(), scratch_len: 0 };
        for leg in legs {
            if !by_command(leg.place) || packs_short_legs && gains(&leg) {
                all.pack(leg, direction, scratch);
            } else {
                all.copies.push(leg);
            }
        }
        all
    }

    fn pack(&mut self, Leg { place, staged_at }: Leg, direction: Direction, scratch: usize) {
        let (offset, bytes) = (self.scratch_len.next_multiple_of(ALIGNMENT), place.rect.bytes());
        let in_scratch = |size, offset| Place { buffer: scratch, rect: Rect::packed(size, offset) };
        self.packed.push(direction.source_first(place, in_scratch(place.rect.size, offset)));
        self.scratch_len = offset + bytes;
        match self.copies.last_mut() {
            Some(last)
                if last.place.buffer == scratch
                    && last.staged().end.next_multiple_of(ALIGNMENT) == staged_at =>
            {
                let start = last.place.rect.offset;
                last.place = in_scratch([self.scratch_len - start, 1, 1], start);
            }
            _ => self.copies.push(Leg { place: in_scratch([bytes, 1, 1], offset), staged_at }),
        }
    }

    /// Cuts each copy into even chunks of about `chunk` bytes.
    pub fn cut(self, chunk: usize) -> Self {
        let mut copies = Vec::new();
        for Leg { place, staged_at } in self.copies {
            let (bytes, width) = (place.rect.bytes(), place.rect.size[0]);
            let even = bytes.div_ceil(bytes.div_ceil(chunk));
            let max = even.next_multiple_of(if width <= chunk { width } else { ALIGNMENT });
            let (count, nth) = cut([place.rect, Rect::packed(place.rect.size, staged_at)], max);
            copies.extend((0..count).map(nth).map(|[rect, staged]| Leg {
                place: Place { rect, ..place },
                staged_at: staged.offset,
            }));
        }
        Self { copies, ..self }
    }
}
