//! The launches of `move_rows` and `move_pieces` in `kernels/pack.cl`, for OpenCL and for CUDA.

use crate::base::direction::Direction;
use crate::driver::argument::Argument;
use crate::driver::rect::Rect;
use crate::planner::batch::{BUFFERS_PER_LAUNCH, MAX_ENTRY_LEN};

/// How many neighbouring work-items of a GPU copy a row or a piece of about `len` bytes together.
pub fn gpu_lanes(len: usize) -> usize {
    (len.min(MAX_ENTRY_LEN) / 16).next_power_of_two().min(256)
}

/// The arguments that copy the first rectangle to the second, and how many work-items that takes.
pub fn rows_launch<M>(
    ends: [(M, Rect); 2],
    lanes: usize,
) -> (impl Iterator<Item = Argument<M>>, usize) {
    let [width, height, depth] = ends[0].1.size;
    let count = height * depth * width.div_ceil(MAX_ENTRY_LEN);
    let shape = [lanes, count, width, height, MAX_ENTRY_LEN].map(Argument::U32);
    let ends = ends.into_iter().flat_map(|(memory, rect)| {
        let position = [rect.offset, rect.row_pitch, rect.slice_pitch].map(Argument::U64);
        [Argument::Mem(memory)].into_iter().chain(position)
    });
    (shape.into_iter().chain(ends), count * lanes)
}

/// As `rows_launch`, for some entries of a table. `direction` is what happens to the `buffers`, which
/// are repeated to fill the kernel's parameters.
pub fn pieces_launch<M>(
    packed: M,
    (table, entries): (M, std::ops::Range<usize>),
    buffers: impl Iterator<Item = Argument<M>> + Clone,
    direction: Direction,
    lanes: usize,
) -> (impl Iterator<Item = Argument<M>>, usize) {
    let first = [
        Argument::Mem(packed),
        Argument::U32(direction.index()),
        Argument::U32(lanes),
        Argument::U32(entries.len()),
        Argument::Mem(table),
        Argument::U32(entries.start),
    ];
    (first.into_iter().chain(buffers.cycle().take(BUFFERS_PER_LAUNCH)), entries.len() * lanes)
}
