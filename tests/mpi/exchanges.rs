//! Exchanges with messages.

use std::sync::atomic::Ordering::Relaxed;

use clferry::mpi::{Communicator, Path, Region};
use clferry::{Compression, Engine, Error, Grid, Route};
use itertools::iproduct;
use mpi::traits::Communicator as _;

use crate::failures::{GPUS, under};
use crate::launch::*;
use crate::support::app::{AppContext, raw_devices};
use crate::support::layer::tell;
use crate::support::*;

mpi_test!(
    [ALL[0], ALL[1], ALL[2], GPUS[0], GPUS[1]],
    fn a_step_is_a_few_chunks_however_many_pieces_it_has() {
        let Rank { comm, engine, device, rank, peer, .. } = &join();
        let (x, y, mut exchange) =
            (device.alloc::<u8>(4 * MIB).unwrap(), device.alloc(500).unwrap(), engine.exchange());
        // The long piece swaps in place. The short ones are gathered from a column, and arrive as one.
        let (long, corner) = (x.slice(MIB..).unwrap(), x.slice(1..2).unwrap());
        exchange.add_recv(comm, &long, *peer, 9).unwrap();
        for row in 0..500 {
            exchange.add_send(comm, &x.slice(row * 100..=row * 100).unwrap(), *peer, 3).unwrap();
        }
        exchange.add_send(comm, &long, *peer, 9).unwrap();
        exchange.add_recv(comm, &y, *peer, 3).unwrap();
        exchange.add(&x.slice(MIB..=MIB).unwrap(), &corner).unwrap();
        for step in 0..5 {
            let [own, other] = [rank, peer].map(|rank| noise((10 * step + rank) as u64, 4 * MIB));
            x.write(&own).unwrap();
            let before = SENT[0].load(Relaxed);
            let report = match step % 3 {
                0 => exchange.run(),
                1 => exchange.start().and_then(|()| exchange.wait()),
                _ => exchange.start().and_then(|()| exchange.join()).and_then(|()| exchange.wait()),
            }
            .unwrap();
            // Over the network, each chunk is a frame and its bytes.
            let most = if host_path() == Path::Network { 2 * 8 } else { 0 };
            assert!(step == 0 || SENT[0].load(Relaxed) - before <= most);
            let route =
                if host_path() == Path::Network { Route::Network } else { Route::SharedRing };
            assert_eq!((report.route, report.bytes), (route, 2 * (3 * MIB + 500) + 1));
            assert_holds(&long, &other[MIB..]);
            assert_holds(&y, &other.iter().copied().step_by(100).take(500).collect::<Vec<_>>());
            assert_holds(&corner, &own[MIB..=MIB]);
        }
        assert!(matches!(exchange.add_send(comm, &y, *peer, 0), Err(Error::BadHandle { .. })));
        let elsewhere =
            std::thread::scope(|scope| scope.spawn(|| exchange.start()).join().unwrap());
        assert!(elsewhere.unwrap_err().to_string().contains("only the thread"));
    }
);

mpi_test!(
    PAIRS,
    fn a_rank_that_only_sends_never_overwrites_what_is_still_being_read() {
        let Rank { comm, engine, device, peer, first, .. } = &join();
        let (x, mut exchange) = (device.alloc::<u8>(MIB).unwrap(), engine.exchange());
        if *first {
            exchange.add_send(comm, &x, *peer, 0)
        } else {
            exchange.add_recv(comm, &x, *peer, 0)
        }
        .unwrap();
        for step in 0..6 {
            if *first {
                x.write(&noise(step, MIB)).unwrap();
            }
            exchange.start().unwrap();
            std::thread::sleep(std::time::Duration::from_millis(if *first { 0 } else { 20 }));
            exchange.wait().unwrap();
            assert_holds(&x, &noise(step, MIB));
        }
    }
);

