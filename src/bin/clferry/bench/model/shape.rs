//! What tells apart the rows of one case that have the same ends and size.

use std::fmt;

use clap::ValueEnum;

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
    /// So many each way.
    Faces {
        count: usize,
        len: usize,
        kind: Loop,
    },
    /// The host was idle before each run.
    AfterIdle,
    Batches(usize),
    Pending(usize),
    Collective {
        collective: Collective,
        ranks: usize,
    },
    /// The kind of data that is compressed.
    Data(&'static str),
    Bandwidth,
    Latency,
}

/// Where the two sides of a time loop lie.
#[derive(Clone, Copy, PartialEq)]
pub enum Loop {
    TwoContexts,
    /// Two queues of one context, between which staging is forced.
    OneContext,
    /// The same, with faces that are not evenly spaced.
    Uneven,
}

impl Shape {
    /// Scripts match on this, so it is ASCII, holds no number and never changes.
    pub fn name(self) -> String {
        let name = match self {
            Self::Face { axis, .. } => ["x-face", "y-face", "z-face"][axis],
            Self::Pieces { .. } => "pieces",
            Self::Slices { .. } => "slices",
            Self::Faces { kind: Loop::TwoContexts, .. } => "faces-after-kernel",
            Self::Faces { kind: Loop::OneContext, .. } => "faces-in-one-context",
            Self::Faces { kind: Loop::Uneven, .. } => "uneven-faces-in-one-context",
            Self::AfterIdle => "after-idle",
            Self::Batches(_) => "batches",
            Self::Pending(_) => "pending",
            Self::Collective { collective, .. } => return collective.name(),
            Self::Data(kind) => kind,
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
            | Self::Faces { count, .. }
            | Self::Batches(count)
            | Self::Pending(count)
            | Self::Collective { ranks: count, .. } => Some(count),
            Self::AfterIdle | Self::Data(_) | Self::Bandwidth | Self::Latency => None,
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
            Self::Faces { count, len, kind } => {
                let place = match kind {
                    Loop::TwoContexts => "two contexts",
                    Loop::OneContext => "one context",
                    Loop::Uneven => "one context, uneven",
                };
                write!(f, "{count} × {}, {place}", size::show(len))
            }
            Self::AfterIdle => f.write_str("after idling"),
            Self::Data(_) | Self::Bandwidth | Self::Latency => f.write_str(&name),
        }
    }
}

impl serde::Serialize for Shape {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.name())
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Collective {
    Broadcast,
    Scatter,
    Gather,
    AllGather,
    AllToAll,
    Reduce,
    ReduceScatter,
    AllReduce,
}

impl Collective {
    /// As `--collectives` spells it.
    pub fn name(self) -> String {
        self.to_possible_value().map_or_else(String::new, |value| value.get_name().into())
    }
}
