//! The work of CUDA's streams: copies with the host, within a context and to a peer, and reductions.

mod pack;
mod peer;
mod reduce;

use std::ops::Range;
use std::sync::Arc;

pub use self::pack::load_kernels;
use self::pack::{Packing, enqueue_all, has_many_parts, memory_of};
pub use self::peer::copy as copy_to_peer;
pub use self::reduce::{load_reduce_kernel, reduce};
use super::Chunk;
use super::chunk_end::ChunkEnd;
use super::streams::StreamRole;
use super::task::Task;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cuda::{Commands, Context, Memory, Stream};
use crate::driver::span::Span;
use crate::memory::region::Region;

/// One of a job's streams, for one batch of commands.
struct Submitter<'a> {
    task: &'a Task,
    stream: Arc<Stream>,
    is_first: bool,
    /// The bytes of the app's memory that the commands write.
    written: usize,
}

impl<'a> Submitter<'a> {
    fn open(task: &'a Task, context: &Arc<Context>, role: StreamRole) -> Result<Self> {
        task.check_cancelled()?;
        let (stream, is_first) = task.streams.get(context, role)?;
        Ok(Self { task, stream, is_first, written: 0 })
    }

    /// For commands in the ends' own context that treat them in this way.
    fn at(task: &'a Task, ends: &[Packed<'_>], direction: Direction) -> Result<Self> {
        let context = &memory_of(ends[0].0.storage()).context;
        let opened = Self::open(task, context, StreamRole::within(context, direction))?;
        Ok(if direction.is_write() { opened.writing(ends) } else { opened })
    }

    /// Slots and snapshots have no streams, and a join does not count their bytes.
    fn writing(self, ends: &[Packed<'_>]) -> Self {
        let of_app = ends.iter().filter(|(end, _)| !end.storage().streams.is_empty());
        Self { written: of_app.map(|(end, packed)| end.payload(packed.len())).sum(), ..self }
    }

    /// Enqueues commands and waits for all that the driver took, even if it refused a later one.
    async fn run<'c>(
        &'c self,
        enqueue: impl FnOnce(&mut Commands<'c>) -> Result<()>,
    ) -> Result<()> {
        let app_streams = self.task.app_streams.as_ref();
        let (commands, enqueued) = Commands::enqueue(&self.stream, |commands| {
            if let Some(app_streams) = app_streams.filter(|_| self.is_first) {
                let followed =
                    app_streams.marks().iter().try_for_each(|mark| commands.follow(mark));
                // Later commands would take the stream to be in order.
                followed.inspect_err(|_| self.task.streams.forget(&self.stream))?;
            }
            enqueue(commands)
        });
        if enqueued.is_ok() {
            self.task.note_enqueued(self.written);
        }
        enqueued.and(self.task.complete(commands).await)
    }
}

/// An end, and where its bytes lie in a slot.
pub type Packed<'a> = (ChunkEnd<'a>, Range<usize>);

/// Reads ends of one context into a host slot, packed, or writes them from there. All their kernels run in a
/// row, with one copy for the link.
pub async fn copy_slot(
    task: &Task,
    ends: &[Packed<'_>],
    slot: Span<'_>,
    direction: Direction,
) -> Result<()> {
    let context = &memory_of(ends[0].0.storage()).context;
    // A GPU that is too full for scratch memory still takes a command for each part.
    let needs_kernel = ends.iter().any(|(end, _)| has_many_parts(*end));
    let scratch = needs_kernel.then(|| Memory::scratch(context, slot.len()).ok()).flatten();
    let packings = Packing::prepare_all(ends);
    let _writing = task.writing_if(direction)?;
    let submitter = Submitter::at(task, ends, direction)?;
    let copied = submitter.run(|commands| match (&scratch, direction) {
        (None, _) => ends.iter().try_for_each(|(end, packed)| {
            end.parts(packed.len()).try_for_each(|part| {
                let device = memory_of(part.storage).part(part.offset, part.packed.len());
                commands.copy_host(
                    device,
                    slot.part(packed.start + part.packed.start, device.len),
                    direction,
                )
            })
        }),
        (Some(scratch), Direction::Read) => {
            enqueue_all(&packings, commands, scratch.all(), direction)?;
            commands.copy_host(scratch.all(), slot, direction)
        }
        (Some(scratch), Direction::Write) => {
            commands.copy_host(scratch.all(), slot, direction)?;
            enqueue_all(&packings, commands, scratch.all(), direction)
        }
    });
    copied.await
}

/// As `copy_slot`, with a slot in the same context.
pub async fn copy_device_slot(
    task: &Task,
    ends: &[Packed<'_>],
    slot: &Region,
    direction: Direction,
) -> Result<()> {
    let (packings, slot) =
        (Packing::prepare_all(ends), memory_of(&slot.storage).part(slot.offset, slot.len));
    let _writing = task.writing_if(direction)?;
    let submitter = Submitter::at(task, ends, direction)?;
    submitter.run(|commands| enqueue_all(&packings, commands, slot, direction)).await
}

/// Copies a chunk whose ends are in one context.
pub async fn copy_within(Chunk { task, src, dst, len, .. }: Chunk<'_>) -> Result<()> {
    let is_contiguous = |end| matches!(end, ChunkEnd::Contiguous(..));
    let has_pieces = |end| matches!(end, ChunkEnd::Pieces(..));
    let needs_scratch =
        !(is_contiguous(src) || is_contiguous(dst)) && (has_pieces(src) || has_pieces(dst));
    let context = &memory_of(dst.storage()).context;
    let packed = needs_scratch.then(|| Memory::scratch(context, len)).transpose()?;
    let (from, to) = (Packing::prepare(src, len), Packing::prepare(dst, len));
    let _writing = task.writing()?;
    let submitter = Submitter::at(task, &[(dst, 0..len)], Direction::Write)?;
    let copied = submitter.run(|commands| match (&packed, src, dst) {
        (Some(packed), ..) => {
            from.enqueue(commands, packed.all(), Direction::Read)?;
            to.enqueue(commands, packed.all(), Direction::Write)
        }
        (_, _, ChunkEnd::Contiguous(storage, offset)) => {
            from.enqueue(commands, memory_of(storage).part(offset, len), Direction::Read)
        }
        (_, ChunkEnd::Contiguous(storage, offset), _) => {
            to.enqueue(commands, memory_of(storage).part(offset, len), Direction::Write)
        }
        (_, ChunkEnd::Rows(src, from), ChunkEnd::Rows(dst, to)) => {
            pack::copy_rows(commands, [(memory_of(src).all(), from), (memory_of(dst).all(), to)])
        }
        _ => unreachable!("other ends have scratch memory"),
    });
    copied.await
}
