//! Exchanges from C, on an app's own queues and buffers.

use std::ptr::{null, null_mut};

use cl_sys::*;

use crate::support::app::*;
use crate::support::places::*;
use crate::support::*;

/// Each side's buffer is a face to send, a face to receive, and a third part that neither uses.
fn faces(ferry: &Ferry, [a, b]: &[AppContext; 2], len: usize) -> (CExchange, [Owned; 2]) {
    let (x, y) = (a.buffer(0, &noise(1, 3 * len)), b.buffer(0, &noise(2, 3 * len)));
    let pieces =
        [Piece(on(a, &x, 0), on(b, &y, len), len), Piece(on(b, &y, 0), on(a, &x, len), len)];
    (CExchange::of(ferry, &pieces), [x, y])
}

fn has_platform(name: &str) -> bool {
    selectors().iter().any(|end| clferry::find(end).unwrap().platform.contains(name))
}

#[test]
fn each_run_sends_what_the_queues_wrote_before_it() {
    for len in [1, 16 * KIB, 3 * MIB + 5] {
        let (ferry, contexts) = (Ferry::new(&[]), app_contexts(0));
        let (exchange, mems) = faces(&ferry, &contexts, len);
        for step in 0..4 {
            (0..2).for_each(|side| {
                drop(contexts[side].fill(&mems[side], len, 10 * step + side as u8, None))
            });
            let codes = if step % 2 == 0 {
                [exchange.run(), 0]
            } else {
                [exchange.start(), exchange.wait()]
            };
            assert_eq!(codes, [0; 2], "{}", last_error());
            for side in 0..2 {
                let [own, other] = [side, 1 - side].map(|side| vec![10 * step + side as u8; len]);
                let untouched = &noise(1 + side as u64, 3 * len)[2 * len..];
                assert_same(
                    &contexts[side].read(&mems[side], 3 * len),
                    &[&own, &other, untouched].concat(),
                );
            }
        }
        let (route, bytes, seconds) = exchange.report().unwrap();
        assert!(route == last_route() && bytes == 2 * len && seconds > 0.0);
    }
}

#[test]
fn start_returns_while_the_queue_waits_for_an_event_that_the_caller_sets_later() {
    let (ferry, contexts, len) = (Ferry::new(&[]), app_contexts(0), 64 * KIB);
    let ((exchange, [x, y]), [a, b]) = (faces(&ferry, &contexts, len), &contexts);
    let gate = a.user_event();
    a.fill(&x, len, 9, Some(&gate));
    assert_eq!(exchange.start(), 0);
    assert_eq!([exchange.start(), exchange.run(), exchange.add(&[])], [CL_INVALID_OPERATION; 3]);
    assert_eq!(exchange.report(), Err(CL_INVALID_OPERATION));
    // A test flushes the queues, and Oclgrind's flush waits for the event.
    assert!(has_platform("Oclgrind") || exchange.test().is_none());
    gate.set(CL_COMPLETE);
    eventually("it ends", || exchange.test().inspect(|&code| assert_eq!(code, 0)).is_some());
    assert_same(&b.read(&y, 2 * len)[len..], &vec![9; len]);
    assert_eq!(exchange.run(), 0);
}

#[test]
fn commands_between_start_and_wait_may_write_the_other_bytes() {
    let (ferry, contexts, len) = (Ferry::new(&[]), app_contexts(0), 2 * MIB);
    let (exchange, mems) = faces(&ferry, &contexts, len);
    for step in 0..5u8 {
        assert_eq!(exchange.start(), 0);
        for (context, mem) in contexts.iter().zip(&mems) {
            let byte = (&raw const step).cast();
            assert_eq!(
                unsafe {
                    clEnqueueFillBuffer(
                        context.queue.0,
                        mem.0,
                        byte,
                        1,
                        2 * len,
                        len,
                        0,
                        null(),
                        null_mut(),
                    )
                },
                0
            );
        }
        assert_eq!(exchange.wait(), 0, "{}", last_error());
        let expected = [&noise(2, len)[..], &noise(1, len), &vec![step; len]].concat();
        assert_same(&contexts[1].read(&mems[1], 3 * len), &expected);
    }
}

