//! Messages arrive whole and in order, on any devices.

use std::sync::atomic::Ordering::Relaxed;

use clferry::mpi::{Communicator, Path, Region, Request};
use clferry::{Engine, Error, Grid};
use mpi::traits::{Communicator as _, CommunicatorCollectives, Destination, Source};

use crate::launch::*;
use crate::support::*;

mpi_test!(
    ALL,
    fn slices_of_any_length_go_round_a_ring_and_leave_their_surroundings() {
        let Rank { comm, device, rank, .. } = join();
        let (next, last) = ((rank + 1) % comm.size(), (rank + comm.size() - 1) % comm.size());
        for (round, len) in (0..).zip([0, 1, 4 * KIB, 32 * KIB, 32 * KIB + 1, MIB, 19 * MIB + 3]) {
            let data = |rank: i32| noise(round * 9 + rank as u64, len + 9);
            let (x, mut model) = (device.upload(&data(rank)).unwrap(), noise(99, len + 9));
            let y = device.upload(&model).unwrap();
            let status = comm
                .send_recv(
                    &x.slice(3..3 + len).unwrap(),
                    next,
                    &y.slice(5..5 + len).unwrap(),
                    last,
                    7,
                )
                .unwrap();
            model[5..5 + len].copy_from_slice(&data(last)[3..3 + len]);
            assert_holds(&y, &model);
            assert_eq!((status.peer, status.tag, status.bytes), (last, 7, len));
            assert!(len != MIB || status.path == host_path());
        }
    }
);

mpi_test!(
    ALL,
    fn order_holds_for_each_peer_and_tag_and_tags_pass_each_other() {
        let Rank { comm, device, peer, first, .. } = join();
        // Of one length, the receives could take any; of mixed lengths, a short one could overtake.
        let len = |index: usize| [100, 100, MIB, MIB, 100][index % 5];
        let buffers: Vec<_> = (0..30)
            .map(|index| {
                device.upload(&noise(if first { index as u64 } else { 99 }, len(index))).unwrap()
            })
            .collect();
        if first {
            let sends: Vec<_> = (0..30)
                .map(|index| comm.isend(&buffers[index], peer, index as i32 % 3).unwrap())
                .collect();
            return sends.iter().for_each(|send| assert!(send.wait().is_ok()));
        }
        for index in (2..30).step_by(3) {
            comm.recv(&buffers[index], peer, 2).unwrap();
        }
        for index in (0..30).filter(|index| index % 3 != 2) {
            let status = comm.recv(&buffers[index], None, None).unwrap();
            assert_eq!((status.peer, status.tag), (peer, index as i32 % 3));
        }
        (0..30).for_each(|index| assert_holds(&buffers[index], &noise(index as u64, len(index))));
    }
);

mpi_test!(
    ALL,
    fn all_ranks_exchange_at_once_with_tiny_and_unequal_pools_beside_local_copies() {
        let budget = [8 * KIB, 128 * MIB, 64 * KIB, MIB][world().rank() as usize];
        let Rank { comm, engine, device, rank, .. } =
            join_with(Engine::builder().pinned_budget(budget));
        let data = |from: i32, to: i32| noise((from * 8 + to) as u64, MIB + 1);
        let ends: Vec<_> = (0..comm.size())
            .map(|other| {
                (
                    other,
                    device.upload(&data(rank, other)).unwrap(),
                    device.alloc::<u8>(MIB + 1).unwrap(),
                )
            })
            .collect();
        let requests: Vec<_> = ends
            .iter()
            .flat_map(|(other, x, y)| {
                [comm.isend(x, *other, 0).unwrap(), comm.irecv(y, *other, 0).unwrap()]
            })
            .collect();
        // With messages half-way, local work must still find room in the pool.
        (0..50).for_each(|_| drop(requests[0].try_wait()));
        let apart =
            engine.open(&device.info().index.to_string()).unwrap().alloc::<u8>(MIB + 1).unwrap();
        engine.copy(&ends[0].1, &apart).unwrap().wait().unwrap();
        requests.iter().for_each(|request| assert!(request.wait().is_ok()));
        ends.iter().for_each(|(other, _, y)| assert_holds(y, &data(*other, rank)));
        assert!(engine.counters().pool_bytes <= budget.max(16 * KIB) - 8 * KIB);
    }
);

