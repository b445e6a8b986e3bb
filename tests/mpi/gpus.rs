//! Shared device memory and CUDA pointers, against the stand-in drivers.

use clferry::mpi::{Path, Region};
use clferry::{Engine, Grid, Placement, Reduction, Route};

use crate::launch::*;
use crate::support::cuda::{CudaApp, Style, cuda_count, cuda_tell, on_stand_in};
use crate::support::ends::Kind;
use crate::support::*;

const LEN: usize = 40 * MIB + 1;

const fn on(cuda: &'static str) -> Job {
    let layer = Some("set gpus 2; set platform NVIDIA CUDA; delay clEnqueueReadBuffer us=10000");
    Job { layer, cuda: Some(cuda), ..TWO }
}

/// Both ways, twice, and gives the path that came in last.
fn exchange(Rank { comm, device, rank, peer, .. }: &Rank, placement: Placement<'_>) -> Path {
    let [x, y] = [(); 2].map(|()| device.alloc_with::<u8>(LEN, placement).unwrap());
    let round = |round: i32| {
        x.write(&noise((round * 8 + rank) as u64, LEN)).unwrap();
        let path = comm.send_recv(&x, *peer, &y, *peer, 0).unwrap().path;
        assert_holds(&y, &noise((round * 8 + peer) as u64, LEN));
        path
    };
    [0, 1].map(round)[1]
}

mpi_test!(
    [on("gpus=2 slow-link")],
    fn shared_and_plain_buffers_go_through_device_memory() {
        layer::warnings();
        let own = join();
        for placement in [Placement::Default, Placement::Plain] {
            assert_eq!(exchange(&own, placement), Path::SharedDevice, "{:?}", layer::warnings());
        }
        assert_eq!(layer::warnings(), [""; 0]);
        drop(own);
        if on_stand_in() {
            eventually("all of CUDA's objects are freed", || cuda_count("live") == 0);
        }
    }
);

mpi_test!(
    [on("gpus=2 slow-link blind:0>1"), on("gpus=2 slow-link closed:1>0")],
    fn a_direction_that_fails_its_probe_warns_once_and_takes_the_ring() {
        layer::warnings();
        let own = join();
        let path = exchange(&own, Placement::Default);
        assert_eq!(
            (path, layer::warnings().len()),
            if own.first { (Path::SharedDevice, 0) } else { (Path::SharedRing, 1) },
            "{:?}",
            layer::warnings()
        );
    }
);

mpi_test!(
    [on("gpus=2 slow-link")],
    fn one_rank_with_peer_routes_off_keeps_both_off_device_memory() {
        let own = join_with(
            Engine::builder().peer_routes(mpi::traits::Communicator::rank(&world()) == 0),
        );
        assert_eq!(exchange(&own, Placement::Default), Path::SharedRing);
        assert_eq!(cuda_count("cuMemImportFromShareableHandle"), 0);
    }
);

mpi_test!(
    [on("gpus=2"), Job { tcp: true, ..on("gpus=2") }],
    fn messages_and_exchanges_wait_for_the_streams_work_before_the_call_and_for_no_later() {
        let Rank { comm, engine, device, rank, peer, .. } = join();
        for (len, by_exchange) in itertools::iproduct!([100, 9 * MIB], [false, true]) {
            let apps = [(); 2].map(|()| CudaApp::new(device.info(), Style::Primary, len + 1));
            let (data, old) = (noise(rank as u64, len), vec![7; len]);
            apps[0].begin_upload(&data);
            apps[1].begin_upload(&old);
            let [x, y] = apps.each_ref().map(|app| app.adopt(&engine).slice(..len).unwrap());
            let hold_both = || apps.iter().for_each(|app| app.begin_held_upload(len, &[1]));
            if by_exchange {
                let mut exchange = engine.exchange();
                exchange.add_send(&comm, &x, peer, 0).unwrap();
                exchange.add_recv(&comm, &y, peer, 0).unwrap();
                exchange.start().unwrap();
                hold_both();
                exchange.wait().unwrap();
            } else {
                let requests = [comm.irecv(&y, peer, 0).unwrap(), comm.isend(&x, peer, 0).unwrap()];
                hold_both();
                requests.iter().for_each(|request| _ = request.wait().unwrap());
            }
            cuda_tell("clear");
            apps[0].download();
            assert_same(&apps[1].download()[..len], &noise(peer as u64, len));
        }
    }
);

