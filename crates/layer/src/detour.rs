//! Keeps a call off a pin that would harm it and cannot end yet, by giving the driver a copy of its memory.
//!
//! The program may have replaced one part of a pinned range, while a command is pending on another. The call
//! cannot wait for that command, which may itself wait for an event that the program sets only later.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw};
use opencl_sys::*;

use crate::command::{Command, PassOn};
use crate::events::{self, Event};
use crate::pins::{self, HostRange};
use crate::threshold::Blocking;
use crate::transfer::Request;
use crate::{Raw, store};

/// New memory under which no stale pin lies.
fn allocate(len: usize) -> Option<MmapRaw> {
    // It may land in the very hole that the program has left. Each such try stays mapped until one does not.
    let mut in_holes = Vec::new();
    loop {
        let len = len.checked_mul(1 << in_holes.len())?;
        let memory = MmapRaw::from(MmapOptions::new().len(len).map_anon().ok()?);
        let range = HostRange::linear(memory.as_ptr().addr(), len);
        if pins::try_admit(&range, None, Blocking::No).is_some() {
            return Some(memory);
        }
        in_holes.push(memory);
    }
}

/// A copy of the program's memory. The kernel makes it, since the driver has yet to check the length.
pub fn copy_of(start: Raw, len: usize) -> Option<MmapRaw> {
    let copy = allocate(len)?;
    let [from, to] =
        [start, copy.as_mut_ptr().cast()].map(|iov_base| libc::iovec { iov_base, iov_len: len });
    // SAFETY: it writes only into the copy.
    let copied =
        unsafe { libc::process_vm_readv(libc::getpid(), &raw const to, 1, &raw const from, 1, 0) };
    (copied == len as isize).then_some(copy)
}

/// Makes a read or write, and returns its code. It is `None` if nothing has been enqueued that matters.
pub fn run(command: Command, request: Request, pass_on: impl PassOn) -> Option<i32> {
    let context = info!(clGetCommandQueueInfo(command.queue, CL_QUEUE_CONTEXT) -> usize)? as Raw;
    let (rows, len) = request.host_rows()?;
    let (copy, copied) = (Arc::new(allocate(len)?), Event::user(context)?);
    let in_copy = copy.as_mut_ptr().addr();
    let enqueue = |command: Command| {
        let mut code = CL_SUCCESS;
        let enqueued = Event::new(|event| {
            code = pass_on(Command { blocking: CL_FALSE, event, ..command }, in_copy as Raw);
            code
        });
        next!(clFlush(command.queue));
        enqueued.ok_or(code)
    };
    // The rows are copied once `first` has ended, and `last` waits for that.
    let (first, last, [from, to]) = if request.direction.is_write() {
        let start = command.mark(context, command.wait_count, command.wait_list)?;
        let wait_list = [start.raw(), copied.raw()];
        let write = enqueue(Command { wait_count: 2, wait_list: wait_list.as_ptr(), ..command });
        (start, write, [request.host, in_copy])
    } else {
        let read = match enqueue(command) {
            Ok(read) => read,
            Err(code) => return Some(code),
        };
        let end = command.mark(context, 2, [read.raw(), copied.raw()].as_ptr());
        (read, end.ok_or(CL_OUT_OF_RESOURCES), [in_copy, request.host])
    };
    let (is_enqueued, kept) = (last.is_ok(), copy.clone());
    first.share().when_ended(move |status| {
        if is_enqueued && status == CL_COMPLETE {
            // SAFETY: the program's command has begun, and cannot end before `copied` is set.
            unsafe { copy_rows(rows, from, to) };
        }
        copied.set_status(CL_COMPLETE);
        drop(kept);
    });
    let last = match last {
        Ok(last) => last,
        Err(code) => return Some(code),
    };
    last.share().when_ended(|_| drop(copy));
    let code = if command.blocking == CL_FALSE {
        CL_SUCCESS
    } else {
        next!(clWaitForEvents(1, &last.raw()))
    };
    if code == CL_SUCCESS && !command.event.is_null() {
        unsafe { store(command.event, events::hand_out_end(last, first, command.command_type)) };
    }
    Some(code)
}

/// # Safety
/// Each row can be read at its offset from `from`, and written at its offset from `to`.
unsafe fn copy_rows(rows: impl Iterator<Item = Range<usize>>, from: usize, to: usize) {
    for row in rows {
        unsafe {
            copy_nonoverlapping(
                (from + row.start) as *const u8,
                (to + row.start) as *mut u8,
                row.len(),
            );
        }
    }
}
