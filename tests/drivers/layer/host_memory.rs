//! How GPU drivers treat host memory, by the rules in their source code.
//!
//! - NVIDIA sees mapped memory as pinned everywhere, ROCm on the device that mapped it, and any
//!   other driver in the context that did. Other reads and writes count as `unpinned` bytes.
//! - ROCm and Intel refuse a `USE_HOST_PTR` buffer over memory that they allocated. With the setting
//!   `old-rocm` it is taken, as in ROCm 6.0, and the process ends, as a GPU fault would end it.
//! - Intel needs its flag, and a start and length that are multiples of 64. Any other such buffer
//!   counts as `device copies`.
//! - With the setting `integrated`, a map of a plain buffer counts as `device copies` too.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;

use opencl_sys::*;

use crate::Raw;
use crate::commands::queue_info;
use crate::persona::{self, number};
use crate::rules::{count, setting};

const FORCE_HOST_MEMORY_INTEL: u64 = 1 << 20;

struct Mapping {
    context: usize,
    device: usize,
    bytes: Range<usize>,
    allocated_by_driver: bool,
}

static MAPPINGS: Mutex<Vec<Mapping>> = Mutex::new(Vec::new());

pub fn mem_info(mem: Raw, what: u32) -> u64 {
    let mut value = 0u64;
    next!(clGetMemObjectInfo(mem, what, 8, (&raw mut value).cast(), null_mut()));
    value
}

#[derive(Clone, Copy)]
pub struct Owners {
    pub context: usize,
    /// Its index.
    pub device: usize,
}

impl Owners {
    pub fn of_queue(queue: Raw) -> Self {
        let device = persona::index_of(queue_info(queue, CL_QUEUE_DEVICE));
        Self { context: queue_info(queue, CL_QUEUE_CONTEXT) as usize, device }
    }

    /// The context and its first device.
    pub fn of_context(context: Raw) -> Self {
        let mut devices: [Raw; 16] = [null_mut(); 16];
        let (room, to) = (size_of_val(&devices), devices.as_mut_ptr().cast());
        next!(clGetContextInfo(context, CL_CONTEXT_DEVICES, room, to, null_mut()));
        Self { context: context as usize, device: persona::index_of(devices[0]) }
    }
}

pub fn note_mapped(queue: Raw, mem: Raw, start: Raw, len: usize) {
    let (Owners { context, device }, flags) =
        (Owners::of_queue(queue), mem_info(mem, CL_MEM_FLAGS));
    let plain = flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_USE_HOST_PTR) == 0;
    if plain && persona::is_gpu(device) && setting("integrated").is_some() {
        count("device copies", 1);
    }
    let (bytes, allocated_by_driver) =
        (start as usize..start as usize + len, flags & CL_MEM_ALLOC_HOST_PTR != 0);
    MAPPINGS.lock().unwrap().push(Mapping { context, device, bytes, allocated_by_driver });
}

pub fn note_unmapped(queue: Raw, start: Raw) {
    let context = Owners::of_queue(queue).context;
    MAPPINGS
        .lock()
        .unwrap()
        .retain(|map| (map.context, map.bytes.start) != (context, start as usize));
}

/// Counts a read or write, and takes the time that a driver would spend on pageable memory.
pub fn touch(queue: Raw, host: usize, len: usize) {
    let Owners { context, device } = Owners::of_queue(queue);
    let platform = persona::platform_of(device);
    let seen = |map: &Mapping| match &platform {
        name if name.contains("NVIDIA") && number("pageable").is_none() => {
            persona::platform_of(map.device) == platform
        }
        name if name.contains("AMD") => map.device == device,
        _ => map.context == context,
    };
    if !MAPPINGS.lock().unwrap().iter().any(|map| map.bytes.contains(&host) && seen(map)) {
        count("unpinned", if persona::is_gpu(device) { len as i64 } else { 0 });
        std::thread::sleep(std::time::Duration::from_micros(number("pageable").unwrap_or(0)));
    }
}

/// The flags to pass on to PoCL, or the code with which the posed driver refuses the buffer.
pub fn check_buffer(context: Raw, flags: u64, len: usize, host: usize) -> Result<u64, i32> {
    let device = Owners::of_context(context).device;
    let platform = persona::platform_of(device);
    let (amd, intel) = (platform.contains("AMD"), platform.contains("Intel"));
    if flags & CL_MEM_USE_HOST_PTR != 0 && persona::is_gpu(device) && (amd || intel) {
        if MAPPINGS
            .lock()
            .unwrap()
            .iter()
            .any(|map| map.allocated_by_driver && map.bytes.contains(&host))
        {
            assert!(setting("old-rocm").is_none(), "the other GPUs still use this memory");
            return Err(if amd { CL_MEM_OBJECT_ALLOCATION_FAILURE } else { CL_INVALID_HOST_PTR });
        }
        if intel && (flags & FORCE_HOST_MEMORY_INTEL == 0 || !(host | len).is_multiple_of(64)) {
            count("device copies", 1);
        }
    }
    Ok(if intel { flags & !FORCE_HOST_MEMORY_INTEL } else { flags })
}
