//! Reads any end of a chunk into host memory, or writes it from there, packing or unpacking its bytes.

use std::ops::Range;

use super::chunk_end::{ChunkEnd, Part};
use super::cuda;
use super::packer::Packer;
use super::port::{HostCopy, Port};
use super::task::Task;
use super::threads::PART;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::rect::Rect;
use crate::driver::span::Span;

/// `direction` is what happens to `end`, and `slot` holds the chunk packed.
pub async fn copy_slot(
    task: &Task,
    end: ChunkEnd<'_>,
    slot: Span<'_>,
    direction: Direction,
    method: HostCopy,
) -> Result<()> {
    match end {
        _ if end.storage().cuda().is_some() => {
            Box::pin(cuda::copy_slot(task, &[(end, 0..slot.len())], slot, direction)).await
        }
        ChunkEnd::Contiguous(..) => Port::open(task, end, direction, method)?.copy_slot(slot).await,
        _ if end.storage().is_host() => pack_on_host(task, end, slot, direction).await,
        _ => Box::pin(Packer::open(task, end, direction, slot.len())?.copy_slot(slot)).await,
    }
}

async fn pack_on_host(
    task: &Task,
    end: ChunkEnd<'_>,
    slot: Span<'_>,
    direction: Direction,
) -> Result<()> {
    /// Moving to a new address costs about as much as copying this many bytes.
    const SEEK: usize = 64;

    let _writing = task.writing_if(direction)?;
    let _borrowing = task.borrowing()?;
    let count = end.count();
    let per_thread = count.div_ceil((slot.len() + SEEK * count).div_ceil(PART));
    let copy_share = |share: usize| {
        let indices = share * per_thread..count.min((share + 1) * per_thread);
        if let ChunkEnd::Rows(storage, rect) = end {
            let host = storage.host().expect("an end is all on the host");
            return copy_rows(host.block.span(), rect, indices, slot, direction);
        }
        for index in indices {
            let Part { storage, offset, packed } = end.part(index, slot.len());
            let host = storage.host().expect("an end is all on the host");
            let in_end = host.block.span().part(offset, packed.len());
            let [from, to] = direction.source_first(in_end, slot.part(packed.start, packed.len()));
            to.copy_from(from);
        }
    };
    task.run_on_host(count.div_ceil(per_thread), &copy_share).await;
    Ok(())
}

/// Moves these rows of a rectangle in `memory` to or from their places in the slot.
fn copy_rows(
    memory: Span<'_>,
    rect: Rect,
    rows: Range<usize>,
    slot: Span<'_>,
    direction: Direction,
) {
    let [width, height, _] = rect.size;
    let mut row = rows.start;
    while row < rows.end {
        let count = (height - row % height).min(rows.end - row);
        let apart = memory.part(rect.row(row).start, (count - 1) * rect.row_pitch + width);
        let packed = slot.part(row * width, count * width);
        let [from, to] = direction.source_first((apart, rect.row_pitch), (packed, width));
        to.0.copy_rows_from(to.1, from, width, count);
        row += count;
    }
}
