//! The one table of what each driver needs, allows or gets wrong.

use super::info::DeviceKind;

/// Who sees host memory as pinned once one context has mapped it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinSharing {
    /// Every context of the driver.
    Platform,
    /// Every context on the same device.
    Device,
    /// That context alone.
    Context,
    /// Nobody: the driver treats all host memory alike.
    Nowhere,
}

/// What makes a driver see an app's memory as pinned, once a `CL_MEM_USE_HOST_PTR` buffer lies over it.
/// Neither known method has the host touch the memory, which the app may have unmapped by then.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PinMethod {
    /// The buffer alone does, until it is released. The release waits for its own context's commands, and
    /// ruins any other context whose commands still use the memory.
    Wrap,
    /// A map of the buffer does, until the unmap.
    Map,
    /// The driver may copy the memory, when the buffer is made or when it is unmapped.
    Unknown,
}

/// One row of the table.
#[derive(Debug)]
pub struct Quirks {
    /// Which contexts see a pin.
    pub pin_sharing: PinSharing,
    /// How an app's own memory is pinned.
    pub pin_method: PinMethod,
    /// Flags to add to a buffer that pins host memory.
    pub pin_flags: u64,
    /// Existing memory can be pinned only if its start and length are multiples of this.
    pub pin_alignment: usize,
    /// Several queues may work on disjoint ranges of one buffer at once. The specification leaves
    /// that undefined when one of them writes.
    pub concurrent_ranges: bool,
    /// Only one thread at a time may be inside the driver.
    pub single_threaded: bool,
    /// A context's queues corrupt each other's work, so it gets only one.
    pub single_queue: bool,
    /// `clFinish` is known to wait for everything. It is quicker than waiting for a marker.
    pub finish_waits: bool,
    /// A barrier on a user event is known not to hold up the context's other queues.
    pub barriers_tested: bool,
    /// A marker runs on the device as a kernel does, while a barrier with no wait list costs nothing.
    pub markers_are_slow: bool,
    /// A kernel that fails on the device makes every later command of its context fail too.
    pub kernel_faults_persist: bool,
    /// Asking after an event takes over a microsecond, unless a later event is known to have ended.
    pub queries_are_slow: bool,
    /// The status of a command that has failed is negative. Other drivers tell that only in a wait.
    pub status_shows_failure: bool,
    /// It starts a command without a flush, which costs a microsecond.
    pub starts_unflushed: bool,
    /// An app can still read and write a linear range of which only a part is pinned. ROCm looks up only the
    /// start of a range, and Intel's source shows no check of its end. NVIDIA takes such a range for pageable,
    /// but refuses a rectangle or an image that starts in a pin and ends past it.
    pub pins_parts_safely: bool,
    /// How many of our barriers an app's queue should hold at once.
    pub max_barriers: Option<usize>,
    /// A buffer with `CL_MEM_ALLOC_HOST_PTR` lies in the device's own memory all the same.
    pub ignores_alloc_host_ptr: bool,
    /// Its rectangle commands move the right bytes.
    pub rectangles_work: bool,
    /// `clEnqueueCopyBufferRect` works on sub-buffers too.
    pub sub_buffer_rectangles_work: bool,
    /// It can copy between an array of 1D images and a buffer.
    pub packs_1d_arrays: bool,
    /// A rectangle command is quick only if all its pitches are multiples of this.
    pub pitch_multiple: usize,
    /// The work-items of every launch of a kernel that can share its work among any number.
    pub fixed_grid: Option<usize>,
    /// What its compiler needs besides a kernel's own options.
    pub build_options: &'static str,
    /// CUDA may use an imported buffer that OpenCL has acquired, if the host waits between the two.
    /// The specification wants a release and an acquire around each such use, so a probe must confirm it.
    pub imports_stay_acquired: bool,
}

impl Quirks {
    /// What the specification alone lets us assume.
    pub const CAUTIOUS: Self = Self {
        pin_sharing: PinSharing::Context,
        pin_method: PinMethod::Unknown,
        pin_flags: 0,
        pin_alignment: 1,
        concurrent_ranges: false,
        single_threaded: false,
        single_queue: false,
        finish_waits: false,
        barriers_tested: false,
        markers_are_slow: false,
        kernel_faults_persist: false,
        queries_are_slow: false,
        status_shows_failure: false,
        starts_unflushed: false,
        pins_parts_safely: false,
        max_barriers: None,
        ignores_alloc_host_ptr: false,
        rectangles_work: true,
        sub_buffer_rectangles_work: true,
        packs_1d_arrays: true,
        pitch_multiple: 1,
        fixed_grid: None,
        build_options: "",
        imports_stay_acquired: false,
    };

    /// `version` is the driver's, such as "25.0.7".
    pub fn of(platform: &str, kind: DeviceKind, version: &str) -> &'static Self {
        let major = version.split('.').next().and_then(|major| major.parse().ok()).unwrap_or(0);
        let fits = |(name, only, _): &&Row| {
            platform.contains(name)
                && match *only {
                    Only::All => true,
                    Only::Kind(only) => only == kind,
                    Only::Since(first) => major >= first,
                }
        };
        TABLE.iter().find(fits).map_or(&Self::CAUTIOUS, |(_, _, quirks)| quirks)
    }
}

