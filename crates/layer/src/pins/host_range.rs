//! The host memory of one call, and arithmetic on ranges of addresses.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

#[derive(Clone)]
pub struct HostRange {
    /// From the call's pointer to the end of its last row, or further.
    pub bytes: Range<usize>,
    /// How many of those it moves. It is 0 if only the driver knows.
    pub moved: usize,
    /// It is `false` for a read or write of a rectangle or an image.
    pub is_linear: bool,
    pub moves_bytes_in_each_page: bool,
}

impl HostRange {
    pub fn linear(start: usize, len: usize) -> Self {
        let bytes = start..start.saturating_add(len);
        Self { moved: bytes.len(), bytes, is_linear: true, moves_bytes_in_each_page: true }
    }

    /// A rectangle or an image of which only a bound is known.
    pub fn at_most(start: usize, len: usize) -> Self {
        let bytes = start..start.saturating_add(len);
        Self { bytes, moved: 0, is_linear: false, moves_bytes_in_each_page: false }
    }

    /// A rectangle or an image whose first byte lies at `start + skipped`, and whose rows are no further apart
    /// than `widest_gap`.
    pub fn rows(start: usize, len: usize, moved: usize, skipped: usize, widest_gap: usize) -> Self {
        let is_first_page_used = skipped < page_size() - start % page_size();
        let moves_bytes_in_each_page = is_first_page_used && widest_gap < page_size();
        let whole = Self::at_most(start, len);
        Self { moved: moved.min(whole.bytes.len()), moves_bytes_in_each_page, ..whole }
    }
}

/// The least range that holds all that have been added to it. It takes no lock.
pub struct Hull([AtomicUsize; 2]);

impl Hull {
    pub const fn empty() -> Self {
        Self([AtomicUsize::new(usize::MAX), AtomicUsize::new(0)])
    }

    pub fn add(&self, range: &Range<usize>) {
        self.0[0].fetch_min(range.start, SeqCst);
        self.0[1].fetch_max(range.end, SeqCst);
    }

    pub fn get(&self) -> Range<usize> {
        self.0[0].load(SeqCst)..self.0[1].load(SeqCst)
    }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

pub fn common_part(a: &Range<usize>, b: &Range<usize>) -> Option<Range<usize>> {
    Some(a.start.max(b.start)..a.end.min(b.end)).filter(|part| !part.is_empty())
}

pub fn page_size() -> usize {
    // SAFETY: the call takes only a name.
    static SIZE: LazyLock<usize> =
        LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
    *SIZE
}

/// The whole pages in which the bytes lie.
pub fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    let offsets = page_size() - 1;
    bytes.start & !offsets..bytes.end.saturating_add(offsets) & !offsets
}
