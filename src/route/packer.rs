//! Has an OpenCL device pack the bytes of a chunk's end, or unpack them.

use std::sync::Arc;

use super::chunk_end::{is_refused_rectangle, mem_of};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cache::Cached;
use crate::driver::info::DeviceKind;
use crate::driver::opencl::{Arg, Commands, Context, Kernel, Mem, Queue};
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::memory::lock::{BufferLock, LockMode};
use crate::planner::batch::{BUFFERS_PER_LAUNCH, MAX_ENTRY_LEN};
use crate::planner::rect::PackMethod;
use crate::route::chunk_end::{ChunkEnd, Part};
use crate::route::task::Task;

pub struct Packer<'a> {
    task: &'a Task,
    end: ChunkEnd<'a>,
    pub context: &'a Context,
    queue: Arc<Queue>,
    direction: Direction,
    /// The chunk's packed length.
    len: usize,
}

impl<'a> Packer<'a> {
    pub fn open(
        task: &'a Task,
        end: ChunkEnd<'a>,
        direction: Direction,
        len: usize,
    ) -> Result<Self> {
        let device = end.storage().opencl().expect("only an OpenCL device packs");
        Ok(Self {
            task,
            end,
            context: &device.context,
            queue: task.queue_for(device, direction)?,
            direction,
            len,
        })
    }

    /// Runs commands that use the end, under its locks.
    async fn run<'c>(
        &'c self,
        enqueue: impl FnOnce(&mut Commands<'c>) -> Result<()>,
    ) -> Result<()> {
        let mode =
            if self.direction.is_write() { LockMode::Write(self.queue.id) } else { LockMode::Read };
        let locks =
            BufferLock::request(self.end.storages().map(|storage| storage.lock_request(mode)));
        let _guards = (self.task.acquire(locks).await?, self.task.writing_if(self.direction)?);
        self.task.run(&self.queue, enqueue).await
    }

    fn parts(&self) -> impl Iterator<Item = Part<'a>> {
        (0..self.end.count()).map(|index| self.end.part(index, self.len))
    }

    /// Moves the chunk between the end and a slot. Commands do so directly where they can.
    pub async fn copy_slot(&self, slot: Span<'_>) -> Result<()> {
        let method = self.end.pack_method(self.direction);
        if method != PackMethod::Kernel
            && self.end.storages().all(|storage| mem_of(storage).is_open_to_host(self.direction))
        {
            let outcome = self
                .run(|commands| match self.end {
                    ChunkEnd::Rows(storage, rect) if method == PackMethod::Driver => {
                        commands.copy_rect_host(mem_of(storage), rect, slot, self.direction)
                    }
                    _ => self.parts().try_for_each(|Part { storage, offset, packed }| {
                        commands.copy_host(
                            mem_of(storage),
                            offset,
                            slot.part(packed.start, packed.len()),
                            self.direction,
                        )
                    }),
                })
                .await;
            if !is_refused_rectangle(self.context, &outcome) {
                return outcome;
            }
        }
        self.copy_packed(&*self.context.scratch(self.len)?, Some(slot)).await
    }

    /// Moves the chunk between the end and `packed`, and between that and the slot if there is one.
    pub async fn copy_packed(&self, packed: &Mem, slot: Option<Span<'_>>) -> Result<()> {
        let table = self.upload_table().await?;
        let outcome = self.copy_with_table(table.as_deref(), packed, slot).await;
        if is_refused_rectangle(self.context, &outcome) {
            self.copy_with_table(table.as_deref(), packed, slot).await
        } else {
            outcome
        }
    }

    /// This is waited for, since a kernel that ran after a failed upload would write anywhere.
    async fn upload_table(&self) -> Result<Option<Cached<'a, Mem>>> {
        let (ChunkEnd::Pieces(_, layout), PackMethod::Kernel) =
            (self.end, self.end.pack_method(self.direction))
        else {
            return Ok(None);
        };
        let entries = bytemuck::cast_slice(&layout.entries);
        let table = self.context.scratch(entries.len())?;
        self.task.run(&self.queue, |commands| commands.upload(&table, entries)).await?;
        Ok(Some(table))
    }

    async fn copy_with_table(
        &self,
        table: Option<&Mem>,
        packed: &Mem,
        slot: Option<Span<'_>>,
    ) -> Result<()> {
        let kernel = self.end.kernel(self.direction)?;
        self.run(|commands| {
            if let (Some(slot), Direction::Write) = (slot, self.direction) {
                commands.copy_host(packed, 0, slot, Direction::Write)?;
            }
            match (&kernel, self.end) {
                (Some(kernel), _) => self.launch(commands, kernel, packed, table),
                (None, ChunkEnd::Rows(storage, rect))
                    if self.end.pack_method(self.direction) == PackMethod::Driver =>
                {
                    commands.pack_rect(mem_of(storage), rect, packed, self.direction)
                }
                (None, _) => self.parts().try_for_each(|part| {
                    let in_end = (mem_of(part.storage), part.offset);
                    let [src, dst] =
                        self.direction.source_first(in_end, (packed, part.packed.start));
                    commands.copy(src, dst, part.packed.len())
                }),
            }?;
            if let (Some(slot), Direction::Read) = (slot, self.direction) {
                commands.copy_host(packed, 0, slot, Direction::Read)?;
            }
            Ok(())
        })
        .await
    }

    fn launch(
        &self,
        commands: &mut Commands<'_>,
        kernel: &Kernel,
        packed: &Mem,
        table: Option<&Mem>,
    ) -> Result<()> {
        // A GPU wants neighbouring work-items on neighbouring bytes, and a CPU each on its own part.
        let lanes = match self.context.info().kind {
            DeviceKind::Cpu => 1,
            _ => {
                ((self.len / self.end.count()).min(MAX_ENTRY_LEN) / 16).next_power_of_two().min(256)
            }
        };
        let common = |count| {
            [Arg::Mem(packed), Arg::U32(self.direction.index()), Arg::U32(lanes), Arg::U32(count)]
        };
        match (self.end, table) {
            (ChunkEnd::Rows(storage, rect), _) => {
                let Rect { offset, size: [width, height, _], row_pitch, slice_pitch } = rect;
                let shape = [
                    Arg::Mem(mem_of(storage)),
                    Arg::U64(offset),
                    Arg::U32(width),
                    Arg::U32(height),
                    Arg::U64(row_pitch),
                    Arg::U64(slice_pitch),
                    Arg::U32(MAX_ENTRY_LEN),
                ];
                let count = rect.rows() * width.div_ceil(MAX_ENTRY_LEN);
                commands.launch(
                    kernel,
                    common(count).into_iter().chain(shape),
                    self.context.grid_for(count * lanes),
                )
            }
            (ChunkEnd::Pieces(all, layout), Some(table)) => {
                layout.launches.iter().try_for_each(|launch| {
                    let (count, buffers) = (
                        launch.entries.len(),
                        launch.buffers.iter().cycle().take(BUFFERS_PER_LAUNCH),
                    );
                    let buffers = buffers.map(|&buffer| Arg::Mem(mem_of(&all[buffer as usize])));
                    let args = common(count)
                        .into_iter()
                        .chain([Arg::Mem(table), Arg::U32(launch.entries.start)]);
                    commands.launch(
                        kernel,
                        args.chain(buffers),
                        self.context.grid_for(count * lanes),
                    )
                })
            }
            _ => unreachable!("a kernel packs rows, or pieces that have a table"),
        }
    }
}
