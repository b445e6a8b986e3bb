//! What ranks say to each other.
//!
//! A short message is one `Chunk` that holds its bytes. For a long message the sender says `Ready`, the
//! receiver answers `Accept`, and the chunks follow. The receiver ends the lane with `Done`. An exchange
//! keeps the terms of its first step, so its later steps are only chunks.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Tag;
use super::path::Path;

/// Changes with the frames, and with the format of compressed chunks, so that ranks of different
/// releases refuse each other.
pub const VERSION: i64 = 4;

/// A lane is named by the ID that its sender gave it.
pub type LaneId = u64;

#[derive(Debug, Serialize, Deserialize)]
pub enum Frame {
    /// Opens a lane. A rank announces its messages to another in the order of its calls.
    Announce {
        lane: LaneId,
        tag: Tag,
        len: usize,
        first: Option<Packet>,
    },
    ToReceiver(LaneId, Packet),
    ToSender(LaneId, Packet),
    /// The receiver has finished with the chunk that came with this loan.
    Return {
        loan: u64,
    },
    /// The exchange that has this tag takes no more steps.
    EndChannel {
        tag: Tag,
        reason: String,
    },
    /// The rank waits for something from the other, and wants to hear its `Close`.
    Hello,
    /// The rank is closing its communicator and announces nothing more. It still answers.
    Close,
    /// The rank has given its communicator up after this many of MPI's collectives, and answers nothing.
    Gone {
        reason: String,
        collectives: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Packet {
    /// The source can be read now. An exchange says what it sends and expects.
    Ready(Option<Box<Signature>>),
    Accept(Box<Terms>),
    /// The sender has passed a descriptor for its slots.
    Share(Box<SharedSlots>),
    /// The answer to `Share`.
    Mapped {
        is_usable: bool,
    },
    /// The chunks of the next `stream_len` bytes are a stream that stands for `len` bytes.
    Compressed {
        len: usize,
        stream_len: usize,
        element_size: usize,
    },
    Chunk(Carrier),
    Done,
    WrongLength {
        expected: usize,
    },
    Failed {
        reason: String,
    },
}

/// `Path` is public, and serde is no part of the API.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Path")]
enum PathInFrame {
    Network,
    SharedRing,
    SharedDevice,
}

/// Where the bytes of a chunk are. The receiver returns a `loan` once it has written the chunk.
#[derive(Debug, Serialize, Deserialize)]
pub enum Carrier {
    Inline {
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
        loan: Option<u64>,
    },
    /// In an MPI message with this tag.
    Network { len: usize, tag: i32 },
    /// In one of the sender's slots.
    Shared {
        len: usize,
        #[serde(with = "PathInFrame")]
        path: Path,
        index: usize,
        loan: u64,
    },
}

impl Carrier {
    pub fn len(&self) -> usize {
        match self {
            Self::Inline { bytes, .. } => bytes.len(),
            Self::Network { len, .. } | Self::Shared { len, .. } => *len,
        }
    }
}

/// The bytes of each of an exchange's tags, in rising order of the tags.
#[derive(Debug, Serialize, Deserialize)]
pub struct Signature {
    pub sends: Vec<(i32, usize)>,
    pub receives: Vec<(i32, usize)>,
}

/// What a receiver can take.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Terms {
    /// The most direct path that it allows.
    #[serde(with = "PathInFrame")]
    pub path: Path,
    /// The longest chunk that it takes over the network.
    pub max_chunk: usize,
    /// The ranges of the message, in rising order, into which it can decode compressed chunks.
    pub decodable: Vec<Range<usize>>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SharedSlots {
    #[serde(with = "PathInFrame")]
    pub path: Path,
    /// The name under which the descriptor was passed.
    pub descriptor: u64,
    /// The ID of the set of slots, by which a receiver knows a set that it has mapped.
    pub id: u64,
    pub count: usize,
    pub len: usize,
    /// Device memory is probed before it is trusted.
    pub sample: Option<ProbeSample>,
}

/// Random bytes in one of the sender's slots.
#[derive(Debug, Serialize, Deserialize)]
pub struct ProbeSample {
    pub index: usize,
    pub seed: u64,
    pub gpu_uuid: Option<String>,
}

impl Frame {
    pub fn encode(&self) -> Vec<u8> {
        let inline_len = match self {
            Self::Announce {
                first: Some(Packet::Chunk(Carrier::Inline { bytes, .. })), ..
            }
            | Self::ToReceiver(_, Packet::Chunk(Carrier::Inline { bytes, .. })) => bytes.len(),
            _ => 0,
        };
        postcard::to_io(self, Vec::with_capacity(64 + inline_len))
            .expect("a vector takes any frame")
    }

    /// `None` if the bytes are no frame.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