mpi_test!(
    [ALL[2], ALL[3]],
    fn a_rank_that_holds_every_slot_delays_no_message_to_another() {
        let Rank { comm, device, rank, .. } = join_with(Engine::builder().pinned_budget(64 * KIB));
        let data = noise(1, 2 * MIB);
        let x = device.upload(&if rank == 0 { data.clone() } else { vec![0; data.len()] }).unwrap();
        let empty = device.alloc::<u8>(0).unwrap();
        let slow = match rank {
            0 => Some(comm.isend(&x, 1, 0).unwrap()),
            1 => Some(comm.irecv(&x, 0, 0).unwrap()),
            _ => None,
        };
        // Rank 1 has accepted by the end of this, and then waits outside the communicator.
        (0..3).for_each(|_| assert!(comm.send_recv(&empty, rank ^ 1, &empty, rank ^ 1, 9).is_ok()));
        match rank {
            0 => drop(comm.send(&x, 2, 0).unwrap()),
            2 => drop(comm.recv(&x, 0, 0).unwrap()),
            _ => {}
        }
        world().barrier();
        // Within a node, the slow message has gone on by itself.
        let is_stuck =
            |slow: &Request<'_>| host_path() != Path::Network || slow.try_wait().is_none();
        assert!(slow.is_none_or(|slow| is_stuck(&slow) && slow.wait().is_ok()));
        assert!(rank == 3 || x.to_vec().unwrap() == data);
    }
);

mpi_test!(
    PAIRS,
    fn rectangles_meet_rectangles_of_other_shapes_and_faces_of_one_grid_go_at_once() {
        let Rank { comm, device, rank, peer, .. } =
            join_with(Engine::builder().pinned_budget(256 * KIB));
        let (edge, data) = (130, |rank: i32| noise(rank as u64, 4 * 130 * 130 * 130));
        let cells = |rank| bytemuck::pod_collect_to_vec::<u8, u32>(&data(rank));
        let (mut model, theirs) = (cells(rank), cells(peer));
        let (grid, whole) = (device.upload(&model).unwrap(), Grid::slices(edge, edge * edge));
        let indices = |[x, y, z]: [usize; 3], [w, h, d]: [usize; 3]| {
            (0..w * h * d)
                .map(move |i| x + i % w + (y + i / w % h) * edge + (z + i / w / h) * edge * edge)
        };
        // From, and to: two x-faces, an x-face into a y-face, two blocks, and a short one.
        let moves = [
            (([1, 1, 1], [1, 128, 128]), ([129, 1, 1], [1, 128, 128])),
            (([128, 1, 1], [1, 128, 128]), ([0, 1, 1], [1, 128, 128])),
            (([2, 1, 1], [1, 128, 128]), ([1, 0, 1], [128, 1, 128])),
            (([3, 3, 3], [35, 33, 31]), ([60, 60, 60], [31, 35, 33])),
            (([5, 5, 5], [2, 3, 4]), ([100, 100, 100], [4, 3, 2])),
        ];
        let region = |(at, size)| Region::rect(&grid, whole.at(at), size).unwrap();
        let requests = moves.map(|(from, to)| {
            [comm.irecv(region(to), peer, 0).unwrap(), comm.isend(region(from), peer, 0).unwrap()]
        });
        requests.iter().flatten().for_each(|request| assert!(request.wait().is_ok()));
        for (from, to) in moves {
            indices(from.0, from.1)
                .zip(indices(to.0, to.1))
                .for_each(|(from, to)| model[to] = theirs[from]);
        }
        assert_same(&grid.to_vec().unwrap(), &model);
    }
);

