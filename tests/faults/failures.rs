//! Each driver call of a transfer fails in turn.

use clferry::{Engine, Error, Grid, Placement, Reduction};

use crate::layered_test;
use crate::support::faults::{all_is_released, fail_calls, fail_each_call, fail_each_first_call};
use crate::support::layer::{count, live, tell, warnings};
use crate::support::*;

fn fail_each_call_of_every_route(len: usize) {
    for (_, engine, a, b) in each_route(&Engine::builder()) {
        let data = noise(1, len);
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(len).unwrap());
        let intact = || assert_holds(&x, &data);
        fail_each_call(&engine, &[&y], &data, intact, || engine.copy(&x, &y)?.wait().map(drop));
        fail_each_call(&engine, &[&x], &data, || (), || x.write(&data).map(drop));
    }
    assert_eq!(live(), [0; 6]);
}

layered_test!(
    "",
    fn each_call_of_each_route_can_fail_between_cpus() {
        fail_each_call_of_every_route(MIB + 1);
    }
);

layered_test!(
    "set gpus 1; set platform Unheard Of",
    fn each_call_of_each_route_can_fail_between_a_gpu_and_a_cpu() {
        fail_each_call_of_every_route(MIB + 1);
    }
);

/// Downloads, pinned host memory and a buffer pinned for the other end, long enough to be mapped.
fn fail_each_call_of_every_way_to_the_host() {
    let ((engine, a, b), data) = (setup(), noise(2, 4 * MIB + 1));
    let (x, host) = (a.upload(&data).unwrap(), a.pin(data.clone()));
    let pinned = b.alloc_with(data.len(), Placement::PinnedFor(&a)).unwrap();
    let (zeros, intact) = (a.pin(vec![0; data.len()]), || assert_holds(&x, &data));
    let download = || x.to_vec().map(|found| assert_same(&found, &data));
    fail_each_call(&engine, &[], &data, intact, download);
    fail_each_call(&engine, &[&x], &data, || (), || x.write(&data).map(drop));
    fail_each_call(&engine, &[&x], &data, || (), || engine.copy(&host, &x)?.wait().map(drop));
    fail_each_call(&engine, &[], &data, intact, || {
        engine.copy(&zeros, &host)?;
        engine.copy(&x, &host)?.wait()?;
        host.read_with(|found| assert_same(found, &data))
    });
    fail_each_call(&engine, &[&pinned], &data, intact, || {
        engine.copy(&x, &pinned)?.wait().map(drop)
    });
    fail_each_call(&engine, &[&x], &data, || (), || engine.copy(&pinned, &x)?.wait().map(drop));
}

layered_test!(
    "",
    fn each_call_between_a_cpu_and_the_host_can_fail() {
        all_is_released(fail_each_call_of_every_way_to_the_host);
    }
);

layered_test!(
    "set gpus 1; set platform Unheard Of",
    fn each_call_between_a_gpu_and_the_host_can_fail() {
        all_is_released(fail_each_call_of_every_way_to_the_host);
    }
);

layered_test!(
    "set gpus 2; set platform Unheard Of",
    fn each_call_that_makes_a_queue_a_slab_scratch_or_a_kernel_can_fail() {
        let data = noise(3, 800);
        let halves: Vec<_> = data.chunks(4).flat_map(|row| row[..2].to_vec()).collect();
        for (fault, kind) in
            ["fail *", "late *"].into_iter().flat_map(|f| (0..3).map(move |k| (f, k)))
        {
            fail_each_first_call(fault, || {
                let (engine, a, b) = setup_with(Engine::builder().pinned_budget(64 * KIB));
                let expected = if kind == 0 { &data } else { &halves };
                let (x, y) = (a.upload(&data).unwrap(), b.alloc(expected.len()).unwrap());
                let (own, result) = (engine.clone(), y.clone());
                let work = move || match kind {
                    0 => own.copy(&x, &y)?.wait(),
                    1 => own.copy_rect(&x, Grid::rows(4), &y, Grid::PACKED, [2, 200, 1])?.wait(),
                    _ => {
                        let mut batch = own.batch();
                        (0..200).try_for_each(|i| batch.copy(&x, 4 * i..4 * i + 2, &y, 2 * i))?;
                        batch.prepare()?.run()
                    }
                };
                (engine, move || work().map(drop), move || assert_holds(&result, expected))
            });
        }
        assert!(["clBuildProgram", "clSetKernelArg", "pinning"].iter().all(|call| count(call) > 0));
    }
);

layered_test!(
    "set gpus 2",
    fn each_call_of_a_first_reduction_can_fail() {
        fail_each_first_call("fail *", || {
            let (engine, a, b) = setup_with(Engine::builder().pinned_budget(64 * KIB));
            let srcs = [a.upload(&[1u32; 5]).unwrap(), b.upload(&[2; 5]).unwrap()];
            let (sum, group) = (a.alloc(5).unwrap(), engine.group(&[a, b]).unwrap());
            let result = sum.clone();
            let work = move || group.reduce(Reduction::Sum, &srcs, &sum)?.wait().map(drop);
            (engine, work, move || assert_eq!(result.to_vec().unwrap(), [3; 5]))
        });
    }
);

