//! Whatever goes wrong at one end, both ends get an error, and the next message works.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use clferry::mpi::{Communicator, Path};
use clferry::{Engine, Error};
use mpi::traits::CommunicatorCollectives;

use crate::launch::*;
use crate::support::layer::{count, tell};
use crate::support::*;

pub const fn under(orders: &'static str) -> [Job; 2] {
    [Job { layer: Some(orders), ..PAIRS[0] }, Job { layer: Some(orders), ..PAIRS[1] }]
}

pub const GPUS: [Job; 2] = under("set gpus 2; set platform NVIDIA CUDA");

fn assert_next_works(Rank { comm, device, rank, peer, .. }: &Rank, len: usize) {
    let (x, y) =
        (device.upload(&noise(*rank as u64, len)).unwrap(), device.alloc::<u8>(len).unwrap());
    comm.send_recv(&x, *peer, &y, *peer, 0).unwrap();
    assert_holds(&y, &noise(*peer as u64, len));
}

mpi_test!(
    PAIRS,
    fn unequal_lengths_fail_both_ends_and_write_nothing() {
        let own @ Rank { comm, device, peer, first, .. } = &join();
        for (sent, expected) in [(10, 11), (11, 0), (10, MIB), (MIB, 10), (MIB, MIB + 1)] {
            let data = noise((*first).into(), if *first { sent } else { expected });
            let x = device.upload(&data).unwrap();
            let outcome = if *first { comm.send(&x, *peer, 0) } else { comm.recv(&x, *peer, 0) };
            assert!(
                matches!(outcome, Err(Error::MessageLength { sent: s, expected: e, .. }) if (s, e) == (sent, expected))
            );
            assert_holds(&x, &data);
        }
        assert_next_works(own, MIB);
    }
);

mpi_test!(
    [TWO],
    fn bad_arguments_are_refused_and_send_nothing() {
        let own @ Rank { comm, engine, device, peer, first, .. } = &join();
        let (x, foreign) = (device.alloc::<u8>(4).unwrap(), setup().1.alloc::<u8>(4).unwrap());
        for (rank, tag) in [(2, 0), (-1, 0), (*peer, -1)] {
            assert!(matches!(comm.send(&x, rank, tag), Err(Error::Invalid(_))));
            assert!(matches!(comm.recv(&x, rank, tag), Err(Error::Invalid(_))));
        }
        assert!(matches!(comm.send(&foreign, *peer, 0), Err(Error::WrongEngine { .. })));
        assert!(matches!(comm.send_recv(&x, *peer, &x, *peer, 0), Err(Error::InUse { .. })));
        let elsewhere =
            || Communicator::new(engine, &mpi::topology::SimpleCommunicator::world()).map(drop);
        assert!(matches!(
            std::thread::scope(|scope| scope.spawn(elsewhere).join().unwrap()),
            Err(Error::Invalid(_))
        ));
        // One rank's bad setting fails every rank.
        unsafe { std::env::set_var("CLFERRY_MPI_PATH", if *first { "pigeon" } else { "" }) };
        let refused = Communicator::new(engine, &world()).unwrap_err();
        assert!(if *first {
            refused.to_string().contains("pigeon")
        } else {
            matches!(refused, Error::Remote { rank: 0, .. })
        });
        unsafe { std::env::remove_var("CLFERRY_MPI_PATH") };
        assert_next_works(own, 4);
    }
);

mpi_test!(
    GPUS,
    fn each_command_that_fails_at_either_end_fails_both() {
        let own @ Rank { comm, device, rank, peer, first, .. } =
            &join_with(Engine::builder().pinned_budget(MIB));
        for (len, culprit, fault) in [100, 200 * KIB].into_iter().flat_map(|len| {
            [(len, 0, "fail"), (len, 0, "late"), (len, 1, "fail"), (len, 1, "late")]
        }) {
            let (data, old) = (noise(1, len), noise(2, len));
            for nth in 1..=len.div_ceil(64 * KIB) {
                let (x, fired) =
                    (device.upload(if *first { &data } else { &old }).unwrap(), count("fired"));
                if *rank == culprit {
                    tell(&format!(
                        "{fault} clEnqueue{}Buffer nth={nth}",
                        ["Read", "Write"][culprit as usize]
                    ));
                }
                let error = if *first { comm.send(&x, *peer, 0) } else { comm.recv(&x, *peer, 0) }
                    .unwrap_err();
                tell("clear");
                match error {
                    Error::Driver { code: -5, .. } => {
                        assert!(*rank == culprit && count("fired") == fired + 1)
                    }
                    Error::Remote { rank, reason, .. } => {
                        assert!(rank == culprit && reason.contains("CL_OUT_OF_RESOURCES"))
                    }
                    other => panic!("{other}"),
                }
                match (x.to_vec(), first) {
                    (found, true) => assert_same(&found.unwrap(), &data),
                    (Ok(found), false) => assert!(found == old && culprit == 0),
                    (Err(_), false) => assert!(matches!(
                        x.slice(len - 1..).unwrap().to_vec(),
                        Err(Error::Damaged { .. })
                    )),
                }
                assert_next_works(own, len);
            }
        }
    }
);

