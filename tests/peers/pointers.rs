//! CUDA pointers, where only the stand-in can show what happened.

use clferry::{Engine, Error, Grid, PointerKind};

use crate::support::cuda::*;
use crate::support::*;

// The stand-in's managed addresses fault when the host touches them.
cuda_test!(
    2,
    "",
    "clear",
    fn managed_memory_moves_by_prefetch_and_device_copies() {
        let (engine, a, b) = setup();
        let data = noise(1, 5 * MIB);
        let apps = [&a, &b].map(|gpu| CudaApp::new(gpu.info(), Style::Managed, data.len()));
        let ([p, q], cpu) = ([0, 1].map(|i| apps[i].adopt(&engine)), engine.open("cpu:0").unwrap());
        let (x, y) = (cpu.upload(&data).unwrap(), cpu.alloc(data.len()).unwrap());
        assert_eq!(p.kind(), PointerKind::Managed);
        engine.copy(&x, &p).unwrap();
        engine.copy(&p, &q).unwrap();
        engine.copy(&q, &y).unwrap();
        assert_holds(&y, &data);
        assert!(cuda_count("cuMemPrefetchAsync") >= 4);
    }
);

// This one holds on real GPUs too, if the OpenCL loader is shown only a CPU driver.
cuda_test!(
    2,
    "",
    "set gpus 0; set platform Unheard Of; clear",
    fn pointers_work_through_a_pinned_pool_with_no_nvidia_opencl_driver() {
        let gpus: Vec<_> =
            clferry::devices().unwrap().iter().filter(|info| info.cuda_ordinal.is_some()).collect();
        assert!(!gpus.is_empty() && gpus.iter().all(|gpu| !gpu.has_opencl));
        let (engine, data) = (Engine::new().unwrap(), noise(2, 5 * MIB));
        assert!(
            matches!(engine.open("nvidia:0"), Err(Error::Invalid(text)) if text.contains("not installed"))
        );
        let apps = [0, gpus.len() - 1].map(|i| CudaApp::new(gpus[i], Style::Primary, data.len()));
        let ([p, q], cpu) = ([0, 1].map(|i| apps[i].adopt(&engine)), engine.open("cpu:0").unwrap());
        let (x, y) = (cpu.upload(&data).unwrap(), cpu.alloc(data.len()).unwrap());
        engine.copy(&x, &p).unwrap();
        engine.copy(&p, &q).unwrap();
        engine.copy(&q, &y).unwrap();
        assert_holds(&y, &data);
        if on_stand_in() {
            assert_eq!(gpus.len(), 2);
            assert!(cuda_count("cuMemHostRegister_v2") > 0 && cuda_count("unpinned") == 0);
        }
    }
);

crate::layered_test!(
    "",
    fn with_no_cuda_driver_a_pointer_is_refused_in_words() {
        let refused =
            unsafe { Engine::new().unwrap().adopt_cuda::<u8>(4096, 1, std::ptr::null_mut()) };
        assert!(matches!(refused, Err(Error::Invalid(text)) if text.contains("finds no GPU")));
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn rectangles_and_batches_reach_pointers() {
        let (engine, a, b) = setup();
        let (app, x) = (CudaApp::new(a.info(), Style::Primary, 6), b.upload(&[1u8, 2, 3]).unwrap());
        let (pointer, mut batch) = (app.adopt(&engine), engine.batch());
        engine.copy_rect(&x, Grid::PACKED, &pointer, Grid::rows(2), [1, 3, 1]).unwrap();
        (0..3).for_each(|i| batch.copy(&pointer, 2 * i..2 * i + 1, &pointer, 5 - 2 * i).unwrap());
        batch.prepare().unwrap().run().unwrap();
        assert_eq!(app.download(), [1, 3, 2, 2, 3, 1]);
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_null_stream_waits_for_the_current_contexts_work_on_anothers_memory() {
        let (engine, a, b) = setup();
        let ([owner, current], data) =
            ([&a, &b].map(|gpu| CudaApp::new(gpu.info(), Style::Managed, 4)), [7u8; 4]);
        let (x, none) = (a.alloc::<u8>(4).unwrap(), std::ptr::null_mut());
        current.within(|_| unsafe {
            let code = cudarc::driver::sys::cuMemcpyHtoDAsync_v2(
                owner.address,
                data.as_ptr().cast(),
                4,
                none,
            );
            engine.copy(&engine.adopt_cuda(owner.address, 4, none.cast()).unwrap(), &x).unwrap();
            code
        });
        assert_holds(&x, &data);
    }
);
