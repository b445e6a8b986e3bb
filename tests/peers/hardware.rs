//! Tests that hold on real NVIDIA GPUs too. There, run them with `CLFERRY_TEST_HARDWARE=1`, and
//! with `CLFERRY_TEST_FROM` and `CLFERRY_TEST_TO` naming the GPUs, or one twice.

use std::ptr::null_mut;

use clferry::{Engine, Error, KernelArg, Placement, PointerKind, Route};
use cudarc::driver::sys::{cuCtxGetCurrent, cuMemHostRegister_v2, cuMemHostUnregister};

use crate::support::app::*;
use crate::support::cuda::*;
use crate::support::places::clferry_copy_cuda;
use crate::support::*;

unsafe extern "C" {
    fn clferry_copy_from_cuda(
        engine: Raw,
        from: Raw,
        src: u64,
        to: Raw,
        dst: Raw,
        at: usize,
        size: usize,
    ) -> i32;
    fn clferry_copy_to_cuda(
        engine: Raw,
        from: Raw,
        src: Raw,
        at: usize,
        to: Raw,
        dst: u64,
        size: usize,
    ) -> i32;
}

cuda_test!(
    2,
    "",
    "clear",
    fn kernels_on_both_sides_see_the_right_data_for_1000_rounds() {
        const STEP: &str = "kernel void step_on(global uint *v, uint k) { v[get_global_id(0)] = v[get_global_id(0)] * 3 + k; }";
        let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
        let mut model: Vec<u32> = (0..1 << 19).collect();
        let buffers = [a.upload(&model).unwrap(), b.alloc(model.len()).unwrap()];
        let kernels = [&a, &b].map(|gpu| gpu.build_kernel(STEP, "step_on").unwrap());
        for term in 0..2000u32 {
            let side = term as usize % 2;
            let args = [KernelArg::update(&buffers[side]), KernelArg::value(term)];
            unsafe { kernels[side].launch(&args, &[model.len()]) }.unwrap();
            engine.copy(&buffers[side], &buffers[1 - side]).unwrap();
            model.iter_mut().for_each(|value| *value = value.wrapping_mul(3).wrapping_add(term));
        }
        assert_same(&buffers[0].to_vec().unwrap(), &model);
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn slices_of_sources_that_come_and_go_arrive_within_one_gpu() {
        let (engine, a, _) = setup_with(Engine::builder().route(Route::CudaPeer));
        let (other, len) = (engine.open(&selectors()[0]).unwrap(), 4 * MIB);
        let (y, mut model) = (other.alloc(len).unwrap(), vec![0; len]);
        for round in 0..40 {
            // Each source is likely to get the address of the last.
            let data = noise(round as u64, len);
            let x = a.upload(&data).unwrap();
            for step in 0..22 {
                let size = (1 << (step * 7 % 22)) + round % 3;
                let [from, to] = [16, round].map(|stride| step * stride * 1001 % (len - size));
                let ends = [x.slice(from..from + size), y.slice(to..to + size)].map(Result::unwrap);
                engine.copy(&ends[0], &ends[1]).unwrap();
                model[to..to + size].copy_from_slice(&data[from..from + size]);
            }
            assert_holds(&y, &model);
        }
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn shared_and_plain_buffers_copy_in_every_mix_beside_other_work_on_them() {
        let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
        let (data, len) = (noise(1, 150 * MIB), 140 * MIB + 3);
        for (at_src, at_dst) in [Placement::Default, Placement::Plain]
            .into_iter()
            .flat_map(|src| [(src, Placement::Default), (src, Placement::Plain)])
        {
            let (x, y) = (
                a.alloc_with(data.len(), at_src).unwrap(),
                b.alloc_with(data.len(), at_dst).unwrap(),
            );
            x.write(&data).unwrap();
            let copy =
                engine.copy(&x.slice(7..7 + len).unwrap(), &y.slice(1..1 + len).unwrap()).unwrap();
            y.slice(1 + len..).unwrap().write(&data[1 + len..]).unwrap();
            assert_eq!(copy.wait().unwrap().route, Route::CudaPeer);
            assert_holds(&y, &[&[0], &data[7..7 + len], &data[1 + len..]].concat());
        }
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn an_apps_own_buffers_and_those_from_clferry_alloc_take_the_peer_route_from_c() {
        let (ferry, [a, b]) = (Ferry::new(&[3, 4]), app_contexts(0));
        let data = noise(2, 8 * MIB);
        let (x, y, z) = (
            a.buffer(cl_sys::CL_MEM_HOST_NO_ACCESS, &data),
            ferry.alloc(&b, data.len(), None),
            ferry.alloc(&a, data.len(), None),
        );
        let part = y.part(4 * MIB, 4 * MIB);
        assert_eq!(
            (ferry.copy((&a, &x, 0), (&b, &y, 0), data.len()), last_route()),
            (0, "cuda-peer".into())
        );
        let _copied = ferry.enqueue((&b, &part, 1), (&a, &z, 0), MIB, &[]).unwrap();
        assert_same(&a.read(&z, MIB), &data[4 * MIB + 1..][..MIB]);
        assert_eq!(ferry.finish(), 0);
        // What the app releases is freed with no further call, and with no engine.
        drop(ferry);
        drop((part, x, y, z));
        if on_stand_in() {
            eventually("CUDA's memory is freed", || cuda_count("live") == 0);
        }
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn pointers_copy_to_each_other_and_to_any_device_after_their_streams_work() {
        for (style, route) in [
            (Style::Primary, Route::CudaPeer),
            (Style::OwnContext, Route::CudaPeer),
            (Style::OwnContext, Route::Staged),
        ] {
            // CUDA may name one context as the owner of all memory on a GPU, which rules a peer out.
            // On one GPU, any route will do.
            let [from, to] = selectors();
            let free = from == to && route == Route::CudaPeer;
            let (forced, a, b) =
                setup_with(if free { Engine::builder() } else { Engine::builder().route(route) });
            let (engine, data) = (Engine::new().unwrap(), noise(3, 9 * MIB + 1));
            let apps = [(&a, style), (&b, Style::OwnContext), (&a, style)]
                .map(|(gpu, style)| CudaApp::new(gpu.info(), style, data.len()));
            let (y, on_cpu) = (
                b.alloc(data.len()).unwrap(),
                engine.open("cpu:0").unwrap().alloc(data.len()).unwrap(),
            );
            apps[0].begin_upload(&data);
            let [p, q] = [0, 1].map(|i| apps[i].adopt(&forced));
            let taken = forced.copy(&p, &q).unwrap().wait().unwrap().route;
            assert!(p.kind() == PointerKind::Device && (taken == route || free));
            forced.copy(&q, &y).unwrap();
            assert_holds(&y, &data);
            engine.copy(&apps[1].adopt(&engine), &on_cpu).unwrap();
            engine.copy(&on_cpu, &apps[2].adopt(&engine)).unwrap().wait().unwrap();
            assert_same(&apps[2].download(), &data);

            let mut current = null_mut();
            ok(unsafe { cuCtxGetCurrent(&raw mut current) });
            assert!(current.is_null(), "the thread's context is as it was");
        }
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn host_pointers_are_told_apart_and_bounds_are_checked() {
        let (engine, a, _) = setup();
        let (app, data) = (CudaApp::new(a.info(), Style::Primary, 4 * MIB), noise(4, 4 * MIB));
        let (device, mut pinned) = (app.adopt(&engine), vec![0u8; data.len()]);
        let adopt = |start: *const u8, len| unsafe {
            engine.adopt_cuda::<u8>(start as u64, len, app.stream)
        };
        app.within(|_| unsafe {
            cuMemHostRegister_v2(pinned.as_mut_ptr().cast(), pinned.len(), 1)
        });
        let (from, to) = (
            adopt(data.as_ptr(), data.len()).unwrap(),
            adopt(pinned.as_mut_ptr(), data.len()).unwrap(),
        );
        assert_eq!((from.kind(), to.kind()), (PointerKind::Pageable, PointerKind::Pinned));
        let copies = [engine.copy(&from, &device), engine.copy(&device, &to)];
        assert_eq!(
            copies.map(|copy| copy.unwrap().wait().unwrap().route),
            [Route::Staged, Route::Direct]
        );
        assert_same(&pinned, &data);
        app.within(|_| unsafe { cuMemHostUnregister(pinned.as_mut_ptr().cast()) });

        assert!(matches!(adopt((app.address + 1) as _, 4 * MIB), Err(Error::OutOfBounds { .. })));
        assert!(matches!(adopt(null_mut(), 1), Err(Error::Invalid(_))));
        let inner = adopt((app.address + 5) as _, 10).unwrap();
        assert!(matches!(
            engine.copy(&device.slice(..10).unwrap(), &inner),
            Err(Error::Overlap { .. })
        ));
        assert_eq!(
            engine.copy(&device.slice(15..25).unwrap(), &inner).unwrap().wait().unwrap().route,
            Route::Local
        );
        assert_same(&app.download()[5..15], &data[15..25]);
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn pointers_copy_from_c() {
        let (ferry, [context, _], data) = (Ferry::new(&[]), app_contexts(0), noise(5, 3 * MIB));
        let apps = [0, 1, 0].map(|i| {
            CudaApp::new(clferry::find(&selectors()[i]).unwrap(), Style::Primary, data.len())
        });
        let (mem, [p, q, r], len) =
            (context.buffer(0, &vec![0; data.len() + 1]), &apps, data.len());
        p.begin_upload(&data);
        unsafe {
            assert_eq!(
                clferry_copy_cuda(ferry.0, p.stream, p.address, null_mut(), q.address, len),
                0,
                "{}",
                last_error()
            );
            assert_eq!(
                clferry_copy_from_cuda(
                    ferry.0,
                    q.stream,
                    q.address,
                    context.queue.0,
                    mem.0,
                    1,
                    len
                ),
                0
            );
            assert_eq!(
                clferry_copy_to_cuda(ferry.0, context.queue.0, mem.0, 1, r.stream, r.address, len),
                0
            );
            assert_eq!(
                clferry_copy_cuda(ferry.0, p.stream, p.address, q.stream, 0, len),
                cl_sys::CL_INVALID_VALUE
            );
        }
        assert_same(&r.download(), &data);
    }
);
