//! Slow devices, and devices that never answer.

use std::time::Duration;

use clferry::{Engine, Error, Route};

use crate::layered_test;
use crate::support::layer::{count, tell};
use crate::support::*;

const GPUS: &str = "set gpus 2; set platform NVIDIA CUDA";

layered_test!(
    GPUS,
    fn a_short_copy_and_the_other_direction_pass_a_long_copy_that_is_stuck() {
        let (engine, a, b) = setup();
        let data = noise(1, 40 * MIB);
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        let (p, q) = (b.upload(&data).unwrap(), a.alloc(data.len()).unwrap());
        let (small, target) = (a.upload(&[7u8; 64]).unwrap(), b.alloc(64).unwrap());
        tell("hold clEnqueueWriteBuffer device=1 min=1000");
        let long = engine.copy(&x, &y).unwrap();
        eventually("the long copy is stuck", || count("fired") > 0);
        engine.copy(&small, &target).unwrap().wait_timeout(DEADLINE).unwrap().unwrap();
        engine.copy(&p, &q).unwrap().wait_timeout(DEADLINE).unwrap().unwrap();
        assert!(long.try_wait().is_none());
        tell("clear; release");
        [&y, &q].into_iter().for_each(|buffer| assert_holds(buffer, &data));
        assert_holds(&target, &[7; 64]);
    }
);

layered_test!(
    GPUS,
    fn two_reads_are_enqueued_ahead_of_the_first_write() {
        let ((engine, a, b), data) = (setup(), noise(1, 4 * MIB));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        let before = count("clEnqueueReadBuffer");
        tell("hold clEnqueueReadBuffer");
        let copy = engine.copy(&x, &y).unwrap();
        assert!(copy.try_wait().is_none() && count("fired") > 0);
        assert_eq!(count("clEnqueueReadBuffer") - before, 2);
        tell("clear; release");
        assert_holds(&y, &data);
        assert_eq!(copy.wait().unwrap().route, Route::Staged);
    }
);

layered_test!(
    GPUS,
    fn a_silent_device_times_out_and_its_memory_is_not_reused() {
        let timeout = Some(Duration::from_millis(500));
        let (engine, a, b) =
            setup_with(Engine::builder().timeout(timeout).pinned_budget(MIB).route(Route::Staged));
        let (data, other) = (noise(2, 2 * MIB), noise(3, 2 * MIB));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        let (p, q) = (b.upload(&other).unwrap(), b.alloc(other.len()).unwrap());

        tell("hold clEnqueueReadBuffer device=0");
        let (stuck, behind) = (engine.copy(&x, &y).unwrap(), engine.copy(&p, &q).unwrap());
        assert!(
            matches!(stuck.wait(), Err(Error::TimedOut { device, .. }) if device.contains("device 0"))
        );
        assert_eq!(count("fired"), 2, "both slots are with the silent device");
        behind.wait().unwrap();
        assert_holds(&q, &other);
        assert_eq!(
            (engine.counters().pool_bytes, engine.counters().pool_bytes_in_use),
            (2 * MIB, MIB)
        );
        assert!(matches!(y.to_vec(), Err(Error::Damaged { .. })));

        // When the device answers after all, its late chunks must not land on newer data.
        y.write(&other).unwrap();
        tell("clear; release");
        eventually("the slots come back", || engine.counters().pool_bytes_in_use == 0);
        assert_eq!(engine.counters().pool_bytes, MIB);
        assert_holds(&y, &other);
        assert_holds(&x, &data);
    }
);

layered_test!(
    GPUS,
    fn a_buffer_that_a_silent_device_may_still_write_is_refused_until_it_answers() {
        let (_engine, a, _) =
            setup_with(Engine::builder().timeout(Some(Duration::from_millis(300))));
        let x = a.alloc::<u8>(MIB).unwrap();
        tell("hold clEnqueueWriteBuffer nth=1");
        assert!(matches!(x.write(&[1; MIB]), Err(Error::TimedOut { operation: "upload", .. })));
        assert!(matches!(x.write(&[2; MIB]), Err(Error::Stalled { .. })));
        tell("release");
        eventually("the buffer is usable", || x.write(&[3; MIB]).is_ok());
        assert_holds(&x, &[3; MIB]);
    }
);

