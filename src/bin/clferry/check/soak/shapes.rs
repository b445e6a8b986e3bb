//! The random transfers of a soak.

use crate::check::shape::{Layout, Piece, Shape};
use crate::pattern::Random;
use crate::size::{KIB, MIB};

/// No shape reaches further into either buffer than this.
pub const MAX_EXTENT: usize = 2 * MIB;

/// Mostly short, so that there are many transfers. A few are long enough for several chunks.
pub fn length(random: &mut Random) -> usize {
    let most = if random.one_in(50) { MAX_EXTENT - 1 } else { 1 << random.below(14) };
    1 + random.below(most)
}

pub fn linear(random: &mut Random) -> Shape {
    Shape::Linear(Piece { from: 0, to: 0, len: length(random) })
}

pub fn rect(random: &mut Random) -> Shape {
    let size = match random.below(8) {
        // Wide rows. A kernel that loops over one can exceed a driver's limit on iterations.
        0 => [60 * KIB + random.below(90 * KIB), 3 + random.below(2), 1 + random.below(2)],
        1..=3 => [1 + random.below(100), 1 + random.below(12), 2 + random.below(6)],
        _ => {
            let width = 1 + random.below(100);
            [width, (length(random) / (width + 8)).clamp(1, 8 * KIB), 1]
        }
    };
    let mut layout = || {
        let row_pitch = size[0] + random.below(9);
        // OpenCL's own commands need a whole number of rows in a slice, and the library does not.
        let gap = if random.one_in(2) { row_pitch * random.below(2) } else { random.below(9) };
        Layout { origin: [0; 3], row_pitch, slice_pitch: row_pitch * size[1] + gap }
    };
    Shape::Rect { size, src: layout(), dst: layout() }
}

pub fn batch(random: &mut Random) -> Shape {
    // Some batches have a few long pieces, so that kernels and ordinary copies work side by side.
    let (len, longest) = match random.one_in(32) {
        true => (MAX_EXTENT, MAX_EXTENT / 2),
        false => {
            let len = length(random).min(128 * KIB);
            (len, len / 8 + 1)
        }
    };
    let (mut pieces, mut to) = (Vec::new(), 0);
    while to < len {
        let size = (1 + random.below(longest)).min(len - to);
        pieces.push(Piece { from: random.below(len - size + 1), to, len: size });
        to += size + random.below(3);
    }
    Shape::Batch(pieces)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_seed_soon_gives_wide_odd_rows_boxes_and_long_pieces_that_fit() {
        for seed in 0..20 {
            let random = &mut Random::new(seed);
            let shapes: Vec<_> = (0..200).flat_map(|_| [rect(random), batch(random)]).collect();
            assert!(shapes.iter().flat_map(Shape::extents).all(|extent| extent <= MAX_EXTENT));
            let has_rect = |wanted: fn([usize; 3]) -> bool| {
                shapes
                    .iter()
                    .any(|shape| matches!(shape, Shape::Rect { size, .. } if wanted(*size)))
            };
            assert!(has_rect(|[width, ..]| width > 65_535 && width % 2 == 1), "seed {seed}");
            assert!(has_rect(|[_, height, depth]| height > 1 && depth > 1), "seed {seed}");
            assert!(shapes.iter().flat_map(Shape::pieces).any(|piece| piece.len > 512 * KIB));
        }
    }
}
