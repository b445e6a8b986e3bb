//! Drivers that are within the specification, but unlike PoCL.

use clferry::{Engine, Error, Placement, Route};

use crate::layered_test;
use crate::support::layer::{count, tell};
use crate::support::*;

fn round_trip_by_every_route(len: usize) {
    for (_, engine, a, b) in each_route(&Engine::builder()) {
        let data = noise(1, len);
        let (x, back) = (a.upload(&data).unwrap(), a.alloc(len).unwrap());
        let y = b.alloc_with(len, Placement::PinnedFor(&a)).unwrap();
        engine.copy(&x, &y).unwrap();
        engine.copy(&y, &back).unwrap();
        // A short read takes the driver's own path, and so sees the device's own bytes.
        assert_holds(&y.slice(..KIB).unwrap(), &data[..KIB]);
        assert_holds(&back, &data);
    }
}

layered_test!(
    "set gpus 1; set lazy",
    fn a_driver_that_runs_nothing_until_flushed_works() {
        round_trip_by_every_route(20 * MIB);
        assert!(count("deferred") > 0);
    }
);

layered_test!(
    "set gpus 1; set shadow",
    fn a_driver_that_shadows_host_pointers_works() {
        round_trip_by_every_route(20 * MIB);
        assert!(count("shadows") > 0);
    }
);

layered_test!(
    "set gpus 2; set most 33554432",
    fn a_driver_that_allocates_only_32_mib_works() {
        round_trip_by_every_route(32 * MIB);
        let (engine, a, b) = setup();
        assert!(matches!(a.alloc::<u8>(32 * MIB + 1), Err(Error::TooLarge { .. })));
        assert_eq!(a.alloc_host::<u8>(40 * MIB).unwrap().len(), 40 * MIB);
        engine.calibrate(&a, &b).unwrap();
    }
);

/// Reads and writes disjoint parts of one buffer at once, and counts the times that the driver saw
/// a write meet another queue's command.
fn violations_from_disjoint_copies() -> i64 {
    let (engine, a, b) = setup_with(Engine::builder().route(Route::Staged));
    let data = noise(2, 8 * MIB);
    let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
    tell("set watch; hold clEnqueueWriteBuffer nth=1");
    for part in (0..4).map(|i| i * 2 * MIB..(i + 1) * 2 * MIB) {
        engine.copy(&x.slice(part.clone()).unwrap(), &y.slice(part).unwrap()).unwrap();
    }
    eventually("a write is held", || count("fired") > 0);
    std::thread::sleep(std::time::Duration::from_millis(300));
    tell("release");
    assert_holds(&y, &data);
    count("violations")
}

layered_test!(
    "set platform Unheard Of",
    fn on_an_unknown_driver_a_write_has_its_buffer_to_itself() {
        assert_eq!(violations_from_disjoint_copies(), 0);
    }
);

layered_test!(
    "",
    fn on_a_driver_that_allows_it_writes_to_one_buffer_overlap() {
        assert!(violations_from_disjoint_copies() > 0);
    }
);

/// How many times one slab is pinned for two contexts on device 0 and one on device 1.
fn pinnings_for_three_contexts() -> i64 {
    let (engine, a, b) = setup_with(Engine::builder().route(Route::Staged));
    let x = a.upload(&[1u8; 64]).unwrap();
    for device in [engine.open("0").unwrap(), b] {
        let y = device.alloc(64).unwrap();
        (0..3).for_each(|_| assert!(engine.copy(&x, &y).unwrap().wait().is_ok()));
        assert_holds(&y, &[1; 64]);
    }
    count("pinning")
}

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA",
    fn nvidia_needs_a_slab_pinned_once() {
        assert_eq!(pinnings_for_three_contexts(), 1);
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn amd_needs_it_pinned_for_each_device() {
        // The driver's own slab gives way to ordinary memory when the second device comes.
        assert_eq!(pinnings_for_three_contexts(), 1 + 2);
    }
);

layered_test!(
    "set gpus 2; set platform Unheard Of",
    fn others_need_it_pinned_in_each_context() {
        assert_eq!(pinnings_for_three_contexts(), 3);
    }
);

