//! Compiles only if each function has its header's prototype.
//!
//! scripts/declarations.py writes this from the C headers.

use super::*;

const _: unsafe extern "C" fn(*mut clferry_comm) = clferry_comm_destroy;
const _: unsafe extern "C" fn(*mut clferry_comm, *const clferry_place, usize, i32, i32) -> cl_int =
    clferry_send;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    usize,
    i32,
    i32,
    *mut clferry_status,
) -> cl_int = clferry_recv;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    usize,
    i32,
    i32,
    *const clferry_place,
    usize,
    i32,
    i32,
    *mut clferry_status,
) -> cl_int = clferry_sendrecv;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    usize,
    i32,
    i32,
    *mut *mut clferry_request,
) -> cl_int = clferry_isend;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    usize,
    i32,
    i32,
    *mut *mut clferry_request,
) -> cl_int = clferry_irecv;
const _: unsafe extern "C" fn(*mut clferry_request, *mut clferry_status) -> cl_int =
    clferry_request_wait;
const _: unsafe extern "C" fn(*mut clferry_request, *mut cl_bool, *mut clferry_status) -> cl_int =
    clferry_request_test;
const _: unsafe extern "C" fn(*mut *mut clferry_request, usize, *mut clferry_status) -> cl_int =
    clferry_request_wait_all;
const _: unsafe extern "C" fn(
    *mut *mut clferry_request,
    usize,
    *mut usize,
    *mut clferry_status,
) -> cl_int = clferry_request_wait_any;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    i32,
    i32,
    *mut clferry_status,
    *mut usize,
) -> cl_int = clferry_probe;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    i32,
    i32,
    *mut cl_bool,
    *mut clferry_status,
    *mut usize,
) -> cl_int = clferry_iprobe;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *mut clferry_comm,
    *const clferry_rect,
    *const usize,
    i32,
    i32,
) -> cl_int = clferry_exchange_add_send;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *mut clferry_comm,
    *const clferry_rect,
    *const usize,
    i32,
    i32,
) -> cl_int = clferry_exchange_add_recv;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *mut clferry_comm,
    *const clferry_block,
    usize,
    usize,
    *const usize,
    cl_bool,
    i32,
) -> cl_int = clferry_exchange_add_rank_blocks;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_grid,
    *mut usize,
    *mut usize,
) -> cl_int = clferry_comm_block;
const _: unsafe extern "C" fn(
    *mut clferry_exchange,
    *mut clferry_comm,
    *const clferry_grid,
    usize,
    *const clferry_place,
    i32,
) -> cl_int = clferry_exchange_add_rank_halos;
const _: unsafe extern "C" fn(*mut clferry_comm, *const clferry_place, usize, i32) -> cl_int =
    clferry_comm_broadcast;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    *const clferry_place,
    usize,
) -> cl_int = clferry_comm_all_gather;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    *const clferry_place,
    usize,
) -> cl_int = clferry_comm_all_to_all;
const _: unsafe extern "C" fn(
    *mut clferry_comm,
    *const clferry_place,
    *const clferry_place,
    usize,
    cl_uint,
    cl_uint,
) -> cl_int = clferry_comm_all_reduce;
