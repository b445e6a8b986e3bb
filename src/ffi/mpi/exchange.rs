//! The messages of an exchange, and the blocks of a grid that is cut among ranks.

use std::ffi::c_int;

use super::comm::{clferry_comm, usable};
use crate::base::direction::Direction;
use crate::ffi::boundary::{guard, reference, store, triple};
use crate::ffi::exchange::{block_list, clferry_exchange, exchange_at};
use crate::untyped::header::*;

unsafe fn add_piece(
    (exchange, comm): (*mut clferry_exchange, *mut clferry_comm),
    (end, size): (*const clferry_rect, *const usize),
    (rank, tag): (c_int, c_int),
    direction: Direction,
) -> cl_int {
    guard(|| unsafe {
        let (exchange, comm) = (exchange_at(exchange)?, usable(comm)?);
        if comm.is_null_rank(rank) {
            return Ok(());
        }
        let end = reference(end, ["src", "dst"][direction.index()])?;
        comm.add_to(exchange, (end, triple(size, "region")?, false), direction, rank, tag)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_send(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    src: *const clferry_rect,
    region: *const usize,
    rank: c_int,
    tag: c_int,
) -> cl_int {
    unsafe { add_piece((exchange, comm), (src, region), (rank, tag), Direction::Read) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_recv(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    dst: *const clferry_rect,
    region: *const usize,
    rank: c_int,
    tag: c_int,
) -> cl_int {
    unsafe { add_piece((exchange, comm), (dst, region), (rank, tag), Direction::Write) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_block(
    comm: *mut clferry_comm,
    grid: *const clferry_grid,
    origin: *mut usize,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe {
        let block = usable(comm)?.block(reference(grid, "grid")?)?;
        store(origin.cast(), block.origin);
        store(size.cast(), block.size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_rank_halos(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    grid: *const clferry_grid,
    cell_size: usize,
    block: *const clferry_place,
    tag: c_int,
) -> cl_int {
    guard(|| unsafe {
        let (exchange, comm) = (exchange_at(exchange)?, usable(comm)?);
        comm.add_halos(
            exchange,
            reference(grid, "grid")?,
            (cell_size, 1),
            &reference(block, "block")?.into(),
            tag,
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_rank_blocks(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    blocks: *const clferry_block,
    count: usize,
    cell_size: usize,
    period: *const usize,
    corners: cl_bool,
    tag: c_int,
) -> cl_int {
    guard(|| unsafe {
        let arguments = block_list((blocks, count), cell_size, period, corners)
            .and_then(|(field, blocks)| Ok((exchange_at(exchange)?, field, blocks)));
        usable(comm)?.add_blocks(arguments, tag)
    })
}
