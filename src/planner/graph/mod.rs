//! Plans one step of an exchange between OpenCL buffers as a graph of few commands.
//!
//! Each side packs what it sends and reads that into staging memory. As each read ends, the receiving
//! side writes those bytes, and at last it unpacks them. Moves within a device are one kernel. A node
//! that overwrites a source follows the nodes that read it, so a swap in place needs no further copy.

mod build;
mod legs;
#[cfg(test)]
mod tests;
pub mod tiles;

use self::tiles::Launch;
use crate::base::direction::Direction;
use crate::driver::rect::Rect;

/// Staged moves and packed runs start at multiples of this, so that kernels use their widest accesses.
const ALIGNMENT: usize = 16;

/// The buffers that share a queue of the app's or, without one, a location.
#[derive(Debug, Clone, Copy)]
pub struct Side {
    /// Sides of one group follow each other's earlier work, by events of their common context.
    pub group: usize,
    /// It is equal for sides whose buffers one command can use together.
    pub location: u64,
    pub is_cpu: bool,
    /// Whether the engine's queues may use its buffers beside the app's kernels.
    pub has_own_queues: bool,
}

#[derive(Debug, Clone, Copy)]
pub struct Buffer {
    pub side: usize,
    /// A buffer and its sub-buffers have the same space, in which each starts at its `base`.
    pub space: u64,
    pub base: usize,
    /// It is equal for two adoptions of one buffer.
    pub handle: usize,
}

/// Some bytes of a buffer. The graph's scratch buffers are numbered after the given ones.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Place {
    pub buffer: usize,
    pub rect: Rect,
}

/// What the drivers can do with the given buffers.
pub trait Abilities {
    /// Whether one command moves the place to or from the host, at full speed.
    fn by_command(&self, place: Place, direction: Direction) -> bool;

    /// Whether a kernel may use the buffer in this way.
    fn by_kernel(&self, buffer: usize, direction: Direction) -> bool;
}

/// The moves of a step, each from its source to its destination, and what is known of their ends.
pub struct Request<'a> {
    pub sides: &'a [Side],
    pub buffers: &'a [Buffer],
    pub abilities: &'a dyn Abilities,
    pub staged: Vec<[Place; 2]>,
    pub local: Vec<[Place; 2]>,
    /// The spaces in which a destination overlaps a source.
    pub overwritten: Vec<u64>,
    /// Whether the app's earlier work may still be in the sides' queues when the step starts.
    pub in_app_queues: bool,
}

#[derive(Debug)]
pub enum Command {
    /// A read of the place into staging memory from this offset on, or a write from there.
    Host(Direction, Place, usize),
    /// A copy of contiguous bytes within a device.
    Copy([Place; 2]),
    Kernel(Launch),
}

/// When a node runs, which decides its queue.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Stage {
    /// It does nothing, and ends when the app's earlier work in its side's queue has.
    Mark,
    /// It goes into the app's queue when the step starts, and writes no destination.
    Send,
    /// It writes no destination either, and is long enough to run beside the app's kernels.
    LongSend,
    /// It writes destinations.
    Receive,
}

/// Commands that are enqueued together. It depends only on nodes that come before it in the list.
#[derive(Debug)]
pub struct Node {
    pub side: usize,
    pub stage: Stage,
    pub commands: Vec<Command>,
    /// The nodes that fill its staging memory, which must have ended before this node is enqueued.
    pub fed_by: Vec<usize>,
    /// Other nodes that must have ended before this node is enqueued, unless they are in its own queue.
    pub after: Vec<usize>,
    /// The nodes of its context that the device waits for, before it runs this node.
    pub behind: Vec<usize>,
    /// The places in the given buffers that it reads, and those that it writes.
    pub places: [Vec<Place>; 2],
}

#[derive(Debug, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    /// The side and the length of each scratch buffer.
    pub scratch: Vec<(usize, usize)>,
    pub staging_len: usize,
    /// Whether the step goes through the engine's queues, in chunks.
    pub is_long: bool,
}

impl Node {
    fn new(side: usize, stage: Stage) -> Self {
        let (commands, fed_by, after, behind, places) = Default::default();
        Self { side, stage, commands, fed_by, after, behind, places }
    }

    /// The bytes that it delivers.
    pub fn bytes(&self) -> usize {
        self.places[Direction::Write.index()].iter().map(|place| place.rect.bytes()).sum()
    }

    fn append(&mut self, other: Self) {
        let [read, written] = other.places;
        self.commands.extend(other.commands);
        self.places[0].extend(read);
        self.places[1].extend(written);
    }
}
