//! A contiguous end of a chunk, opened for moving its bytes to or from host memory.

use std::sync::Arc;

use crate::base::error::Result;
use crate::driver::opencl::{Mapped, Queue};
use crate::driver::span::Span;
use crate::memory::allocation::Allocation;
use crate::memory::lock::{BufferLock, LockMode};
use crate::memory::storage::{OnDevice, Place, Storage};
use crate::route::chunk_end::ChunkEnd;
use crate::route::task::{CountGuard, Task};

pub struct Port<'a> {
    task: &'a Task,
    storage: &'a Storage,
    offset: usize,
    /// Set for an OpenCL buffer.
    queue: Option<Arc<Queue>>,
    /// Whether this is the destination.
    written: bool,
    /// Whether an OpenCL buffer is reached by mapping it, and not by read and write commands.
    mapped: bool,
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
    pub fn open(task: &'a Task, end: ChunkEnd<'a>, written: bool, mapped: bool) -> Result<Self> {
        let ChunkEnd::Contiguous(storage, offset) = end else {
            unreachable!("other ends are packed")
        };
        let queue =
            storage.on_device().map(|device| task.queue_for(device, written)).transpose()?;
        Ok(Self { task, storage, offset, queue, written, mapped })
    }

    fn opencl(&self) -> Option<(&OnDevice, &Queue)> {
        self.storage.on_device().zip(self.queue.as_deref())
    }

    /// The lock that using this end takes.
    pub fn lock_request(&self) -> Option<(&'a Allocation, LockMode)> {
        self.storage.lock_request(match &self.queue {
            _ if self.mapped => LockMode::Exclusive,
            Some(queue) if self.written => LockMode::Write(queue.id),
            _ => LockMode::Read,
        })
    }

    /// Moves the bytes into a slot or, at the destination, out of one.
    pub async fn copy_slot(&self, slot: Span<'_>, streaming: bool) -> Result<()> {
        let _lock = self.task.acquire(BufferLock::request([self.lock_request()])).await?;
        let _writing = self.written.then(|| self.task.writing()).transpose()?;
        let Some(own) = self.map(slot.len()).await? else { return self.copy_by_driver(slot).await };
        let (from, to) = if self.written { (slot, own.span()) } else { (own.span(), slot) };
        // A device soon reads a slot, so that is never written past the cache.
        self.task.copy_on_host(from, to, streaming && self.written).await;
        self.unmap(Some(own)).await
    }

    /// Has the driver move the bytes to or from `host`. The caller holds the lock.
    pub async fn copy_by_driver(&self, host: Span<'_>) -> Result<()> {
        if let Place::Cuda(memory) = &self.storage.place {
            return self.task.complete(memory.copy_host(self.offset, host, self.written)?).await;
        }
        let (device, queue) =
            self.opencl().expect("an end that the host can address needs no driver");
        let (own, len) = ((&device.mem, self.offset), host.len());
        // A buffer that is closed to the host is still open to the device's own copy.
        let bounce = (!device.mem.is_open_to_host(self.written))
            .then(|| device.context.scratch(len))
            .transpose()?;
        self.task
            .run(queue, |commands| match (bounce.as_deref(), self.written) {
                (None, to_device) => commands.copy_host(own.0, own.1, host, to_device),
                (Some(via), true) => commands
                    .copy_host(via, 0, host, true)
                    .and_then(|()| commands.copy((via, 0), own, len)),
                (Some(via), false) => commands
                    .copy(own, (via, 0), len)
                    .and_then(|()| commands.copy_host(via, 0, host, false)),
            })
            .await
    }

    /// Lets the host address `len` bytes, unless only the driver can. The caller holds the lock, and
    /// hands the result to [`Self::unmap`] on every path.
    pub async fn map(&self, len: usize) -> Result<Option<HostAccess<'a>>> {
        if let Place::Host(host) = &self.storage.place {
            let _borrowed = host.borrowed.then(|| self.task.borrowing()).transpose()?;
            return Ok(Some(HostAccess::Host {
                span: host.block.span().part(self.offset, len),
                _borrowed,
            }));
        }
        let Some((device, queue)) = self.opencl().filter(|_| self.mapped) else { return Ok(None) };
        let mut access = None;
        let mapping = self.task.run(queue, |commands| {
            access = Some(HostAccess::Mapped(commands.map(
                &device.mem,
                self.offset,
                len,
                !self.written,
                self.written,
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
