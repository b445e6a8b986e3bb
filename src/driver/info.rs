//! What is known of a device before it is opened.

use std::fmt;

use super::quirks::Quirks;

/// The sort of a device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A discrete or integrated GPU.
    Gpu,
    /// The host's processor.
    Cpu,
    /// Anything else, such as an FPGA.
    Other,
}

impl fmt::Display for DeviceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Gpu => "gpu",
            Self::Cpu => "cpu",
            Self::Other => "other",
        })
    }
}

/// A device, as its driver describes it. [`devices`](crate::devices) lists them.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its place in the list, and the shortest selector for it.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// GPU, CPU or other.
    pub kind: DeviceKind,
    /// The maker's name.
    pub vendor: String,
    /// The maker's PCI or Khronos number.
    pub vendor_id: u32,
    /// The name of the platform whose driver offers it.
    pub platform: String,
    /// That driver's version.
    pub driver: String,
    /// Its memory, in bytes.
    pub memory: u64,
    /// Its largest single allocation, in bytes.
    pub max_allocation: u64,
    /// Whether its memory is the host's.
    pub shares_host_memory: bool,
    /// Its UUID, as lower-case `8-4-4-4-12` hex digits.
    pub uuid: Option<String>,
    /// Its PCI address, as `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// Whether an OpenCL driver offers it. A GPU that only CUDA knows cannot be opened, but
    /// pointers to its memory can be adopted.
    pub has_opencl: bool,
    /// Its CUDA device number, if the feature `cuda` is on and CUDA knows it.
    pub cuda_ordinal: Option<u32>,
    /// The handles of the devices whose memory it can reach.
    pub(crate) amd_peers: Vec<usize>,
    pub(crate) largest_work_group: usize,
    pub(crate) extensions: String,
    pub(crate) handle: usize,
    pub(crate) platform_handle: usize,
    pub(crate) quirks: &'static Quirks,
}

impl DeviceInfo {
    /// For the Python package: whether only one thread at a time may be inside the driver.
    #[doc(hidden)]
    pub fn is_single_threaded(&self) -> bool {
        self.quirks.single_threaded
    }

    pub(crate) fn has_extension(&self, name: &str) -> bool {
        self.extensions.split_whitespace().any(|extension| extension == name)
    }

    /// A device with only a name and a kind, for the caller to fill in.
    pub(crate) fn named(name: &str, kind: DeviceKind) -> Self {
        Self {
            index: usize::MAX,
            name: name.to_owned(),
            kind,
            vendor: String::new(),
            vendor_id: 0,
            platform: String::new(),
            driver: String::new(),
            memory: 0,
            max_allocation: 0,
            shares_host_memory: kind == DeviceKind::Cpu,
            uuid: None,
            pci_address: None,
            has_opencl: false,
            cuda_ordinal: None,
            amd_peers: Vec::new(),
            largest_work_group: 0,
            extensions: String::new(),
            handle: 0,
            platform_handle: 0,
            quirks: &Quirks::CAUTIOUS,
        }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.index != usize::MAX {
            write!(f, "device {}: ", self.index)?;
        }
        write!(f, "{} ({}, {})", self.name, self.kind, self.platform)
    }
}

/// `None` for the all-zero value with which drivers say that they have no UUID.
pub fn format_uuid(bytes: &[u8]) -> Option<String> {
    if bytes.len() != 16 || bytes.iter().all(|&byte| byte == 0) {
        return None;
    }
    let hex = |part: &[u8]| part.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    Some([0..4, 4..6, 6..8, 8..10, 10..16].map(|range| hex(&bytes[range])).join("-"))
}
