//! `cuda-peer` is used for a direction only after it has proved itself.

use std::time::Duration;

use clferry::{Engine, Error, Placement, Route};

use crate::support::cuda::*;
use crate::support::layer::{count, live, tell, warnings};
use crate::support::*;
use crate::{assert_one_warning, route_between};

/// Each direction twice, so that a second probe or warning would show.
fn routes_both_ways(builder: clferry::EngineBuilder) -> [Route; 2] {
    let (engine, a, b) = setup_with(builder);
    let [first, second] =
        [0, 1].map(|_| [route_between(&engine, &a, &b), route_between(&engine, &b, &a)]);
    assert_eq!(first, second);
    first
}

fn open_files() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

cuda_test!(
    2,
    "",
    "",
    fn gpus_are_matched_by_uuid_and_copy_directly_and_nothing_is_left_behind() {
        let ordinals: Vec<_> =
            clferry::devices().unwrap().iter().map(|info| info.cuda_ordinal).collect();
        assert_eq!(ordinals, [Some(1), Some(0), None]);
        assert_eq!(routes_both_ways(Engine::builder()), [Route::CudaPeer; 2]);
        assert!(cuda_count("direct") == 4 && cuda_count("probing") > 0 && warnings().is_empty());
        assert_eq!(cuda_count("cuCtxEnablePeerAccess"), 0, "our buffers are granted one by one");
        eventually("all is released", || cuda_count("live") == 0 && live() == [0; 6]);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn only_buffers_of_a_granule_are_shared_and_none_keeps_a_file_open() {
        let (_engine, a, _) = setup();
        let _plain = (
            a.alloc::<u8>(2 * MIB - 1).unwrap(),
            a.alloc_with::<u8>(4 * MIB, Placement::Plain).unwrap(),
        );
        assert_eq!(count("import"), 0);
        let files = open_files();
        let _shared = [0; 20].map(|_| a.alloc::<u8>(2 * MIB + 1).unwrap());
        assert_eq!((count("import"), open_files()), (20, files));
    }
);

cuda_test!(
    10,
    "",
    "",
    fn ten_gpus_copy_our_buffers_with_no_peer_access_and_an_apps_pointers_up_to_its_limit() {
        let engine = Engine::builder().route(Route::CudaPeer).build().unwrap();
        let gpus: Vec<_> = (0..10).map(|i| engine.open(&format!("gpu:{i}")).unwrap()).collect();
        // The probes run at full speed. A forced route does not depend on their timings.
        tell("clear");
        for gpu in &gpus[1..] {
            assert_eq!(route_between(&engine, &gpus[0], gpu), Route::CudaPeer);
        }
        assert_eq!((cuda_count("cuCtxEnablePeerAccess"), cuda_count("direct")), (0, 9));

        let apps: Vec<_> =
            gpus.iter().map(|gpu| CudaApp::new(gpu.info(), Style::Primary, MIB)).collect();
        let copy = |engine: &Engine, to: &CudaApp| {
            engine.copy(&apps[0].adopt(engine), &to.adopt(engine))?.wait()
        };
        let refused: Vec<_> = (1..10).filter(|&to| copy(&engine, &apps[to]).is_err()).collect();
        assert!(cuda_count("fired") > 0 && refused == [9], "{refused:?}");
        assert_one_warning("peer limit");
        assert_eq!(copy(&Engine::new().unwrap(), &apps[9]).unwrap().route, Route::Staged);
    }
);

cuda_test!(
    2,
    "closed:0>1",
    "",
    fn one_way_access_is_used_one_way() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged, Route::CudaPeer]);
        assert_eq!(cuda_count("fired"), 1);
        assert_one_warning("no peer access");
        let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
        let refused = engine.copy(&a.alloc::<u8>(1).unwrap(), &b.alloc(1).unwrap());
        assert!(matches!(refused, Err(Error::RouteUnavailable { .. })));
    }
);

cuda_test!(
    2,
    "drops:1>0",
    "",
    fn a_direction_that_reports_success_and_drops_its_writes_goes_staged() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::CudaPeer, Route::Staged]);
        assert_eq!(cuda_count("fired"), 1);
        assert_one_warning("IOMMU");
    }
);

