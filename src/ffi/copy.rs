//! Copies between two of an app's buffers.

use cl3::error_codes::CL_INVALID_EVENT_WAIT_LIST;

use super::boundary::{array, guard, note_transfer};
use super::engine::clferry_engine;
use crate::base::error::Error;
use crate::interop::RawEnd;
use crate::untyped::header::*;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_copy(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    src: cl_mem,
    src_offset: usize,
    dst_queue: cl_command_queue,
    dst: cl_mem,
    dst_offset: usize,
    size: usize,
) -> cl_int {
    let src = RawEnd { queue: src_queue, mem: src, offset: src_offset };
    let dst = RawEnd { queue: dst_queue, mem: dst, offset: dst_offset };
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        let (plan, queues) = ferry.untyped.typed.prepare_raw(src, dst, size)?;
        let queues = queues.each_ref().map(|queue| &*queue.queue);
        let report = ferry.untyped.typed.0.run_between(plan, queues, || ferry.take_failure())?;
        note_transfer(report.route, report.link_bytes);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_enqueue_copy(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    src: cl_mem,
    src_offset: usize,
    dst_queue: cl_command_queue,
    dst: cl_mem,
    dst_offset: usize,
    size: usize,
    num_events: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    let src = RawEnd { queue: src_queue, mem: src, offset: src_offset };
    let dst = RawEnd { queue: dst_queue, mem: dst, offset: dst_offset };
    guard(|| unsafe {
        let ferry = clferry_engine::at(engine)?;
        if (num_events == 0) != wait_list.is_null() {
            let problem = "the wait list and its length disagree";
            return Err(Error::bad_handle(CL_INVALID_EVENT_WAIT_LIST, problem));
        }
        ferry.take_failure()?;
        let wait_list = array(wait_list, num_events as usize, "wait_list")?;
        let enqueued =
            ferry.untyped.typed.enqueue_reporting(src, dst, size, wait_list, ferry.on_failure())?;
        note_transfer(enqueued.transfer.job.spec.route, size);
        ferry.remember(enqueued.transfer.clone());
        if !event.is_null() {
            event.write(enqueued.into_event());
        }
        Ok(())
    })
}
