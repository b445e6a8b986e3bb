//! An app's queues and contexts, when copies fail and when contexts come and go.

use cl_sys::*;

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{child, count, expect_pass, is_child, live, tell};
use crate::support::*;

#[test]
fn a_failed_enqueued_copy_completes_normally_and_is_printed_and_returned_once() {
    if !is_child() {
        for orders in ["", "set platform Unheard Of"] {
            let name =
                "apps::a_failed_enqueued_copy_completes_normally_and_is_printed_and_returned_once";
            assert_eq!(
                expect_pass(&mut child(name, orders)).matches("clferry: copy failed").count(),
                3
            );
        }
        return;
    }
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[2; 8]));
    let (src, dst) = ((&a, &x, 0), (&b, &y, 0));
    let reporters: [&dyn Fn() -> i32; 3] =
        [&|| ferry.finish(), &|| ferry.copy(src, dst, 8), &|| {
            ferry.enqueue(src, dst, 8, &[]).err().unwrap_or(0)
        }];
    for report in reporters {
        tell("clear; late clEnqueueWriteBuffer nth=1");
        let copied = ferry.enqueue(src, dst, 8, &[]).unwrap();
        eventually("the event completes", || copied.is_complete());
        assert_eq!(report(), CL_OUT_OF_RESOURCES);
        assert!(last_error().contains("clEnqueueWriteBuffer"));
        assert_eq!((ferry.finish(), b.read(&y, 8)), (0, vec![2; 8]));
    }
    // The app's own buffer does not stay marked as damaged.
    assert_eq!((count("fired"), ferry.copy(dst, src, 8)), (3, 0));
}

layered_test!(
    "",
    fn a_failed_event_in_the_wait_list_fails_the_copy_and_writes_nothing() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y, gate) = (a.buffer(0, &[1; 8]), b.buffer(0, &[2; 8]), a.user_event());
        let _copied = ferry.enqueue((&a, &x, 0), (&b, &y, 0), 8, &[&gate]).unwrap();
        gate.set(-1);
        assert_eq!(
            (ferry.finish(), b.read(&y, 8)),
            (CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, vec![2; 8])
        );
        assert!(last_error().contains("the app's events"), "the driver is not blamed");
    }
);

layered_test!(
    "",
    fn whichever_call_fails_while_fencing_the_queues_stay_open() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y) = (a.buffer(0, &vec![1; 2 * MIB]), b.buffer(0, &vec![2; 2 * MIB]));
        for len in [2 * MIB, 8] {
            for nth in 1.. {
                let fired = count("fired");
                b.fill(&y, 8, 2, None);
                b.read(&y, 8);
                tell(&format!("fail * nth={nth}"));
                let code = ferry
                    .enqueue((&a, &x, 0), (&b, &y, 0), len, &[])
                    .map_or_else(|code| code, |_| ferry.finish());
                tell("clear");
                let (at_source, arrived) = (a.read(&x, 8), b.read(&y, 8) == [1; 8]);
                assert_eq!(at_source, [1; 8]);
                if count("fired") == fired {
                    assert!(nth > 8 && code == 0 && arrived, "{len} {nth} {code}");
                    break;
                }
                // A short copy that cannot tell whether the queues are idle goes behind barriers.
                assert!(
                    code == CL_OUT_OF_RESOURCES || (len, code, arrived) == (8, 0, true),
                    "{len} {nth}"
                );
            }
        }
    }
);

layered_test!(
    "set platform Unheard Of",
    fn on_an_untested_driver_an_enqueued_copy_blocks_and_uses_no_barrier() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[2; 8]));
        let filled = a.fill(&x, 8, 3, None);
        let _copied = ferry.enqueue((&a, &x, 0), (&b, &y, 0), 8, &[&filled]).unwrap();
        assert_eq!((count("clEnqueueWriteBuffer"), count("clEnqueueBarrierWithWaitList")), (1, 0));
        assert_eq!(b.read(&y, 8), [3; 8]);
    }
);

layered_test!(
    "set gpus 2; set platform Unheard Of",
    fn contexts_made_in_a_loop_do_not_pile_up_and_forgetting_frees_one() {
        let (ferry, devices) = (Ferry::new(&[1, 65536]), raw_devices());
        let round = |byte: u8, forget: bool| {
            let [a, b] = devices.map(|device| AppContext::new(&[device], 0));
            let (x, y) = (a.buffer(CL_MEM_HOST_NO_ACCESS, &[byte; 8]), ferry.alloc(&b, 8, None));
            assert_eq!(
                (ferry.copy((&a, &x, 0), (&b, &y, 0), 8), b.read(&y, 8)),
                (0, vec![byte; 8])
            );
            [a, b].iter().filter(|_| forget).for_each(|context| ferry.forget(context));
            drop((x, y));
            live()
        };
        let settled = round(0, true);
        assert_eq!(settled[0], 0, "no context is left");
        assert!((1..20).all(|byte| round(byte, true) == settled));
        let flat: Vec<_> = (0..60).map(|byte| round(byte, false)).collect();
        // A driver may give a new context the handle of an old one, so one more can be kept for a time.
        let settled = flat[10..].iter().min().unwrap();
        assert!(settled[0] == 8 && flat[50..].contains(settled), "{flat:?}");
        drop(ferry);
        assert_eq!(live(), [0; 6]);
    }
);

