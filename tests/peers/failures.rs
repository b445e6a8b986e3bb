//! Each call of a copy that CUDA makes fails in turn, or meets a cancel.

use std::cell::Cell;

use clferry::{Engine, Placement, Route};

use crate::support::cuda::*;
use crate::support::layer::{count, tell};
use crate::support::*;

const CUDA_FAULTS: [&str; 2] = ["cuda fail", "cuda late"];

cuda_test!(
    2,
    "",
    "",
    fn each_call_of_a_peer_copy_can_fail() {
        faults::all_is_released(|| {
            let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
            tell("clear");
            let data = noise(1, 2 * MIB);
            for placement in [Placement::Default, Placement::Plain] {
                let [x, y] = [&a, &b].map(|gpu| gpu.alloc_with(data.len(), placement).unwrap());
                x.write(&data).unwrap();
                let work = || engine.copy(&x, &y)?.wait().map(drop);
                // A copy between shared buffers makes no OpenCL call.
                let opencl = ["fail *", "late *"]
                    .into_iter()
                    .filter(|_| matches!(placement, Placement::Plain));
                faults::fail_calls(
                    &opencl.chain(CUDA_FAULTS).collect::<Vec<_>>(),
                    &engine,
                    &[&y],
                    &data,
                    || assert_holds(&x, &data),
                    work,
                );
            }
        });
    }
);

cuda_test!(
    2,
    "",
    "",
    fn a_buffer_is_plain_or_acquired_whichever_call_of_its_import_fails() {
        let (_engine, a, _) = setup();
        let data = noise(1, 2 * MIB);
        for orders in [
            "fail AcquireExternal nth=1",
            "late AcquireExternal nth=1",
            "fail clWaitForEvents nth=1",
            "late AcquireExternal nth=1; fail clWaitForEvents nth=1",
            "fail ReleaseExternal nth=1",
            "late ReleaseExternal nth=1",
        ] {
            let fired = count("fired");
            tell(&format!("clear; {orders}"));
            // The layer ends the process if a buffer is used unacquired, or destroyed acquired.
            assert_holds(&a.upload(&data).unwrap(), &data);
            eventually(orders, || {
                count("fired") > fired && cuda_count("cuMemMap") == cuda_count("cuMemUnmap")
            });
        }
    }
);

cuda_test!(
    2,
    "",
    "",
    fn each_cuda_call_of_a_first_peer_copy_can_fail() {
        let data = &noise(2, 2 * MIB);
        faults::all_is_released(|| {
            let (engine, a, b) = setup();
            assert_eq!(crate::route_between(&engine, &a, &b), Route::CudaPeer, "the probe passes");
        });
        for placement in [Placement::Default, Placement::Plain] {
            faults::fail_each_first_call("cuda fail", || {
                let (engine, a, b) = setup();
                let [x, y] = [&a, &b].map(|gpu| gpu.alloc_with(data.len(), placement).unwrap());
                x.write(data).unwrap();
                let (own, result) = (engine.clone(), y.clone());
                let work = move || own.copy(&x, &y)?.wait().map(drop);
                (engine, work, move || assert_holds(&result, data))
            });
        }
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn each_cuda_call_of_a_copy_between_pointers_and_a_cpu_can_fail() {
        faults::all_is_released(|| {
            let ((engine, a, b), len) = (setup(), 2 * MIB);
            let apps = [&a, &b].map(|gpu| CudaApp::new(gpu.info(), Style::Primary, len));
            // A forced copy waits for the probe, which would otherwise meet the faults.
            let forced = Engine::builder().route(Route::CudaPeer).build().unwrap();
            forced.copy(&apps[0].adopt(&forced), &apps[1].adopt(&forced)).unwrap().wait().unwrap();
            let [p, q] = apps.each_ref().map(|app| app.adopt(&engine));
            let (x, round) = (engine.open("cpu:0").unwrap().alloc(len).unwrap(), Cell::new(0));
            let work = || {
                let data = noise(round.replace(round.get() + 1), len);
                x.write(&data)?;
                engine.copy(&x, &p)?.wait()?;
                engine.copy(&p, &q)?.wait()?;
                x.write(&vec![0; len])?;
                engine.copy(&q, &x)?.wait()?;
                assert_holds(&x, &data);
                Ok(())
            };
            faults::fail_calls(&CUDA_FAULTS, &engine, &[], &[], || (), work);
        });
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_peer_copy_can_be_cancelled_at_each_command() {
        faults::all_is_released(|| {
            let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
            let data = noise(3, 65 * MIB);
            for (placement, hold, commands) in [
                (Placement::Default, "cuda hold", 1),
                (Placement::Plain, "cuda hold", 2),
                (Placement::Plain, "hold clEnqueueCopyBuffer", 4),
            ] {
                let [x, y] = [&a, &b].map(|gpu| gpu.alloc_with(data.len(), placement).unwrap());
                x.write(&data).unwrap();
                let submit = || engine.copy(&x, &y);
                assert!(
                    faults::cancel_at_each_command(hold, &engine, &[&y], &data, submit) >= commands
                );
                assert_holds(&x, &data);
            }
        });
    }
);
