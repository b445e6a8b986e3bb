//! What this process holds of the machine, where the system tells.

use serde::Serialize;

use crate::size::KIB;

#[derive(Serialize)]
pub struct Footprint {
    pub resident_bytes: Option<usize>,
    /// What the library and the drivers hold from `malloc`. Resident memory also counts what
    /// `malloc` keeps after it was freed, which is more with more cores.
    pub heap_bytes: Option<usize>,
    pub open_files: Option<usize>,
}

impl Footprint {
    pub fn now() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let resident = status.lines().find_map(|line| {
            line.strip_prefix("VmRSS:")?.trim_end_matches("kB").trim().parse::<usize>().ok()
        });
        Self {
            resident_bytes: resident.map(|kib| kib * KIB),
            heap_bytes: heap(),
            open_files: std::fs::read_dir("/proc/self/fd").ok().map(Iterator::count),
        }
    }
}

/// `mallinfo2` would count past 4 GiB, but does not link before glibc 2.33.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
fn heap() -> Option<usize> {
    // SAFETY: it takes no arguments, and locks each arena while it counts.
    let info = unsafe { libc::mallinfo() };
    Some(info.uordblks.cast_unsigned() as usize + info.hblkhd.cast_unsigned() as usize)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
fn heap() -> Option<usize> {
    None
}
