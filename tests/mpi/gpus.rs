//! Shared device memory and CUDA pointers, against the stand-in drivers.

use clferry::mpi::Path;
use clferry::{Engine, Placement};

use crate::launch::*;
use crate::support::cuda::{CudaApp, Style, cuda_count, cuda_tell, on_stand_in};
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