layered_test!(
    "",
    fn the_error_names_the_operation_device_call_and_code() {
        let (engine, a, b) = setup();
        let (x, y) = (a.upload(&[1u8]).unwrap(), b.alloc(1).unwrap());
        tell("late clEnqueueWriteBuffer");
        let text = engine.copy(&x, &y).unwrap().wait().unwrap_err().to_string();
        for part in [
            "copy failed",
            "device 1",
            "clEnqueueWriteBuffer",
            "CL_OUT_OF_RESOURCES (-5)",
            "Free some",
        ] {
            assert!(text.contains(part), "{text}");
        }
    }
);

layered_test!(
    "",
    fn an_allocation_that_fails_at_first_use_fails_the_call_that_made_it() {
        let (_engine, a, _) = setup();
        let mems = count("mems");
        for fault in ["fail clCreateBuffer", "fail clEnqueue", "late clEnqueue"] {
            tell(fault);
            assert!(matches!(
                a.alloc::<u8>(MIB),
                Err(Error::Driver { operation: "allocation", .. })
            ));
            assert!(matches!(a.upload(&[1u8]), Err(Error::Driver { .. })));
            tell("clear");
        }
        assert_eq!((count("fired"), count("mems")), (6, mems));
        assert_holds(&a.alloc(3).unwrap(), &[0; 3]);
    }
);

layered_test!(
    "set gpus 2; fail pinning",
    fn refused_pinning_costs_one_warning_and_no_bytes() {
        warnings();
        let (engine, a, b) = setup();
        let data = noise(2, 20 * MIB);
        let (x, y, host) = (
            a.upload(&data).unwrap(),
            b.alloc(data.len()).unwrap(),
            a.alloc_host(data.len()).unwrap(),
        );
        engine.copy(&x, &y).unwrap();
        engine.copy(&y, &host).unwrap();
        host.read_with(|bytes| assert_same(bytes, &data)).unwrap();
        assert!(count("fired") > 0);
        assert!(matches!(&warnings()[..], [only] if only.contains("could not be pinned")));
    }
);

layered_test!(
    "set gpus 1",
    fn each_call_of_a_rectangle_or_a_batch_can_fail() {
        all_is_released(|| {
            let (engine, a, b) = setup_with(Engine::builder().pinned_budget(64 * KIB));
            let data = noise(3, 40 * KIB);
            let (x, packed) = (
                a.upload(&data).unwrap(),
                data.chunks(4).flat_map(|row| row[..2].to_vec()).collect::<Vec<_>>(),
            );
            for y in [&b, &a].map(|device| device.alloc(packed.len()).unwrap()) {
                let (intact, rows) = (|| assert_holds(&x, &data), packed.len() / 2);
                let rect = || {
                    engine
                        .copy_rect(&x, Grid::rows(4), &y, Grid::PACKED, [2, rows, 1])?
                        .wait()
                        .map(drop)
                };
                fail_each_call(&engine, &[&y], &packed, intact, rect);
                let mut batch = engine.batch();
                (0..rows)
                    .for_each(|row| batch.copy(&x, 4 * row..4 * row + 2, &y, 2 * row).unwrap());
                let batch = batch.prepare().unwrap();
                fail_each_call(&engine, &[&y], &packed, intact, || batch.run().map(drop));
            }
            assert!(count("clEnqueueNDRangeKernel") > 0);
        });
    }
);

layered_test!(
    "set gpus 1; set platform NVIDIA CUDA",
    fn each_call_between_kernels_of_one_gpu_can_fail() {
        all_is_released(|| {
            let (engine, a, _) = setup();
            let (data, stale) = (noise(4, 2 * MIB), noise(99, 2 * MIB));
            let (x, y) =
                (a.upload(&data).unwrap(), engine.open("0").unwrap().upload(&stale).unwrap());
            let (mut batch, mut expected) = (engine.batch(), vec![0; data.len()]);
            // Shuffled at the source and with gaps at the destination, so both ends need a kernel.
            let pieces = data.len() / KIB;
            for (from, to) in (0..pieces).map(|piece| (piece * 7 % pieces * KIB, piece * KIB)) {
                batch.copy(&x, from..from + KIB - 1, &y, to).unwrap();
                expected[to..to + KIB].copy_from_slice(&data[from..from + KIB]);
                expected[to + KIB - 1] = stale[to + KIB - 1];
            }
            let (batch, intact) = (batch.prepare().unwrap(), || assert_holds(&x, &data));
            let launched = count("clEnqueueNDRangeKernel");
            batch.run().unwrap();
            // Each of the two chunks is gathered and scattered.
            assert_eq!(count("clEnqueueNDRangeKernel") - launched, 4);
            fail_each_call(&engine, &[&y], &expected, intact, || batch.run().map(drop));
        });
    }
);

layered_test!(
    "set gpus 1; set platform NVIDIA CUDA",
    fn each_call_of_a_short_upload_or_download_can_fail() {
        all_is_released(|| {
            let (engine, a, _) = setup();
            let (data, x) = (noise(5, KIB), a.alloc(KIB).unwrap());
            let download = || {
                let mut found = vec![0; KIB];
                x.read(&mut found).map(|_| assert_same(&found, &data))
            };
            // They block in the driver, and so never poll.
            let faults = ["fail *", "late *"];
            fail_calls(&faults, &engine, &[&x], &data, || (), || x.write(&data).map(drop));
            fail_calls(&faults, &engine, &[], &data, || assert_holds(&x, &data), download);

            tell("fail clEnqueueWriteBuffer nth=1");
            assert!(matches!(x.write(&data), Err(Error::Driver { operation: "upload", .. })));
            assert!(matches!(download(), Err(Error::Damaged { .. })));
        });
    }
);
