//! The shapes of transfer that `check` makes, and the bytes that each must leave behind.

use std::fmt;
use std::ops::Range;

use clferry::{Endpoint, Engine, Grid, Transfer};

/// Contiguous bytes, with their offsets in the source and in the destination.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Piece {
    pub from: usize,
    pub to: usize,
    pub len: usize,
}

impl Piece {
    pub fn source(&self) -> Range<usize> {
        self.from..self.from + self.len
    }

    pub fn destination(&self) -> Range<usize> {
        self.to..self.to + self.len
    }
}

/// Where a rectangle lies in one buffer, in bytes.
#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub origin: [usize; 3],
    pub row_pitch: usize,
    pub slice_pitch: usize,
}

impl Layout {
    pub fn grid(&self) -> Grid {
        Grid::slices(self.row_pitch, self.slice_pitch).at(self.origin)
    }

    fn row_start(&self, row: usize, slice: usize) -> usize {
        let [x, y, z] = self.origin;
        x + (y + row) * self.row_pitch + (z + slice) * self.slice_pitch
    }
}

/// Which bytes one transfer moves.
#[derive(Debug, Clone)]
pub enum Shape {
    Linear(Piece),
    /// `size` is the width in bytes, the height in rows and the depth in slices.
    Rect {
        size: [usize; 3],
        src: Layout,
        dst: Layout,
    },
    /// The destinations of the pieces are in ascending order, and do not overlap.
    Batch(Vec<Piece>),
}

impl Shape {
    /// The contiguous runs of bytes that it moves.
    pub fn pieces(&self) -> Vec<Piece> {
        match self {
            Self::Linear(piece) => vec![*piece],
            Self::Batch(pieces) => pieces.clone(),
            Self::Rect { size: [width, height, depth], src, dst } => (0..*depth)
                .flat_map(|slice| (0..*height).map(move |row| (row, slice)))
                .map(|(row, slice)| Piece {
                    from: src.row_start(row, slice),
                    to: dst.row_start(row, slice),
                    len: *width,
                })
                .collect(),
        }
    }

    /// The least lengths that the source and the destination must have.
    pub fn extents(&self) -> [usize; 2] {
        self.pieces().iter().fold([0, 0], |[src, dst], piece| {
            [src.max(piece.source().end), dst.max(piece.destination().end)]
        })
    }

    /// Makes the transfer between two slices, which gives the result that a device must match.
    pub fn apply(&self, src: &[u8], dst: &mut [u8]) {
        for piece in self.pieces() {
            dst[piece.destination()].copy_from_slice(&src[piece.source()]);
        }
    }

    /// Starts the transfer between two of the engine's buffers.
    pub fn submit(
        &self,
        engine: &Engine,
        src: &impl Sliceable,
        dst: &impl Sliceable,
    ) -> clferry::Result<Transfer> {
        match self {
            Self::Linear(piece) => {
                engine.copy(&src.part(piece.source())?, &dst.part(piece.destination())?)
            }
            Self::Rect { size, src: from, dst: to } => {
                engine.copy_rect(src, from.grid(), dst, to.grid(), *size)
            }
            Self::Batch(pieces) => {
                let mut batch = engine.batch();
                for piece in pieces {
                    batch.copy(src, piece.source(), dst, piece.to)?;
                }
                batch.prepare()?.submit()
            }
        }
    }
}

/// Describes the transfer for a report of a failure.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Linear(piece) => {
                write!(f, "a copy of bytes {:?} to {:?}", piece.source(), piece.destination())
            }
            Self::Rect { size: [width, height, depth], src, dst } => write!(
                f,
                "a rectangle of {width} × {height} × {depth} bytes with row pitches {} and {}",
                src.row_pitch, dst.row_pitch
            ),
            Self::Batch(pieces) => {
                let longest = pieces.iter().map(|piece| piece.len).max().unwrap_or(0);
                write!(f, "a batch of {} pieces of up to {longest} bytes", pieces.len())
            }
        }
    }
}

/// A device buffer or a pinned host buffer. Both can be sliced, but share no trait that says so.
pub trait Sliceable: Endpoint<u8> + Sized {
    fn part(&self, bytes: Range<usize>) -> clferry::Result<Self>;
}

impl Sliceable for clferry::Buffer<u8> {
    fn part(&self, bytes: Range<usize>) -> clferry::Result<Self> {
        self.slice(bytes)
    }
}

impl Sliceable for clferry::HostBuffer<u8> {
    fn part(&self, bytes: Range<usize>) -> clferry::Result<Self> {
        self.slice(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rectangle_moves_its_rows_and_leaves_the_gaps() {
        let shape = Shape::Rect {
            size: [2, 2, 2],
            src: Layout { origin: [1, 1, 1], row_pitch: 3, slice_pitch: 10 },
            dst: Layout { origin: [0; 3], row_pitch: 2, slice_pitch: 5 },
        };
        let (src, mut dst) = (Vec::from_iter(0..29), [0; 9]);
        shape.apply(&src, &mut dst);
        assert_eq!((dst, shape.extents()), ([14, 15, 17, 18, 0, 24, 25, 27, 28], [29, 9]));
    }
}