layered_test!(
    "set gpus 2",
    fn a_thousand_pieces_over_many_buffers_take_a_few_commands() {
        let (engine, a, b) = setup();
        let data = noise(3, 100);
        let sources: Vec<_> = (0..20).map(|_| a.upload(&data).unwrap()).collect();
        let (y, mut batch) = (b.alloc::<u8>(2000).unwrap(), engine.batch());
        (0..1000)
            .for_each(|i| batch.copy(&sources[i % 20], i % 100..i % 100 + 1, &y, 2 * i).unwrap());
        let commands = || {
            ["ReadBuffer", "WriteBuffer", "CopyBuffer", "NDRangeKernel"]
                .map(|name| count(&format!("clEnqueue{name}")))
        };
        let before = commands();
        batch.prepare().unwrap().run().unwrap();
        // Two tables and the packed bytes; two launches for twenty sources, and one for the destination.
        assert_eq!([0, 1, 2, 3].map(|i| commands()[i] - before[i]), [1, 3, 0, 3]);
        assert_holds(&y, &(0..1000).flat_map(|i| [data[i % 100], 0]).collect::<Vec<_>>());
    }
);

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA; set fussy",
    fn rectangles_that_a_driver_refuses_go_another_way() {
        use clferry::Grid;
        let (data, size) = (noise(1, 4000), [30, 9, 2]);
        let grid = Grid::slices(100, 1000).at([5, 1, 1]);
        let mut expected = vec![0; data.len()];
        for row in (0..18).map(|row| 1105 + row % 9 * 100 + row / 9 * 1000) {
            expected[row..row + 30].copy_from_slice(&data[row..row + 30]);
        }
        for (local, refusals) in [(false, 2), (true, 1)] {
            let ((engine, a, b), fired) = (setup(), count("fired"));
            let (x, y) =
                (a.upload(&data).unwrap(), if local { &a } else { &b }.alloc(data.len()).unwrap());
            (0..2).for_each(|_| {
                assert!(engine.copy_rect(&x, grid, &y, grid, size).unwrap().wait().is_ok())
            });
            assert_holds(&y, &expected);
            assert_eq!(count("fired") - fired, refusals, "each context asks once");
        }
    }
);

layered_test!(
    "set gpus 2; set platform Unknown; set watch",
    fn a_short_upload_waits_for_another_engines_write_to_the_same_buffer() {
        let ((_engine, a, _), other) = (setup(), clferry::Engine::new().unwrap());
        let x = a.alloc::<u8>(2 * MIB).unwrap();
        // SAFETY: the handles are live, and only the engines use them.
        let same = unsafe {
            other.adopt_device(a.raw_context(), a.raw_device()).unwrap().adopt_buffer::<u8>(x.raw())
        }
        .unwrap();
        tell("hold clEnqueueWriteBuffer nth=1");
        std::thread::scope(|scope| {
            scope.spawn(|| x.slice(MIB..).unwrap().write(&noise(1, MIB)).unwrap());
            eventually("the long write is held", || count("fired") == 1);
            scope.spawn(|| same.slice(..4).unwrap().write(&[1; 4]).unwrap());
            eventually("the short one has begun", || {
                other.counters().pending + other.counters().completed as usize == 1
            });
            std::thread::sleep(std::time::Duration::from_millis(50));
            tell("release");
        });
        assert_eq!((count("violations"), x.to_vec().unwrap()[3]), (0, 1));
    }
);

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA",
    fn an_array_of_1d_images_goes_through_the_host_where_the_driver_cannot_pack_it() {
        use crate::support::app::*;
        let (ferry, [a, _], size) = (Ferry::new(&[]), app_contexts(0), [30, 9, 1]);
        let (data, format) = (noise(1, 30 * 9 * 4), [cl_sys::CL_RGBA, cl_sys::CL_UNSIGNED_INT8]);
        for (kind, route) in [
            (cl_sys::CL_MEM_OBJECT_IMAGE1D_ARRAY, "staged"),
            (cl_sys::CL_MEM_OBJECT_IMAGE2D, "local"),
        ] {
            let [x, y] = [&data, &noise(2, data.len())]
                .map(|bytes| a.image(0, kind, format, size, bytes).unwrap());
            let (queue, zero) = (a.queue.0, &[0; 3]);
            // SAFETY: the handles are live.
            let code = unsafe {
                crate::support::places::clferry_copy_image(
                    ferry.0, queue, x.0, zero, queue, y.0, zero, &size,
                )
            };
            assert_eq!((code, last_route().as_str()), (0, route));
            assert_same(&a.read_image(&y, size, data.len()), &data);
        }
    }
);
