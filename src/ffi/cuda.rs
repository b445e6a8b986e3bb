//! Copies from and to CUDA pointers. The calls exist in every build.

use std::ffi::c_void;

use super::boundary::guard;
use super::engine::clferry_engine;
use super::{cl_command_queue, cl_int, cl_mem, cl_ulong};
use crate::api::buffer::extent::Extent;
use crate::api::engine::Engine;
use crate::base::error::{About, DESTINATION, Result, SOURCE};
use crate::core::moves::Move;
use crate::interop::{Queue, RawEnd};

#[cfg(feature = "cuda")]
pub unsafe fn adopt(
    engine: &Engine,
    stream: *mut c_void,
    address: cl_ulong,
    size: usize,
) -> Result<Extent> {
    unsafe { engine.adopt_cuda::<u8>(address, size, stream) }.map(|buffer| buffer.extent)
}

#[cfg(not(feature = "cuda"))]
pub unsafe fn adopt(_: &Engine, _: *mut c_void, _: cl_ulong, _: usize) -> Result<Extent> {
    let problem = "a CUDA pointer was given, but this library was built without the feature `cuda`";
    Err(crate::base::error::Error::bad_handle(cl3::error_codes::CL_INVALID_OPERATION, problem))
}

fn copy(ferry: &clferry_engine, queues: &[Queue], src: &Extent, dst: &Extent) -> Result<()> {
    ferry.after(queues, || {
        ferry.engine.0.copy_and_wait("copy", Move::linear(&src.region, &dst.region))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_cuda(
    engine: *mut clferry_engine,
    src_stream: *mut c_void,
    src: cl_ulong,
    dst_stream: *mut c_void,
    dst: cl_ulong,
    size: usize,
) -> cl_int {
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let src = adopt(&ferry.engine, src_stream, src, size).about(SOURCE)?;
        let dst = adopt(&ferry.engine, dst_stream, dst, size).about(DESTINATION)?;
        copy(ferry, &[], &src, &dst)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_from_cuda(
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
        let src = adopt(&ferry.engine, src_stream, src, size).about(SOURCE)?;
        let (queue, dst) = RawEnd { queue: dst_queue, mem: dst, offset: dst_offset }.adopt(
            &ferry.engine,
            size,
            DESTINATION,
        )?;
        copy(ferry, &[queue], &src, &dst.extent)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_copy_to_cuda(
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
            &ferry.engine,
            size,
            SOURCE,
        )?;
        let dst = adopt(&ferry.engine, dst_stream, dst, size).about(DESTINATION)?;
        copy(ferry, &[queue], &src.extent, &dst)
    })
}
