//! The commands of a step in the app's queues, and what a join makes of their failure.

use cl_sys::{CL_COMPLETE, CL_OUT_OF_RESOURCES, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE};

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{count, tell};
use crate::support::places::*;
use crate::support::time_loop::*;
use crate::support::*;

const GPUS: &str = "set gpus 2; set platform NVIDIA CUDA";

/// Faces that are unevenly spaced, and lie alike from the offsets of both ends on.
fn faces(from: End<'_>, to: End<'_>, count: usize, len: usize) -> Vec<Piece> {
    let at = |face: usize| face * (len + KIB) + face * face % 7 * 64;
    let face =
        |face| Piece(on(from.0, from.1, from.2 + at(face)), on(to.0, to.1, to.2 + at(face)), len);
    (0..count).map(face).collect()
}

/// The reads, writes, copies, kernels, and markers, barriers and waits for a queue, that `work` makes.
fn commands(work: impl FnOnce()) -> [i64; 5] {
    let kinds: [&[&str]; 5] = [
        &["clEnqueueReadBuffer", "clEnqueueReadBufferRect"],
        &["clEnqueueWriteBuffer", "clEnqueueWriteBufferRect"],
        &["clEnqueueCopyBuffer", "clEnqueueCopyBufferRect"],
        &["clEnqueueNDRangeKernel"],
        &[
            "clEnqueueMarkerWithWaitList",
            "clEnqueueBarrierWithWaitList",
            "clFinish",
            "clCreateUserEvent",
        ],
    ];
    let counts = || kinds.map(|calls| calls.iter().map(|call| count(call)).sum::<i64>());
    let before = counts();
    work();
    let after = counts();
    std::array::from_fn(|kind| after[kind] - before[kind])
}

fn random_loops(properties: u64) {
    faults::all_is_released(|| {
        for seed in 0..8 {
            let cell = if seed < 6 { 2 * KIB } else { MIB };
            check_time_loop(&STAGED[..seed as usize % 2 * 2], properties, cell, seed);
        }
    });
}

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA; set lazy",
    fn time_loops_are_right_where_nothing_runs_before_a_flush() {
        random_loops(0);
    }
);

layered_test!(
    GPUS,
    fn time_loops_are_right_in_queues_that_are_out_of_order() {
        faults::all_is_released(|| {
            (0..6).for_each(|seed| {
                check_time_loop(&[], CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, 2 * KIB, seed)
            });
        });
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated; set watch",
    fn time_loops_never_have_two_queues_on_a_buffer_where_that_is_forbidden() {
        random_loops(0);
        assert_eq!(count("violations"), 0);
    }
);

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA; set fussy; set no-compiler",
    fn time_loops_are_right_with_no_rectangles_and_no_kernels() {
        random_loops(0);
        assert!(count("fired") > 0);
    }
);

layered_test!(
    GPUS,
    fn a_short_step_is_an_experts_commands_and_nothing_else() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let [x, w, y] = [&a, &a, &b].map(|side| side.buffer(0, &noise(1, 4 * MIB)));
        let both_ways = |count, distance| {
            let there = faces((&a, &x, 0), (&b, &y, distance), count, 4 * KIB);
            there
                .into_iter()
                .chain(faces((&b, &y, 0), (&a, &x, distance), count, 4 * KIB))
                .collect()
        };
        let table: [(Vec<_>, _); 5] = [
            (faces((&a, &x, 0), (&b, &y, 0), 1, 64 * KIB), [1, 1, 0, 0, 0]),
            (both_ways(1, MIB), [2, 2, 0, 0, 0]),
            (both_ways(26, MIB), [2, 2, 0, 4, 0]),
            (both_ways(26, 0), [2, 2, 0, 4, 0]),
            (faces((&a, &x, 0), (&a, &w, 0), 52, 64 * KIB), [0, 0, 0, 1, 0]),
        ];
        for (pieces, expected) in table {
            let exchange = CExchange::of(&ferry, &pieces);
            assert_eq!(exchange.run(), 0);
            // The engine's thread marks the queues if it comes between a start and its join.
            eventually("a step has just those commands", || {
                commands(|| assert_eq!([exchange.start(), exchange.join()], [0; 2])) == expected
            });
        }
    }
);

