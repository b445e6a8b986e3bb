//! Plans of several moves: what runs at once, and what happens when a driver fails or is strict.

use std::ptr::{null, null_mut};

use cl_sys::{CL_COMPLETE, CL_OUT_OF_RESOURCES};
use clferry::{Engine, Grid, Route};

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{count, tell};
use crate::support::places::*;
use crate::support::*;

const GPUS: &str = "set gpus 2; set platform NVIDIA CUDA";

layered_test!(
    GPUS,
    fn six_moves_among_four_contexts_issue_all_their_reads_before_the_first_ends() {
        let engine = Engine::builder().route(Route::Staged).build().unwrap();
        let contexts = [0, 1, 0, 1].map(|device| engine.open(&device.to_string()).unwrap());
        let ring = [(0, 1), (1, 2), (2, 3), (3, 0), (1, 0), (2, 1)];
        for (pairs, len) in
            [(ring, 64 * KIB), (ring, 2 * MIB), ([(0, 1); 6], 64 * KIB), ([(0, 1); 6], MIB)]
        {
            let (mut batch, mut dsts) = (engine.batch(), Vec::new());
            for (seed, (from, to)) in (0..).zip(pairs) {
                dsts.push(contexts[to].alloc::<u8>(len).unwrap());
                batch
                    .copy(
                        &contexts[from].upload(&noise(seed, len)).unwrap(),
                        0..len,
                        &dsts[seed as usize],
                        0,
                    )
                    .unwrap();
            }
            let (batch, held) = (batch.prepare().unwrap(), count("fired"));
            tell("hold clEnqueueReadBuffer");
            let transfer = batch.submit().unwrap();
            // A move of 2 MiB is cut in two.
            eventually("all reads are issued", || {
                count("fired") - held == 6 * len.div_ceil(MIB) as i64
            });
            assert_eq!(transfer.bytes_done(), 0);
            tell("clear; release");
            (0..).zip(&dsts).for_each(|(seed, dst)| assert_holds(dst, &noise(seed, len)));
        }
    }
);

layered_test!(
    GPUS,
    fn each_call_of_an_exchange_can_fail_and_it_runs_again() {
        faults::all_is_released(|| {
            let ((engine, a, b), len) = (setup(), 2 * MIB);
            let data = noise(1, len);
            let (x, y, z) =
                (a.upload(&data).unwrap(), b.alloc(len).unwrap(), a.alloc(len).unwrap());
            let mut exchange = engine.exchange();
            exchange.add(&x, &z).unwrap();
            exchange.add(&x.slice(..MIB).unwrap(), &y.slice(..MIB).unwrap()).unwrap();
            for half in [0, 512].map(|x| Grid::rows(KIB).at([x, KIB, 0])) {
                exchange.add_rect(&x, half, &y, half, [512, KIB, 1]).unwrap();
            }
            faults::fail_each_call(
                &engine,
                &[&y, &z],
                &data,
                || assert_holds(&x, &data),
                || exchange.run().map(drop),
            );
        });
    }
);

layered_test!(
    GPUS,
    fn a_failure_comes_from_the_exchanges_own_wait_and_from_nowhere_else() {
        faults::all_is_released(|| {
            let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
            let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]));
            let [failing, other] =
                [0, 4].map(|at| CExchange::of(&ferry, &[Piece(on(&a, &x, at), on(&b, &y, at), 4)]));
            let fired = count("fired");
            tell("late clEnqueueWriteBuffer nth=1");
            assert_eq!(failing.start(), 0);
            eventually("it fails in the background", || count("fired") > fired);
            assert_eq!(
                [other.run(), ferry.copy((&a, &x, 4), (&b, &y, 4), 4), ferry.finish()],
                [0; 3]
            );
            assert_eq!([failing.wait(), failing.run()], [CL_OUT_OF_RESOURCES, 0]);
            assert_eq!(b.read(&y, 8), [1; 8]);
        });
    }
);