cuda_test!(
    2,
    "drops:0>1",
    "",
    fn a_forced_route_waits_for_its_probe_and_writes_nothing_if_that_fails() {
        let ((engine, a, b), data) =
            (setup_with(Engine::builder().route(Route::CudaPeer)), noise(1, 4 * MIB));
        let buffers = [a.alloc(data.len()).unwrap(), b.upload(&data).unwrap()];
        let broadcast = engine.group(&[a, b]).unwrap().broadcast(&buffers[0], &buffers).unwrap();
        assert!(matches!(broadcast.wait(), Err(Error::RouteUnavailable { .. })));
        assert_eq!(cuda_count("fired"), 1);
        assert_holds(&buffers[1], &data);
    }
);

cuda_test!(
    2,
    "hangs:0>1",
    "",
    fn copies_are_staged_while_the_probe_runs() {
        let ((engine, a, b), data) = (setup(), noise(1, 4 * MIB));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        let route = || engine.copy(&x, &y).unwrap().wait().unwrap().route;
        assert_eq!(route(), Route::Staged);
        eventually("the probe hangs", || cuda_count("fired") > 0);
        assert!(route() == Route::Staged && warnings().is_empty());
        assert_holds(&y, &data);
    }
);

cuda_test!(
    2,
    "hangs:0>1",
    "",
    fn a_copy_that_never_ends_is_abandoned_with_the_probes_own_contexts() {
        let routes = routes_both_ways(Engine::builder().timeout(Some(Duration::from_secs(5))));
        assert!(routes == [Route::Staged, Route::CudaPeer] && cuda_count("fired") > 0);
        assert_eq!(cuda_count("direct"), 2);
        assert_one_warning("never ended");
    }
);

cuda_test!(
    2,
    "slow:0>1",
    "",
    fn a_direction_that_measures_slower_than_staging_is_not_chosen() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged, Route::CudaPeer]);
        assert!(cuda_count("fired") > 0 && warnings().is_empty());
    }
);

cuda_test!(
    2,
    "",
    "fail import",
    fn a_refused_import_leaves_plain_buffers_and_staging() {
        let files = (clferry::devices().is_ok(), open_files());
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged; 2]);
        assert!(
            count("import") > 0
                && warnings().iter().filter(|text| text.contains("not shared")).count() == 2
        );
        eventually("all is released", || cuda_count("live") == 0 && (true, open_files()) == files);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn the_environment_turns_peer_routes_off_with_their_probes() {
        // SAFETY: this process runs one test, and has started no other thread.
        unsafe { std::env::set_var("CLFERRY_PEER", "0") };
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged; 2]);
        assert_eq!(
            ["cuCtxCreate_v2", "cuDevicePrimaryCtxRetain", "cuMemCreate"].map(cuda_count),
            [0; 3]
        );
    }
);

cuda_test!(
    2,
    "",
    "",
    fn a_copy_whose_windows_cannot_be_made_goes_staged() {
        let (engine, a, b) = setup();
        let data = noise(2, 32 * MIB);
        let [x, y] = [&a, &b].map(|gpu| gpu.alloc_with(data.len(), Placement::Plain).unwrap());
        x.write(&data).unwrap();
        assert!(
            engine.explain(&x, &y).unwrap().iter().any(|c| c.chosen && c.route == Route::CudaPeer)
        );
        tell("clear; fail import");
        assert_eq!(engine.copy(&x, &y).unwrap().wait().unwrap().route, Route::Staged);
        assert_holds(&y, &data);
        assert_one_warning("goes staged");
    }
);

cuda_test!(
    2,
    "old",
    "",
    fn a_driver_too_old_for_our_calls_is_left_alone() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged; 2]);
        assert_eq!(cuda_count("cuInit"), 0);
        assert_one_warning("the driver is for CUDA 11.2, and CUDA 11.4 is needed");
    }
);