mpi_test!(
    GPUS,
    fn a_silent_device_times_out_at_both_ends_and_its_slots_are_not_reused() {
        let settings =
            Engine::builder().pinned_budget(256 * KIB).timeout(Some(Duration::from_secs(1)));
        let own @ Rank { comm, device, peer, first, .. } = &join_with(settings);
        let x = device.upload(&noise(7, MIB)).unwrap();
        tell(if *first { "hold clEnqueueReadBuffer nth=1" } else { "" });
        match if *first { comm.send(&x, *peer, 0) } else { comm.recv(&x, *peer, 0) } {
            Err(Error::TimedOut { .. }) => assert_eq!(count("fired"), 1),
            other => assert!(matches!(other, Err(Error::Remote { rank: 0, .. })) && !first),
        }
        // The device that timed out still holds the only send slot.
        assert_next_works(own, MIB);
        tell("release");
        assert_next_works(own, MIB);
    }
);

mpi_test!(
    under("set gpus 2; set shadow"),
    fn a_driver_that_shadows_pinned_memory_corrupts_no_slot() {
        assert_next_works(&join(), 20 * MIB);
        assert!(count("pinning") > 2);
    }
);

mpi_test!(
    PAIRS,
    fn closing_fails_the_messages_that_can_no_longer_meet_and_finishes_the_rest() {
        let Rank { comm, device, peer, first, .. } = join();
        let [x, y] = [64, MIB].map(|len| device.upload(&noise(first.into(), len)).unwrap());
        if first {
            drop(comm.isend(&y, peer, 1).unwrap());
            drop(comm.irecv(&x, peer, 5).unwrap());
            drop(comm);
            return assert_holds(&x, &noise(1, 64));
        }
        comm.recv(&y, peer, 1).unwrap();
        for outcome in [comm.recv(&x, peer, 0), comm.send(&x, peer, 0), comm.send(&y, peer, 0)] {
            assert!(
                matches!(outcome, Err(Error::Remote { rank: 0, reason, .. }) if reason.contains("closed"))
            );
        }
        assert_holds(&y, &noise(1, MIB));
    }
);

mpi_test!(
    [TWO],
    fn either_end_can_limit_the_path() {
        let Rank { engine, device, peer, first, .. } = join();
        let comm = Communicator::with_path(
            &engine,
            &world(),
            if first { Path::Network } else { Path::SharedDevice },
        )
        .unwrap();
        let (x, y) = (device.alloc::<u8>(MIB).unwrap(), device.alloc::<u8>(MIB).unwrap());
        assert_eq!(comm.send_recv(&x, peer, &y, peer, 0).unwrap().path, Path::Network);
    }
);

mpi_test!(
    under(""),
    fn svm_and_host_buffers_travel_and_svm_is_never_mapped() {
        let (Rank { comm, device, rank, peer, .. }, len) = (join(), 6 * MIB);
        let start = unsafe { opencl3::memory::svm_alloc(device.raw_context(), 1, len, 0) }.unwrap();
        let (svm, host) = (
            unsafe { device.adopt_svm(start.cast::<u8>(), len) }.unwrap(),
            device.pin(noise(rank as u64, len)),
        );
        comm.send_recv(&host, peer, &svm, peer, 0).unwrap();
        host.write_with(|bytes| bytes.fill(0)).unwrap();
        comm.send_recv(&svm, peer, &host, peer, 0).unwrap();
        host.read_with(|bytes| assert_same(bytes, &noise(rank as u64, len))).unwrap();
        assert_eq!(count("clEnqueueMapBuffer"), 0);
    }
);

