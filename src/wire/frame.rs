//! What ranks say to each other.
//!
//! A short message is one `Chunk` that holds its bytes. For a long message the sender says `Ready`, the
//! receiver answers `Accept`, and the chunks follow. The receiver ends the lane with `Done`. An exchange
//! keeps the terms of its first step, so its later steps are only chunks.

use std::borrow::Cow;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Tag;
use super::path::Path;

/// Changes with the frames, and with the format of compressed chunks, so that ranks of different
/// releases refuse each other.
pub const VERSION: i64 = 5;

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
        #[serde(skip)]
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

/// A vector of inline bytes with this much spare room becomes its frame without being copied.
pub const FRAME_ROOM: usize = 64;

impl Frame {
    fn inline_bytes(&mut self) -> Option<&mut Vec<u8>> {
        match self {
            Self::Announce { first: Some(packet), .. } | Self::ToReceiver(_, packet) => {
                match packet {
                    Packet::Chunk(Carrier::Inline { bytes, .. }) => Some(bytes),
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// The inline bytes come first, so that neither end has to move them. The other fields follow, and
    /// then the number of inline bytes.
    pub fn encode(mut self) -> Vec<u8> {
        let inline =
            self.inline_bytes().map_or_else(|| Vec::with_capacity(FRAME_ROOM), std::mem::take);
        let inline_len = inline.len() as u32;
        let mut bytes = postcard::to_io(&self, inline).expect("a vector takes any frame");
        bytes.extend(inline_len.to_le_bytes());
        bytes
    }

    /// `None` if the bytes are no frame.
    pub fn decode(bytes: Cow<'_, [u8]>) -> Option<Self> {
        let (rest, inline_len) = bytes.split_last_chunk()?;
        let inline_len = u32::from_le_bytes(*inline_len) as usize;
        let mut frame: Self = postcard::from_bytes(rest.get(inline_len..)?).ok()?;
        if let Some(inline) = frame.inline_bytes() {
            *inline = bytes.into_owned();
            inline.truncate(inline_len);
        }
        Some(frame)
    }
}