#[test]
fn two_buffers_swap_in_place_even_through_a_small_pool() {
    let (ferry, [a, b], len) = (Ferry::new(&[1, 64 << 10]), app_contexts(0), MIB + 3);
    let (x, y) = (a.buffer(0, &noise(1, len)), b.buffer(CL_MEM_HOST_NO_ACCESS, &noise(2, len)));
    let swap = CExchange::of(
        &ferry,
        &[Piece(on(&a, &x, 0), on(&b, &y, 0), len), Piece(on(&b, &y, 0), on(&a, &x, 0), len)],
    );
    for [at_x, at_y] in [[2, 1], [1, 2]] {
        assert_eq!(swap.run(), 0, "{}", last_error());
        assert_same(
            &[a.read(&x, len), b.read(&y, len)].concat(),
            &[noise(at_x, len), noise(at_y, len)].concat(),
        );
        assert_eq!(swap.report().unwrap().1, 2 * len);
    }
}

#[test]
fn ends_may_be_pageable_or_pinned_host_memory() {
    let (ferry, [a, _]) = (Ferry::new(&[]), app_contexts(0));
    let (x, pinned, mut own) =
        (a.buffer(0, &[1, 2, 3, 4, 5, 6]), ferry.alloc_host(&a, 4).cast::<u8>(), [7, 8, 0, 0]);
    let start = own.as_mut_ptr();
    let exchange = CExchange::of(
        &ferry,
        &[Piece(host(start, 0), on(&a, &x, 0), 2), Piece(host(start, 0), host(pinned, 0), 2)],
    );
    let column = |at| Rect(on(&a, &x, 0), [at, 0, 0], 3, 0);
    assert_eq!(exchange.add_rect(&column(0), &Rect(host(start, 2), [0; 3], 0, 0), [1, 2, 1]), 0);
    assert_eq!(exchange.add_rect(&column(2), &Rect(host(pinned, 2), [0; 3], 0, 0), [1, 2, 1]), 0);
    // The exchange keeps what it needs of the engine.
    drop(ferry);
    assert_eq!([exchange.start(), exchange.wait()], [0; 2], "{}", last_error());
    assert_eq!((a.read(&x, 6), own), (vec![7, 8, 3, 4, 5, 6], [7, 8, 1, 4]));
    assert_eq!(unsafe { std::slice::from_raw_parts(pinned, 4) }, [7, 8, 3, 6]);
}

#[test]
fn destinations_are_compared_exactly_and_a_refusal_writes_nothing() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y) = (a.buffer(0, &[1, 2, 3]), b.buffer(0, &[0; 9]));
    let exchange = CExchange::of(&ferry, &[]);
    let add_column = |at, rows| {
        exchange.add_rect(
            &Rect(on(&a, &x, 0), [0; 3], 0, 0),
            &Rect(on(&b, &y, 0), [at, 0, 0], 3, 0),
            [1, rows, 1],
        )
    };
    assert_eq!([add_column(0, 3), add_column(2, 3), add_column(1, 4)], [0, 0, CL_INVALID_VALUE]);
    // The first piece of a call that fails is not added either.
    assert_eq!(
        exchange
            .add(&[Piece(on(&a, &x, 0), on(&b, &y, 1), 1), Piece(on(&a, &x, 0), on(&b, &y, 9), 1)]),
        CL_INVALID_VALUE
    );
    assert_eq!([exchange.add(&[Piece(on(&a, &x, 2), on(&b, &y, 4), 1)]), exchange.run()], [0; 2]);
    assert_eq!(b.read(&y, 9), [1, 0, 1, 2, 3, 2, 3, 0, 3]);

    b.fill(&y, 9, 0, None);
    assert_eq!(exchange.add(&[Piece(on(&a, &x, 0), on(&b, &y, 7), 2)]), 0);
    assert_eq!([exchange.start(), exchange.wait(), exchange.run()], [CL_MEM_COPY_OVERLAP; 3]);
    assert!(
        last_error().contains("the destination of piece 3 and the destination of piece 1"),
        "{}",
        last_error()
    );
    assert_eq!(b.read(&y, 9), [0; 9]);
}

#[test]
fn a_cancel_before_the_moves_begin_writes_nothing_and_the_exchange_runs_again() {
    let (ferry, contexts) = (Ferry::new(&[]), app_contexts(0));
    let ((exchange, [x, y]), [a, b]) = (faces(&ferry, &contexts, 8), &contexts);
    let gate = a.user_event();
    a.fill(&x, 8, 9, Some(&gate));
    assert_eq!(exchange.start(), 0);
    exchange.cancel();
    assert_eq!(
        (exchange.wait(), exchange.report(), ferry.finish()),
        (CLFERRY_CANCELLED, Err(CLFERRY_CANCELLED), 0)
    );
    gate.set(CL_COMPLETE);
    assert_eq!(b.read(&y, 24), noise(2, 24));
    assert_eq!(exchange.start(), 0);
    drop(exchange);
    assert_eq!(b.read(&y, 16)[8..], [9; 8]);
}