mpi_test!(
    [GPUS[0]],
    fn a_failed_write_to_an_apps_buffer_fails_the_send_behind_it() {
        let Rank { comm, engine, device, peer, first, .. } = join();
        for len in [100, MIB] {
            let mem = app::Owned::mem(|code| unsafe {
                cl_sys::clCreateBuffer(device.raw_context(), 0, len, std::ptr::null_mut(), code)
            });
            let x = unsafe { device.adopt_buffer::<u8>(mem.0) }.unwrap();
            if !first {
                assert!(matches!(comm.recv(&x, peer, 0), Err(Error::Remote { .. })));
                continue;
            }
            let gate = Gate::before_writing(&engine, &x, &noise(1, len));
            let send = comm.isend(&x, peer, 0).unwrap();
            tell("fail clEnqueueWriteBuffer nth=1");
            gate.open();
            eventually("all work ends", || engine.counters().pending == 0);
            assert!(matches!(send.wait(), Err(Error::Damaged { .. })));
        }
    }
);

mpi_test!(
    [TWO],
    fn a_receive_from_any_rank_fails_once_all_others_have_closed() {
        let Rank { comm, device, first, .. } = join();
        if first {
            let refused = comm.recv(&device.alloc::<u8>(1).unwrap(), None, None).unwrap_err();
            assert!(refused.to_string().contains("no rank is left"));
        }
    }
);

mpi_test!(
    [GPUS[0]],
    fn a_device_that_recovers_is_noticed_while_a_thread_waits_for_a_message() {
        let Rank { comm, engine, device, peer, first, .. } =
            join_with(Engine::builder().timeout(Some(Duration::from_millis(500))));
        let [x, y] = [(); 2].map(|()| device.alloc::<u8>(MIB).unwrap());
        if !first {
            return assert!(comm.send(&y, peer, 0).is_ok());
        }
        // The receive waits for the gate, which opens only when `x` works again.
        let gate = Gate::before_writing(&engine, &y, &noise(1, MIB));
        let other = std::thread::spawn(move || {
            tell("hold clEnqueueWriteBuffer nth=1");
            assert!(matches!(x.write(&noise(2, MIB)), Err(Error::TimedOut { .. })));
            tell("release");
            eventually("the buffer works again", || x.write(&noise(2, MIB)).is_ok());
            gate.open();
        });
        comm.recv(&y, peer, 0).unwrap();
        other.join().unwrap();
    }
);

mpi_test!(
    [Job { ranks: 1, ..GPUS[0] }],
    fn a_failed_send_to_oneself_fails_its_own_receive_and_no_later_one() {
        let Rank { comm, device, .. } = join();
        let (x, y) = (device.upload(&[7u8; 9]).unwrap(), device.alloc::<u8>(9).unwrap());
        tell("fail clEnqueueReadBuffer nth=1");
        assert!(matches!(comm.send_recv(&x, 0, &y, 0, 0), Err(Error::Driver { .. })));
        comm.send_recv(&x, 0, &y, 0, 0).unwrap();
        assert_holds(&y, &[7; 9]);
    }
);

mpi_test!(
    [GPUS[0]],
    fn a_short_receive_that_its_device_holds_back_holds_up_no_other_transfer() {
        let Rank { comm, engine, device, peer, first, .. } = join();
        let (x, y, z) = (
            device.alloc::<u8>(9).unwrap(),
            device.alloc::<u8>(MIB).unwrap(),
            device.alloc::<u8>(MIB).unwrap(),
        );
        if !first {
            std::thread::sleep(Duration::from_millis(300));
            return assert!(comm.send(&x, peer, 0).is_ok());
        }
        tell("hold clEnqueueWriteBuffer nth=1");
        std::thread::scope(|scope| {
            scope.spawn(|| {
                eventually("the receive blocks", || count("fired") == 1);
                let done = engine.counters().completed;
                drop([engine.copy(&y, &z), engine.copy(&z, &y)]);
                eventually("copies that nobody waits for end", || {
                    engine.counters().completed == done + 2
                });
                tell("release");
            });
            comm.recv(&x, peer, 0).unwrap();
        });
    }
);

