//! Compresses a chunk on one device, and restores it on another.

pub mod staged;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::PAGE;
use crate::driver::opencl::Mem;
use crate::driver::opencl::{Arg, Context, Kernel, QueueRole};
use crate::driver::span::Span;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::codec::{BLOCK_LEN, Element, HEADER_LEN, ROWS_PER_BLOCK, stream_len};
use crate::planner::compression::{self, Compression};
use crate::route::chunk_end::{ChunkEnd, mem_of};
use crate::route::packer::Packer;
use crate::route::port::{HostCopy, Port};
use crate::route::task::Task;

const SOURCE: &str = include_str!("../../../kernels/codec.cl");

/// A compressed chunk, in the scratch memory of a device.
#[derive(Clone)]
pub struct Stream {
    pub region: Region,
    pub element: Element,
}

fn kernel(context: &Context, element: Element, direction: Direction) -> Result<Arc<Kernel>> {
    let name = if direction.is_write() { c"decode" } else { c"encode" };
    context.kernel(SOURCE, &format!("-DBITS={}", element.bits()), name)
}

/// Whether the kernels can encode from this storage, or decode into it. This builds them, for
/// the `known` element size or else for all, so that the slow build holds up no other transfer.
pub fn can_use(storage: &Storage, direction: Direction, known: Option<Element>) -> bool {
    let Some(device) = storage.opencl() else { return false };
    let context = &device.context;
    let builds = || {
        let built =
            Element::candidates(known).all(|element| kernel(context, element, direction).is_ok());
        context.builds_codec.fetch_and(built, Relaxed) && built
    };
    device.mem.image.is_none()
        && device.mem.is_open_to_kernels(direction)
        && context.info().largest_work_group >= ROWS_PER_BLOCK
        && context.builds_codec.load(Relaxed)
        && builds()
}

/// Scratch memory for a stream of up to `len` bytes on the device of `near`, or `None` if that has no
/// room. With `clear`, its header is zeros.
pub async fn scratch(
    task: &Task,
    near: &Storage,
    len: usize,
    mut clear: bool,
) -> Result<Option<Region>> {
    let context = &near.expect_opencl().context;
    let taken = async {
        let mem = context
            .streams
            .take(len.max(PAGE), |len| {
                // Some drivers find out that they have no room only at a buffer's first command.
                clear = true;
                Mem::create(context, len)
            })?
            .keep();
        if clear {
            let queue = task.queue_in(context, QueueRole::Compute)?;
            task.run(&queue, |commands| commands.zero(&mem, 0, HEADER_LEN)).await?;
        }
        OpenClMemory::for_stream(context, mem).map(Storage::new)
    };
    match taken.await {
        Err(error) if error.is_out_of_memory() => Ok(None),
        taken => Ok(Some(Region::whole(taken?, len))),
    }
}

/// The element size to compress `plain` with, or `None` if it should go as it is. `pays` says whether a
/// ratio is worth the kernels' time.
pub async fn choose_element(
    task: &Task,
    plain: &Region,
    mode: Compression,
    known: Option<Element>,
    pays: impl FnOnce(f64) -> bool,
) -> Result<Option<Element>> {
    if !mode.applies_to(plain.len) {
        return Ok(None);
    }
    if mode == Compression::Always && known.is_some() {
        return Ok(known);
    }
    let rect = compression::sample(plain.offset, plain.len);
    let packer =
        Packer::open(task, ChunkEnd::Rows(&plain.storage, rect), Direction::Read, rect.bytes())?;
    let sample =
        fetch(task, &plain.storage, rect.bytes(), async |slot| packer.copy_slot(slot).await)
            .await?;
    let (element, ratio) = compression::best_element(&sample, known);
    Ok((mode == Compression::Always || pays(ratio)).then_some(element))
}

/// Compresses `plain`. Gives `None` if it would not get shorter, or if there is no scratch memory.
pub async fn encode(task: &Task, plain: &Region, element: Element) -> Result<Option<Stream>> {
    let Some(region) = scratch(task, &plain.storage, plain.len, true).await? else {
        return Ok(None);
    };
    let room = Stream { region, element };
    let [payload_words, _] = launch(task, plain, &room, Direction::Read).await?;
    let len = stream_len(plain.len, payload_words);
    Ok((len < plain.len).then(|| Stream { region: room.region.part(0, len), element }))
}

pub async fn decode(task: &Task, stream: &Stream, plain: &Region) -> Result<()> {
    let [_, damaged] = launch(task, plain, stream, Direction::Write).await?;
    if damaged == 0 { Ok(()) } else { Err(Error::Corrupted) }
}

/// Runs one of the kernels, and returns the stream's header as that leaves it.
async fn launch(
    task: &Task,
    plain: &Region,
    stream: &Stream,
    direction: Direction,
) -> Result<[u32; 2]> {
    let (context, packed) = (&plain.storage.expect_opencl().context, &*stream.region.storage);
    let required = plain.storage.opencl().and_then(|device| device.required_queue()).cloned();
    // In a queue of its own, a kernel runs beside the reads and writes of other chunks.
    let queue = required.map_or_else(|| task.queue_in(context, QueueRole::Compute), Ok)?;
    let kernel = kernel(context, stream.element, direction)?;
    let args = [
        Arg::Mem(mem_of(&plain.storage)),
        Arg::U64(plain.offset),
        Arg::U32(plain.len),
        Arg::Mem(mem_of(packed)),
        Arg::U32(stream.region.len / 4),
    ];
    let mode = if direction.is_write() { LockMode::Write(queue.id) } else { LockMode::Read };
    let guards = (
        task.acquire(BufferLock::request([plain.storage.lock_request(mode)])).await?,
        task.writing_if(direction)?,
    );
    let items = plain.len.div_ceil(BLOCK_LEN) * ROWS_PER_BLOCK;
    task.run(&queue, |commands| commands.launch(&kernel, args, items)).await?;
    drop(guards);

    // In the kernel's queue, this read would hold up the next chunk's kernel while the link is busy.
    let header =
        Port::open(task, ChunkEnd::Contiguous(packed, 0), Direction::Read, HostCopy::default())?;
    let read = async |slot: Span<'_>| header.copy_slot(slot).await;
    Ok(bytemuck::pod_read_unaligned(&fetch(task, packed, HEADER_LEN, read).await?))
}

/// Has `read` fill a slot, and returns its bytes. NVIDIA's driver would block in a read into a vector.
async fn fetch(
    task: &Task,
    from: &Storage,
    len: usize,
    read: impl AsyncFnOnce(Span<'_>) -> Result<()>,
) -> Result<Vec<u8>> {
    let target = from.pin_target();
    let slot = task.slot(len, target.as_slice()).await?;
    read(slot.span()).await.map(|()| slot.span().to_vec())
}
