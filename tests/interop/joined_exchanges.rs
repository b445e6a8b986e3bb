//! Exchanges that end in the app's queues.

use std::ptr::null_mut;

use cl_sys::*;

use crate::support::app::*;
use crate::support::places::*;
use crate::support::time_loop::*;
use crate::support::*;

fn has_slow_driver() -> bool {
    selectors().iter().any(|end| clferry::find(end).unwrap().is_single_threaded())
}

#[test]
fn a_time_loop_of_any_moves_equals_its_model() {
    for seed in 0..if has_slow_driver() { 2 } else { 12 } {
        check_time_loop(&STAGED[..seed as usize % 2 * 2], 0, 2 * KIB, seed);
    }
}

#[test]
fn a_time_loop_of_long_moves_equals_its_model() {
    for seed in 0..if has_slow_driver() { 0 } else { 2 } {
        check_time_loop(&STAGED[..seed as usize * 2], 0, MIB, seed);
    }
}

#[test]
fn a_forced_route_holds_within_one_context() {
    let [a, b] = app_contexts(0);
    let (sibling, x, z) = (a.sibling(raw_devices()[0]), a.buffer(0, &[1, 2]), b.buffer(0, &[0]));
    for (options, route) in [(&STAGED[..], "staged"), (&[3, 2], "local"), (&[], "local")] {
        let (ferry, y) = (Ferry::new(options), a.buffer(0, &[0, 0]));
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&a, &y, 0), 2)]);
        assert_eq!([exchange.start(), exchange.join()], [0; 2], "{}", last_error());
        assert_eq!((a.read(&y, 2), exchange.report().unwrap().0), (vec![1, 2], route.into()));
    }
    for (route, dst) in [(2, on(&b, &z, 0)), (4, on(&sibling, &x, 1))] {
        let exchange = CExchange::of(&Ferry::new(&[3, route]), &[Piece(on(&a, &x, 0), dst, 1)]);
        assert_ne!(exchange.run(), 0);
        assert!(last_error().contains("one context"), "{}", last_error());
    }
}

#[test]
fn host_ends_are_the_apps_again_after_a_join() {
    let (ferry, [a, b], len) = (Ferry::new(&[]), app_contexts(0), 300 * KIB);
    let (x, y, mut bytes) =
        (a.buffer(0, &vec![0; len]), b.buffer(0, &vec![0; len]), vec![0u8; 2 * len]);
    let start = bytes.as_mut_ptr();
    let pieces =
        [Piece(host(start, 0), on(&b, &y, 0), len), Piece(on(&a, &x, 0), host(start, len), len)];
    let exchange = CExchange::of(&ferry, &pieces);
    for step in 1..5 {
        unsafe { start.write_bytes(step, len) };
        a.fill(&x, len, 10 * step, None);
        assert_eq!([exchange.start(), exchange.join()], [0; 2], "{}", last_error());
        unsafe { start.write_bytes(0, len) };
        assert_same(
            unsafe { std::slice::from_raw_parts(start.add(len), len) },
            &vec![10 * step; len],
        );
        assert_same(&b.read(&y, len), &vec![step; len]);
    }
}

#[test]
fn a_join_needs_no_start_and_moves_can_be_added_after_it() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y) = (a.buffer(0, &[1, 2]), b.buffer(0, &[0, 0]));
    let [first, second] = [0, 1].map(|at| [Piece(on(&a, &x, at), on(&b, &y, at), 1)]);
    let exchange = CExchange::of(&ferry, &first);
    let codes = [exchange.join(), exchange.start(), exchange.join(), exchange.join()];
    assert_eq!((codes, exchange.add(&second)), ([0; 4], 0));
    assert_eq!([exchange.start(), exchange.join()], [0; 2]);
    assert_eq!((b.read(&y, 2), exchange.report().unwrap().1), (vec![1, 2], 2));
    assert_eq!(unsafe { clferry_exchange_join(null_mut()) }, CL_INVALID_VALUE);
}

#[test]
fn calls_in_other_queues_follow_the_writes_that_a_join_has_left_queued() {
    if has_slow_driver() {
        return;
    }
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y, gate) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]), b.user_event());
    let (other, mut found) = (b.sibling(raw_devices()[1]), [0; 8]);
    let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 0), 8)]);
    b.fill(&y, 8, 9, Some(&gate));
    assert_eq!([exchange.start(), exchange.join()], [0; 2]);
    assert_eq!(exchange.test(), None);
    a.fill(&x, 8, 2, None);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(std::time::Duration::from_millis(20));
            gate.set(CL_COMPLETE);
        });
        assert_eq!(
            unsafe { clferry_read(ferry.0, other.queue.0, y.0, 0, found.as_mut_ptr(), 8) },
            0
        );
    });
    assert_eq!((found, exchange.wait()), ([1; 8], 0));
}

#[test]
fn an_enqueued_copy_may_follow_a_run_that_is_yet_to_be_joined() {
    let devices = raw_devices();
    let platforms = selectors().map(|end| &clferry::find(&end).unwrap().platform);
    let mut pairs = vec![app_contexts(0)];
    if devices[0] != devices[1] && platforms[0] == platforms[1] {
        let shared = AppContext::new(&devices, 0);
        pairs.push([shared.sibling(devices[1]), shared]);
    }
    for ([a, b], len) in itertools::iproduct!(&pairs, [8, 3 * MIB]) {
        let (ferry, data) = (Ferry::new(&STAGED), noise(1, len));
        let (x, y, z) =
            (a.buffer(0, &data), b.buffer(0, &vec![0; len]), a.buffer(0, &vec![0; len]));
        let exchange = CExchange::of(&ferry, &[Piece(on(a, &x, 0), on(b, &y, 0), len)]);
        assert_eq!(exchange.start(), 0);
        ferry.enqueue((b, &y, 0), (a, &z, 0), len, &[]).unwrap();
        assert_eq!(exchange.join(), 0);
        assert_same(&a.read(&z, len), &data);
    }
}