layered_test!(
    GPUS,
    fn a_join_leaves_its_writes_queued_and_the_wait_and_the_destroy_do_not() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        for len in [8, 5 * MIB] {
            let (x, y) = (a.buffer(0, &vec![1; len]), b.buffer(0, &vec![0; len]));
            let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 0), len)]);
            tell("hold clEnqueueWriteBuffer");
            assert_eq!([exchange.start(), exchange.join()], [0; 2]);
            a.fill(&x, len, 2, None);
            let later = b.fill(&y, 4, 3, None);
            assert!(exchange.test().is_none() && !later.is_complete());
            assert_eq!(exchange.start(), 0);
            let is_released = std::sync::atomic::AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(std::time::Duration::from_millis(30));
                    tell("clear");
                    is_released.store(true, std::sync::atomic::Ordering::SeqCst);
                    tell("release");
                });
                drop(exchange);
                assert!(is_released.load(std::sync::atomic::Ordering::SeqCst));
            });
            assert_same(&b.read(&y, len), &vec![2; len]);
        }
    }
);

layered_test!(
    GPUS,
    fn long_moves_end_while_the_apps_next_command_still_waits() {
        let (ferry, [a, b], len) = (Ferry::new(&[]), app_contexts(0), 40 * MIB);
        let [x, w, y] = [&a, &a, &b].map(|side| side.buffer(0, &vec![0; len]));
        for (to, dst, len) in [(&b, &y, 3 * MIB), (&b, &y, len), (&a, &w, len)] {
            let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 1), on(to, dst, 1), len - 1)]);
            let gates = [a.user_event(), to.user_event()];
            a.fill(&x, len, 7, None);
            assert_eq!(exchange.start(), 0);
            a.fill(&x, 1, 1, Some(&gates[0]));
            to.fill(dst, 1, 1, Some(&gates[1]));
            eventually("the moves end", || exchange.test() == Some(0));
            gates.iter().for_each(|gate| gate.set(CL_COMPLETE));
            assert_same(&to.read(dst, len)[1..], &vec![7; len - 1]);
        }
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn a_failure_of_queued_writes_comes_once_from_the_next_start_join_or_wait() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]));
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 0), 8)]);
        let calls = [CExchange::start, CExchange::join, CExchange::wait, CExchange::run];
        for (index, next) in calls.into_iter().enumerate() {
            for restarts in [false, true] {
                eventually("the next call reports the failure", || {
                    let gate = b.user_event();
                    b.fill(&y, 8, 0, Some(&gate));
                    tell("clear; late clEnqueueWriteBuffer nth=1");
                    assert_eq!([exchange.start(), exchange.join()], [0; 2]);
                    // A run that follows before the failure is known hands it on to its own end.
                    let has_restarted = restarts && exchange.start() == 0;
                    gate.set(CL_COMPLETE);
                    b.read(&y, 8);
                    assert_eq!(ferry.finish(), 0);
                    let code = if has_restarted { exchange.join() } else { next(&exchange) };
                    // A start or a second join does not wait while the engine's thread asks the driver.
                    let is_handed_on = code == 0 && index < 2 && !has_restarted;
                    let code = if is_handed_on { exchange.wait() } else { code };
                    assert_eq!(code, CL_OUT_OF_RESOURCES);
                    assert_eq!([exchange.start(), exchange.join(), exchange.wait()], [0; 3]);
                    assert_eq!(b.read(&y, 8), [1; 8]);
                    !is_handed_on
                });
            }
        }
    }
);

/// Fails each call of two joined steps in turn. `faults` are the layer's orders, and each shape is a
/// number of faces and their length.
fn fail_each_call_of_a_loop(faults: &[&str], shapes: &[(usize, usize)]) {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (data, sibling) = (noise(1, 4 * MIB), a.sibling(raw_devices()[0]));
    let [x, w, y] = [&a, &a, &b].map(|side| side.buffer(0, &data));
    for &(count_of_faces, len) in shapes {
        let mut pieces = faces((&a, &x, 0), (&b, &y, 0), count_of_faces, len);
        pieces.extend(faces((&a, &x, 0), (&sibling, &w, 0), 3, KIB));
        let exchange = CExchange::of(&ferry, &pieces);
        let steps = || {
            let calls = [CExchange::start, CExchange::join]
                .repeat(2)
                .into_iter()
                .chain([CExchange::wait as _]);
            calls.map(|call: fn(&CExchange) -> i32| call(&exchange)).find(|&code| code != 0)
        };
        assert_eq!(steps(), None);
        for fault in faults {
            for nth in 1.. {
                let fired = count("fired");
                tell(&format!("{fault} nth={nth}"));
                let code = steps();
                tell("clear");
                if count("fired") == fired {
                    assert!(code.is_none() && nth > 1, "{fault} never fired");
                    break;
                }
                assert!(code.is_some(), "{fault} nth={nth} went unnoticed");
                b.fill(&y, len, 0, None);
                assert_eq!(steps(), None, "{fault} nth={nth}: {}", last_error());
                assert_same(&b.read(&y, len), &data[..len]);
            }
        }
    }
    assert_same(&a.read(&x, 4 * MIB), &data);
}