#[test]
fn a_grid_with_its_last_axis_left_out_gets_its_halos() {
    let (ferry, contexts) = (Ferry::new(&[]), app_contexts(0));
    let grid = CGrid {
        size: [3, 1, 0],
        blocks: [2, 0, 0],
        halo: [1, 0, 0],
        periodic: [1, 0, 0],
        corners: 0,
    };
    let (mut origin, mut size) = ([9; 3], [9; 3]);
    assert_eq!(
        [1, 2].map(|block| unsafe { clferry_grid_block(&grid, block, &mut origin, &mut size) }),
        [0, CL_INVALID_VALUE]
    );
    assert_eq!((origin, size), ([2, 0, 0], [1; 3]));
    let mems = [
        contexts[0].buffer(0, &[0, 0, 1, 1, 2, 2, 0, 0]),
        contexts[1].buffer(0, &[0, 0, 3, 3, 0, 0]),
    ];
    let (exchange, places) =
        (CExchange::of(&ferry, &[]), [0, 1].map(|block| on(&contexts[block], &mems[block], 0)));
    let add = |grid: &CGrid, cell| unsafe {
        clferry_exchange_add_halos(exchange.0, grid, cell, places.as_ptr())
    };
    assert_eq!(
        [
            add(&CGrid { halo: [2, 0, 0], ..grid }, 1),
            add(&CGrid::default(), 1),
            add(&grid, 0),
            add(&grid, 3)
        ],
        [CL_INVALID_VALUE; 4]
    );
    assert!(last_error().starts_with("block 0: range 0..12"), "{}", last_error());
    assert_eq!([add(&grid, 2), exchange.run()], [0; 2]);
    assert_eq!(
        [contexts[0].read(&mems[0], 8), contexts[1].read(&mems[1], 6)].concat(),
        [3, 3, 1, 1, 2, 2, 3, 3, 2, 2, 3, 3, 1, 1]
    );
}

#[test]
fn null_arguments_are_refused_and_an_empty_exchange_succeeds() {
    let (ferry, none) = (Ferry::new(&[]), null_mut());
    let empty = CExchange::of(&ferry, &[]);
    assert_eq!([empty.wait(), empty.run(), empty.start(), empty.wait()], [0; 4]);
    let codes = unsafe {
        clferry_exchange_destroy(none);
        assert_eq!(clferry_exchange_report(empty.0, null_mut(), null_mut(), null_mut()), 0);
        [
            clferry_exchange_create(none, &mut null_mut()),
            clferry_exchange_create(ferry.0, null_mut()),
            clferry_exchange_add(none, null(), 0),
            clferry_exchange_add(empty.0, null(), 1),
            clferry_exchange_add_rect(empty.0, null(), null(), &[1; 3]),
            clferry_exchange_add_halos(empty.0, null(), 1, null()),
            clferry_exchange_test(empty.0, null_mut()),
            clferry_exchange_start(none),
            clferry_exchange_wait(none),
            clferry_exchange_run(none),
            clferry_exchange_cancel(none),
        ]
    };
    assert_eq!(codes, [CL_INVALID_VALUE; 11]);
}

#[test]
fn a_cancel_leaves_host_memory_readable_once_the_work_that_followed_it_has_ended() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y, mut bytes) = (a.buffer(0, &[1; 100]), b.buffer(0, &[2; 100]), [0u8; 100]);
    let (gate, start) = (a.user_event(), bytes.as_mut_ptr());
    a.fill(&x, 1, 1, Some(&gate));
    let whole = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), host(start, 0), 100)]);
    let middle = CExchange::of(&ferry, &[Piece(on(&b, &y, 0), host(start, 40), 20)]);
    assert_eq!([whole.start(), middle.start()], [0; 2]);
    whole.cancel();
    gate.set(CL_COMPLETE);
    assert_eq!([whole.wait(), middle.wait()], [CLFERRY_CANCELLED, 0]);
    assert_eq!(
        unsafe { clferry_write(ferry.0, start, b.queue.0, y.0, 0, 100) },
        0,
        "{}",
        last_error()
    );
    assert_eq!(b.read(&y, 60)[40..], [2; 20]);
}
