//! A staged copy that compresses each chunk for which that is worthwhile.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use super::{Stream, choose_element, decode, encode, scratch};
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::choice::RouteChoice;
use crate::planner::codec::Element;
use crate::planner::compression::{Compression, Speeds, Stage, chunking};
use crate::route::Chunk;
use crate::route::chunk_end::ChunkEnd;
use crate::route::staged::{self, ReadLimit};
use crate::route::task::Task;

/// How the chunks of one move are compressed.
#[derive(Clone)]
pub struct Compressor {
    mode: Compression,
    /// The source's element size, if it is known.
    element: Option<Element>,
    speeds: Arc<Mutex<Speeds>>,
    /// The length of all its chunks but the last.
    chunk: usize,
}

impl Compressor {
    pub fn new(mode: Compression, src: &Storage, len: usize, speeds: Arc<Mutex<Speeds>>) -> Self {
        Self { mode, element: src.element(), speeds, chunk: chunking(len).chunk.min(len) }
    }

    /// Records that a stage has handled `bytes` since it `began`.
    fn note(&self, stage: Stage, bytes: usize, began: Instant) {
        lock(&self.speeds).note(self.chunk, stage, bytes, began.elapsed());
    }

    pub async fn timed<T>(
        &self,
        stage: Stage,
        bytes: usize,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        work.await.inspect(|_| self.note(stage, bytes, began))
    }

    /// Gives `None` if `plain` is to go as it is.
    pub async fn compress(&self, task: &Task, plain: &Region) -> Result<Option<Stream>> {
        let pays = |ratio| lock(&self.speeds).pays(self.chunk, ratio);
        match choose_element(task, plain, self.mode, self.element, pays).await? {
            Some(element) => {
                self.timed(Stage::Encode, plain.len, encode(task, plain, element)).await
            }
            None => Ok(None),
        }
    }

    /// Moves one long chunk. `choice` says how it, or its stream, is cut for the pool.
    pub async fn copy(
        &self,
        task: &Task,
        [src, dst]: [Region; 2],
        choice: &RouteChoice,
        reads: &ReadLimit,
    ) -> Result<()> {
        let (len, stream) = (src.len, self.compress(task, &src).await?);
        let room =
            if stream.is_some() { scratch(task, &dst.storage, len, false).await? } else { None };
        let Some((stream, room)) = stream.zip(room) else {
            return self.timed(Stage::Link, len, stage(task, [&src, &dst], choice, reads)).await;
        };
        let Stream { region: sent, element } = stream;
        let arrived = Stream { region: room.part(0, sent.len), element };
        self.timed(Stage::Link, sent.len, stage(task, [&sent, &arrived.region], choice, reads))
            .await?;
        task.add_saved_bytes(len - sent.len);
        drop(sent);
        self.timed(Stage::Decode, len, decode(task, &arrived, &dst)).await
    }
}

async fn stage(
    task: &Task,
    [src, dst]: [&Region; 2],
    choice: &RouteChoice,
    reads: &ReadLimit,
) -> Result<()> {
    let (len, [src, dst]) = (src.len, [src, dst].map(|end| ChunkEnd::of(end, 0)));
    staged::copy_in_parts(Chunk { task, src, dst, len, choice }, reads).await
}
