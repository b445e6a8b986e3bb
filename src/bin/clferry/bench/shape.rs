//! What tells apart the rows of one case that have the same ends and size.

use std::fmt;

use super::collective::Collective;
use crate::size;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// Of a cube with `edge` elements a side. The axes are x, y and z, from 0.
    Face {
        axis: usize,
        edge: usize,
    },
    Pieces {
        count: usize,
        len: usize,
    },
    Slices {
        count: usize,
        len: usize,
    },
    Batches(usize),
    Pending(usize),
    Collective {
        collective: Collective,
        ranks: usize,
    },
    Bandwidth,
    Latency,
}

impl Shape {
    /// Scripts match on this, so it is ASCII, holds no number and never changes.
    pub fn name(self) -> String {
        let name = match self {
            Self::Face { axis, .. } => ["x-face", "y-face", "z-face"][axis],
            Self::Pieces { .. } => "pieces",
            Self::Slices { .. } => "slices",
            Self::Batches(_) => "batches",
            Self::Pending(_) => "pending",
            Self::Collective { collective, .. } => return collective.name(),
            Self::Bandwidth => "bandwidth",
            Self::Latency => "latency",
        };
        name.into()
    }

    pub fn count(self) -> Option<usize> {
        match self {
            Self::Face { edge: count, .. }
            | Self::Pieces { count, .. }
            | Self::Slices { count, .. }
            | Self::Batches(count)
            | Self::Pending(count)
            | Self::Collective { ranks: count, .. } => Some(count),
            Self::Bandwidth | Self::Latency => None,
        }
    }
}

/// In words, for tables.
impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        match *self {
            Self::Face { edge, .. } => write!(f, "{name} of {edge}³"),
            Self::Pieces { count, len } | Self::Slices { count, len } => {
                write!(f, "{count} {name} of {}", size::show(len))
            }
            Self::Batches(count) | Self::Pending(count) => write!(f, "{count} {name}"),
            Self::Collective { ranks, .. } => write!(f, "{name} of {ranks}"),
            Self::Bandwidth | Self::Latency => f.write_str(&name),
        }
    }
}

impl serde::Serialize for Shape {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name())
    }
}