mpi_test!(
    PAIRS,
    fn a_message_follows_earlier_work_and_conflicting_use_is_refused_until_it_ends() {
        let Rank { comm, engine, device, peer, first, .. } = join();
        for len in [64, MIB] {
            let (x, spare) =
                (device.alloc::<u8>(2 * len).unwrap(), device.alloc::<u8>(len).unwrap());
            let (part, rest) = (x.slice(..len).unwrap(), x.slice(len..).unwrap());
            let gate = Gate::before_writing(&engine, &part, &noise(first.into(), len));
            let request =
                if first { comm.isend(&part, peer, 0) } else { comm.irecv(&part, peer, 0) }
                    .unwrap();
            (0..100).for_each(|_| assert!(request.try_wait().is_none()));
            assert!(matches!(part.write(&vec![0; len]), Err(Error::InUse { .. })));
            assert!(matches!(comm.irecv(&x, peer, 1), Err(Error::InUse { .. })));
            let read = std::thread::scope(|scope| {
                scope.spawn(|| engine.copy(&part, &spare)).join().unwrap()
            });
            assert!(if first { read.is_ok() } else { matches!(read, Err(Error::InUse { .. })) });
            rest.write(&vec![5; len]).unwrap();
            gate.open();
            request.wait().unwrap();
            assert_holds(&x, &[noise(1, len), vec![5; len]].concat());
        }
    }
);

mpi_test!(
    PAIRS,
    fn a_short_message_is_one_mpi_message_between_nodes_and_a_node_needs_no_mpi() {
        let Rank { comm, device, peer, first, .. } = join();
        let cost = |len| {
            let (x, before) = (
                device.alloc::<u8>(len).unwrap(),
                SENT.each_ref().map(|count| count.load(Relaxed)),
            );
            if first { comm.send(&x, peer, 0) } else { comm.recv(&x, peer, 0) }.unwrap();
            [0, 1].map(|which| SENT[which].load(Relaxed) - before[which])
        };
        // Two ranks greet each other once, before their first message.
        cost(1);
        let ([messages, bytes], [_, long]) = (cost(4 * KIB), cost(3 * MIB));
        if host_path() == Path::Network {
            // The receiver's message is its answer.
            assert!(messages == 1 && (bytes >= 4 * KIB) == first);
            assert!(if first { long >= 3 * MIB } else { long < KIB });
        } else {
            assert_eq!([messages, long], [0, 0]);
        }
        // What is shared has no name that could outlive the job.
        assert_eq!(
            mapped_rings(),
            if host_path() == Path::Network { 0 } else { 2 - usize::from(first) }
        );
    }
);

mpi_test!(
    PAIRS,
    fn the_apps_own_messages_and_other_communicators_stay_apart_and_all_progress() {
        let (Rank { comm, engine, device, peer, first, .. }, world) = (join(), world());
        let second = Communicator::new(&engine, &world).unwrap();
        let [x, y] =
            [1, 2].map(|seed| device.upload(&noise(if first { seed } else { 0 }, MIB)).unwrap());
        if first {
            world.process_at_rank(peer).send(&42);
            let early = comm.isend(&x, peer, 0).unwrap();
            second.send(&y, peer, 0).unwrap();
            early.wait().unwrap();
        } else {
            comm.recv(&x, None, None).unwrap();
            second.recv(&y, None, None).unwrap();
            assert_eq!(world.any_process().receive::<i32>().0, 42);
        }
        assert_holds(&x, &noise(1, MIB));
        assert_holds(&y, &noise(2, MIB));
    }
);

mpi_test!(
    [Job { layer: Some(""), ..ALL[2] }],
    fn each_rank_opens_the_next_device_on_its_node() {
        let Rank { comm, device, rank, .. } = join();
        // The test layer shows two devices.
        assert_eq!((comm.node_rank(), device.info().index), (rank as usize, rank as usize % 2));
    }
);

mpi_test!(
    PAIRS,
    fn a_message_may_exceed_2_gib() {
        let Rank { comm, device, peer, first, .. } = join();
        let (piece, mut words) = (4 * MIB, vec![0u64; 4 * MIB]);
        let x = device.alloc::<u64>(65 * piece).unwrap();
        let pieces =
            || (0..x.len()).step_by(piece).map(|at| (at as u64, x.slice(at..at + piece).unwrap()));
        if first {
            for (at, part) in pieces() {
                words.iter_mut().zip(at..).for_each(|(word, number)| *word = !number);
                part.write(&words).unwrap();
            }
            return assert!(comm.send(&x, peer, 0).unwrap().bytes > 2 << 30);
        }
        comm.recv(&x, peer, 0).unwrap();
        for (at, part) in pieces() {
            part.read(&mut words).unwrap();
            assert!(words.iter().zip(at..).all(|(&word, number)| word == !number), "from {at} on");
        }
    }
);

