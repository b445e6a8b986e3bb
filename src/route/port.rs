//! A contiguous end of a chunk, opened for moving its bytes to or from host memory.

use std::sync::Arc;

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::opencl::{Mapped, Queue};
use crate::driver::span::Span;
use crate::memory::allocation::Allocation;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::storage::Storage;
use crate::planner::choice::{Memcpy, RouteChoice};
use crate::route::chunk_end::ChunkEnd;
use crate::route::cuda;
use crate::route::task::{CountGuard, Task};

pub struct Port<'a> {
    task: &'a Task,
    storage: &'a Storage,
    offset: usize,
    /// Set for an OpenCL buffer.
    queue: Option<Arc<Queue>>,
    direction: Direction,
    method: HostCopy,
}

/// How the host takes part in a copy. By default it leaves an OpenCL buffer to the driver.
#[derive(Clone, Copy, Default)]
pub struct HostCopy {
    /// An OpenCL buffer is reached by mapping it, and not by read and write commands.
    pub maps: bool,
    pub memcpy: Memcpy,
}

impl HostCopy {
    pub fn chosen(choice: &RouteChoice, direction: Direction) -> Self {
        // A device soon reads a slot, so a slot is never written past the cache.
        let memcpy = if direction.is_write() { choice.memcpy } else { Memcpy::Threads };
        Self { maps: choice.map[direction.index()], memcpy }
    }
}

/// The bytes of an end, while the host can address them.
pub enum HostAccess<'a> {
    Host { span: Span<'a>, _borrowed: Option<CountGuard<'a>> },
    Mapped(Mapped),
}

impl HostAccess<'_> {
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Host { span, .. } => *span,
            Self::Mapped(mapped) => mapped.span(),
        }
    }
}

impl<'a> Port<'a> {
    pub fn open(
        task: &'a Task,
        end: ChunkEnd<'a>,
        direction: Direction,
        method: HostCopy,
    ) -> Result<Self> {
        let ChunkEnd::Contiguous(storage, offset) = end else {
            unreachable!("other ends are packed")
        };
        let queue = storage.opencl().map(|device| task.queue_for(device, direction)).transpose()?;
        Ok(Self { task, storage, offset, queue, direction, method })
    }

    fn opencl(&self) -> Option<(&OpenClMemory, &Queue)> {
        self.storage.opencl().zip(self.queue.as_deref())
    }

    /// The lock that using this end takes.
    pub fn lock_request(&self) -> Option<(&'a Allocation, LockMode)> {
        self.storage.lock_request(match &self.queue {
            _ if self.method.maps => LockMode::Exclusive,
            Some(queue) if self.direction.is_write() => LockMode::Write(queue.id),
            _ => LockMode::Read,
        })
    }

    /// Moves the bytes into a slot or, at the destination, out of one.
    pub async fn copy_slot(&self, slot: Span<'_>) -> Result<()> {
        let _lock = self.task.acquire(BufferLock::request([self.lock_request()])).await?;
        let _writing = self.task.writing_if(self.direction)?;
        let Some(access) = self.map(slot.len()).await? else {
            return self.copy_by_driver(slot).await;
        };
        let [from, to] = self.direction.source_first(access.span(), slot);
        self.task.copy_on_host(from, to, self.method.memcpy).await;
        self.unmap(Some(access)).await
    }

    /// Has the driver move the bytes to or from `host`. The caller holds the lock.
    pub async fn copy_by_driver(&self, host: Span<'_>) -> Result<()> {
        let Some((buffer, queue)) = self.opencl() else {
            let end = ChunkEnd::Contiguous(self.storage, self.offset);
            return Box::pin(cuda::copy_slot(
                self.task,
                &[(end, 0..host.len())],
                host,
                self.direction,
            ))
            .await;
        };
        let (mem, offset, direction) = (&buffer.mem, self.offset, self.direction);
        if mem.is_open_to_host(direction) {
            return self
                .task
                .run(queue, |commands| commands.copy_host(mem, offset, host, direction))
                .await;
        }
        // A buffer that is closed to the host is still open to the device's own copy.
        let bounce = &*buffer.context.scratch(host.len())?;
        self.task
            .run(queue, |commands| match direction {
                Direction::Read => {
                    commands.copy((mem, offset), (bounce, 0), host.len())?;
                    commands.copy_host(bounce, 0, host, direction)
                }
                Direction::Write => {
                    commands.copy_host(bounce, 0, host, direction)?;
                    commands.copy((bounce, 0), (mem, offset), host.len())
                }
            })
            .await
    }

    /// Lets the host address `len` bytes, unless only the driver can. The caller holds the lock, and
    /// hands the result to [`Self::unmap`] on every path.
    pub async fn map(&self, len: usize) -> Result<Option<HostAccess<'a>>> {
        if let Some(host) = self.storage.host() {
            let _borrowed = host.is_borrowed.then(|| self.task.borrowing()).transpose()?;
            return Ok(Some(HostAccess::Host {
                span: host.block.span().part(self.offset, len),
                _borrowed,
            }));
        }
        let Some((device, queue)) = self.opencl().filter(|_| self.method.maps) else {
            return Ok(None);
        };
        let mut access = None;
        let mapping = self.task.run(queue, |commands| {
            access = Some(HostAccess::Mapped(commands.map(
                &device.mem,
                self.offset,
                len,
                !self.direction.is_write(),
                self.direction.is_write(),
            )?));
            Ok(())
        });
        match mapping.await {
            Ok(()) => Ok(access),
            // The map may have happened although we could not see it end.
            failed => failed.and(self.unmap(access).await).map(|()| None),
        }
    }

    pub async fn unmap(&self, access: Option<HostAccess<'a>>) -> Result<()> {
        let (Some(HostAccess::Mapped(mapped)), Some((device, queue))) = (&access, self.opencl())
        else {
            return Ok(());
        };
        let mut enqueued = false;
        let unmapped = self
            .task
            .run(queue, |commands| commands.unmap(&device.mem, mapped).map(|()| enqueued = true))
            .await;
        if !enqueued {
            // Kernels cannot use a buffer that stays mapped, so a refusal gets a second try.
            let _ = self.task.run(queue, |commands| commands.unmap(&device.mem, mapped)).await;
        }
        unmapped
    }
}
