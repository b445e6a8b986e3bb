//! The case `batch`: many short pieces, beside one asynchronous command for each.
#![allow(unsafe_code)]

use std::cell::RefCell;

use anyhow::Result;

use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::cases::buffers::EngineBuffers;
use crate::bench::model::measure::{Method, measure};
use crate::bench::model::results::Work;
use crate::bench::model::shape::Shape;
use crate::pattern::{Pattern, mix};
use crate::raw::Mem;

const PIECES: usize = 4096;
const SLICES: usize = 1000;

/// `piece` is the length of a piece between devices. Host slices are four times as long.
pub fn run(bench: &mut Bench<'_>, piece: usize) -> Result<()> {
    between_devices(bench, piece)?;
    from_host(bench, piece.saturating_mul(4))
}

/// Disjoint places in a random order, at random byte offsets within cells of twice the length.
fn scattered(piece: usize, seed: u64) -> Vec<usize> {
    let mut cells: Vec<_> = (0..PIECES).map(|cell| (mix(seed + cell as u64), cell)).collect();
    cells.sort_unstable();
    cells.into_iter().map(|(random, cell)| 2 * piece * cell + random as usize % piece).collect()
}

fn between_devices(bench: &mut Bench<'_>, piece: usize) -> Result<()> {
    let len = piece.saturating_mul(2 * PIECES);
    let (ours, plain) = (
        EngineBuffers::new(bench, len, Default::default())?,
        Pair::plain(bench.from, bench.to, len)?,
    );
    let pieces: Vec<_> = scattered(piece, 0).into_iter().zip(scattered(piece, 1 << 32)).collect();
    let prepare = || {
        let mut batch = bench.engine.batch();
        pieces
            .iter()
            .try_for_each(|&(from, to)| batch.copy(&ours.x, from..from + piece, &ours.y, to))?;
        batch.prepare()
    };
    let (prepared, pinned) = (prepare()?, RefCell::new(plain.pinned(piece * PIECES)?));
    // SAFETY: `pinned` stays borrowed until each queue has finished.
    let per_piece = || unsafe {
        let (host, Pair { from, to, src, dst, .. }) = (&mut pinned.borrow_mut(), &plain);
        let mut reads = pieces.iter().zip(host.chunks_mut(piece));
        reads
            .try_for_each(|(at, slot)| from.queue.enqueue_read(false, src, at.0, slot))
            .and(from.wait())?;
        let mut writes = pieces.iter().zip(host.chunks(piece));
        writes
            .try_for_each(|(at, slot)| to.queue.enqueue_write(false, dst, at.1, slot))
            .and(to.wait())
            .map(|()| None)
    };
    let arrived = |dst: &Mem, pattern: Pattern| {
        let mut found = vec![0; len];
        bench.to.queue.read(dst, 0, &mut found)?;
        Ok(pieces.iter().all(|&(from, to)| pattern.matches(from, &found[to..to + piece])))
    };
    let methods = [
        Method {
            verify: Box::new(|p| arrived(&ours.pair.dst, p)),
            ..ours.pair.method("clferry", || Ok(Some(prepared.run()?.route)))
        },
        Method {
            verify: Box::new(|p| arrived(&ours.pair.dst, p)),
            ..ours.pair.method("clferry-unprepared", || Ok(Some(prepare()?.run()?.route)))
        },
        Method {
            verify: Box::new(|p| arrived(&plain.dst, p)),
            ..plain.method("per-piece", per_piece)
        },
    ];
    let work = Work::between("batch", bench.from, bench.to, piece * PIECES, "per-piece");
    bench.results.add(
        &Work { shape: Some(Shape::Pieces { count: PIECES, len: piece }), ..work },
        &measure(&methods)?,
    );
    Ok(())
}

fn from_host(bench: &mut Bench<'_>, piece: usize) -> Result<()> {
    let (side, len) = (bench.to, piece.saturating_mul(SLICES));
    let (buffer, plain) = (side.device.alloc::<u8>(len)?, side.queue.alloc(len)?);
    let (ours, slices) = (Mem::of(&buffer)?, RefCell::new(vec![vec![0u8; piece]; SLICES]));
    let by_clferry = || {
        let (slices, mut batch) = (slices.borrow(), bench.engine.batch());
        slices
            .iter()
            .enumerate()
            .try_for_each(|(i, slice)| batch.upload(slice, &buffer, i * piece))?;
        Ok(Some(batch.prepare()?.run()?.route))
    };
    let per_piece = || {
        let slices = slices.borrow();
        // SAFETY: the slices stay borrowed until the queue has finished.
        let write = |(i, slice): (usize, &Vec<u8>)| unsafe {
            side.queue.enqueue_write(false, &plain, i * piece, &slice[..])
        };
        slices.iter().enumerate().try_for_each(write).and(side.wait()).map(|()| None)
    };
    let fill = |pattern: Pattern| {
        slices
            .borrow_mut()
            .iter_mut()
            .enumerate()
            .for_each(|(i, slice)| pattern.fill(i * piece, slice));
        Ok(())
    };
    let methods = [
        Method {
            name: "clferry-unprepared",
            prepare: Box::new(fill),
            run: Box::new(by_clferry),
            verify: Box::new(|p| side.holds(&ours, len, p)),
        },
        Method {
            name: "per-piece",
            prepare: Box::new(fill),
            run: Box::new(per_piece),
            verify: Box::new(|p| side.holds(&plain, len, p)),
        },
    ];
    let work = Work {
        shape: Some(Shape::Slices { count: SLICES, len: piece }),
        from: "host".into(),
        same_gpu: false,
        ..Work::between("batch", side, side, len, "per-piece")
    };
    bench.results.add(&work, &measure(&methods)?);
    Ok(())
}
