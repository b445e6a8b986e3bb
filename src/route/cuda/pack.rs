//! Packs the rows or the pieces of an end in CUDA memory, or unpacks them.

use std::ffi::CStr;
use std::iter;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Packed;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::argument::Argument;
use crate::driver::cuda::{Commands, Context, Kernel, Memory, Range};
use crate::driver::rect::Rect;
use crate::memory::storage::Storage;
use crate::planner::batch::Entry;
use crate::route::chunk_end::ChunkEnd;
use crate::route::pack_kernels::{gpu_lanes, pieces_launch, rows_launch};

static PACK: &str = include_str!("../../../kernels/ptx/pack.ptx");

pub(super) fn memory_of(storage: &Storage) -> &Memory {
    storage.cuda().expect("this route is only chosen for CUDA memory")
}

/// It is `None` if the driver cannot compile PTX. Commands can move the same bytes, only more slowly.
fn kernel(context: &Context, name: &'static CStr) -> Option<Kernel> {
    let loaded = context.builds_kernels.load(Relaxed).then(|| context.kernel(PACK, name))?;
    let give_up = |error: &_| {
        context.builds_kernels.store(false, Relaxed);
        log::warn!("rows and pieces on {} take a command each: {error}", context.gpu);
    };
    loaded.inspect_err(give_up).ok()
}

fn kernel_for(end: ChunkEnd<'_>) -> Option<Kernel> {
    let name = match end {
        ChunkEnd::Rows(..) => c"move_rows",
        ChunkEnd::Pieces(_, layout) if !layout.entries.is_empty() => c"move_pieces",
        _ => return None,
    };
    kernel(&memory_of(end.storage()).context, name)
}

/// Has the driver compile the kernel that the end needs, if any.
pub fn load_kernels(end: ChunkEnd<'_>) {
    kernel_for(end);
}

/// Whether a kernel and one copy with the host are quicker than a copy for each part.
pub(super) fn has_many_parts(end: ChunkEnd<'_>) -> bool {
    end.count() > 2 && kernel_for(end).is_some()
}

/// An end, and the memory that its commands need until they have ended.
pub(super) struct Packing<'a> {
    end: ChunkEnd<'a>,
    len: usize,
    /// For pieces that a kernel moves: that kernel, and room for its table.
    table: Option<(Kernel, Memory)>,
}

impl<'a> Packing<'a> {
    pub fn prepare(end: ChunkEnd<'a>, len: usize) -> Self {
        let table = match end {
            ChunkEnd::Pieces(_, layout) => kernel_for(end).and_then(|kernel| {
                let context = &memory_of(end.storage()).context;
                Some((kernel, Memory::scratch(context, size_of_val(&layout.entries[..])).ok()?))
            }),
            _ => None,
        };
        Self { end, len, table }
    }

    /// Each comes with where its bytes start in the slot.
    pub fn prepare_all(ends: &[Packed<'a>]) -> SmallVec<[(Self, usize); 2]> {
        ends.iter().map(|(end, packed)| (Self::prepare(*end, packed.len()), packed.start)).collect()
    }

    /// Moves the bytes between the end and `packed`. `direction` is what happens to the end.
    pub fn enqueue<'c>(
        &'c self,
        commands: &mut Commands<'c>,
        packed: Range<'c>,
        direction: Direction,
    ) -> Result<()> {
        match (self.end, &self.table) {
            (ChunkEnd::Rows(storage, rect), _) => {
                let tight = (packed, Rect::packed(rect.size, 0));
                copy_rows(commands, direction.source_first((memory_of(storage).all(), rect), tight))
            }
            (ChunkEnd::Pieces(buffers, layout), Some((kernel, table))) => {
                // An entry holds a whole address, so that one launch serves any number of allocations.
                let entries = layout.runs.iter().flat_map(|run| {
                    let own = memory_of(&buffers[run.buffer as usize]).part(run.offset, run.len);
                    Entry::of_run(run, own.address)
                });
                let entries: Vec<_> = entries.collect();
                commands.upload(table.all(), bytemuck::cast_slice(&entries).to_vec())?;
                let (table, lanes) =
                    ((table.all(), 0..entries.len()), gpu_lanes(self.len / layout.runs.len()));
                let (arguments, threads) =
                    pieces_launch(packed, table, iter::once(Argument::Null), direction, lanes);
                commands.launch(*kernel, arguments, threads)
            }
            _ => self.end.parts(self.len).try_for_each(|part| {
                let own = memory_of(part.storage).part(part.offset, part.packed.len());
                let [src, dst] =
                    direction.source_first(own, packed.part(part.packed.start, own.len));
                commands.copy(src, dst)
            }),
        }
    }
}

pub(super) fn enqueue_all<'c>(
    packings: &'c [(Packing<'_>, usize)],
    commands: &mut Commands<'c>,
    slot: Range<'c>,
    direction: Direction,
) -> Result<()> {
    packings.iter().try_for_each(|(packing, start)| {
        packing.enqueue(commands, slot.part(*start, packing.len), direction)
    })
}

/// Copies the first rectangle to the second. Each lies in its range, and both are in the stream's context.
pub(super) fn copy_rows<'c>(
    commands: &mut Commands<'c>,
    ends: [(Range<'c>, Rect); 2],
) -> Result<()> {
    let part = |(range, _): (Range<'c>, Rect), bytes: std::ops::Range<usize>| {
        range.part(bytes.start, bytes.len())
    };
    let Some(kernel) = kernel(ends[0].0.context, c"move_rows") else {
        return (0..ends[0].1.rows()).try_for_each(|row| {
            let [src, dst] = ends.map(|end| part(end, end.1.row(row)));
            commands.copy(src, dst)
        });
    };
    ends.into_iter().for_each(|end| commands.prefetch(part(end, end.1.bounds())));
    // Each thread has up to four accesses in flight, which a long copy needs to fill the memory's bus.
    let (arguments, threads) = rows_launch(ends, gpu_lanes(ends[0].1.size[0] / 4));
    commands.launch(kernel, arguments, threads)
}