cuda_test!(
    2,
    "slow-link",
    "",
    fn a_memory_pools_pointers_are_staged_between_gpus() {
        let ((engine, a, b), data) = (setup(), noise(3, 4 * MIB));
        let (app, y) =
            (CudaApp::new(a.info(), Style::Pooled, data.len()), b.upload(&data).unwrap());
        assert_eq!(
            engine.copy(&y, &app.adopt(&engine)).unwrap().wait().unwrap().route,
            Route::Staged
        );
        assert_same(&app.download(), &data);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn a_buffer_is_acquired_once_however_often_it_is_copied() {
        let (engine, a, b) = setup();
        assert_eq!(route_between(&engine, &a, &b), Route::CudaPeer);
        let calls = || {
            ["Acquire", "Release"].map(|to| count(&format!("clEnqueue{to}ExternalMemObjectsKHR")))
        };
        eventually("the probe's buffers are gone", || calls()[0] == calls()[1]);
        let (before, [x, y]) = (calls()[0], [&a, &b].map(|gpu| gpu.alloc::<u8>(2 * MIB).unwrap()));
        for len in [1, KIB, 2 * MIB] {
            let copy = engine.copy(&x.slice(..len).unwrap(), &y.slice(..len).unwrap()).unwrap();
            assert_eq!(copy.wait().unwrap().route, Route::CudaPeer);
        }
        assert_eq!(calls(), [before + 2, before]);
    }
);

/// The route goes staged if one launch of the probe does nothing, as if its kernel had used a cache.
fn assert_a_stale_kernel_is_found() {
    let (engine, a, b) = setup();
    assert_eq!(route_between(&engine, &a, &b), Route::Staged);
    assert_one_warning("each other's writes");
}

cuda_test!(
    2,
    "",
    "drop NDRangeKernel device=0 nth=4",
    fn a_pair_is_staged_if_cuda_misses_a_kernels_writes_in_a_later_round() {
        assert_a_stale_kernel_is_found();
    }
);

cuda_test!(
    2,
    "",
    "drop NDRangeKernel device=1 nth=15",
    fn a_pair_is_staged_if_a_kernel_misses_cudas_writes_in_a_later_round() {
        assert_a_stale_kernel_is_found();
    }
);

cuda_test!(
    2,
    "",
    "set platform Another Driver",
    fn a_driver_with_no_row_for_it_shares_nothing_with_cuda() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged; 2]);
        assert_eq!((count("import"), warnings()), (0, vec![]));
    }
);

cuda_test!(
    2,
    "",
    "",
    fn an_estimate_waits_for_the_probe() {
        let (engine, a, b) = setup();
        assert_eq!(engine.estimate(&a, &b, 4 * MIB).unwrap().route, Route::CudaPeer);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn a_batch_stages_until_the_probe_has_passed_and_reports_the_route_of_most_of_its_bytes() {
        let (engine, a, b) = setup();
        let [x, y, near] = [&a, &b, &a].map(|gpu| gpu.alloc::<u8>(4 * MIB).unwrap());
        let prepared = |near_len| {
            let mut batch = engine.batch();
            batch.copy(&x, 0..MIB, &y, 0).unwrap();
            batch.copy(&x, 0..near_len, &near, 0).unwrap();
            batch.prepare().unwrap()
        };
        let (early, early_local) = (prepared(0), prepared(2 * MIB));
        assert_eq!(early.run().unwrap().route, Route::Staged);
        eventually("the batch takes the peer route", || {
            early.run().unwrap().route == Route::CudaPeer
        });
        assert_eq!(early_local.run().unwrap().route, Route::Local);
    }
);

cuda_test!(
    2,
    "",
    "delay clBuildProgram us=500000",
    fn the_process_can_end_while_a_probe_builds_its_kernel() {
        let ((engine, a, b), data) = (setup(), noise(1, 4 * MIB));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        assert_eq!(engine.copy(&x, &y).unwrap().wait().unwrap().route, Route::Staged);
        assert_holds(&y, &data);
        eventually("the probe is in the compiler", || count("clBuildProgram") > 0);
    }
);
