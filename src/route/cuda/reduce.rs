//! Reduces one chunk on a CUDA context's GPU.

use super::Submitter;
use super::pack::memory_of;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cuda::{Commands, Context, Kernel};
use crate::memory::region::Region;
use crate::planner::arithmetic::{Arithmetic, DataType, ReduceLaunch};
use crate::route::Chunk;
use crate::route::chunk_end::ChunkEnd;
use crate::route::task::Task;

/// In the order of `DataType::ALL`.
static REDUCE: [&str; DataType::ALL.len()] = [
    include_str!("../../../kernels/ptx/reduce-1.ptx"),
    include_str!("../../../kernels/ptx/reduce-2.ptx"),
    include_str!("../../../kernels/ptx/reduce-3.ptx"),
    include_str!("../../../kernels/ptx/reduce-4.ptx"),
    include_str!("../../../kernels/ptx/reduce-5.ptx"),
    include_str!("../../../kernels/ptx/reduce-6.ptx"),
    include_str!("../../../kernels/ptx/reduce-7.ptx"),
    include_str!("../../../kernels/ptx/reduce-8.ptx"),
];

pub fn load_reduce_kernel(context: &Context, arithmetic: Arithmetic) -> Result<Kernel> {
    context.kernel(REDUCE[arithmetic.data_type as usize - 1], c"reduce")
}

/// Runs the kernel on `scratch`. The chunks `before` and `after` it are contiguous copies within its context,
/// so the host waits only once for all of them.
pub async fn reduce(
    task: &Task,
    kernel: Kernel,
    scratch: &Region,
    launch: ReduceLaunch,
    [before, after]: [&[Chunk<'_>]; 2],
) -> Result<()> {
    fn copy_all<'c>(commands: &mut Commands<'c>, chunks: &[Chunk<'c>]) -> Result<()> {
        chunks.iter().try_for_each(|&Chunk { src, dst, len, .. }| {
            let [src, dst] = [src, dst].map(|end| end.part(0, len));
            let [src, dst] = [src, dst].map(|part| memory_of(part.storage).part(part.offset, len));
            commands.copy(src, dst)
        })
    }
    let _writing = task.writing()?;
    let submitter =
        Submitter::at(task, &[(ChunkEnd::of(scratch, 0), 0..scratch.len)], Direction::Write)?;
    let reduced = submitter.run(|commands| {
        copy_all(commands, before)?;
        let values = memory_of(&scratch.storage).all();
        commands.launch(kernel, launch.arguments(values), launch.count)?;
        copy_all(commands, after)
    });
    reduced.await
}
