//! AMD, Intel and integrated GPUs, under the rules in `tests/drivers/layer/host_memory.rs`.

use cl_sys::{CL_MEM_HOST_NO_ACCESS, CL_MEM_OBJECT_IMAGE3D, CL_RGBA, CL_UNSIGNED_INT8};
use clferry::{Device, Engine, Grid, Placement, Route};
use itertools::iproduct;

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{count, warnings};
use crate::support::places::*;
use crate::support::*;

fn copy_both_ways(engine: &Engine, a: &Device, b: &Device) {
    let data = noise(1, 6 * MIB);
    let (x, y, back) =
        (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap(), a.alloc(data.len()).unwrap());
    engine.copy(&x, &y).unwrap();
    engine.copy(&y, &back).unwrap();
    assert_holds(&back, &data);
}

#[track_caller]
fn assert_all_was_pinned() {
    assert_eq!((count("unpinned"), count("device copies"), warnings()), (0, 0, vec![]));
}

/// Uses the pool with the first GPU alone, then with both, and then pinned buffers with both.
fn everything_is_pinned_for_both_gpus() {
    warnings();
    let (engine, data) = (Engine::new().unwrap(), noise(2, 5 * MIB + 1));
    let a = engine.open("0").unwrap();
    let (x, early) = (a.upload(&data).unwrap(), a.alloc_host::<u8>(data.len()).unwrap());
    let b = engine.open("1").unwrap();
    copy_both_ways(&engine, &a, &b);
    let y = b.alloc(data.len()).unwrap();
    for host in [early, a.alloc_host(data.len()).unwrap()] {
        y.write(&vec![0; data.len()]).unwrap();
        engine.copy(&x, &host).unwrap();
        engine.copy(&host, &y).unwrap();
        assert_holds(&y, &data);
    }
    assert_all_was_pinned();
}

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn two_amd_cards_share_pinned_memory() {
        everything_is_pinned_for_both_gpus();
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated; set old-rocm",
    fn old_rocm_is_never_asked_to_pin_its_own_memory() {
        everything_is_pinned_for_both_gpus();
    }
);

layered_test!(
    "set gpus 2; set platform Intel(R) OpenCL Graphics",
    fn two_intel_cards_share_pinned_memory() {
        everything_is_pinned_for_both_gpus();
    }
);

layered_test!(
    "set gpus 2; set platform NVIDIA CUDA; set platform-1 AMD Accelerated",
    fn a_second_vendor_can_join_later() {
        everything_is_pinned_for_both_gpus();
    }
);

layered_test!(
    "set gpus 2; set integrated; set platform AMD Accelerated",
    fn integrated_gpus_are_pinned_for_and_not_mapped() {
        everything_is_pinned_for_both_gpus();
    }
);

layered_test!(
    "set gpus 2; set integrated; set platform AMD Accelerated; set old-rocm",
    fn an_integrated_gpu_maps_a_buffer_in_host_memory() {
        warnings();
        let ((engine, a, b), data) = (setup(), noise(3, 8 * MIB));
        let (x, y) =
            (a.upload(&data).unwrap(), b.alloc_with(data.len(), Placement::PinnedFor(&a)).unwrap());
        assert_eq!(engine.copy(&x, &y).unwrap().wait().unwrap().route, Route::Mapped);
        assert_holds(&y, &data);
        assert_all_was_pinned();
    }
);

layered_test!(
    "set gpus 2; set platform Intel(R) OpenCL Graphics",
    fn an_apps_two_contexts_on_one_intel_card_share_the_pool() {
        warnings();
        let (ferry, data) = (Ferry::new(&[]), noise(4, 6 * MIB));
        let [a, b] = [0; 2].map(|at| AppContext::new(&[raw_devices()[at]], 0));
        let (x, y) = (a.buffer(0, &data), b.buffer(0, &vec![0; data.len()]));
        assert_eq!(ferry.copy((&a, &x, 0), (&b, &y, 0), data.len()), 0);
        assert_all_was_pinned();
        assert_same(&b.read(&y, data.len()), &data);
    }
);

layered_test!(
    "set gpus 2; set platform Intel(R) OpenCL Graphics",
    fn memory_that_intel_would_copy_to_pin_is_staged() {
        let ((engine, a, _), mut data) = (setup(), noise(5, 2 * MIB + 1));
        let (x, expected) = (a.alloc(data.len()).unwrap(), data.clone());
        let report = a.pin_during(&mut data, |host| engine.copy(host, &x).unwrap().wait()).unwrap();
        assert_eq!((report.route, count("device copies")), (Route::Staged, 0));
        assert_holds(&x, &expected);
    }
);

