//! For which queues memory is pinned, by which rules, and how much of it.

use std::fs;
use std::ops::Range;
use std::sync::LazyLock;

use clferry::untyped::layer::{PinMethod, PinSharing, Quirks};
use opencl_sys::*;

use super::host_range::page_size;
use crate::{Raw, device, threshold};

/// The context and device of a queue whose calls gain from a pin.
#[derive(Clone, Copy)]
pub struct Target {
    pub context: usize,
    pub device: usize,
    /// The handle of the platform, device or context whose queues all see one pin.
    pub scope: usize,
    pub quirks: &'static Quirks,
    /// The length of the device's largest buffer.
    pub largest_buffer: usize,
}

impl Target {
    pub fn of(context: Raw, id: Raw) -> Option<Self> {
        let quirks = device::quirks(id)?;
        let gains = !device::is_cpu(id) && quirks.pin_method != PinMethod::Unknown;
        if !gains && !threshold::takes_all() {
            return None;
        }
        let scope = match quirks.pin_sharing {
            PinSharing::Platform => device::platform(id)?,
            PinSharing::Device => id,
            PinSharing::Context => context,
            PinSharing::Nowhere => return None,
        };
        let largest_buffer =
            info!(clGetDeviceInfo(id, CL_DEVICE_MAX_MEM_ALLOC_SIZE) -> u64)? as usize;
        let [context, device, scope] = [context, id, scope].map(|handle| handle as usize);
        Some(Self { context, device, scope, quirks, largest_buffer })
    }

    /// The least range around the bytes that the driver can pin.
    pub fn aligned(&self, bytes: &Range<usize>) -> Range<usize> {
        let offsets = self.quirks.pin_alignment - 1;
        bytes.start & !offsets..bytes.end.saturating_add(offsets) & !offsets
    }
}

/// The most that a process pins: an eighth of the machine's memory, or of its container's.
pub static MAX_BYTES: LazyLock<usize> = LazyLock::new(|| {
    // SAFETY: the call takes only a name.
    let machine = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize * page_size();
    let container = fs::read_to_string("/sys/fs/cgroup/memory.max").unwrap_or_default();
    machine.min(container.trim().parse().unwrap_or(usize::MAX)) / 8
});