mpi_test!(
    PAIRS,
    fn a_rank_that_panics_fails_the_messages_with_it_and_the_job_ends() {
        let Rank { comm, device, peer, first, .. } =
            join_with(Engine::builder().pinned_budget(MIB));
        let [x, y, short, long] =
            [8 * MIB, 8 * MIB, 9, MIB].map(|len| device.alloc::<u8>(len).unwrap());
        let empty = device.alloc::<u8>(0).unwrap();
        let streaming = [comm.isend(&x, peer, 0).unwrap(), comm.irecv(&y, peer, 0).unwrap()];
        // After this, both long messages have begun and have most of their chunks to go.
        comm.send_recv(&empty, peer, &empty, peer, 1).unwrap();
        if first {
            comm.recv(&empty, peer, 2).unwrap();
            drop(streaming);
            // `resume_unwind` skips the panic hook, which would end the process.
            let panic = AssertUnwindSafe(move || {
                let _comm = comm;
                resume_unwind(Box::new(()))
            });
            return assert!(catch_unwind(panic).is_err());
        }
        let unmatched = [comm.isend(&long, peer, 3).unwrap(), comm.irecv(&short, peer, 3).unwrap()];
        // The answer to this one may be lost in the panic.
        let _ = comm.send(&empty, peer, 2);
        let pending = streaming.iter().chain(&unmatched).map(|request| request.wait());
        let outcomes: Vec<_> = pending.collect();
        let later = [comm.send(&short, peer, 4), comm.recv(&long, peer, 4)];
        for outcome in outcomes.into_iter().chain(later) {
            assert!(
                matches!(&outcome, Err(Error::Remote { rank: 0, reason, .. }) if reason.contains("panicked")),
                "{outcome:?}"
            );
        }
    }
);

mpi_test!(
    GPUS,
    fn slots_are_pinned_once_and_come_from_no_slab() {
        let Rank { comm, engine, device, peer, .. } = join();
        let [x, y] = [(); 2].map(|()| device.alloc::<u8>(64 * KIB).unwrap());
        let pins = |comm: &Communicator| {
            let before = count("pinning");
            comm.send_recv(&x, peer, &y, peer, 0).unwrap();
            count("pinning") - before
        };
        assert_eq!([pins(&comm), pins(&Communicator::new(&engine, &world()).unwrap())], [2, 0]);
        assert_eq!(engine.counters().pool_bytes, 0);
    }
);

mpi_test!(
    [TWO],
    fn a_rank_that_panics_with_its_ring_full_is_still_heard() {
        let Rank { comm, engine, device, peer, first, .. } = join();
        let [x, late] = [(); 2].map(|()| device.alloc::<u8>(32 * KIB).unwrap());
        if first {
            // The first message is announced in time, and its bytes find the ring full.
            let gate = Gate::before_writing(&engine, &late, &[1; 32 * KIB]);
            drop(comm.isend(&late, peer, 0).unwrap());
            (1..10).for_each(|_| drop(comm.isend(&x, peer, 0).unwrap()));
            std::thread::sleep(Duration::from_millis(200));
            gate.open();
            std::thread::sleep(Duration::from_millis(100));
            let panic = AssertUnwindSafe(move || {
                let _comm = comm;
                resume_unwind(Box::new(()))
            });
            assert!(catch_unwind(panic).is_err());
            return world().barrier();
        }
        world().barrier();
        let outcomes = [(); 10].map(|()| comm.recv(&x, peer, 0));
        assert!(matches!(outcomes[9], Err(Error::Remote { rank: 0, .. })));
    }
);

mpi_test!(
    [PAIRS[1]],
    fn a_damaged_frame_fails_both_ends_and_writes_nothing() {
        let Rank { comm, device, peer, first, .. } = join();
        let x = device.upload(&noise(first.into(), MIB)).unwrap();
        // The second send is the frame that announces the first chunk.
        SENDS_UNTIL_DAMAGE.store(if first { 2 } else { 0 }, std::sync::atomic::Ordering::Relaxed);
        let outcome = if first { comm.send(&x, peer, 0) } else { comm.recv(&x, peer, 0) };
        assert!(outcome.unwrap_err().to_string().contains("damaged"));
        assert_holds(&x, &noise(first.into(), MIB));
        std::mem::forget(comm);
    }
);