layered_test!(
    GPUS,
    fn each_call_of_a_joined_step_can_fail_and_the_loop_goes_on() {
        let faults = ["fail *", "late clEnqueueReadBuffer", "late clEnqueueWriteBuffer"];
        faults::all_is_released(|| fail_each_call_of_a_loop(&faults, &[(9, KIB), (1, 3 * MIB)]));
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn a_failed_kernel_is_noticed_where_later_commands_would_not_show_it() {
        faults::all_is_released(|| {
            fail_each_call_of_a_loop(&["late clEnqueueNDRangeKernel"], &[(9, KIB)])
        });
    }
);

layered_test!(
    GPUS,
    fn a_cancel_behind_a_busy_queue_returns_at_once_and_nothing_lands_later() {
        faults::all_is_released(|| {
            let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
            for (to, count, len) in [(&b, 1, 8), (&b, 9, 8), (&a, 9, 8), (&b, 1, 3 * MIB)] {
                let (x, y) = (a.buffer(0, &vec![1; 4 * MIB]), to.buffer(0, &vec![0; 4 * MIB]));
                let (exchange, gate) = (
                    CExchange::of(&ferry, &faces((&a, &x, 0), (to, &y, 0), count, len)),
                    to.user_event(),
                );
                to.fill(&y, 1, 0, Some(&gate));
                assert_eq!(exchange.start(), 0);
                std::thread::sleep(std::time::Duration::from_millis(10));
                exchange.cancel();
                assert_eq!(exchange.join(), CLFERRY_CANCELLED);
                gate.set(CL_COMPLETE);
                assert_same(&to.read(&y, len), &vec![0; len]);
                assert_eq!([exchange.start(), exchange.join()], [0; 2]);
                assert_same(&to.read(&y, len), &vec![1; len]);
            }
        });
    }
);

layered_test!(
    GPUS,
    fn steps_behind_a_busy_queue_hold_up_no_other_work() {
        let (ferry, [a, b], [c, d]) = (Ferry::new(&[1, 1 << 20]), app_contexts(0), app_contexts(0));
        let [x, y, z, w] = [&a, &b, &c, &d].map(|side| side.buffer(0, &noise(1, 4 * MIB)));
        let gate = a.user_event();
        a.fill(&x, 4 * MIB, 5, Some(&gate));
        let face = |number: usize| [Piece(on(&a, &x, 0), on(&b, &y, number * 32 * KIB), 32 * KIB)];
        let exchanges: Vec<_> =
            (0..40).map(|number| CExchange::of(&ferry, &face(number))).collect();
        assert!(exchanges.iter().all(|exchange| exchange.start() == 0));
        assert_eq!(ferry.copy((&c, &z, 0), (&d, &w, 0), 4 * MIB), 0);
        gate.set(CL_COMPLETE);
        assert!(exchanges.iter().all(|exchange| exchange.join() == 0));
        assert_same(&b.read(&y, 40 * 32 * KIB), &vec![5; 40 * 32 * KIB]);
    }
);

layered_test!(
    GPUS,
    fn an_exchange_that_started_behind_another_follows_its_queued_writes() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y, z) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]), a.buffer(0, &[0; 8]));
        let [first, second] = [[(&a, &x), (&b, &y)], [(&b, &y), (&a, &z)]].map(|[src, dst]| {
            CExchange::of(&ferry, &[Piece(on(src.0, src.1, 0), on(dst.0, dst.1, 0), 8)])
        });
        tell("hold clEnqueueWriteBuffer nth=1");
        assert_eq!([first.start(), second.start(), first.join()], [0; 3]);
        std::thread::sleep(std::time::Duration::from_millis(30));
        assert_eq!(second.test(), None);
        tell("release");
        assert_eq!((second.join(), a.read(&z, 8)), (0, vec![1; 8]));
    }
);

