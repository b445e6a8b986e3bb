//! Copies between host memory and an app's buffer.

use std::ffi::c_void;
use std::ptr;

use super::boundary::{guard, result};
use super::engine::clferry_engine;
use super::{boundary, cl_command_queue, cl_int, cl_mem};
use crate::base::direction::Direction;
use crate::base::error::{About, ENDS, Result};
use crate::core::host::Named;
use crate::driver::span::Span;
use crate::interop::RawEnd;

/// Reads `size` bytes of the buffer into `host`, or writes them from there.
unsafe fn copy_host(
    ferry: &clferry_engine,
    end: RawEnd,
    host: *mut c_void,
    size: usize,
    direction: Direction,
) -> Result<()> {
    let (queue, region) =
        unsafe { end.adopt(&ferry.untyped.typed, size, ENDS[direction.index()]) }?;
    let host = match (host.is_null(), size) {
        (false, _) => Ok(host),
        // An empty `std::vector` gives this.
        (true, 0) => Ok(ptr::dangling_mut()),
        (true, _) => Err(boundary::null("host pointer")),
    };
    let found = host.and_then(|host| Ok((host, ferry.untyped.pinned.find(host.addr(), size)?)));
    let (host, pinned) = found.about(ENDS[direction.opposite().index()])?;
    let (core, region) = (&ferry.untyped.typed.0, &region);
    ferry.after(&[queue], || match pinned {
        Some(pinned) => core.copy_pinned(region, &pinned.region, direction),
        None => core.copy_host(
            region,
            unsafe { Span::new(host.cast(), size) },
            Named::ByPointer,
            direction,
        ),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_write(
    engine: *mut clferry_engine,
    src: *const c_void,
    dst_queue: cl_command_queue,
    dst: cl_mem,
    dst_offset: usize,
    size: usize,
) -> cl_int {
    let dst = RawEnd { queue: dst_queue, mem: dst, offset: dst_offset };
    guard(|| unsafe {
        copy_host(clferry_engine::at(engine)?, dst, src.cast_mut(), size, Direction::Write)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_read(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    src: cl_mem,
    src_offset: usize,
    dst: *mut c_void,
    size: usize,
) -> cl_int {
    let src = RawEnd { queue: src_queue, mem: src, offset: src_offset };
    guard(|| unsafe { copy_host(clferry_engine::at(engine)?, src, dst, size, Direction::Read) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_alloc_host(
    engine: *mut clferry_engine,
    queue: cl_command_queue,
    size: usize,
    host: *mut *mut c_void,
) -> cl_int {
    guard(|| unsafe {
        let (made, ferry) = (result(host, "host")?, clferry_engine::at(engine)?);
        *made = ferry.untyped.alloc_host(queue, size)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_free_host(
    engine: *mut clferry_engine,
    host: *mut c_void,
) -> cl_int {
    guard(|| unsafe { clferry_engine::at(engine) }?.untyped.free_host(host.addr()))
}