layered_test!(
    "",
    fn a_call_that_lent_a_driver_its_slice_outwaits_the_timeout() {
        let (_engine, a, _) =
            setup_with(Engine::builder().timeout(Some(Duration::from_millis(200))));
        let x = a.upload(&[5u8; 4]).unwrap();
        tell("hold clEnqueueReadBuffer");
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| x.to_vec());
            eventually("the read is stuck", || count("fired") > 0);
            std::thread::sleep(Duration::from_millis(600));
            assert!(!reader.is_finished());
            tell("release");
            assert_eq!(reader.join().unwrap().unwrap(), [5; 4]);
        });
    }
);

layered_test!(
    GPUS,
    fn a_device_that_is_silent_while_a_slab_is_pinned_times_out_too() {
        let timeout = Some(Duration::from_millis(500));
        let (engine, a, b) =
            setup_with(Engine::builder().timeout(timeout).pinned_budget(MIB).route(Route::Staged));
        let data = noise(2, 64 * KIB);
        let [x, y, z] = [&a, &b, &b].map(|gpu| gpu.alloc(data.len()).unwrap());
        x.write(&data).unwrap();
        tell("hold clEnqueueMapBuffer device=0");
        let outcome = engine.copy(&x, &y).unwrap().wait();
        assert!(
            matches!(outcome, Err(Error::TimedOut { device, .. }) if device.contains("device 0"))
        );
        y.write(&data).unwrap();
        engine.copy(&y, &z).unwrap();
        assert_holds(&z, &data);
        let usage = || (engine.counters().pool_bytes, engine.counters().pool_bytes_in_use);
        assert_eq!((usage(), count("fired")), ((2 * MIB, MIB), 1));
        tell("clear; release");
        eventually("the slab is given back", || usage() == (MIB, 0));
        engine.copy(&x, &y).unwrap();
        assert_holds(&y, &data);
    }
);

layered_test!(
    GPUS,
    fn thousands_of_copies_both_ways_through_two_slots_to_a_slow_device_stay_right() {
        const COPIES: usize = 2000;
        const LEN: usize = 5000;
        let (engine, a, b) =
            setup_with(Engine::builder().pinned_budget(8 * KIB).route(Route::Staged));
        let data = [6, 7].map(|seed| noise(seed, COPIES * LEN));
        let sources = [a.upload(&data[0]).unwrap(), b.upload(&data[1]).unwrap()];
        let targets = [&b, &a].map(|device| device.alloc::<u8>(COPIES * LEN).unwrap());
        tell("delay clEnqueueWriteBuffer device=1 us=100");
        for tag in (0..COPIES).map(|i| i * LEN..(i + 1) * LEN) {
            for (x, y) in sources.iter().zip(&targets) {
                engine
                    .copy(&x.slice(tag.clone()).unwrap(), &y.slice(tag.clone()).unwrap())
                    .unwrap();
            }
        }
        targets.iter().zip(&data).for_each(|(y, data)| assert_holds(y, data));
        assert!(count("fired") >= 2 * COPIES as i64);
    }
);

layered_test!(
    "",
    fn host_memory_that_a_timed_out_copy_may_still_read_is_not_lent_for_writing() {
        let (engine, a, _) =
            setup_with(Engine::builder().timeout(Some(Duration::from_millis(300))));
        let (host, x) = (a.alloc_host::<u8>(4 * MIB).unwrap(), a.alloc::<u8>(4 * MIB).unwrap());
        tell("hold clEnqueueMapBuffer nth=1");
        assert!(matches!(engine.copy(&host, &x).unwrap().wait(), Err(Error::TimedOut { .. })));
        assert!(matches!(host.write_with(|_| ()), Err(Error::Stalled { .. })));
        assert_eq!(host.read_with(|bytes| bytes[0]).unwrap(), 0);
        tell("release");
        eventually("it can be written", || host.write_with(|_| ()).is_ok());
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn copies_behind_a_long_kernel_hold_up_no_others() {
        let (engine, a, b) = setup_with(Engine::builder().pinned_budget(8 * KIB));
        let (x, y, z) =
            (a.upload(&[1u8; 64]).unwrap(), b.alloc::<u8>(MIB).unwrap(), b.alloc(64).unwrap());
        tell("hold clEnqueueMarker nth=1");
        // SAFETY: the closure enqueues nothing.
        unsafe { b.enqueue(&[], &[&y.slice(KIB * 64..).unwrap()], |_| Ok(())) }.unwrap();
        for at in (0..20).map(|i| i * 64) {
            engine.copy(&x, &y.slice(at..at + 64).unwrap()).unwrap();
        }
        engine.copy(&x, &z).unwrap().wait_timeout(DEADLINE).unwrap().unwrap();
        assert_eq!(count("fired"), 1);
        tell("release");
        assert_holds(&y.slice(..1280).unwrap(), &[1; 1280]);
    }
);