layered_test!(
    GPUS,
    fn two_queues_that_are_out_of_order_each_follow_their_own_writes_and_the_others() {
        let (ferry, order) = (Ferry::new(&[]), CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
        let [a, b] = app_contexts(order);
        let c = b.sibling_with(raw_devices()[1], order);
        let (x, y, z) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]), c.buffer(0, &[0; 8]));
        let exchange = CExchange::of(
            &ferry,
            &[(&b, &y), (&c, &z)].map(|to| Piece(on(&a, &x, 0), on(to.0, to.1, 0), 8)),
        );
        for nth in [1, 2] {
            tell(&format!("clear; hold clEnqueueWriteBuffer nth={nth}"));
            assert_eq!([exchange.start(), exchange.join()], [0; 2]);
            let later = [b.fill(&y, 8, 2, None), c.fill(&z, 8, 2, None)];
            std::thread::sleep(std::time::Duration::from_millis(30));
            assert!(!later.iter().any(Owned::is_complete));
            tell("release");
            assert_eq!(exchange.wait(), 0);
            eventually("the fills end", || later.iter().all(Owned::is_complete));
        }
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn a_step_behind_a_busy_queue_lets_its_source_be_read_and_can_be_cancelled() {
        let (ferry, [a, b], mut found) = (Ferry::new(&[]), app_contexts(0), [0; 8]);
        let (x, y, other) =
            (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]), a.sibling(raw_devices()[0]));
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 0), 8)]);
        for busy in [&a, &b] {
            let (gate, spare) = (busy.user_event(), busy.buffer(0, &[0]));
            busy.fill(&spare, 1, 0, Some(&gate));
            assert_eq!(exchange.start(), 0);
            std::thread::sleep(std::time::Duration::from_millis(10));
            // SAFETY: the handles are live, and there is room for the bytes.
            let read =
                unsafe { clferry_read(ferry.0, other.queue.0, x.0, 0, found.as_mut_ptr(), 8) };
            exchange.cancel();
            assert_eq!((read, found, exchange.wait()), (0, [1; 8], CLFERRY_CANCELLED));
            gate.set(CL_COMPLETE);
            assert_eq!(b.read(&y, 8), [0; 8]);
        }
    }
);

layered_test!(
    GPUS,
    fn a_destroy_waits_for_the_cancelled_reads_of_memory_that_the_app_will_free() {
        let (ferry, [a, b], mut bytes) = (Ferry::new(&[]), app_contexts(0), [1u8; 64]);
        // SAFETY: the bytes outlive the buffer.
        let x = Owned::mem(|code| unsafe {
            cl_sys::clCreateBuffer(
                a.context.0,
                cl_sys::CL_MEM_USE_HOST_PTR,
                64,
                bytes.as_mut_ptr().cast(),
                code,
            )
        });
        let (y, gate) = (b.buffer(0, &[0; 64]), a.user_event());
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 0), 64)]);
        let earlier = a.fill(&x, 1, 1, Some(&gate));
        assert_eq!(exchange.start(), 0);
        exchange.cancel();
        assert_eq!(exchange.wait(), CLFERRY_CANCELLED);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(30));
                gate.set(CL_COMPLETE);
            });
            drop(exchange);
            assert!(earlier.is_complete());
        });
    }
);

layered_test!(
    GPUS,
    fn a_short_timeout_holds_for_a_short_copy_and_for_the_writes_of_a_run() {
        let (ferry, [a, b]) = (Ferry::new(&[2, 200]), app_contexts(0));
        let (x, [y, z]) = (a.buffer(0, &[1; 8]), [0, 1].map(|_| b.buffer(0, &[0; 8])));
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &z, 0), 8)]);
        let both = || [ferry.copy((&a, &x, 0), (&b, &y, 0), 8), exchange.run()];
        assert_eq!(both(), [0; 2]);
        tell("hold clEnqueueWriteBuffer");
        assert_eq!(both(), [CL_OUT_OF_RESOURCES; 2]);
        tell("clear; release");
        eventually("both work again", || both() == [0; 2]);
    }
);

layered_test!(
    "",
    fn in_a_context_of_two_devices_an_exchange_may_start_behind_an_enqueued_copy() {
        let (ferry, devices) = (Ferry::new(&[]), raw_devices());
        let (a, [c, d]) = (AppContext::new(&devices, 0), app_contexts(0));
        let (b, gate) = (a.sibling(devices[1]), a.user_event());
        let [x, y, z, w] =
            [(&a, 1), (&b, 0), (&c, 1), (&d, 0)].map(|(side, byte)| side.buffer(0, &[byte; 16]));
        // An exchange in other queues does not make the copy block.
        let (elsewhere, other_gate) =
            (CExchange::of(&ferry, &[Piece(on(&c, &z, 0), on(&d, &w, 0), 8)]), c.user_event());
        c.fill(&z, 1, 1, Some(&other_gate));
        assert_eq!(elsewhere.start(), 0);
        ferry.enqueue((&a, &x, 0), (&b, &y, 0), 8, &[&gate]).unwrap();
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 8), on(&b, &y, 8), 8)]);
        assert_eq!(exchange.start(), 0);
        [gate, other_gate].iter().for_each(|gate| gate.set(CL_COMPLETE));
        assert_eq!((exchange.join(), b.read(&y, 16)), (0, vec![1; 16]));
    }
);
