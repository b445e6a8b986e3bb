//! Copies between host memory and an app's buffer.

use std::ffi::c_void;
use std::sync::Arc;

use super::boundary::{self, guard, result};
use super::engine::clferry_engine;
use super::{cl_command_queue, cl_int, cl_mem};
use crate::backend::span::Span;
use crate::buffer::{Extent, HostBuffer};
use crate::error::{Error, Result};
use crate::interop::RawEnd;
use crate::pool::Block;
use crate::storage::{OnHost, Place, Root, Storage, View};
use crate::sync::lock;
use crate::units::add;

impl clferry_engine {
    /// `size` bytes of host memory, which are pinned if they lie in one of our allocations. Any
    /// other lies in `memory`, which stands for the address space during one call.
    pub unsafe fn host(
        &self,
        start: *const c_void,
        size: usize,
        memory: &Arc<Root>,
    ) -> Result<Extent> {
        let start = match (start.is_null(), size) {
            (false, _) => start,
            // As an empty `std::vector` gives.
            (true, 0) => std::ptr::dangling(),
            (true, _) => return Err(boundary::null("host pointer")),
        };
        let (address, pinned) = (start as usize, lock(&self.pinned));
        add(address, size)?;
        match pinned
            .range(..=address)
            .next_back()
            .filter(|(first, own)| address - **first < own.len())
        {
            Some((first, own)) => Ok(own.slice(address - first..address - first + size)?.extent),
            None => {
                let block = unsafe { Block::over(Span::new(start.cast_mut().cast(), size), ()) };
                let storage = Storage::within(
                    Place::Host(OnHost { block, borrowed: true }),
                    memory.clone(),
                    address,
                );
                Ok(Extent {
                    view: View::whole(storage.into(), size),
                    len: size,
                    engine: self.engine.clone(),
                })
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_write(
    engine: *mut clferry_engine,
    src: *const c_void,
    dst_queue: cl_command_queue,
    dst: cl_mem,
    dst_offset: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let (queue, dst) =
            RawEnd { queue: dst_queue, mem: dst, offset: dst_offset }.adopt(&ferry.engine, size)?;
        let src = ferry.host(src, size, &Root::new().into())?;
        ferry.after([&queue], || ferry.engine.copy_whole("upload", &src, &dst.extent))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_read(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    src: cl_mem,
    src_offset: usize,
    dst: *mut c_void,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let (queue, src) =
            RawEnd { queue: src_queue, mem: src, offset: src_offset }.adopt(&ferry.engine, size)?;
        let dst = ferry.host(dst, size, &Root::new().into())?;
        ferry.after([&queue], || ferry.engine.copy_whole("download", &src.extent, &dst))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_alloc_host(
    engine: *mut clferry_engine,
    queue: cl_command_queue,
    size: usize,
    host: *mut *mut c_void,
) -> cl_int {
    guard(|| unsafe {
        let (made, ferry) = (result(host, "host")?, clferry_engine::at(engine)?);
        let queue = ferry.engine.adopt_queue(queue)?;
        let buffer = HostBuffer::for_an_app(queue.device(), size.max(1))?;
        *made = buffer.start().cast();
        lock(&ferry.pinned).insert(*made as usize, buffer);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_free_host(engine: *mut clferry_engine, host: *mut c_void) -> cl_int {
    guard(|| {
        let freed = lock(&unsafe { clferry_engine::at(engine) }?.pinned).remove(&(host as usize));
        match freed {
            None if !host.is_null() => {
                Err(Error::Invalid("this pointer is not from clferry_alloc_host".into()))
            }
            _ => Ok(()),
        }
    })
}