mpi_test!(
    ALL,
    fn halos_follow_a_cartesian_communicator() {
        let (world, engine) = (world(), Engine::new().unwrap());
        let counts = [2, 1, world.size() / 2];
        let cartesian =
            world.create_cartesian_communicator(&counts, &[true, true, false], false).unwrap();
        let comm = Communicator::new(&engine, &cartesian).unwrap();
        let (size, grid) = ([9, 4, 7], comm.decompose([9, 4, 7], [2, 1, 1]).unwrap().corners(true));
        let block = comm.block(&grid).unwrap();
        let at = cartesian.rank_to_coordinates(comm.rank());
        assert_eq!(block.origin, [5 * at[0] as usize, 0, 4 * at[2] as usize]);

        let [px, py, pz] = block.padded;
        let cells = |with_halo: bool| -> Vec<i32> {
            let value = |(z, y, x)| {
                let inside = [(x, 2), (y, 1), (z, 1)].map(|(at, halo)| at as i32 - halo);
                let [x, y, z] = [0, 1, 2].map(|axis| inside[axis] + block.origin[axis] as i32);
                let is_own =
                    (0..3).all(|axis| (0..block.size[axis] as i32).contains(&inside[axis]));
                let is_filled = is_own || with_halo && (0..size[2]).contains(&z);
                if is_filled {
                    x.rem_euclid(size[0]) + 10 * y.rem_euclid(size[1]) + 100 * z
                } else {
                    -1
                }
            };
            iproduct!(0..pz, 0..py, 0..px).map(value).collect()
        };
        let (device, mut exchange) = (comm.open_device().unwrap(), engine.exchange());
        let fields = [(); 2].map(|()| device.upload(&cells(false)).unwrap());
        fields.iter().for_each(|field| exchange.add_rank_halos(&comm, &grid, field, 0).unwrap());
        assert!(exchange.add_rank_halos(&comm, &grid, &fields[0].slice(1..).unwrap(), 0).is_err());
        exchange.run().unwrap();
        fields.iter().for_each(|field| assert_eq!(field.to_vec().unwrap(), cells(true)));
    }
);

mpi_test!(
    PAIRS,
    fn a_mismatch_fails_both_ranks_and_writes_nothing() {
        let Rank { comm, engine, device, peer, first, .. } = &join();
        let x = device.upload(&noise((*first).into(), 100)).unwrap();
        for (len, tag) in [(99, 0), (100, 1)] {
            let mut exchange = engine.exchange();
            if *first {
                exchange.add_send(comm, &x, *peer, 0)
            } else {
                exchange.add_recv(comm, &x.slice(..len).unwrap(), *peer, tag)
            }
            .unwrap();
            for _ in 0..2 {
                let error = exchange.run().unwrap_err().to_string();
                assert!(
                    error.contains("do not match: with tag 0, rank 0 sends 100 bytes"),
                    "{error}"
                );
            }
        }
        let mut overlapping = engine.exchange();
        overlapping.add_recv(comm, &x, *peer, 0).unwrap();
        overlapping
            .add_recv(comm, Region::rect(&x, Grid::rows(10), [1, 5, 1]).unwrap(), comm.rank(), 0)
            .unwrap();
        assert!(matches!(overlapping.run(), Err(Error::Overlap { .. })));
        assert_holds(&x, &noise((*first).into(), 100));
    }
);

mpi_test!(
    PAIRS,
    fn a_neighbour_that_leaves_gives_an_error_and_no_hang() {
        for way in ["cancels", "destroys", "closes", "never starts"] {
            let Rank { comm, engine, device, peer, first, .. } = join();
            let (x, mut exchange) = (device.alloc::<u8>(MIB).unwrap(), engine.exchange());
            exchange
                .add_send(&comm, &x, peer, 0)
                .and_then(|()| exchange.add_recv(&comm, &x, peer, 0))
                .unwrap();
            if way != "never starts" {
                exchange.run().unwrap();
            }
            if first {
                if way == "cancels" {
                    comm.recv(&x.slice(..0).unwrap(), peer, 0).unwrap();
                    // The other rank may have sent this step's message before it cancelled.
                    let _ = exchange.run();
                }
                assert!(matches!(exchange.run(), Err(Error::Remote { .. })), "{way}");
            } else if way == "cancels" {
                exchange.start().unwrap();
                exchange.cancel();
                assert!(matches!(exchange.wait(), Err(Error::Cancelled)));
                comm.send(&x.slice(..0).unwrap(), peer, 0).unwrap();
                assert!(exchange.start().is_err());
            } else if way == "destroys" {
                exchange = engine.exchange();
            }
            drop((comm, exchange));
        }
    }
);

mpi_test!(
    under(""),
    fn a_failed_read_fails_the_step_on_both_ranks_and_the_next_one_works() {
        let Rank { comm, engine, device, rank, peer, first, .. } = &join();
        // The failure races with the other direction's handshake.
        for (len, _) in iproduct!([999, 100 * KIB], 0..10) {
            let [x, y] = [(); 2].map(|()| device.alloc::<u8>(len).unwrap());
            let mut exchange = engine.exchange();
            exchange.add_send(comm, &x, *peer, 0).unwrap();
            exchange.add_recv(comm, &y, *peer, 0).unwrap();
            tell(if *first { "fail clEnqueueReadBuffer nth=1" } else { "" });
            assert!(exchange.run().unwrap_err().to_string().contains("clEnqueueReadBuffer"));
            x.write(&noise(*rank as u64, len)).unwrap();
            exchange.run().unwrap();
            assert_holds(&y, &noise(*peer as u64, len));
        }
    }
);

