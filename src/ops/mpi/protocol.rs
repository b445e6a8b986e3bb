//! The control messages that ranks exchange, and their encoding.
//!
//! A short message is sent eagerly, as one `Eager`. A long one uses a rendezvous: the sender sends
//! `RequestToSend`, the receiver answers `ClearToSend` when it is ready, and one `Chunk` follows
//! for each part. In both cases the receiver ends the exchange with `Done`, `Mismatch` or
//! `RecvFailed`. A receiver runs one rendezvous at a time with each sender, so the control messages
//! within a rendezvous need no message ID.

use super::path::Path;
use crate::planner::codec::Element;

/// Changes with the encoding, and with the format of compressed chunks, so that
/// ranks of different releases refuse each other.
pub const VERSION: i64 = 3;

/// The longest message that is sent eagerly, and so the longest body of a control message.
pub const EAGER_LIMIT: usize = 32 << 10;
const HEADER_LEN: usize = size_of::<Header>();

type Header = [[u8; 8]; 5];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ControlMessage {
    /// The body is the message.
    Eager {
        id: u64,
        tag: i32,
    },
    RequestToSend {
        id: u64,
        tag: i32,
        len: usize,
    },
    /// Replaces `Eager` or `RequestToSend` if the source could not be read. The body is the reason.
    SendFailed {
        id: u64,
        tag: i32,
    },
    /// The receiver allows paths up to `best`, and network chunks of up to `max_chunk` bytes.
    ClearToSend {
        id: u64,
        best: Path,
        max_chunk: usize,
        /// Whether it can take compressed segments.
        decodes: bool,
    },
    /// The chunks of the next `stream_len` bytes are a stream that stands for `len` bytes.
    Compressed {
        len: usize,
        stream_len: usize,
        element: Element,
    },
    /// The sender has passed a file descriptor for its slots. For the ring, the body is the ring's
    /// ID. For device memory, the body describes the probe's test data, which is in slot `sample`.
    Share {
        path: Path,
        slots: usize,
        len: usize,
        sample: usize,
    },
    /// The answer to `Share`: whether the receiver could map the slots.
    Shared {
        usable: bool,
    },
    /// The next `len` bytes are in shared slot `index`, or follow as an MPI message.
    Chunk {
        path: Path,
        index: usize,
        len: usize,
    },
    /// The receiver has finished with the oldest shared slot that a `Chunk` named.
    SlotFreed,
    /// The sender has failed and sends no more chunks. The body is the reason.
    Abort,
    Done {
        id: u64,
    },
    Mismatch {
        id: u64,
        expected: usize,
    },
    /// The receiver has failed. The body is the reason.
    RecvFailed {
        id: u64,
    },
    /// Opens a channel of an exchange. The body is a `channel::Offer`.
    Offer {
        number: u64,
    },
    /// The path by which the rank takes that channel's bytes, or `None` if it refuses the channel.
    Answer {
        number: u64,
        path: Option<Path>,
    },
    /// The rank waits for something from this one, and wants to hear its `Close`.
    Hello,
    /// The rank is closing its communicator and starts no more sends. It still answers.
    Close,
    /// The rank dropped its communicator during a panic, and will not answer anything.
    Panicked,
}

impl ControlMessage {
    pub fn encode(self, body: &[u8]) -> Vec<u8> {
        let words: [u64; 5] = match self {
            Self::Eager { id, tag } => [0, id, tag as u64, 0, 0],
            Self::RequestToSend { id, tag, len } => [1, id, tag as u64, len as u64, 0],
            Self::SendFailed { id, tag } => [2, id, tag as u64, 0, 0],
            Self::ClearToSend { id, best, max_chunk, decodes } => {
                [3, id, best as u64, max_chunk as u64, decodes.into()]
            }
            Self::Compressed { len, stream_len, element } => {
                [17, stream_len as u64, element.bytes as u64, len as u64, 0]
            }
            Self::Share { path, slots, len, sample } => {
                [4, sample as u64, path as u64, len as u64, slots as u64]
            }
            Self::Shared { usable } => [5, usable.into(), 0, 0, 0],
            Self::Chunk { path, index, len } => [6, index as u64, path as u64, len as u64, 0],
            Self::SlotFreed => [7, 0, 0, 0, 0],
            Self::Abort => [8, 0, 0, 0, 0],
            Self::Done { id } => [9, id, 0, 0, 0],
            Self::Mismatch { id, expected } => [10, id, 0, expected as u64, 0],
            Self::RecvFailed { id } => [11, id, 0, 0, 0],
            Self::Close => [12, 0, 0, 0, 0],
            Self::Panicked => [13, 0, 0, 0, 0],
            Self::Hello => [14, 0, 0, 0, 0],
            Self::Offer { number } => [15, number, 0, 0, 0],
            Self::Answer { number, path } => {
                [16, number, path.map_or(u64::MAX, |path| path as u64), 0, 0]
            }
        };
        [words.map(u64::to_le_bytes).as_flattened(), &body[..body.len().min(EAGER_LIMIT)]].concat()
    }

    /// Removes the header from `bytes`, which leaves the body. The bytes are trusted to come from
    /// `encode`, because ranks compare `VERSION` before they send any.
    pub fn decode(bytes: &mut Vec<u8>) -> Self {
        let [kind, id, second, len, slots] =
            bytemuck::pod_read_unaligned::<Header>(&bytes[..HEADER_LEN]).map(u64::from_le_bytes);
        let (tag, len, path) = (second as i32, len as usize, || Path::ALL[second as usize]);
        bytes.drain(..HEADER_LEN);
        match kind {
            0 => Self::Eager { id, tag },
            1 => Self::RequestToSend { id, tag, len },
            2 => Self::SendFailed { id, tag },
            3 => Self::ClearToSend { id, best: path(), max_chunk: len, decodes: slots != 0 },
            4 => Self::Share { path: path(), slots: slots as usize, len, sample: id as usize },
            5 => Self::Shared { usable: id != 0 },
            6 => Self::Chunk { path: path(), index: id as usize, len },
            7 => Self::SlotFreed,
            8 => Self::Abort,
            9 => Self::Done { id },
            10 => Self::Mismatch { id, expected: len },
            11 => Self::RecvFailed { id },
            12 => Self::Close,
            14 => Self::Hello,
            15 => Self::Offer { number: id },
            16 => Self::Answer { number: id, path: Path::ALL.get(second as usize).copied() },
            17 => Self::Compressed {
                len,
                stream_len: id as usize,
                element: Element { bytes: second as usize },
            },
            _ => Self::Panicked,
        }
    }
}
