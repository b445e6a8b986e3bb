//! Decides which segments of a cargo are compressed, and keeps the receiver's scratch memory for them.
//!
//! The sender encodes a segment into scratch memory, and sends that stream in the usual chunks. The
//! receiver collects the chunks in its own scratch memory, and decodes them.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::cargo::Cargo;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::region::Region;
use crate::planner::compression::{Compression, Speeds, chunking, common_ranges};
use crate::route::codec::scratch;
use crate::route::codec::staged::Compressor;
use crate::route::task::Task;

/// A range of a cargo, and how it is compressed if it may be.
pub struct Segment {
    pub range: Range<usize>,
    pub compressor: Option<Compressor>,
}

/// Cuts all of a cargo into segments. `decodable` is where the receiver can decode.
pub fn segments(
    cargo: &Cargo,
    decodable: &[Range<usize>],
    compression: Compression,
    speeds: &Arc<Mutex<Speeds>>,
) -> Vec<Segment> {
    let (mut segments, mut position) = (Vec::new(), 0);
    for common in common_ranges(&cargo.codable, decodable) {
        let is_usable = common.start >= position && compression.applies_to(common.len());
        let Some(region) = cargo.contiguous(common.clone()).filter(|_| is_usable) else { continue };
        segments.push(Segment { range: position..common.start, compressor: None });
        let compressor = Compressor::new(compression, &region.storage, region.len, speeds.clone());
        segments.extend(chunking(region.len).cut(region.len).map(|part| Segment {
            range: common.start + part.start..common.start + part.end,
            compressor: Some(compressor.clone()),
        }));
        position = common.end;
    }
    segments.push(Segment { range: position..cargo.len, compressor: None });
    segments.retain(|segment| !segment.range.is_empty());
    segments
}

/// The scratch memory in which a receiver collects streams.
#[derive(Default)]
pub struct StreamRooms {
    free: Mutex<Vec<Region>>,
    /// The length of each, or 0 if there is none.
    pub len: usize,
}

/// One of those, which is free again when this drops.
pub struct StreamRoom<'a> {
    pub region: Region,
    rooms: &'a StreamRooms,
}

impl StreamRooms {
    /// Takes all the memory at once, so that the sender can still be told to compress nothing.
    pub async fn reserve(task: &Task, cargo: &Cargo) -> Result<Self> {
        let longest = cargo.codable.iter().max_by_key(|range| range.len());
        let Some(longest) = longest.and_then(|range| cargo.contiguous(range.clone())) else {
            return Ok(Self::default());
        };
        let cut = chunking(longest.len);
        let len = cut.chunk.min(longest.len);
        // One stream arrives while the stream before it is decoded.
        let count = if cut.count(longest.len).max(cargo.codable.len()) > 1 { 2 } else { 1 };
        let mut free = Vec::new();
        for _ in 0..count {
            free.extend(scratch(task, &longest.storage, len, false).await?);
        }
        Ok(Self { len: if free.is_empty() { 0 } else { len }, free: Mutex::new(free) })
    }

    /// The ranges of the cargo into which streams can be decoded.
    pub fn decodable(&self, cargo: &Cargo) -> Vec<Range<usize>> {
        if self.len > 0 { cargo.codable.clone() } else { Vec::new() }
    }

    pub async fn take(&self, task: &Task) -> Result<StreamRoom<'_>> {
        let region = task.poll_until(|| Ok(lock(&self.free).pop())).await?;
        Ok(StreamRoom { region, rooms: self })
    }
}

impl Drop for StreamRoom<'_> {
    fn drop(&mut self) {
        lock(&self.rooms.free).push(self.region.clone());
    }
}
