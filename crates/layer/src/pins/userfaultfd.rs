//! The kernel's `userfaultfd`, used only to learn that memory has been unmapped, moved or discarded.
//!
//! Mappings are registered in write-protect mode, and no page is ever protected. So no page fault comes here.

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::{Duration, Instant};
use std::{fs, io};

use clferry::untyped::layer::summary::Refusal;
use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{UFFDIO_API, UFFDIO_CONTINUE, UFFDIO_REGISTER};
use memmap2::MmapMut;

use super::host_range::pages_of;

/// The kernel answers no question while any change is unread, and busy threads may never leave it a pause.
const PATIENCE: Duration = Duration::from_millis(10);

pub struct Userfaultfd(OwnedFd);

/// What has happened to registered memory. The thread that did it waits until this has been read.
pub enum Change {
    /// The pages are gone already.
    Unmapped(Range<usize>),
    /// The pages have moved already, from the first range to the second.
    Moved([Range<usize>; 2]),
    /// `madvise` will discard the pages, at some time after this has been read.
    Discarding(Range<usize>),
}

impl Userfaultfd {
    pub fn open() -> Result<Self, Refusal> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | UFFD_USER_MODE_ONLY as i32;
        // SAFETY: the call takes only flags.
        let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) };
        if fd < 0 {
            let is_unknown_flag = io::Error::last_os_error().raw_os_error() == Some(libc::EINVAL);
            return Err(if is_unknown_flag { Refusal::OldKernel } else { Refusal::Forbidden });
        }
        // SAFETY: the kernel has just made the descriptor.
        let opened = Self(unsafe { OwnedFd::from_raw_fd(fd as RawFd) });
        let features =
            UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_EVENT_REMOVE;
        let api = uffdio_api { api: UFFD_API.into(), features: features.into(), ioctls: 0 };
        opened.ioctl(UFFDIO_API, api).or(Err(Refusal::OldKernel))?;
        Ok(opened)
    }

    /// Tries registering on a page of our own, which stays mapped, since nobody reads changes yet.
    pub fn tells_registered_memory_from_other(&self) -> bool {
        let Ok(page) = MmapMut::map_anon(1) else { return false };
        let start = Box::leak(Box::new(page)).as_ptr().addr();
        let page = pages_of(&(start..start + 1));
        !self.is_registered(&page) && self.register(&page) && self.is_registered(&page)
    }

    /// Returns whether it could. It refuses huge pages from a file, which `is_registered` cannot tell from
    /// anonymous memory.
    pub fn register(&self, pages: &Range<usize>) -> bool {
        let mode = UFFDIO_REGISTER_MODE_WP.into();
        let request = uffdio_register { range: range(pages), mode, ioctls: 0 };
        self.ioctl(UFFDIO_REGISTER, request)
            .is_ok_and(|answer| answer.ioctls & 1 << _UFFDIO_ZEROPAGE != 0)
    }

    /// Whether the pages are known to lie in one registered mapping of anonymous memory. New memory at the same address does not, even if the
    /// change that made room for it has not been read yet, or was never reported.
    ///
    /// `UFFDIO_CONTINUE` looks the mapping up, and then refuses it with `EINVAL` for being anonymous. That takes
    /// the same time for any length, whereas `UFFDIO_WRITEPROTECT` takes 15 µs for each MiB.
    pub fn is_registered(&self, pages: &Range<usize>) -> bool {
        let mut first_refusal = None;
        loop {
            let request = uffdio_continue { range: range(pages), mode: 0, mapped: 0 };
            let error =
                self.ioctl(UFFDIO_CONTINUE, request).err().and_then(|error| error.raw_os_error());
            if error != Some(libc::EAGAIN) {
                return error == Some(libc::EINVAL);
            }
            if first_refusal.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return false;
            }
            std::thread::yield_now();
        }
    }

    pub fn wait_for_change(&self) {
        let mut awaited = libc::pollfd { fd: self.raw(), events: libc::POLLIN, revents: 0 };
        // SAFETY: the call is given one entry.
        unsafe { libc::poll(&raw mut awaited, 1, -1) };
    }

    /// Reads one change, if there is any. It allocates nothing.
    pub fn read_change(&self) -> io::Result<Option<Change>> {
        // SAFETY: the message is plain integers, the kernel fills it whole, and `event` says which part counts.
        unsafe {
            let mut message: uffd_msg = std::mem::zeroed();
            if libc::read(self.raw(), (&raw mut message).cast(), size_of::<uffd_msg>()) < 0 {
                let error = io::Error::last_os_error();
                return if error.kind() == io::ErrorKind::WouldBlock {
                    Ok(None)
                } else {
                    Err(error)
                };
            }
            let (removed, moved) = (message.arg.remove, message.arg.remap);
            let removed = removed.start as usize..removed.end as usize;
            let moved_at = |start: u64| start as usize..(start + moved.len) as usize;
            Ok(match message.event.into() {
                UFFD_EVENT_UNMAP => Some(Change::Unmapped(removed)),
                UFFD_EVENT_REMAP => Some(Change::Moved([moved.from, moved.to].map(moved_at))),
                UFFD_EVENT_REMOVE => Some(Change::Discarding(removed)),
                _ => None,
            })
        }
    }

    /// Whether the process has another one open. A mapping can be registered with only one.
    pub fn has_a_rival(&self) -> bool {
        let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        let targets = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
        targets.filter(|target| target.as_os_str() == "anon_inode:[userfaultfd]").count() > 1
    }

    pub fn raw(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    fn ioctl<T>(&self, request: u32, mut argument: T) -> io::Result<T> {
        // SAFETY: each caller in this file gives the type that its request takes.
        match unsafe { libc::ioctl(self.raw(), request as _, &raw mut argument) } {
            0 => Ok(argument),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

fn range(pages: &Range<usize>) -> uffdio_range {
    uffdio_range { start: pages.start as u64, len: pages.len() as u64 }
}
