//! The ways of moving one chunk.
//!
//! Each is an `async fn`, which the compiler turns into a state machine. The scheduler polls it, and
//! no waker is involved. Once begun, a route is polled to its end, after an error or a cancel too,
//! so whatever it has lent to a driver outlives the commands that use it.

use crate::base::error::Result;
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::route::Route;
use crate::route::chunk_end::ChunkEnd;
use crate::route::staged::ReadLimit;
use crate::route::task::Task;

pub mod app_queues;
pub mod app_streams;
pub mod chunk_end;
pub mod codec;
#[cfg_attr(not(feature = "cuda"), path = "no_cuda.rs")]
pub mod cuda;
pub mod graph;
pub mod host_reduce;
pub mod launch;
pub mod local;
mod one_hop;
mod pack_kernels;
mod packer;
pub mod pipeline;
pub mod port;
pub mod remote;
pub mod slot_copy;
pub mod staged;
pub mod streams;
pub mod task;
pub mod threads;

/// The part of a move that one command, or one pair of commands, carries.
#[derive(Clone, Copy)]
pub struct Chunk<'a> {
    pub task: &'a Task,
    pub src: ChunkEnd<'a>,
    pub dst: ChunkEnd<'a>,
    /// Its length when it is packed.
    pub len: usize,
    pub choice: &'a RouteChoice,
}

impl Chunk<'_> {
    pub async fn run(self, reads: &ReadLimit) -> Result<()> {
        match self.choice.route {
            _ if self.choice.uses_pool => staged::copy(self, reads).await,
            Route::Mapped | Route::Direct => one_hop::copy(self).await,
            Route::Local if self.src.storage().opencl().is_some() => local::copy(self).await,
            Route::Local => Box::pin(cuda::copy_within(self)).await,
            _ => Box::pin(self.by_peer_or_staged(reads)).await,
        }
    }

    /// A peer route can turn out not to serve a chunk, for example if the GPU's memory is full.
    async fn by_peer_or_staged(self, reads: &ReadLimit) -> Result<()> {
        let served = match self.choice.route {
            Route::CudaPeer => cuda::copy_to_peer(self).await?,
            _ => local::copy_from_amd_peer(self).await?,
        };
        if served {
            return Ok(());
        }
        self.task.note_rerouted(self.choice.route, Route::Staged);
        let slot = self.task.resources.pool.max_slot_len();
        let choice = &RouteChoice::unmapped(
            Route::Staged,
            Chunking::STAGED.overlapped(self.len, slot),
            false,
        );
        staged::copy_in_parts(Chunk { choice, ..self }, reads).await
    }
}
