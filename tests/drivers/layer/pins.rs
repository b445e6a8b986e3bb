//! With the setting `old-pages`, a pin keeps the pages that it was made with, as on a card.
//!
//! - NVIDIA pins a `USE_HOST_PTR` buffer from its making to its release, ignores a second pin over the same
//!   bytes, and uses a pin for a call that lies wholly inside it. It refuses a rectangle or an image that
//!   starts inside and ends outside.
//! - Any other driver pins from the map to the unmap, and looks up only the start of a call.
//! - A call on a pin counts under `on pins`. If the program has replaced the memory, the call gets the old pages.
//! - The process ends, as a GPU fault would end it, if a call runs past its pin, or a pin is released under a
//!   command. NVIDIA waits for the commands of the pin's own context.
//!
//! `io_uring` holds the pages, since it pins a registered buffer just as a GPU's driver does.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::sync::Mutex;

use io_uring::{IoUring, opcode, types};
use opencl_sys::*;

use crate::commands::event_info;
use crate::host_memory::{Owners, mem_info};
use crate::rules::{count, setting};
use crate::{Raw, persona};

struct Pin {
    mem: usize,
    owners: Owners,
    bytes: Range<usize>,
    pages: IoUring,
    is_looked_up: bool,
    /// The context and the event of each command that has used it.
    commands: Vec<(usize, usize)>,
}

static PINS: Mutex<Vec<Pin>> = Mutex::new(Vec::new());

fn is_nvidia(owners: Owners) -> bool {
    persona::platform_of(owners.device).contains("NVIDIA")
}

fn has_ended(event: usize) -> bool {
    event_info::<i32>(event as Raw, CL_EVENT_COMMAND_EXECUTION_STATUS) <= CL_COMPLETE
}

impl Pin {
    fn is_seen_by(&self, owners: Owners) -> bool {
        let platform = persona::platform_of(owners.device);
        self.is_looked_up
            && match &platform {
                name if name.contains("NVIDIA") => {
                    persona::platform_of(self.owners.device) == platform
                }
                name if name.contains("AMD") => self.owners.device == owners.device,
                _ => self.owners.context == owners.context,
            }
    }

    fn read(&mut self, start: usize, len: usize) -> Vec<u8> {
        let file =
            unsafe { File::from_raw_fd(libc::memfd_create(c"pin".as_ptr(), libc::MFD_CLOEXEC)) };
        let write = opcode::WriteFixed::new(types::Fd(file.as_raw_fd()), start as _, len as u32, 0);
        unsafe { self.pages.submission().push(&write.build()) }.unwrap();
        while self.pages.submit_and_wait(1).is_err() {}
        assert_eq!(self.pages.completion().next().unwrap().result(), len as i32);
        let mut bytes = vec![0; len];
        file.read_exact_at(&mut bytes, 0).unwrap();
        bytes
    }
}

pub fn note_created(mem: Raw, owners: Owners, start: usize, len: usize) {
    extern "C" fn release(mem: Raw, _: Raw) {
        let released: Vec<_> =
            PINS.lock().unwrap().extract_if(.., |pin| pin.mem == mem as usize).collect();
        for Pin { owners, commands, .. } in released {
            for (context, event) in commands {
                let is_awaited = is_nvidia(owners) && context == owners.context;
                assert!(is_awaited || has_ended(event), "a pin was released under a command");
                next!(clReleaseEvent(event as Raw));
            }
            count("pins", -1);
        }
    }
    if setting("old-pages").is_none() || mem_info(mem, CL_MEM_FLAGS) & CL_MEM_USE_HOST_PTR == 0 {
        return;
    }
    let pages = IoUring::new(1).expect("the setting old-pages needs io_uring");
    let buffer = libc::iovec { iov_base: start as Raw, iov_len: len };
    // NVIDIA too says nothing if the memory is not there.
    if unsafe { pages.submitter().register_buffers(&[buffer]) }.is_err() {
        return;
    }
    next!(clSetMemObjectDestructorCallback(mem, Some(release), null_mut()));
    count("pins", 1);
    let mut pins = PINS.lock().unwrap();
    let is_under = |pin: &Pin| {
        pin.is_seen_by(owners) && pin.bytes.start < start + len && start < pin.bytes.end
    };
    let is_looked_up = is_nvidia(owners) && !pins.iter().any(is_under);
    let (mem, bytes) = (mem as usize, start..start + len);
    pins.push(Pin { mem, owners, bytes, pages, is_looked_up, commands: Vec::new() });
}

pub fn note_mapped(mem: Raw, is_mapped: bool) {
    let mut pins = PINS.lock().unwrap();
    for pin in pins.iter_mut().filter(|pin| pin.mem == mem as usize && !is_nvidia(pin.owners)) {
        pin.is_looked_up = is_mapped;
    }
}

/// The address that the driver really uses for a call's host memory, and the buffer whose pin it goes through.
pub fn look_up(owners: Owners, start: usize, len: usize) -> (usize, Option<usize>) {
    let mut pins = PINS.lock().unwrap();
    let fits = |pin: &Pin| start + len <= pin.bytes.end;
    let is_found = |pin: &&mut Pin| {
        pin.is_seen_by(owners) && pin.bytes.contains(&start) && (fits(pin) || !is_nvidia(owners))
    };
    let Some(pin) = pins.iter_mut().find(is_found).filter(|_| len > 0) else {
        return (start, None);
    };
    assert!(fits(pin), "a call ran past the end of its pin");
    count("on pins", 1);
    // The pages are the same if their bytes are. An earlier command may be writing them meanwhile.
    let current = || unsafe { std::slice::from_raw_parts(start as *const u8, len) }.to_vec();
    let (before, pinned, after) = (current(), pin.read(start, len), current());
    let is_stale = before == after && pinned != after;
    (if is_stale { pinned.leak().as_ptr().addr() } else { start }, Some(pin.mem))
}

pub fn refuses_rows(owners: Owners, start: usize, len: usize) -> bool {
    let is_overrun = |pin: &Pin| {
        pin.is_seen_by(owners) && pin.bytes.contains(&start) && start + len > pin.bytes.end
    };
    is_nvidia(owners) && PINS.lock().unwrap().iter().any(is_overrun)
}

pub fn note_command(mem: usize, owners: Owners, event: Raw) {
    let mut pins = PINS.lock().unwrap();
    let Some(pin) = pins.iter_mut().find(|pin| pin.mem == mem) else { return };
    next!(clRetainEvent(event));
    pin.commands.push((owners.context, event as usize));
}
