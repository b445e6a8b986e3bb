//! The fixed lists of transfers that `check` makes between two buffers.
//!
//! A simulator such as Oclgrind runs kernels very slowly, so the shapes that the library packs with
//! a kernel hold few bytes.

use super::shape::{Layout, Piece, Shape};
use crate::pattern::Random;
use crate::size::{KIB, MIB};

fn linear((from, to, len): (usize, usize, usize)) -> Shape {
    Shape::Linear(Piece { from, to, len })
}

/// Offsets and lengths just below and above a word, a page and the library's chunk sizes. The
/// longest fits in the 32 MiB that every device can allocate.
pub fn copies() -> Vec<Shape> {
    [
        (0, 0, 1),
        (1, 2, 3),
        (7, 0, 64),
        (0, 4095, 2),
        (4093, 1, 4 * KIB + 1),
        (64, 128, 64 * KIB),
        (3, 5, 768 * KIB - 1),
        (5, 3, 768 * KIB + 1),
        (0, 0, MIB),
        (4097, 33, 3 * MIB + 17),
        (0, 1, 4 * MIB),
        (MIB + 1, 4096, 8 * MIB + 4095),
        (13, MIB - 1, 16 * MIB + 1),
        (255, 257, 29 * MIB + 12_345),
    ]
    .map(linear)
    .into()
}

/// One copy for each size of element, just long enough to be compressed. The first two are misaligned.
pub fn compressed() -> Vec<Shape> {
    [(3, 5, 33 * KIB + 1), (2, 0, 33 * KIB + 2), (0, 4, 40 * KIB), (8, 8, 33 * KIB)]
        .map(linear)
        .into()
}

/// Each end is given as its origin, its row pitch and its slice pitch.
fn rect(size: [usize; 3], ends: [([usize; 3], usize, usize); 2]) -> Shape {
    let [src, dst] =
        ends.map(|(origin, row_pitch, slice_pitch)| Layout { origin, row_pitch, slice_pitch });
    Shape::Rect { size, src, dst }
}

/// So many narrow rows that the library packs them with a kernel.
fn column() -> Shape {
    rect([4, 3000, 1], [([60, 0, 0], 64, 64 * 3000), ([8, 1, 0], 32, 32 * 3001)])
}

/// A box with aligned pitches, which the driver's own rectangle commands can move.
fn aligned_box() -> Shape {
    rect([48, 5, 3], [([16, 2, 1], 128, 128 * 8), ([0, 1, 2], 64, 64 * 6)])
}

pub fn rectangles() -> Vec<Shape> {
    vec![
        column(),
        aligned_box(),
        // Odd pitches, which some drivers move one row at a time.
        rect([37, 50, 1], [([3, 1, 0], 41, 41 * 51), ([1, 0, 0], 39, 39 * 50)]),
        // Slice pitches that are no multiple of the row pitch, which OpenCL's commands refuse.
        rect([13, 7, 4], [([2, 0, 1], 17, 17 * 7 + 5), ([0; 3], 13, 13 * 7 + 1)]),
        // A height equal to both row pitches, which one driver mistakes for contiguous bytes.
        rect([8, 16, 1], [([0; 3], 16, 16 * 16), ([4, 0, 0], 16, 16 * 16)]),
        // Wide, misaligned rows. One driver ends a kernel's loop after 65,535 iterations.
        rect([70_001, 4, 1], [([1, 0, 0], 70_016, 70_016 * 4), ([2, 1, 0], 70_019, 70_019 * 5)]),
        // Enough bytes for several chunks.
        rect([4000, 150, 4], [([64, 1, 0], 4096, 4096 * 152), ([0; 3], 4032, 4032 * 150)]),
    ]
}

/// Pieces of these lengths, with gaps between them, whose sources lie in the reverse order.
fn batch(lengths: &[usize]) -> Shape {
    let mut random = Random::new(1);
    let mut from = lengths.iter().map(|len| len + 8).sum();
    let mut end = 0;
    let pieces = lengths.iter().map(|&len| {
        from -= len + random.below(8);
        let to = end + random.below(8);
        end = to + len;
        Piece { from, to, len }
    });
    Shape::Batch(pieces.collect())
}

fn short_pieces() -> Shape {
    batch(&Vec::from_iter((0..100).map(|index| 1 + index * 37 % 90)))
}

/// The library moves two pieces by commands, more by a kernel, and long ones as ordinary copies.
pub fn batches() -> Vec<Shape> {
    vec![batch(&[100, 7]), short_pieces(), batch(&[3, 8 * KIB + 1, MIB + 5, 64, 2 * MIB, 9])]
}

/// Every route can make the linear copies. `packed` adds rectangles and a batch.
pub fn on_sub_buffers(packed: bool) -> Vec<Shape> {
    let mut shapes = Vec::from([(0, 0, 64), (4093, 1, 4 * KIB + 1), (3, 5, 4 * MIB)].map(linear));
    if packed {
        shapes.extend([aligned_box(), column(), short_pieces()]);
    }
    shapes
}
