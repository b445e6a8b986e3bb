//! AMD's peer copy is gated on the peer list, and on its probe.

use std::time::Duration;

use clferry::{Engine, Route};

use crate::support::layer::{count, tell, warnings};
use crate::support::*;
use crate::{SLOW_LINK, assert_one_warning, layered_test, route_between};

fn amd(list: &str, more: &str) -> String {
    format!("set platform AMD Accelerated; set gpus 2; set amd {list}; {SLOW_LINK}; {more}")
}

fn routes_both_ways(builder: clferry::EngineBuilder) -> [Route; 2] {
    warnings();
    let (engine, a, b) = setup_with(builder);
    [route_between(&engine, &a, &b), route_between(&engine, &b, &a)]
}

layered_test!(
    &amd("0>1 1>0", ""),
    fn with_full_lists_both_directions_are_peer_copies() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::AmdPeer; 2]);
        assert!(warnings().is_empty());
    }
);

layered_test!(
    &amd("", ""),
    fn with_empty_lists_it_is_never_called() {
        assert_eq!(
            (routes_both_ways(Engine::builder()), count("clEnqueueCopyBufferP2PAMD")),
            ([Route::Staged; 2], 0)
        );
    }
);

layered_test!(
    &amd("0>1", ""),
    fn with_a_one_way_list_it_is_never_called() {
        assert_eq!(
            (routes_both_ways(Engine::builder()), count("clEnqueueCopyBufferP2PAMD")),
            ([Route::Staged; 2], 0)
        );
    }
);

layered_test!(
    &amd("0>1 1>0", ""),
    fn turned_off_it_is_not_even_probed() {
        let routes = routes_both_ways(Engine::builder().peer_routes(false));
        assert_eq!((routes, count("clEnqueueCopyBufferP2PAMD")), ([Route::Staged; 2], 0));
    }
);

layered_test!(
    &amd("0>1 1>0", "drop P2PAMD device=1"),
    fn a_direction_that_drops_its_writes_goes_staged() {
        assert_eq!(routes_both_ways(Engine::builder()), [Route::Staged, Route::AmdPeer]);
        assert_one_warning("wrong bytes");
    }
);

layered_test!(
    &amd("0>1 1>0", "delay P2PAMD us=30000000 nth=1"),
    fn a_call_that_never_returns_is_abandoned() {
        let routes = routes_both_ways(Engine::builder().timeout(Some(Duration::from_secs(5))));
        assert_eq!(routes, [Route::Staged, Route::AmdPeer]);
        assert_one_warning("never ended");
    }
);

layered_test!(
    &amd("0>1 1>0", ""),
    fn each_call_of_a_peer_copy_can_fail_or_meet_a_cancel() {
        faults::all_is_released(|| {
            let (engine, a, b) = setup_with(Engine::builder().route(Route::AmdPeer));
            let data = noise(1, 17 * MIB);
            let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
            tell("clear");
            faults::fail_each_call(
                &engine,
                &[&y],
                &data,
                || assert_holds(&x, &data),
                || engine.copy(&x, &y)?.wait().map(drop),
            );
            let submit = || engine.copy(&x, &y);
            assert_eq!(
                faults::cancel_at_each_command("hold P2PAMD", &engine, &[&y], &data, submit),
                2
            );
        });
    }
);

layered_test!(
    &amd("0>1 1>0", "set unreachable 41943040"),
    fn buffers_that_the_peer_cannot_reach_are_staged_and_never_tried_again() {
        use crate::support::app::*;
        let (ferry, [a, b], mut data) = (Ferry::new(&[]), app_contexts(0), noise(2, 40 * MIB));
        let (len, start) = (20 * MIB, data.as_mut_ptr().cast());
        let over_host = Owned::mem(|code| unsafe {
            cl_sys::clCreateBuffer(a.context.0, cl_sys::CL_MEM_USE_HOST_PTR, len, start, code)
        });
        let (plain, refused) = (a.buffer(0, &data[..len]), a.buffer(0, &data));
        let y = b.buffer(0, &vec![0; len]);
        eventually("the probe passes", || {
            ferry.copy((&a, &plain, 0), (&b, &y, 0), MIB) == 0 && last_route() == "amd-peer"
        });
        let table = [
            (&plain, "amd-peer", 0),
            (&plain.part(0, len), "staged", 0),
            (&over_host, "staged", 0),
            (&refused, "staged", 1),
            (&refused, "staged", 1),
        ];
        for (x, route, refusals) in table {
            let y = b.buffer(0, &vec![0; len]);
            assert_eq!(ferry.copy((&a, x, 0), (&b, &y, 0), len), 0, "{}", last_error());
            assert_eq!((&*last_route(), count("refusals")), (route, refusals));
            assert_same(&b.read(&y, len), &data[..len]);
        }
    }
);

layered_test!(
    &amd("0>1 1>0", ""),
    fn halos_of_any_shape_go_by_amd_peer() {
        crate::shapes::halos_go_by(Route::AmdPeer)
    }
);
