//! Compiles only if each function has its header's prototype.
//!
//! scripts/declarations.py writes this from the C headers.

use super::*;

const _: unsafe extern "C" fn() -> *const c_char = clferry_version;
const _: unsafe extern "C" fn() -> *const c_char = clferry_features;
const _: unsafe extern "C" fn(*mut *mut clferry_engine) -> cl_int = clferry_create;
const _: unsafe extern "C" fn(*mut *mut clferry_engine, *const cl_ulong) -> cl_int =
    clferry_create_with;
const _: unsafe extern "C" fn(*mut clferry_engine) = clferry_destroy;
const _: unsafe extern "C" fn(*mut clferry_engine, cl_command_queue, cl_command_queue) -> cl_int =
    clferry_calibrate;
const _: unsafe extern "C" fn(*mut clferry_engine, cl_context) -> cl_int = clferry_forget_context;
const _: unsafe extern "C" fn() -> *const c_char = clferry_last_error;
const _: unsafe extern "C" fn() -> *const c_char = clferry_last_route;
const _: unsafe extern "C" fn() -> usize = clferry_last_link_bytes;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    cl_mem,
    usize,
    cl_command_queue,
    cl_mem,
    usize,
    usize,
) -> cl_int = clferry_copy;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    cl_mem,
    usize,
    cl_command_queue,
    cl_mem,
    usize,
    usize,
    cl_uint,
    *const cl_event,
    *mut cl_event,
) -> cl_int = clferry_enqueue_copy;
const _: unsafe extern "C" fn(*mut clferry_engine) -> cl_int = clferry_finish;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const c_void,
    cl_command_queue,
    cl_mem,
    usize,
    usize,
) -> cl_int = clferry_write;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    cl_mem,
    usize,
    *mut c_void,
    usize,
) -> cl_int = clferry_read;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_rect,
    *const clferry_rect,
    *const usize,
) -> cl_int = clferry_copy_rect;
const _: unsafe extern "C" fn(*mut clferry_engine, *const clferry_piece, usize) -> cl_int =
    clferry_copy_batch;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    cl_mem,
    *const usize,
    cl_command_queue,
    cl_mem,
    *const usize,
    *const usize,
) -> cl_int = clferry_copy_image;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_rect,
    *const clferry_rect,
    *const usize,
) -> cl_int = clferry_copy_image_rect;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    usize,
) -> cl_int = clferry_broadcast;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    *const usize,
) -> cl_int = clferry_scatter;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    *const usize,
) -> cl_int = clferry_gather;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    *const usize,
) -> cl_int = clferry_all_gather;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    usize,
) -> cl_int = clferry_all_to_all;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    usize,
    cl_uint,
    cl_uint,
) -> cl_int = clferry_reduce;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    usize,
    cl_uint,
    cl_uint,
) -> cl_int = clferry_all_reduce;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *const clferry_place,
    *const clferry_place,
    usize,
    *const usize,
    cl_uint,
    cl_uint,
) -> cl_int = clferry_reduce_scatter;
const _: unsafe extern "C" fn(*mut clferry_engine, *mut *mut clferry_exchange) -> cl_int =
    clferry_exchange_create;
const _: unsafe extern "C" fn(*mut clferry_exchange, *const clferry_piece, usize) -> cl_int =
    clferry_exchange_add;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *const clferry_rect,
    *const clferry_rect,
    *const usize,
) -> cl_int = clferry_exchange_add_rect;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *const clferry_rect,
    *const clferry_rect,
    *const usize,
) -> cl_int = clferry_exchange_add_image;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *const clferry_block,
    usize,
    usize,
    *const usize,
    cl_bool,
) -> cl_int = clferry_exchange_add_blocks;
const _: unsafe extern "C" fn(*const clferry_grid, usize, *mut usize, *mut usize) -> cl_int =
    clferry_grid_block;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *const clferry_grid,
    usize,
    *const clferry_place,
) -> cl_int = clferry_exchange_add_halos;
const _: unsafe extern "C" fn(*mut clferry_exchange) -> cl_int = clferry_exchange_start;
const _: unsafe extern "C" fn(*mut clferry_exchange) -> cl_int = clferry_exchange_join;
const _: unsafe extern "C" fn(*mut clferry_exchange) -> cl_int = clferry_exchange_wait;
const _: unsafe extern "C" fn(*mut clferry_exchange) -> cl_int = clferry_exchange_run;
const _: unsafe extern "C" fn(*mut clferry_exchange, *mut cl_bool) -> cl_int =
    clferry_exchange_test;
const _: unsafe extern "C" fn(*mut clferry_exchange, cl_uint, *mut cl_bool) -> cl_int =
    clferry_exchange_wait_for;
const _: unsafe extern "C" fn(*mut clferry_exchange) -> cl_int = clferry_exchange_cancel;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *mut *const c_char,
    *mut usize,
    *mut f64,
) -> cl_int = clferry_exchange_report;
const _: unsafe extern "C" fn(*mut clferry_exchange) = clferry_exchange_destroy;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    usize,
    cl_command_queue,
    *mut cl_mem,
) -> cl_int = clferry_alloc;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    usize,
    *mut *mut c_void,
) -> cl_int = clferry_alloc_host;
const _: unsafe extern "C" fn(*mut clferry_engine, *mut c_void) -> cl_int = clferry_free_host;
const _: unsafe extern "C" fn(*mut clferry_engine, usize, *mut *mut clferry_replica) -> cl_int =
    clferry_replica_create;
const _: unsafe extern "C" fn(
    *mut clferry_replica,
    cl_command_queue,
    usize,
    usize,
    cl_uint,
    *mut cl_mem,
) -> cl_int = clferry_replica_use;
const _: unsafe extern "C" fn(*mut clferry_replica, cl_command_queue) -> cl_int =
    clferry_replica_evict;
const _: unsafe extern "C" fn(*mut clferry_replica) = clferry_replica_destroy;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    usize,
    usize,
    clferry_fill,
    *mut c_void,
    *mut *mut clferry_feed,
) -> cl_int = clferry_feed_create;
const _: unsafe extern "C" fn(*mut clferry_feed, *mut cl_mem, *mut usize) -> cl_int =
    clferry_feed_next;
const _: unsafe extern "C" fn(*mut clferry_feed) = clferry_feed_destroy;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *mut c_void,
    cl_ulong,
    *mut c_void,
    cl_ulong,
    usize,
) -> cl_int = clferry_copy_cuda;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    *mut c_void,
    cl_ulong,
    cl_command_queue,
    cl_mem,
    usize,
    usize,
) -> cl_int = clferry_copy_from_cuda;
const _: unsafe extern "C" fn(
    *mut clferry_engine,
    cl_command_queue,
    cl_mem,
    usize,
    *mut c_void,
    cl_ulong,
    usize,
) -> cl_int = clferry_copy_to_cuda;
