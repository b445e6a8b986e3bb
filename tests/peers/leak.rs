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
    fn short_copies_give_way_first() {
        let (engine, a, b) = setup();
        let [x, y] = [&a, &b].map(|gpu| gpu.alloc::<u8>(2 * MIB).unwrap().slice(..64).unwrap());
        let route = || engine.copy(&x, &y).unwrap().wait().unwrap().route;
        assert!((0..1000).any(|_| route() == Route::Staged));
        let lost = leaked();
        assert!((64 * 1024..64 * 1024 + 128).contains(&lost), "{lost}");
        assert_eq!((route(), leaked()), (Route::Staged, lost));
        let reasons = engine.explain(&x, &y).unwrap();
        assert!(reasons.iter().any(|c| c.route == Route::CudaPeer && c.reason.contains("leaks")));
        assert!(route_between(&engine, &a, &b) == Route::CudaPeer && warnings().is_empty());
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
    fn a_batch_prepared_before_the_probe_reports_the_route_of_most_of_its_bytes() {
        set_limit("1");
        let (engine, a, b) = setup();
        let [x, y, near] = [&a, &b, &a].map(|gpu| gpu.alloc::<u8>(4 * MIB).unwrap());
        let prepared = |near_len| {
            let mut batch = engine.batch();
            batch.copy(&x, 0..MIB, &y, 0).unwrap();
            batch.copy(&x, 0..near_len, &near, 0).unwrap();
            batch.prepare().unwrap()
        };
        let (early, early_local) = (prepared(0), prepared(2 * MIB));
        assert_eq!(early.run().unwrap().route, Route::CudaPeer);
        let late_local = prepared(2 * MIB);
        tell("clear");
        assert!((0..9000).any(|_| early.run().unwrap().route == Route::Staged));
        assert_eq!([early_local, late_local].map(|b| b.run().unwrap().route), [Route::Local; 2]);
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
