//! The one table of what each driver needs, allows or gets wrong.

use super::info::DeviceKind;

/// Who sees host memory as pinned once one context has mapped it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinScope {
    /// Every context of the driver.
    Platform,
    /// Every context on the same device.
    Device,
    /// That context alone.
    Context,
    /// Nobody: the driver treats all host memory alike.
    Nowhere,
}

#[derive(Debug)]
pub struct Quirks {
    pub pin_scope: PinScope,
    /// Flags to add to `CL_MEM_ALLOC_HOST_PTR`.
    pub pin_flags: u64,
    /// Several queues may work on disjoint ranges of one buffer at once. The specification leaves
    /// that undefined when one of them writes.
    pub concurrent_ranges: bool,
    /// Only one thread at a time may be inside the driver.
    pub one_thread: bool,
    /// A context's queues corrupt each other's work, so it gets only one.
    pub one_queue: bool,
    /// `clFinish` is known to wait for everything. It is quicker than waiting for a marker.
    pub finish_waits: bool,
    /// A barrier on a user event is known not to hold up the context's other queues.
    pub barriers_tested: bool,
    /// How many of our barriers an app's queue should hold at once.
    pub most_fences: Option<usize>,
    /// Its rectangle commands move the right bytes.
    pub rectangles_work: bool,
    /// The event of an ended command is known to keep no buffer alive.
    pub events_let_go: bool,
    /// The bytes of host memory that it loses at each acquire or release of an imported buffer.
    #[cfg_attr(
        not(feature = "cuda"),
        expect(dead_code, reason = "only CUDA's memory is imported")
    )]
    pub hand_over_leak: usize,
}

impl Quirks {
    /// What the specification alone lets us assume.
    pub const CAUTIOUS: Self = Self {
        pin_scope: PinScope::Context,
        pin_flags: 0,
        concurrent_ranges: false,
        one_thread: false,
        one_queue: false,
        finish_waits: false,
        barriers_tested: false,
        most_fences: None,
        rectangles_work: true,
        events_let_go: false,
        hand_over_leak: 0,
    };

    pub fn of(platform: &str, kind: DeviceKind) -> &'static Self {
        let fits = |(name, only, _): &&Row| {
            platform.contains(name) && only.is_none_or(|only| only == kind)
        };
        TABLE.iter().find(fits).map_or(&Self::CAUTIOUS, |(_, _, quirks)| quirks)
    }
}

/// Part of the platform's name, the kind of device if it matters, and the quirks.
type Row = (&'static str, Option<DeviceKind>, Quirks);

const CL_MEM_FORCE_HOST_MEMORY_INTEL: u64 = 1 << 20;

static TABLE: &[Row] = &[
    // In driver 580, releasing the queue, the buffer and the context brings none of the leak back.
    // While a barrier waits, a thread of its own keeps taking the context's lock, and every call in
    // that context slows down with the number of commands held.
    (
        "NVIDIA CUDA",
        None,
        Quirks {
            pin_scope: PinScope::Platform,
            events_let_go: true,
            hand_over_leak: 32,
            most_fences: Some(16),
            concurrent_ranges: true,
            finish_waits: true,
            barriers_tested: true,
            ..Quirks::CAUTIOUS
        },
    ),
    // Only its CPU devices keep a single copy of a buffer; the others migrate it whole.
    (
        "Portable Computing Language",
        Some(DeviceKind::Cpu),
        Quirks {
            concurrent_ranges: true,
            finish_waits: true,
            barriers_tested: true,
            ..Quirks::CAUTIOUS
        },
    ),
    // ROCm looks a host pointer up among the mappings of the command's own device.
    ("AMD Accelerated", None, Quirks { pin_scope: PinScope::Device, ..Quirks::CAUTIOUS }),
    // Without the flag, a discrete card may put an `ALLOC_HOST_PTR` buffer in its own memory.
    (
        "Intel(R) OpenCL",
        Some(DeviceKind::Gpu),
        Quirks { pin_flags: CL_MEM_FORCE_HOST_MEMORY_INTEL, ..Quirks::CAUTIOUS },
    ),
    // Each queue has a worker thread, and in 22.3 these share one unlocked Gallium context. A
    // rectangle whose height equals both its pitches is taken for contiguous.
    (
        "rusticl",
        None,
        Quirks {
            pin_scope: PinScope::Nowhere,
            one_thread: true,
            one_queue: true,
            rectangles_work: false,
            ..Quirks::CAUTIOUS
        },
    ),
    // A simulator with no locks of its own.
    (
        "Oclgrind",
        None,
        Quirks { pin_scope: PinScope::Nowhere, one_thread: true, ..Quirks::CAUTIOUS },
    ),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_for_one_kind_of_device_leaves_the_others_cautious() {
        let pocl = "Portable Computing Language";
        assert!(Quirks::of(pocl, DeviceKind::Cpu).concurrent_ranges);
        assert!(!Quirks::of(pocl, DeviceKind::Gpu).concurrent_ranges);
        assert!(!Quirks::of("Never Heard Of", DeviceKind::Cpu).barriers_tested);
    }
}
