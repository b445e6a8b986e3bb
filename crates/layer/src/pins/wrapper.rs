//! The driver's side of a pin: a `CL_MEM_USE_HOST_PTR` buffer over the program's memory.

use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, Weak};

use clferry::untyped::layer::PinMethod;
use opencl_sys::*;

use super::{HostRange, Target, overlap};
use crate::events::Event;
use crate::{Raw, lock};

/// The context of each wrapper.
static CONTEXTS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// Every command that may use the memory holds a reference to this, and the last one releases the buffer.
pub struct Wrapper {
    pub target: Target,
    pub bytes: Range<usize>,
    buffer: Mutex<Option<Buffer>>,
}

struct Buffer {
    mem: usize,
    /// The queue in which the buffer was mapped, if the driver needs that.
    queue: Option<Arc<MapQueue>>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        next!(clReleaseMemObject(self.mem as Raw));
    }
}

impl Wrapper {
    /// Only keeps the context alive, since the pin may be made while the program releases that.
    pub fn new(target: Target, bytes: &Range<usize>) -> Self {
        next!(clRetainContext(target.context as Raw));
        lock(&CONTEXTS).push(target.context);
        Self { target, bytes: target.aligned(bytes), buffer: Mutex::new(None) }
    }

    pub fn exists_for(is_context: impl Fn(usize) -> bool) -> bool {
        lock(&CONTEXTS).iter().copied().any(is_context)
    }

    pub fn holds(&self, bytes: &Range<usize>) -> bool {
        self.bytes.start <= bytes.start && bytes.end <= self.bytes.end
    }

    /// Whether the driver would use the pin for a call that overlaps it.
    pub fn may_serve(&self, host: &HostRange) -> bool {
        self.holds(&host.bytes) || !(host.is_linear && self.target.quirks.pins_parts_safely)
    }

    /// Whether the driver would refuse a call, or run past the end of the pin, since the pin holds only a part.
    pub fn is_overrun_by(&self, host: &HostRange) -> bool {
        let is_found = if host.is_linear {
            !self.target.quirks.pins_parts_safely && self.bytes.contains(&host.bytes.start)
        } else {
            overlap(&self.bytes, &host.bytes)
        };
        is_found && !self.holds(&host.bytes)
    }

    /// Whether [`Self::pin`] is harmless if the program has unmapped the memory.
    pub fn may_pin_between_calls(&self) -> bool {
        self.target.quirks.pin_method != PinMethod::Unknown
    }

    /// Returns whether the driver took the memory.
    pub fn pin(&self) -> bool {
        let buffer = self.make_buffer();
        let is_made = buffer.is_some();
        *lock(&self.buffer) = buffer;
        is_made
    }

    fn make_buffer(&self) -> Option<Buffer> {
        let Target { context, quirks, .. } = self.target;
        let flags = CL_MEM_READ_WRITE | CL_MEM_USE_HOST_PTR | quirks.pin_flags;
        let (start, len) = (self.bytes.start as Raw, self.bytes.len());
        let mem = next!(clCreateBuffer(context as Raw, flags, len, start, null_mut()));
        if mem.is_null() {
            return None;
        }
        let mut buffer = Buffer { mem: mem as usize, queue: None };
        if quirks.pin_method == PinMethod::Map {
            let queue = MapQueue::for_target(&self.target)?;
            // With this flag the driver writes nothing into the program's memory.
            let flags = CL_MAP_WRITE_INVALIDATE_REGION;
            let mut code = CL_SUCCESS;
            next!(clEnqueueMapBuffer(
                queue.raw as Raw,
                mem,
                CL_TRUE,
                flags,
                0,
                len,
                0,
                null(),
                null_mut(),
                &raw mut code
            ));
            if code != CL_SUCCESS {
                return None;
            }
            buffer.queue = Some(queue);
        }
        Some(buffer)
    }

    /// Whether [`Self::unpin`] is an unmap. That is harmless to commands which still use the memory, but it
    /// needs the driver's threads, so a callback must not wait for it.
    pub fn is_mapped(&self) -> bool {
        self.target.quirks.pin_method == PinMethod::Map
    }

    /// Makes the driver see the memory as pageable again.
    pub fn unpin(&self) {
        let Some(buffer) = lock(&self.buffer).take() else { return };
        let Some(queue) = &buffer.queue else { return };
        let (queue, mem, start) = (queue.raw as Raw, buffer.mem as Raw, self.bytes.start as Raw);
        let unmap = |event| next!(clEnqueueUnmapMemObject(queue, mem, start, 0, null(), event));
        // If the unmap fails, only the release is left to keep later calls off the old pages.
        if Event::new(unmap).is_some_and(|unmapped| unmapped.wait()) {
            *lock(&self.buffer) = Some(buffer);
        }
    }
}

impl Drop for Wrapper {
    fn drop(&mut self) {
        drop(lock(&self.buffer).take());
        next!(clReleaseContext(self.target.context as Raw));
        let mut contexts = lock(&CONTEXTS);
        if let Some(at) = contexts.iter().position(|&context| context == self.target.context) {
            contexts.swap_remove(at);
        }
    }
}

/// The queue in which the pins of one context and device are mapped. It holds none of the program's commands.
struct MapQueue {
    raw: usize,
    owners: [usize; 2],
}

impl MapQueue {
    fn for_target(target: &Target) -> Option<Arc<Self>> {
        static QUEUES: Mutex<Vec<Weak<MapQueue>>> = Mutex::new(Vec::new());

        let owners = [target.context, target.device];
        let live: Vec<_> = lock(&QUEUES).iter().filter_map(Weak::upgrade).collect();
        if let Some(queue) = live.into_iter().find(|queue| queue.owners == owners) {
            return Some(queue);
        }
        let raw = next!(clCreateCommandQueue(owners[0] as Raw, owners[1] as Raw, 0, null_mut()));
        if raw.is_null() {
            return None;
        }
        let queue = Arc::new(Self { raw: raw as usize, owners });
        let mut queues = lock(&QUEUES);
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(&queue));
        Some(queue)
    }
}

impl Drop for MapQueue {
    fn drop(&mut self) {
        next!(clReleaseCommandQueue(self.raw as Raw));
    }
}