mpi_test!(
    [on("gpus=2 slow-link"), Job { tcp: true, ..on("gpus=2 slow-link") }],
    fn managed_memory_travels_untouched_by_the_host() {
        // The stand-in's device addresses fault when the host touches them.
        let Rank { comm, engine, device, rank, peer, .. } = join();
        for len in [100, MIB, LEN] {
            let [x, y] = [(); 2].map(|()| CudaApp::new(device.info(), Style::Managed, len));
            let data = noise(rank as u64, len);
            x.begin_upload(&data);
            comm.send_recv(&x.adopt(&engine), peer, &y.adopt(&engine), peer, 0).unwrap();
            assert_same(&y.download(), &noise(peer as u64, len));
        }
        assert!(cuda_count("cuMemPrefetchAsync") > 0);
    }
);

mpi_test!(
    [on("gpus=2 slow-copies")],
    fn a_slow_probe_counts_only_between_two_gpus() {
        let mut own = join();
        assert_eq!(exchange(&own, Placement::Default), Path::SharedRing);
        own.comm = clferry::mpi::Communicator::new(&own.engine, &world()).unwrap();
        own.device = own.engine.open("0").unwrap();
        assert_eq!(exchange(&own, Placement::Default), Path::SharedDevice);
    }
);

mpi_test!(
    [on("gpus=2"), Job { tcp: true, ..on("gpus=2") }],
    fn blocks_on_hardware_lie_in_any_mix_of_memory() {
        let (pointer, seeds) = (Kind::Cuda(0, Style::Primary), if on_stand_in() { 4 } else { 60 });
        let other = Kind::Cuda(0, if on_stand_in() { Style::Managed } else { Style::Pooled });
        crate::blocks::check_random_blocks(&[pointer], seeds);
        crate::blocks::check_random_blocks(&[pointer, Kind::Host, other, Kind::OpenCl(0)], seeds);
    }
);

mpi_test!(
    [on("gpus=2 slow-link")],
    fn exchanges_and_reductions_on_hardware_go_through_device_memory() {
        layer::warnings();
        let Rank { comm, engine, device, rank, peer, .. } = &join();
        let (rows, width, pitch) = (KIB, 5 * KIB, 6 * KIB);
        let apps = [(); 2].map(|()| CudaApp::new(device.info(), Style::Primary, rows * pitch));
        let [x, y] = apps.each_ref().map(|app| app.adopt(engine));
        let [src, dst] =
            [&x, &y].map(|end| Region::rect(end, Grid::rows(pitch), [width, rows, 1]).unwrap());
        let (mut exchange, mut imports) = (engine.exchange(), Vec::new());
        exchange.add_send(comm, src, *peer, 0).unwrap();
        exchange.add_recv(comm, dst, *peer, 0).unwrap();
        for step in 0..4 {
            let [own, other] =
                [rank, peer].map(|rank| noise((10 * step + rank) as u64, rows * pitch));
            apps.iter().for_each(|app| app.begin_upload(&own));
            exchange.start().and_then(|()| exchange.join()).unwrap();
            let expected =
                (0..own.len()).map(|at| if at % pitch < width { other[at] } else { own[at] });
            assert_same(&apps[1].download(), &expected.collect::<Vec<_>>());
            assert_eq!(exchange.wait().unwrap().route, Route::SharedDevice);
            imports.extend(on_stand_in().then(|| cuda_count("cuMemImportFromShareableHandle")));
        }
        assert!(
            imports.iter().all(|count| *count == imports[0]),
            "it maps its neighbour's slots once"
        );

        let (app, values) = (
            CudaApp::new(device.info(), Style::Primary, 10 * MIB),
            vec![1.0 + *rank as f32; 10 * MIB / 4],
        );
        let sums =
            unsafe { engine.adopt_cuda::<f32>(app.address, values.len(), app.stream) }.unwrap();
        for round in 0..2 {
            let downloads = || on_stand_in().then(|| cuda_count("cuMemcpyDtoHAsync_v2"));
            let before = downloads();
            app.begin_upload(bytemuck::cast_slice(&values));
            comm.all_reduce(Reduction::Mean, &sums, &sums).unwrap();
            assert!(round == 0 || downloads() == before);
            assert_same(&app.download(), bytemuck::cast_slice(&vec![1.5f32; values.len()]));
        }
        assert_eq!(layer::warnings(), [""; 0]);
    }
);

