//! The messages of an exchange, and the halos of a grid that is cut among ranks.

use std::ffi::c_int;

use super::comm::{Comm, clferry_comm};
use crate::base::error::{About, ENDS, Result};
use crate::base::units::mul;
use crate::ffi::boundary::{guard, reference, store, triple};
use crate::ffi::cl_int;
use crate::ffi::exchange::{check_cell_size, clferry_exchange, clferry_grid, decomposition};
use crate::ffi::places::{clferry_place, clferry_rect};
use crate::ops::mpi::exchange::{self, Piece};
use crate::ops::mpi::{Region, halos};
use crate::planner::halo::Decomposition;

unsafe fn add_piece(
    (exchange, comm): (*mut clferry_exchange, *mut clferry_comm),
    (end, size): (*const clferry_rect, *const usize),
    (rank, tag): (c_int, c_int),
    is_received: bool,
) -> cl_int {
    guard(|| unsafe {
        let (own, comm, way) =
            (clferry_exchange::at(exchange)?, Comm::at(comm)?, usize::from(is_received));
        if rank == comm.mpi.proc_null {
            return Ok(());
        }
        let (end, size) = (reference(end, ["src", "dst"][way])?, triple(size, "region")?);
        own.add_with(|places| {
            let (extent, grid) = places.rect(end, size).about(ENDS[way])?;
            let region = Region::within(&extent, extent.locate(grid, size, 1)?);
            exchange::add(
                &own.exchange,
                &comm.inner,
                vec![Piece { region, rank, tag, is_received }],
            )
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add_send(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    src: *const clferry_rect,
    region: *const usize,
    rank: c_int,
    tag: c_int,
) -> cl_int {
    unsafe { add_piece((exchange, comm), (src, region), (rank, tag), false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add_recv(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    dst: *const clferry_rect,
    region: *const usize,
    rank: c_int,
    tag: c_int,
) -> cl_int {
    unsafe { add_piece((exchange, comm), (dst, region), (rank, tag), true) }
}

/// A Cartesian communicator gives the blocks that the grid leaves at 0, and the periodicity.
unsafe fn among_ranks(comm: &Comm, grid: *const clferry_grid) -> Result<Decomposition> {
    let mut grid = *unsafe { reference(grid, "grid") }?;
    if let Some(topology) = comm.inner.topology()? {
        grid.periodic = topology.periodic.map(Into::into);
        for (count, ranks) in
            grid.blocks.iter_mut().zip(topology.counts).filter(|pair| *pair.0 == 0)
        {
            *count = ranks;
        }
    }
    unsafe { decomposition(&raw const grid) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_block(
    comm: *mut clferry_comm,
    grid: *const clferry_grid,
    origin: *mut usize,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe {
        let comm = Comm::at(comm)?;
        let block = comm.inner.block(&among_ranks(comm, grid)?)?;
        store(origin.cast(), block.origin);
        store(size.cast(), block.size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add_rank_halos(
    exchange: *mut clferry_exchange,
    comm: *mut clferry_comm,
    grid: *const clferry_grid,
    cell_size: usize,
    block: *const clferry_place,
    tag: c_int,
) -> cl_int {
    guard(|| unsafe {
        let (own, comm) = (clferry_exchange::at(exchange)?, Comm::at(comm)?);
        let (grid, place) = (among_ranks(comm, grid)?, reference(block, "block")?);
        check_cell_size(cell_size)?;
        let bytes = mul(comm.inner.block(&grid)?.padded.iter().product(), cell_size)?;
        own.add_with(|places| {
            let block = places.extent(place, bytes).about("the block")?;
            halos::add(&own.exchange, &comm.inner, &grid, &block, cell_size, tag)
        })
    })
}
