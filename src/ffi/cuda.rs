//! Copies from and to CUDA pointers. The calls exist in every build.

use std::ffi::c_void;

use super::boundary::guard;
use super::engine::clferry_engine;
use crate::base::error::{About, DESTINATION, Result, SOURCE};
use crate::core::moves::Move;
use crate::interop::{Queue, RawEnd};
use crate::memory::region::Region;
use crate::untyped::header::*;
use crate::untyped::places::adopt_cuda;

fn copy(ferry: &clferry_engine, queues: &[Queue], src: &Region, dst: &Region) -> Result<()> {
    ferry.after(queues, || ferry.untyped.typed.0.copy_and_wait("copy", Move::linear(src, dst)))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_cuda(
    engine: *mut clferry_engine,
    src_stream: *mut c_void,
    src: cl_ulong,
    dst_stream: *mut c_void,
    dst: cl_ulong,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let src = adopt_cuda(&ferry.untyped.typed, src_stream, src, size).about(SOURCE)?;
        let dst = adopt_cuda(&ferry.untyped.typed, dst_stream, dst, size).about(DESTINATION)?;
        copy(ferry, &[], &src, &dst)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_from_cuda(
    engine: *mut clferry_engine,
    src_stream: *mut c_void,
    src: cl_ulong,
    dst_queue: cl_command_queue,
    dst: cl_mem,
    dst_offset: usize,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let src = adopt_cuda(&ferry.untyped.typed, src_stream, src, size).about(SOURCE)?;
        let (queue, dst) = RawEnd { queue: dst_queue, mem: dst, offset: dst_offset }.adopt(
            &ferry.untyped.typed,
            size,
            DESTINATION,
        )?;
        copy(ferry, &[queue], &src, &dst)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy_to_cuda(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    src: cl_mem,
    src_offset: usize,
    dst_stream: *mut c_void,
    dst: cl_ulong,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let (queue, src) = RawEnd { queue: src_queue, mem: src, offset: src_offset }.adopt(
            &ferry.untyped.typed,
            size,
            SOURCE,
        )?;
        let dst = adopt_cuda(&ferry.untyped.typed, dst_stream, dst, size).about(DESTINATION)?;
        copy(ferry, &[queue], &src, &dst)
    })
}