mpi_test!(
    [on("gpus=2 slow-link blind:0>1")],
    fn an_exchange_takes_the_ring_in_a_direction_that_fails_its_probe() {
        layer::warnings();
        let Rank { comm, engine, device, rank, peer, first } = &join();
        let ([x, y], mut exchange) =
            ([(); 2].map(|()| device.alloc::<u8>(LEN).unwrap()), engine.exchange());
        exchange.add_send(comm, &x, *peer, 0).unwrap();
        exchange.add_recv(comm, &y, *peer, 0).unwrap();
        for step in 0..2 {
            x.write(&noise((10 * step + rank) as u64, LEN)).unwrap();
            exchange.run().unwrap();
            assert_holds(&y, &noise((10 * step + peer) as u64, LEN));
        }
        assert_eq!(layer::warnings().len(), usize::from(!first));
    }
);

mpi_test!(
    [on("gpus=2 slow-link")],
    fn memory_in_an_apps_own_context_takes_the_ring() {
        layer::warnings();
        let Rank { comm, engine, device, rank, peer, .. } = &join();
        let (app, data) =
            (CudaApp::new(device.info(), Style::OwnContext, 5 * MIB), noise(*rank as u64, 5 * MIB));
        let (x, mut exchange) = (app.adopt(engine), engine.exchange());
        exchange.add_send(comm, &x, *peer, 0).unwrap();
        exchange.add_recv(comm, &x, *peer, 0).unwrap();
        app.begin_upload(&data);
        assert_eq!(
            (exchange.run().unwrap().route, layer::warnings().len()),
            (Route::SharedRing, 0)
        );
        assert_same(&app.download(), &noise(*peer as u64, 5 * MIB));
    }
);

mpi_test!(
    [on("gpus=2")],
    fn a_step_behind_a_busy_stream_leaves_a_small_pool_to_other_copies() {
        let Rank { comm, engine, device, peer, .. } =
            &join_with(Engine::builder().pinned_budget(16 * KIB));
        let [busy, idle] = [(); 2].map(|()| CudaApp::new(device.info(), Style::Primary, 64 * KIB));
        let (x, y) = (busy.adopt(engine), device.alloc::<u8>(64 * KIB).unwrap());
        let mut exchanges = [(); 4].map(|()| engine.exchange());
        for (number, exchange) in exchanges.iter_mut().enumerate() {
            let part =
                |half| x.slice((2 * number + half) * 2 * KIB..).unwrap().slice(..2 * KIB).unwrap();
            exchange.add_send(comm, &part(0), *peer, 0).unwrap();
            exchange.add_recv(comm, &part(1), *peer, 0).unwrap();
            exchange.run().unwrap();
        }
        busy.begin_held_upload(0, &[1]);
        exchanges.iter().for_each(|exchange| exchange.start().unwrap());
        let unrelated = engine.copy(&idle.adopt(engine), &y).unwrap();
        let ended = unrelated.wait_timeout(DEADLINE);
        cuda_tell("clear");
        assert!(matches!(ended, Some(Ok(_))));
        exchanges.iter().for_each(|exchange| _ = exchange.wait().unwrap());
    }
);
