//! What NVIDIA's driver leaks in hand-overs is bounded, unless the route is forced.

use clferry::{Engine, Route};

use crate::support::layer::{count, tell, warnings};
use crate::support::*;
use crate::{assert_one_warning, route_between};

fn leaked() -> i64 {
    let calls = |to| count(&format!("clEnqueue{to}ExternalMemObjectsKHR"));
    32 * (calls("Acquire") + calls("Release"))
}

fn set_limit(mib: &str) {
    // SAFETY: this process runs one test, and has started no other thread.
    unsafe { std::env::set_var("CLFERRY_LEAK_MIB", mib) };
}

cuda_test!(
    2,
    "",
    "",
    fn a_short_copy_is_not_worth_a_leak_or_a_probe() {
        let (engine, a, b) = setup();
        let [x, y] =
            [&a, &b].map(|gpu| gpu.alloc::<u8>(2 * MIB).unwrap().slice(..16 * KIB - 1).unwrap());
        let (lost, contexts) = (leaked(), count("clCreateContext"));
        let route = || engine.copy(&x, &y).unwrap().wait().unwrap().route;
        let reasons = engine.explain(&x, &y).unwrap();
        assert!(reasons.iter().any(|c| c.route == Route::CudaPeer && c.reason.contains("leaks")));
        assert_eq!((route(), leaked(), count("clCreateContext")), (Route::Staged, lost, contexts));
        assert!(route_between(&engine, &a, &b) == Route::CudaPeer && warnings().is_empty());
        assert_eq!(route(), Route::Staged);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn at_the_limit_even_a_prepared_batch_goes_staged_and_only_a_forced_route_leaks() {
        set_limit("1");
        let ((engine, a, b), data) = (setup(), noise(1, 2 * MIB));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        assert_eq!(route_between(&engine, &a, &b), Route::CudaPeer);
        tell("clear");
        let mut batch = engine.batch();
        batch.copy(&x, 0..MIB, &y, 0).unwrap();
        let batch = batch.prepare().unwrap();
        assert!((0..9000).any(|_| batch.run().unwrap().route == Route::Staged));
        let lost = leaked();
        assert!((1 << 20..(1 << 20) + 128).contains(&lost), "{lost}");
        assert_one_warning("CLFERRY_LEAK_MIB");

        x.write(&noise(2, 2 * MIB)).unwrap();
        batch.run().unwrap();
        assert_same(&y.to_vec().unwrap()[..MIB], &noise(2, 2 * MIB)[..MIB]);
        assert_eq!((route_between(&engine, &a, &b), leaked()), (Route::Staged, lost));

        let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
        assert_eq!(route_between(&engine, &a, &b), Route::CudaPeer);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn only_a_buffer_that_would_be_shared_meets_the_limit() {
        set_limit("0");
        let (engine, a, b) = setup();
        engine.open("cpu:0").unwrap().alloc::<u8>(4 * MIB).unwrap();
        a.alloc::<u8>(MIB).unwrap();
        assert_eq!(warnings(), [""; 0]);
        assert_eq!(route_between(&engine, &a, &b), Route::Staged);
        assert_one_warning("CLFERRY_LEAK_MIB");
        assert_eq!(leaked(), 0);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn at_the_limit_nothing_probes_or_times_the_route() {
        set_limit("0");
        let (engine, a, b) = setup();
        let [x, y] = [&a, &b].map(|gpu| gpu.alloc::<u8>(32 * MIB).unwrap());
        assert_eq!(engine.copy(&x, &y).unwrap().wait().unwrap().route, Route::Staged);
        assert_eq!(engine.estimate(&a, &b, 32 * MIB).unwrap().route, Route::Staged);
        let reasons = engine.explain(&x, &y).unwrap();
        assert!(reasons.iter().any(|c| c.route == Route::CudaPeer && c.reason.contains("leaks")));
        engine.calibrate(&a, &b).unwrap();
        assert_eq!((leaked(), count("import")), (0, 0));
    }
);

cuda_test!(
    2,
    "",
    "",
    fn under_the_limit_an_estimate_waits_for_the_probe() {
        let (engine, a, b) = setup();
        assert_eq!(engine.estimate(&a, &b, 4 * MIB).unwrap().route, Route::CudaPeer);
        assert!(leaked() > 0);
    }
);

cuda_test!(
    2,
    "",
    "",
    fn a_forced_route_is_not_said_to_go_staged() {
        set_limit("0");
        let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
        assert_eq!(route_between(&engine, &a, &b), Route::CudaPeer);
        assert_eq!(warnings(), [""; 0]);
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
    "",
    fn a_limit_that_is_no_number_is_refused() {
        set_limit("1G");
        let error = Engine::new().unwrap_err().to_string();
        assert_eq!(error, "CLFERRY_LEAK_MIB: '1G' is no whole number");
    }
);