/// Which of a platform's devices a row is for.
enum Only {
    All,
    Kind(DeviceKind),
    /// Those whose driver has at least this major version.
    Since(u32),
}

/// Part of the platform's name, the devices meant, and their quirks. The first row that fits counts.
type Row = (&'static str, Only, Quirks);

const CL_MEM_FORCE_HOST_MEMORY_INTEL: u64 = 1 << 20;

static TABLE: &[Row] = &[
    // While a barrier waits, a thread of its own keeps taking the context's lock, and every call in
    // that context slows down with the number of commands held.
    (
        "NVIDIA CUDA",
        Only::All,
        Quirks {
            pin_sharing: PinSharing::Platform,
            // A map would wait for running kernels, and take as much of the device's memory.
            pin_method: PinMethod::Wrap,
            // Driver 580 leaks 32 bytes at each acquire and each release, in whatever form.
            imports_stay_acquired: true,
            // A marker makes the GPU change to its context, for 140 µs if another context ran last.
            markers_are_slow: true,
            // An event for a kernel costs the host 3 µs, which a short exchange cannot spare.
            kernel_faults_persist: true,
            queries_are_slow: true,
            status_shows_failure: true,
            starts_unflushed: true,
            pins_parts_safely: true,
            max_barriers: Some(16),
            ignores_alloc_host_ptr: true,
            // It calls every layer but the first invalid.
            packs_1d_arrays: false,
            concurrent_ranges: true,
            finish_waits: true,
            barriers_tested: true,
            ..Quirks::CAUTIOUS
        },
    ),
    // Only its CPU devices keep a single copy of a buffer; the others migrate it whole. Version 3.1
    // crashes when it copies a rectangle of a sub-buffer.
    (
        "Portable Computing Language",
        Only::Kind(DeviceKind::Cpu),
        Quirks {
            pin_method: PinMethod::Map,
            sub_buffer_rectangles_work: false,
            // Version 5 aborts if a kernel gets a wider grid than ever while it is running elsewhere.
            fixed_grid: Some(4096),
            concurrent_ranges: true,
            finish_waits: true,
            barriers_tested: true,
            ..Quirks::CAUTIOUS
        },
    ),
    (
        "Portable Computing Language",
        Only::All,
        Quirks { sub_buffer_rectangles_work: false, ..Quirks::CAUTIOUS },
    ),
    // ROCm looks a host pointer up among the mappings of the command's own device. It moves a
    // rectangle one row at a time if a pitch is no multiple of 4.
    (
        "AMD Accelerated",
        Only::All,
        Quirks {
            pin_sharing: PinSharing::Device,
            pin_method: PinMethod::Map,
            pitch_multiple: 4,
            ..Quirks::CAUTIOUS
        },
    ),
    // Without the flag and the alignment, a discrete card may keep a buffer over host memory in its
    // own memory. Before Xe-HPC, a kernel's offsets into a buffer wrap at 4 GiB without the option.
    (
        "Intel(R) OpenCL",
        Only::Kind(DeviceKind::Gpu),
        Quirks {
            pin_method: PinMethod::Map,
            pin_flags: CL_MEM_FORCE_HOST_MEMORY_INTEL,
            pin_alignment: 64,
            build_options: "-cl-intel-greater-than-4GB-buffer-required",
            ..Quirks::CAUTIOUS
        },
    ),
    // A rectangle whose height equals both its pitches is taken for contiguous.
    (
        "rusticl",
        Only::Since(25),
        Quirks { pin_sharing: PinSharing::Nowhere, rectangles_work: false, ..Quirks::CAUTIOUS },
    ),
    // Before that, each queue's worker thread also shares one unlocked Gallium context with the others.
    (
        "rusticl",
        Only::All,
        Quirks {
            pin_sharing: PinSharing::Nowhere,
            single_threaded: true,
            single_queue: true,
            rectangles_work: false,
            ..Quirks::CAUTIOUS
        },
    ),
    // A simulator with no locks of its own.
    (
        "Oclgrind",
        Only::All,
        Quirks { pin_sharing: PinSharing::Nowhere, single_threaded: true, ..Quirks::CAUTIOUS },
    ),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_for_one_kind_of_device_leaves_the_others_cautious() {
        let pocl = "Portable Computing Language";
        assert!(Quirks::of(pocl, DeviceKind::Cpu, "3.1").concurrent_ranges);
        assert!(!Quirks::of(pocl, DeviceKind::Gpu, "3.1").concurrent_ranges);
        assert!(!Quirks::of("Never Heard Of", DeviceKind::Cpu, "1").barriers_tested);
    }

    #[test]
    fn only_an_old_or_unknown_mesa_is_kept_to_one_thread_and_queue() {
        for (version, limited) in
            [("22.3.6", true), ("", true), ("25.0.7-2", false), ("26.1", false)]
        {
            let quirks = Quirks::of("rusticl", DeviceKind::Gpu, version);
            assert_eq!([quirks.single_threaded, quirks.single_queue], [limited; 2], "{version}");
        }
    }
}