layered_test!(
    GPUS,
    fn later_runs_adopt_pin_and_build_nothing_and_use_no_user_event() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y) = (a.buffer(0, &noise(1, MIB)), b.buffer(0, &vec![0; MIB]));
        let exchange = CExchange::of(&ferry, &[Piece(on(&b, &y, 1), on(&a, &x, 1), 8)]);
        let column = |context, mem| Rect(on(context, mem, 0), [0; 3], 16, 0);
        assert_eq!(
            [exchange.add_rect(&column(&a, &x), &column(&b, &y), [1, 64 * KIB, 1]), exchange.run()],
            [0; 2]
        );
        let made = || {
            [
                "clCreateBuffer",
                "clBuildProgram",
                "clEnqueueMapBuffer",
                "clCreateCommandQueue",
                "clCreateContext",
            ]
            .map(count)
        };
        let after_first = made();
        assert!(after_first.iter().all(|&calls| calls > 0), "{after_first:?}");
        assert_eq!([exchange.start(), exchange.wait(), exchange.run()], [0; 3]);
        assert_eq!((made(), count("clCreateUserEvent")), (after_first, 0));
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn on_a_driver_that_needs_a_whole_buffer_for_a_write_the_moves_never_meet_the_apps_commands() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y, gates) =
            (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 16]), [a.user_event(), b.user_event()]);
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 8), 8)]);
        a.fill(&x, 8, 2, Some(&gates[0]));
        assert_eq!(exchange.start(), 0);
        b.fill(&y, 8, 3, Some(&gates[1]));
        let writes = count("clEnqueueWriteBuffer");
        gates[0].set(CL_COMPLETE);
        eventually("the write is enqueued", || count("clEnqueueWriteBuffer") > writes);
        std::thread::sleep(std::time::Duration::from_millis(50));
        assert_eq!(exchange.test(), None);
        gates[1].set(CL_COMPLETE);
        assert_eq!((exchange.wait(), count("violations")), (0, 0));
        assert_eq!(b.read(&y, 16), [[3; 8], [2; 8]].concat());
    }
);

layered_test!(
    GPUS,
    fn another_thread_can_cancel_a_run_that_is_being_waited_for() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]));
        let exchange = CExchange::of(&ferry, &[Piece(on(&a, &x, 0), on(&b, &y, 0), 8)]);
        tell("hold clEnqueueReadBuffer");
        std::thread::scope(|scope| {
            let running = scope.spawn(|| exchange.run());
            eventually("the read is held", || count("fired") == 1);
            exchange.cancel();
            tell("clear; release");
            assert_eq!(running.join().unwrap(), CLFERRY_CANCELLED);
        });
        assert_eq!(b.read(&y, 8), [0; 8]);
    }
);

layered_test!(
    GPUS,
    fn a_short_enqueued_copy_on_idle_queues_needs_barriers_only_if_it_is_slow() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]));
        let enqueue = || {
            let (from, to) = (a.queue.0, b.queue.0);
            assert_eq!(
                // SAFETY: the handles are live.
                unsafe {
                    clferry_enqueue_copy(
                        ferry.0,
                        from,
                        x.0,
                        0,
                        to,
                        y.0,
                        0,
                        8,
                        0,
                        null(),
                        null_mut(),
                    )
                },
                0
            );
        };
        // A busy host can make any one of them slow.
        eventually("one is made at once", || {
            let barriers = count("clCreateUserEvent");
            enqueue();
            assert_eq!((ferry.finish(), b.read(&y, 8)), (0, vec![1; 8]));
            count("clCreateUserEvent") == barriers
        });
        for byte in 2..20 {
            a.fill(&x, 8, byte, None);
            a.read(&x, 8);
            tell("hold clEnqueueWriteBuffer");
            enqueue();
            let later = b.fill(&y, 4, 0, None);
            assert!(!later.is_complete());
            tell("clear; release");
            assert_eq!(b.read(&y, 8), [[0; 4], [byte; 4]].concat());
        }
    }
);
