//! Exchanges, and the decomposed grids whose halos they fill.

use std::ffi::{c_char, c_double};
use std::ptr::NonNull;
use std::time::Duration;

use super::boundary::{self, array, guard, piece_list, reference, result, store, triple};
use super::engine::clferry_engine;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::core::exchange::Exchange;
use crate::core::moves::MAX_MOVES;
use crate::schedule::Report;
use crate::untyped::header::*;
use crate::untyped::{self, Block, Field, Lifespan, grid_block};

pub type clferry_exchange = untyped::Exchange;

pub unsafe fn exchange_at<'a>(exchange: *mut clferry_exchange) -> Result<&'a clferry_exchange> {
    process::refuse_if_forked()?;
    unsafe { reference(exchange, "exchange") }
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
pub unsafe extern "C" fn clferry_exchange_create(
    engine: *mut clferry_engine,
    exchange: *mut *mut clferry_exchange,
) -> cl_int {
    guard(|| unsafe {
        let (made, ferry) = (result(exchange, "exchange")?, clferry_engine::at(engine)?);
        *made = Box::into_raw(Box::new(untyped::Exchange::new(&ferry.untyped, Lifespan::ManyRuns)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add(
    exchange: *mut clferry_exchange,
    pieces: *const clferry_piece,
    count: usize,
) -> cl_int {
    guard(|| unsafe { exchange_at(exchange)?.add(piece_list(pieces, count)?) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_rect(
    exchange: *mut clferry_exchange,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        exchange_at(exchange)?.add_rect(
            reference(src, "src")?,
            reference(dst, "dst")?,
            triple(region, "region")?,
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_image(
    exchange: *mut clferry_exchange,
    src: *const clferry_rect,
    dst: *const clferry_rect,
    region: *const usize,
) -> cl_int {
    guard(|| unsafe {
        exchange_at(exchange)?.add_image(
            reference(src, "src")?,
            reference(dst, "dst")?,
            triple(region, "region")?,
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_halos(
    exchange: *mut clferry_exchange,
    grid: *const clferry_grid,
    cell_size: usize,
    blocks: *const clferry_place,
) -> cl_int {
    guard(|| unsafe {
        let blocks = |count| Ok(array(blocks, count, "blocks")?.iter().map(Into::into));
        exchange_at(exchange)?.add_halos(reference(grid, "grid")?, (cell_size, 1), blocks)
    })
}

/// The field and the blocks that a call was given.
pub unsafe fn block_list<'a>(
    (blocks, count): (*const clferry_block, usize),
    cell_size: usize,
    period: *const usize,
    corners: cl_bool,
) -> Result<(Field, impl Iterator<Item = Block> + 'a)> {
    if count > MAX_MOVES {
        return Err(Error::Limit { what: "blocks", count, limit: MAX_MOVES });
    }
    let period = unsafe { period.cast::<[usize; 3]>().as_ref() }.copied().unwrap_or_default();
    let blocks = unsafe { array(blocks, count, "blocks") }?.iter().map(clferry_block::block);
    Ok((Field::new(cell_size, period, corners != 0), blocks))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_add_blocks(
    exchange: *mut clferry_exchange,
    blocks: *const clferry_block,
    count: usize,
    cell_size: usize,
    period: *const usize,
    corners: cl_bool,
) -> cl_int {
    guard(|| unsafe {
        let (field, blocks) = block_list((blocks, count), cell_size, period, corners)?;
        exchange_at(exchange)?.add_blocks(&field, blocks)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_grid_block(
    grid: *const clferry_grid,
    block: usize,
    origin: *mut usize,
    size: *mut usize,
) -> cl_int {
    guard(|| unsafe {
        let found = grid_block(reference(grid, "grid")?, block)?;
        store(origin.cast(), found.origin);
        store(size.cast(), found.size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_start(exchange: *mut clferry_exchange) -> cl_int {
    guard(|| unsafe { exchange_at(exchange) }?.runs.start())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_join(exchange: *mut clferry_exchange) -> cl_int {
    guard_outcome(|| unsafe { exchange_at(exchange) }?.runs.join().map(|()| None))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_wait(exchange: *mut clferry_exchange) -> cl_int {
    guard_outcome(|| unsafe { exchange_at(exchange) }?.runs.wait().map(Some))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_run(exchange: *mut clferry_exchange) -> cl_int {
    guard_outcome(|| unsafe { exchange_at(exchange) }?.runs.run().map(Some))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_test(
    exchange: *mut clferry_exchange,
    ended: *mut cl_bool,
) -> cl_int {
    unsafe { wait_with(exchange, ended, Exchange::try_wait) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_wait_for(
    exchange: *mut clferry_exchange,
    milliseconds: cl_uint,
    ended: *mut cl_bool,
) -> cl_int {
    unsafe {
        wait_with(exchange, ended, |exchange| {
            exchange.wait_timeout(Duration::from_millis(milliseconds.into()))
        })
    }
}

unsafe fn wait_with(
    exchange: *mut clferry_exchange,
    ended: *mut cl_bool,
    wait: impl FnOnce(&Exchange) -> Option<Result<Report>>,
) -> cl_int {
    guard_outcome(|| unsafe {
        let (exchange, ended) =
            (exchange_at(exchange)?, NonNull::new(ended).ok_or_else(|| boundary::null("ended"))?);
        let outcome = wait(&exchange.runs);
        ended.write(outcome.is_some().into());
        outcome.transpose()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_cancel(exchange: *mut clferry_exchange) -> cl_int {
    guard(|| unsafe { exchange_at(exchange) }.map(|exchange| exchange.runs.cancel()))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_report(
    exchange: *mut clferry_exchange,
    route: *mut *const c_char,
    bytes: *mut usize,
    seconds: *mut c_double,
) -> cl_int {
    guard_outcome(|| unsafe {
        let report = exchange_at(exchange)?.runs.outcome()?;
        store(route, report.route.c_name().as_ptr());
        store(bytes, report.bytes);
        store(seconds, (report.elapsed.saturating_sub(report.queued)).as_secs_f64());
        Ok(None)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_exchange_destroy(exchange: *mut clferry_exchange) {
    unsafe { boundary::destroy(exchange) }
}