/// Copies 40 rows between two arrays, and checks all bytes.
fn copy_rows(engine: &Engine, [a, b]: [&Device; 2], width: usize, pitch: usize) {
    let (data, grid) = (noise(6, 40 * pitch), Grid::rows(pitch));
    let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
    engine.copy_rect(&x, grid, &y, grid, [width, 40, 1]).unwrap();
    let kept = |(at, &byte): (usize, &u8)| if at % pitch < width { byte } else { 0 };
    assert_holds(&y, &data.iter().enumerate().map(kept).collect::<Vec<_>>());
}

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn rocm_gets_only_rectangles_whose_pitches_are_multiples_of_four() {
        let (engine, a, b) = setup();
        for (width, pitch, commands) in [(1000, 1024, 1), (1000, 1022, 0), (999, 1024, 0)] {
            let before = count("clEnqueueReadBufferRect");
            copy_rows(&engine, [&a, &b], width, pitch);
            assert_eq!(count("clEnqueueReadBufferRect") - before, commands, "{width}, {pitch}");
        }
    }
);

layered_test!(
    "set gpus 2; set platform Intel(R) OpenCL Graphics; set platform-1 AMD Accelerated",
    fn intel_alone_builds_kernels_for_buffers_past_4_gib() {
        let (engine, a, b) = setup();
        let both = [a.upload(&[1, 2]).unwrap(), b.upload(&[3, 4]).unwrap()];
        let group = engine.group(&[a, b.clone()]).unwrap();
        group.all_reduce(clferry::Reduction::Sum, &both, &both).unwrap().wait().unwrap();
        assert_eq!(both[0].to_vec().unwrap(), [4, 6]);
        let before = count("builds past 4 GiB");
        copy_rows(&engine, [&b, &b], 3, 7);
        assert!(before > 0 && count("builds past 4 GiB") == before);
        assert!(count("clBuildProgram") > before);
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated; set mipmaps",
    fn level_0_of_an_image_goes_to_and_from_any_offset_of_a_buffer_on_rocm() {
        let (ferry, [a, b], size) = (Ferry::new(&[]), app_contexts(0), [31, 20, 3]);
        let (data, format) = (noise(8, 31 * 20 * 3 * 4), [CL_RGBA, CL_UNSIGNED_INT8]);
        for (other, flags, offset) in iproduct!([&a, &b], [0, CL_MEM_HOST_NO_ACCESS], [1, 2, 3]) {
            let image = |bytes: &Vec<u8>| {
                a.image(flags, CL_MEM_OBJECT_IMAGE3D, format, size, bytes).unwrap()
            };
            let zeros = vec![0; data.len() + offset];
            let ([x, y], [first, second]) =
                ([&data, &zeros].map(image), [0; 2].map(|_| other.buffer(0, &zeros)));
            let copy = |src: &Rect, dst: &Rect| {
                // SAFETY: the handles are live.
                assert_eq!(unsafe { clferry_copy_image_rect(ferry.0, src, dst, &size) }, 0);
            };
            let packed = |buffer| Rect(on(other, buffer, offset), [0; 3], 0, 0);
            copy(&in_image(&a, &x, [0; 3]), &packed(&first));
            copy(&packed(&first), &in_image(&a, &y, [0; 3]));
            copy(&in_image(&a, &y, [0; 3]), &packed(&second));
            for buffer in [&first, &second] {
                assert_same(&other.read(buffer, zeros.len())[offset..], &data);
            }
        }
        assert_eq!(count("levels"), 0);
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated; set no-compiler",
    fn commands_move_what_a_kernel_that_does_not_build_would() {
        let (engine, a, b) = setup();
        copy_rows(&engine, [&a, &b], 3, 7);
        let (data, mut batch) = (noise(7, 200), engine.batch());
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(200).unwrap());
        (0..100).for_each(|i| batch.copy(&x, 2 * i..2 * i + 1, &y, 2 * i).unwrap());
        batch.prepare().unwrap().run().unwrap();
        assert_holds(&y, &data.chunks(2).flat_map(|pair| [pair[0], 0]).collect::<Vec<_>>());
        assert_eq!(count("clBuildProgram"), 2, "each context tries once");
    }
);

layered_test!(
    "set gpus 2; set platform rusticl",
    fn a_wait_on_old_mesa_does_not_lock_out_the_thread_that_it_waits_for() {
        let (ferry, [a, b], [c, d]) = (Ferry::new(&[]), app_contexts(0), app_contexts(0));
        let [x, y, p, q] =
            [(&a, 1), (&b, 0), (&c, 2), (&d, 0)].map(|(context, byte)| context.buffer(0, &[byte]));
        for in_queue in [false, true] {
            let (event, markers) = (a.user_event(), count("clEnqueueMarkerWithWaitList"));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    let _earlier = in_queue.then(|| a.fill(&x, 1, 1, Some(&event)));
                    let after = if in_queue { vec![] } else { vec![&event] };
                    ferry.enqueue((&a, &x, 0), (&b, &y, 0), 1, &after).unwrap();
                });
                eventually("it waits", || {
                    !in_queue || count("clEnqueueMarkerWithWaitList") > markers
                });
                std::thread::sleep(std::time::Duration::from_millis(100));
                assert_eq!(ferry.copy((&c, &p, 0), (&d, &q, 0), 1), 0);
                event.set(0);
            });
        }
        assert_eq!([b.read(&y, 1), d.read(&q, 1)], [[1], [2]]);
    }
);
