//! Exchanges, and the decomposed grids whose halos they fill.

use std::array;
use std::ffi::{c_char, c_double};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use super::boundary::{array, guard, result};
use super::places::piece_list;
use super::{boundary, cl_bool, cl_int, cl_uint};
use crate::api::exchange::add_halo_moves;
use crate::base::error::{About, Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::base::units::mul;
use crate::core::exchange::Exchange;
use crate::core::moves::Moves;
use crate::ffi::boundary::{reference, store};
use crate::ffi::engine::clferry_engine;
use crate::ffi::places::{Places, clferry_piece, clferry_place, clferry_rect};
use crate::planner::halo::Decomposition;
use crate::schedule::Report;

const CLFERRY_CANCELLED: cl_int = -9000;

pub struct clferry_exchange {
    pub(super) exchange: Exchange,
    places: Mutex<Places>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_grid {
    size: [usize; 3],
    pub(super) blocks: [usize; 3],
    halo: [usize; 3],
    pub(super) periodic: [cl_bool; 3],
    corners: cl_bool,
}

impl clferry_exchange {
    pub(super) unsafe fn at<'a>(exchange: *mut Self) -> Result<&'a Self> {
        process::refuse_if_forked()?;
        unsafe { reference(exchange, "exchange") }
    }

    fn add(&self, add: impl FnOnce(&mut Places, &mut Moves) -> Result<()>) -> Result<()> {
        self.add_with(|places| self.exchange.add(|moves| add(places, moves)))
    }

    /// If `add` succeeds, each run follows the queues that it has named.
    pub(super) fn add_with(&self, add: impl FnOnce(&mut Places) -> Result<()>) -> Result<()> {
        let places = &mut *lock(&self.places);
        let known = places.queues.len();
        add(places).inspect_err(|_| places.forget_queues_from(known))?;
        self.exchange.add(|moves| {
            places.queues[known..].iter().for_each(|queue| moves.add_queue(&queue.queue));
            Ok(())
        })
    }
}

pub(super) unsafe fn decomposition(grid: *const clferry_grid) -> Result<Decomposition> {
    let grid = unsafe { reference(grid, "grid") }?;
    // C fills in zeros for the axes that an initialiser leaves out.
    let size = [grid.size[0], grid.size[1].max(1), grid.size[2].max(1)];
    let halo = array::from_fn(|axis| if grid.size[axis] == 0 { 0 } else { grid.halo[axis] });
    let made = Decomposition::new(size, grid.blocks.map(|count| count.max(1)), halo)?;
    Ok(made.periodic(grid.periodic.map(|flag| flag != 0)).corners(grid.corners != 0))
}

pub(super) fn check_cell_size(bytes: usize) -> Result<()> {
    if bytes > 0 { Ok(()) } else { Err(Error::Invalid("the size of a cell is 0".into())) }
}

/// As `guard`, for a call that tells how a run ended.
fn guard_outcome(body: impl FnOnce() -> Result<Option<Report>>) -> cl_int {
    let mut cancelled = false;
    let code = guard(|| {
        let report = body().inspect_err(|error| cancelled = matches!(error, Error::Cancelled))?;
        report.inspect(|report| boundary::note_transfer(report.route, report.link_bytes));
        Ok(())
    });
    if cancelled { CLFERRY_CANCELLED } else { code }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_create(
    engine: *mut clferry_engine,
    exchange: *mut *mut clferry_exchange,
) -> cl_int {
    guard(|| unsafe {
        let (made, ferry) = (result(exchange, "exchange")?, clferry_engine::at(engine)?);
        let (exchange, places) = (Exchange::new(&ferry.engine.0), Places::lasting(ferry).into());
        *made = Box::into_raw(Box::new(clferry_exchange { exchange, places }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add(
    exchange: *mut clferry_exchange,
    pieces: *const clferry_piece,
    count: usize,
) -> cl_int {
    guard(|| unsafe {
        clferry_exchange::at(exchange)?
            .add(|places, moves| places.add_pieces(moves, piece_list(pieces, count)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add_rect(
    exchange: *mut clferry_exchange,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        clferry_exchange::at(exchange)?
            .add(|places, moves| moves.add(places.rect_move([src, dst], region)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add_image(
    exchange: *mut clferry_exchange,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        clferry_exchange::at(exchange)?
            .add(|places, moves| moves.add(places.image_move([src, dst], region)?))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_add_halos(
    exchange: *mut clferry_exchange,
    grid: *const clferry_grid,
    cell_size: usize,
    blocks: *const clferry_place,
) -> cl_int {
    guard(|| unsafe {
        let (own, grid) = (clferry_exchange::at(exchange)?, decomposition(grid)?);
        check_cell_size(cell_size)?;
        let blocks = array(blocks, grid.blocks().len(), "blocks")?.iter().zip(grid.blocks());
        own.add(|places, moves| {
            let extents = blocks.enumerate().map(|(number, (place, block))| {
                let bytes = mul(block.padded.iter().product(), cell_size);
                bytes
                    .and_then(|bytes| places.extent(place, bytes))
                    .about(format_args!("block {number}"))
            });
            add_halo_moves(
                moves,
                &own.exchange.core,
                &grid,
                &extents.collect::<Result<Vec<_>>>()?,
                cell_size,
            )
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_grid_block(
    grid: *const clferry_grid,
    block: usize,
    origin: *mut usize,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe {
        let grid = decomposition(grid)?;
        let count = grid.blocks().len();
        if block >= count {
            return Err(Error::Invalid(format!("a grid of {count} blocks has no block {block}")));
        }
        store(origin.cast(), grid.block(block).origin);
        store(size.cast(), grid.block(block).size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_start(exchange: *mut clferry_exchange) -> cl_int {
    guard(|| unsafe { clferry_exchange::at(exchange) }?.exchange.start())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_wait(exchange: *mut clferry_exchange) -> cl_int {
    guard_outcome(|| unsafe { clferry_exchange::at(exchange) }?.exchange.wait().map(Some))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_run(exchange: *mut clferry_exchange) -> cl_int {
    guard_outcome(|| unsafe { clferry_exchange::at(exchange) }?.exchange.run().map(Some))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_test(
    exchange: *mut clferry_exchange,
    ended: *mut cl_bool,
) -> cl_int {
    unsafe { wait_with(exchange, ended, Exchange::try_wait) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_wait_for(
    exchange: *mut clferry_exchange,
    milliseconds: cl_uint,
    ended: *mut cl_bool,
) -> cl_int {
    unsafe {
        wait_with(exchange, ended, |own| {
            own.wait_timeout(Duration::from_millis(milliseconds.into()))
        })
    }
}

unsafe fn wait_with(
    exchange: *mut clferry_exchange,
    ended: *mut cl_bool,
    wait: impl FnOnce(&Exchange) -> Option<Result<Report>>,
) -> cl_int {
    guard_outcome(|| unsafe {
        let (own, ended) = (
            clferry_exchange::at(exchange)?,
            NonNull::new(ended).ok_or_else(|| boundary::null("ended"))?,
        );
        let outcome = wait(&own.exchange);
        ended.write(outcome.is_some().into());
        outcome.transpose()
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_cancel(exchange: *mut clferry_exchange) -> cl_int {
    guard(|| unsafe { clferry_exchange::at(exchange) }.map(|own| own.exchange.cancel()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_report(
    exchange: *mut clferry_exchange,
    route: *mut *const c_char,
    bytes: *mut usize,
    seconds: *mut c_double,
) -> cl_int {
    guard_outcome(|| unsafe {
        let report = clferry_exchange::at(exchange)?.exchange.outcome()?;
        store(route, report.route.c_name().as_ptr());
        store(bytes, report.bytes);
        store(seconds, (report.elapsed.saturating_sub(report.queued)).as_secs_f64());
        Ok(None)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_exchange_destroy(exchange: *mut clferry_exchange) {
    unsafe { boundary::destroy(exchange) }
}