layered_test!(
    "set gpus 1",
    fn a_buffer_pinned_for_a_gpu_takes_one_hop_and_its_memory_is_freed_with_it() {
        let (ferry, [gpu, cpu]) = (Ferry::new(&[]), app_contexts(0));
        let data = noise(1, 8 * MIB);
        let (x, y) = (gpu.buffer(0, &data), ferry.alloc(&cpu, data.len(), Some(&gpu)));
        let pinnings = count("pinning");
        assert_eq!(
            (ferry.copy((&gpu, &x, 0), (&cpu, &y, 0), data.len()), last_route()),
            (0, "mapped".into())
        );
        assert_eq!(
            (count("clEnqueueReadBuffer"), count("pinning")),
            (1, pinnings),
            "no slot was needed"
        );
        assert_same(&cpu.read(&y, data.len()), &data);
        drop(y);
        eventually("the pinned memory is freed", || count("maps") == 0);
    }
);

layered_test!(
    "",
    fn sub_devices_copy_and_one_context_counts_once_however_many_it_has() {
        let (ferry, root, mut parts) =
            (Ferry::new(&[]), raw_devices()[0], [std::ptr::null_mut(); 9]);
        let one_unit = [CL_DEVICE_PARTITION_BY_COUNTS as isize, 1, 0, 0];
        for part in &mut parts {
            // SAFETY: the device is live, and there is room for the one that is asked for.
            let code = unsafe { clCreateSubDevices(root, one_unit.as_ptr(), 1, part, &mut 0) };
            assert_eq!(code, 0);
        }
        let (first, wide) = (AppContext::new(&[root], 0), AppContext::new(&parts, 0));
        let (x, y) = (first.buffer(0, &noise(1, 9)), wide.buffer(0, &[0; 9]));
        let on_parts = parts.map(|part| wide.sibling(part));
        let round = || {
            for (at, context) in on_parts.iter().enumerate() {
                assert_eq!(
                    ferry.copy((&first, &x, at), (context, &y, at), 1),
                    0,
                    "{}",
                    last_error()
                );
            }
            count("clCreateCommandQueue")
        };
        assert_eq!(round(), round(), "no context was let go");
        assert_eq!(wide.read(&y, 9), noise(1, 9));
    }
);

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA; delay clEnqueueWriteBuffer us=3000",
    fn on_nvidia_enqueuing_stays_16_copies_ahead_unless_they_wait_for_the_caller() {
        let ((ferry, [a, b]), data) = ((Ferry::new(&[]), app_contexts(0)), noise(1, 200));
        let (x, y, gate) = (a.buffer(0, &data), b.buffer(0, &[0; 200]), a.user_event());
        let enqueue = |at, after: &[&Owned]| {
            ferry.enqueue((&a, &x, at), (&b, &y, at), 1, after).unwrap();
            at as i64 + 1 - count("fired")
        };
        enqueue(0, &[]);
        assert_eq!(ferry.finish(), 0);
        assert!((1..100).all(|at| enqueue(at, &[]) <= 16));
        assert_eq!(ferry.finish(), 0);
        assert_eq!((100..200).map(|at| enqueue(at, &[&gate])).max(), Some(100));
        gate.set(CL_COMPLETE);
        assert_eq!(b.read(&y, 200), data);
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn a_first_copy_makes_no_context_and_does_not_wait_for_a_device_that_is_slow_to_make_one() {
        let ferry = Ferry::new(&[]);
        let [slow, a, b] = [0, 1, 1].map(|device| AppContext::new(&[raw_devices()[device]], 0));
        let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]));
        tell("delay clCreateContext us=3000000");
        std::thread::scope(|scope| {
            let stuck = scope.spawn(|| assert!(!ferry.alloc_host(&slow, 8).is_null()));
            eventually("the context is being made", || count("fired") == 1);
            assert_eq!((ferry.copy((&a, &x, 0), (&b, &y, 0), 8), b.read(&y, 8)), (0, vec![1; 8]));
            assert!(!stuck.is_finished() && count("fired") == 1);
        });
    }
);
