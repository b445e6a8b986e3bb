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
use crate::planner::rect::PackMethod;
use crate::route::chunk_end::{ChunkEnd, Part};
use crate::route::pack_kernels::{gpu_lanes, pieces_launch, rows_launch};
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
        self.end.parts(self.len)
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
            _ => gpu_lanes(self.len / self.end.count()),
        };
        match (self.end, table) {
            (ChunkEnd::Rows(storage, rect), _) => {
                let (own, tight) = ((mem_of(storage), rect), (packed, Rect::packed(rect.size, 0)));
                let (args, items) = rows_launch(self.direction.source_first(own, tight), lanes);
                commands.launch(kernel, args, self.context.grid_for(items))
            }
            (ChunkEnd::Pieces(all, layout), Some(table)) => {
                layout.launches.iter().try_for_each(|launch| {
                    let buffers = launch
                        .buffers
                        .iter()
                        .map(|&buffer| Arg::Mem(mem_of(&all[buffer as usize])));
                    let table = (table, launch.entries.clone());
                    let (args, items) =
                        pieces_launch(packed, table, buffers, self.direction, lanes);
                    commands.launch(kernel, args, self.context.grid_for(items))
                })
            }
            _ => unreachable!("a kernel packs rows, or pieces that have a table"),
        }
    }
}