mpi_test!(
    [Job { ranks: 6, ..PAIRS[1] }],
    fn closing_sends_only_to_neighbours() {
        let Rank { comm, device, peer, .. } = join();
        let (x, y) = (device.alloc::<u8>(1).unwrap(), device.alloc::<u8>(1).unwrap());
        comm.send_recv(&x, peer, &y, peer, 0).unwrap();
        let before = SENT[0].load(Relaxed);
        drop(comm);
        assert_eq!(SENT[0].load(Relaxed) - before, 1);
    }
);

mpi_test!(
    PAIRS,
    fn a_refused_first_start_never_pairs_the_neighbour_with_the_next_exchange() {
        let Rank { comm, engine, device, rank, peer, first, .. } = &join();
        let x = device.upload(&noise(*rank as u64, 100)).unwrap();
        let [y, z] = [(); 2].map(|()| device.upload(&[7; 100]).unwrap());
        let [mut refused, next] = [&y, &z].map(|dst| {
            let mut exchange = engine.exchange();
            exchange.add_send(comm, &x, *peer, 0).unwrap();
            exchange.add_recv(comm, dst, *peer, 0).unwrap();
            exchange
        });
        if *first {
            refused.add(&x, &y).unwrap();
            assert!(matches!(refused.start(), Err(Error::Overlap { .. })));
        } else {
            assert!(matches!(refused.run(), Err(Error::Remote { rank: 0, .. })));
        }
        next.run().unwrap();
        assert_holds(&y, &[7; 100]);
        assert_holds(&z, &noise(*peer as u64, 100));
    }
);

mpi_test!(
    PAIRS,
    fn a_step_of_compressible_data_is_compressed() {
        let Rank { comm, engine, device, rank, peer, .. } =
            &join_with(Engine::builder().compression(Compression::Always));
        let [x, y] = [(); 2].map(|()| device.alloc::<u8>(4 * MIB).unwrap());
        let mut exchange = engine.exchange();
        for (tag, part) in (0..).zip([0..3 * MIB, 3 * MIB..3 * MIB + 5, 3 * MIB + 5..4 * MIB]) {
            exchange.add_send(comm, &x.slice(part.clone()).unwrap(), *peer, tag).unwrap();
            exchange.add_recv(comm, &y.slice(part).unwrap(), *peer, tag).unwrap();
        }
        for (step, fill) in (0..).zip([compressible, noise, compressible]) {
            x.write(&fill(10 * step + *rank as u64, x.len())).unwrap();
            let report = exchange.run().unwrap();
            assert_eq!(report.link_bytes < report.bytes / 2, step != 1, "{report:?}");
            assert_holds(&y, &fill(10 * step + *peer as u64, y.len()));
        }
    }
);

mpi_test!(
    under(""),
    fn a_queue_that_cannot_be_marked_fails_the_step_on_both_ranks() {
        let Rank { comm, engine, rank, peer, first, .. } = &join();
        let own = AppContext::new(&raw_devices()[..1], 0);
        let mems = [(); 2].map(|()| own.buffer(0, &[0; 8]));
        let queue = unsafe { engine.adopt_queue(own.queue.0) }.unwrap();
        let [x, y] = mems.each_ref().map(|mem| unsafe { queue.adopt_buffer::<u8>(mem.0) }.unwrap());
        let mut exchange = engine.exchange();
        exchange.add_send(comm, &x, *peer, 0).unwrap();
        exchange.add_recv(comm, &y, *peer, 0).unwrap();
        for step in 0..4 {
            x.write(&[10 * step + *rank as u8; 8]).unwrap();
            let fails = step % 2 == 0;
            tell(if *first && fails { "fail clEnqueueMarker nth=1" } else { "" });
            let outcome = exchange.start().and_then(|()| exchange.wait());
            assert_eq!(outcome.is_err(), fails, "{outcome:?}");
            assert!(fails || y.to_vec().unwrap() == [10 * step + *peer as u8; 8]);
        }
    }
);

mpi_test!(
    [TWO],
    fn a_start_that_finds_its_bytes_in_use_can_be_repeated() {
        let Rank { comm, engine, device, rank, peer, first, .. } = &join();
        let (x, mut exchange) = (device.upload(&[*rank as u8]).unwrap(), engine.exchange());
        exchange.add_send(comm, &x, *peer, 0).unwrap();
        exchange.add_recv(comm, &x, *peer, 0).unwrap();
        if *first {
            let receive = comm.irecv(&x, *peer, 0).unwrap();
            assert!(matches!(exchange.start(), Err(Error::InUse { .. })));
            receive.wait().unwrap();
        } else {
            comm.send(&device.upload(&[9u8]).unwrap(), *peer, 0).unwrap();
        }
        exchange.run().unwrap();
        assert_holds(&x, &[if *first { 1 } else { 9 }]);
    }
);
