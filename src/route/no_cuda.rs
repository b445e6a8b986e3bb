//! Takes the place of `cuda` in a build without that feature, where no end is CUDA memory.

use super::Chunk;
use super::chunk_end::ChunkEnd;
use super::task::Task;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cuda::{ABSENT, Context, Kernel};
use crate::driver::span::Span;
use crate::memory::region::Region;
use crate::planner::arithmetic::{Arithmetic, ReduceLaunch};

pub fn load_kernels(_: ChunkEnd<'_>) {
    unreachable!("{ABSENT}")
}

pub fn load_reduce_kernel(_: &Context, _: Arithmetic) -> Result<Kernel> {
    unreachable!("{ABSENT}")
}

pub type Packed<'a> = (ChunkEnd<'a>, std::ops::Range<usize>);

pub async fn copy_device_slot(_: &Task, _: &[Packed<'_>], _: &Region, _: Direction) -> Result<()> {
    unreachable!("{ABSENT}")
}

pub async fn copy_slot(_: &Task, _: &[Packed<'_>], _: Span<'_>, _: Direction) -> Result<()> {
    unreachable!("{ABSENT}")
}

pub async fn copy_within(_: Chunk<'_>) -> Result<()> {
    unreachable!("{ABSENT}")
}

pub async fn copy_to_peer(_: Chunk<'_>) -> Result<bool> {
    unreachable!("{ABSENT}")
}

pub async fn reduce(
    _: &Task,
    _: Kernel,
    _: &Region,
    _: ReduceLaunch,
    _: [&[Chunk<'_>]; 2],
) -> Result<()> {
    unreachable!("{ABSENT}")
}
