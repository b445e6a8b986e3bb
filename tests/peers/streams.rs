//! A transfer waits for what an app's stream held when the call was made, and leaves the app's graph
//! capture alone.

use std::ptr::null_mut;
use std::time::Duration;

use clferry::{Engine, Route};
use cudarc::driver::sys::*;

use crate::support::app::*;
use crate::support::cuda::*;
use crate::support::*;

/// Starts an exchange that copies `app`'s memory once an OpenCL queue has been let go, calls
/// `meanwhile`, and gives what has arrived.
fn copy_behind_a_busy_queue(app: &CudaApp, len: usize, meanwhile: impl FnOnce()) -> Vec<u8> {
    let (engine, [_, other]) = (Engine::new().unwrap(), app_contexts(0));
    let mem = other.buffer(0, &vec![0; len]);
    let queue = unsafe { engine.adopt_queue(other.queue.0) }.unwrap();
    let dst = unsafe { queue.adopt_buffer::<u8>(mem.0) }.unwrap();
    let mut exchange = engine.exchange();
    exchange.add(&app.adopt(&engine).slice(..len).unwrap(), &dst).unwrap();
    let gate = other.user_event();
    other.fill(&mem, len, 0, Some(&gate));
    exchange.start().unwrap();
    meanwhile();
    gate.set(0);
    exchange.wait_timeout(Duration::from_secs(20)).expect("it waits for nothing else").unwrap();
    other.read(&mem, len)
}

cuda_test!(
    2,
    "",
    "clear",
    fn the_per_thread_stream_is_the_callers_although_another_thread_submits() {
        let data = noise(1, MIB);
        let mut app = CudaApp::new(clferry::find("gpu:0").unwrap(), Style::Primary, MIB);
        let own = std::mem::replace(&mut app.stream, std::ptr::without_provenance_mut(2));
        app.begin_upload(&data);
        assert_same(&copy_behind_a_busy_queue(&app, MIB, || ()), &data);
        app.stream = own;
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn work_that_joins_the_stream_after_the_start_is_not_waited_for() {
        let (data, later) = (noise(1, MIB), noise(2, 8));
        let app = CudaApp::new(clferry::find("gpu:0").unwrap(), Style::Primary, MIB + 8);
        app.begin_upload(&data);
        assert_same(
            &copy_behind_a_busy_queue(&app, MIB, || app.begin_held_upload(MIB, &later)),
            &data,
        );
        cuda_tell("clear");
        assert_same(&app.download()[MIB..], &later);
    }
);

/// Calls `work` while the app's stream is captured in global mode, and asserts that the graph survives.
fn while_capturing(app: &CudaApp, work: impl FnOnce()) {
    let (mode, mut graph) = (CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, null_mut());
    app.within(|stream| unsafe { cuStreamBeginCapture_v2(stream, mode) });
    work();
    app.within(|stream| unsafe { cuStreamEndCapture(stream, &raw mut graph) });
    ok(unsafe { cuGraphDestroy(graph) });

    let mut own = mode;
    ok(unsafe { cuThreadExchangeStreamCaptureMode(&raw mut own) });
    assert_eq!(own, mode, "the thread's mode is as it was");
}

cuda_test!(
    2,
    "",
    "clear",
    fn a_capture_on_hardware_survives_an_engines_whole_life() {
        let (gpu, data) = (clferry::find(&selectors()[0]).unwrap(), noise(3, 9 * MIB));
        let [capturing, src, dst] = [0; 3].map(|_| CudaApp::new(gpu, Style::Primary, data.len()));
        src.begin_upload(&data);
        while_capturing(&capturing, || {
            for route in [Route::Staged, Route::CudaPeer] {
                let (engine, a, b) = setup_with(Engine::builder().route(route));
                let (x, y) = (a.alloc(data.len()).unwrap(), b.alloc(data.len()).unwrap());
                engine.copy(&src.adopt(&engine), &y).unwrap();
                engine.copy(&y, &x).unwrap();
                engine.copy(&x, &y).unwrap();
                engine.copy(&y, &dst.adopt(&engine)).unwrap().wait().unwrap();
            }
        });
        assert_same(&dst.download(), &data);
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_captured_stream_on_hardware_is_refused_and_its_graph_survives() {
        let (engine, a, b) = setup();
        let (app, y) = (CudaApp::new(a.info(), Style::Primary, MIB), b.alloc(MIB).unwrap());
        while_capturing(&app, || {
            let error = engine.copy(&app.adopt(&engine), &y).unwrap_err().to_string();
            assert!(error.contains("graph"), "{error}");
        });
    }
);