mpi_test!(
    [ALL[3]],
    fn a_short_message_whose_sender_has_left_mpi_holds_up_no_other() {
        let Rank { comm, device, rank, .. } = join();
        let (x, y) = (device.alloc::<u8>(32 * KIB).unwrap(), device.alloc::<u8>(4).unwrap());
        let flag = std::env::temp_dir()
            .join(format!("clferry-test-{}", std::os::unix::process::parent_id()));
        match rank {
            0 => {
                let (before, send) = (SENT[1].load(Relaxed), comm.isend(&x, 1, 0).unwrap());
                eventually("it is on its way", || {
                    send.try_wait().is_some() || SENT[1].load(Relaxed) > before
                });
                eventually("rank 1 has heard from rank 2", || std::fs::remove_file(&flag).is_ok());
                send.wait().unwrap();
            }
            1 => {
                comm.recv(&y, 2, 0).unwrap();
                std::fs::write(&flag, "").unwrap();
                comm.recv(&x, 0, 0).unwrap();
            }
            2 => {
                std::thread::sleep(std::time::Duration::from_millis(300));
                comm.send(&y, 1, 0).unwrap();
            }
            _ => {}
        }
    }
);

mpi_test!(
    [TWO],
    fn making_a_communicator_moves_the_messages_of_another() {
        let Rank { comm, engine, device, peer, first, .. } = join();
        let x = device.alloc::<u8>(MIB).unwrap();
        let early = first.then(|| comm.isend(&x, peer, 0).unwrap());
        assert!(first || comm.recv(&x, peer, 0).is_ok());
        let _second = Communicator::new(&engine, &world()).unwrap();
        assert!(early.is_none_or(|early| early.wait().is_ok()));
    }
);

mpi_test!(
    PAIRS,
    fn idle_communicators_are_not_polled_and_take_no_slots_from_a_busy_one() {
        let Rank { comm, engine, device, peer, first, .. } = join();
        let x = device.alloc::<u8>(4 * MIB).unwrap();
        let mpi_sends = |comm: &Communicator| {
            let before = SENT[0].load(Relaxed);
            if first { comm.send(&x, peer, 0) } else { comm.recv(&x, peer, 0) }.unwrap();
            SENT[0].load(Relaxed) - before
        };
        let alone = mpi_sends(&comm);
        let more = [(); 15].map(|()| Communicator::new(&engine, &world()).unwrap());
        PROBED.lock().unwrap().clear();
        // Shorter slots would mean more chunks.
        assert_eq!(mpi_sends(&more[14]), alone);
        assert_eq!(PROBED.lock().unwrap().len(), usize::from(host_path() == Path::Network));
        assert!(mapped_rings() <= 2);
    }
);

mpi_test!(
    [TWO],
    fn receives_posted_in_reverse_order_each_get_their_own_message() {
        let Rank { comm, device, peer, first, .. } = join();
        let numbers: Vec<i32> = (1..=500).collect();
        let x = device.upload(&if first { numbers.clone() } else { vec![0; 500] }).unwrap();
        let element = |at: i32| x.slice(at as usize..at as usize + 1).unwrap();
        let requests: Vec<_> = if first {
            (0..500).map(|at| comm.isend(&element(at), peer, at).unwrap()).collect()
        } else {
            (0..500).rev().map(|at| comm.irecv(&element(at), peer, at).unwrap()).collect()
        };
        requests.iter().for_each(|request| assert!(request.wait().is_ok()));
        assert_same(&x.to_vec().unwrap(), &numbers);
    }
);

mpi_test!(
    [Job { layer: Some("set gpus 2; set platform Unheard Of"), ..TWO }],
    fn a_kernel_may_use_the_other_bytes_of_a_buffer_that_it_needs_to_itself() {
        let Rank { comm, device, peer, .. } = join();
        let x = device.alloc::<u8>(8).unwrap();
        let receive = comm.irecv(&x.slice(..4).unwrap(), peer, 0).unwrap();
        let kernel_on =
            |range| unsafe { device.enqueue(&[], &[&x.slice(range).unwrap()], |_| Ok(())) };
        kernel_on(4..8).unwrap().wait().unwrap();
        assert!(matches!(kernel_on(3..8), Err(Error::InUse { .. })));
        comm.send(&device.upload(&[1u8; 4]).unwrap(), peer, 0).unwrap();
        receive.wait().unwrap();
    }
);
