//! Started messages go on while their rank is outside clferry's calls.

use std::time::Duration;

use clferry::Engine;
use mpi::traits::CommunicatorCollectives;

use crate::launch::*;
use crate::support::layer::warnings;
use crate::support::*;

const WITHOUT_HELP: [Job; 2] = [TWO, Job { any_thread: true, ..PAIRS[1] }];

mpi_test!(
    WITHOUT_HELP,
    fn a_rank_that_waits_in_a_barrier_holds_up_no_message_and_no_exchange() {
        let Rank { comm, engine, device, rank, peer, first, .. } = &join();
        for len in [8, 5 * MIB] {
            let x = device.upload(&noise(*rank as u64, len)).unwrap();
            let [y, z] = [(); 2].map(|()| device.alloc::<u8>(len).unwrap());
            let mut exchange = engine.exchange();
            exchange.add_send(comm, &x, *peer, 0).unwrap();
            exchange.add_recv(comm, &z, *peer, 0).unwrap();
            let requests = [comm.isend(&x, *peer, 0).unwrap(), comm.irecv(&y, *peer, 0).unwrap()];
            exchange.start().unwrap();
            first.then(|| world().barrier());
            requests.iter().for_each(|request| _ = request.wait().unwrap());
            exchange.wait().unwrap();
            (!first).then(|| world().barrier());
            assert_holds(&y, &noise(*peer as u64, len));
            assert_holds(&z, &noise(*peer as u64, len));
        }
    }
);

mpi_test!(
    [PAIRS[1]],
    fn a_rank_whose_messages_cannot_move_says_so_once() {
        warnings();
        let timeout = Duration::from_millis(200);
        let Rank { comm, device, peer, first, .. } =
            join_with(Engine::builder().timeout(Some(timeout)));
        let x = device.upload(&noise(first.into(), MIB)).unwrap();
        if first {
            let send = comm.isend(&x, peer, 0).unwrap();
            eventually("it warns", || !warnings().is_empty());
            std::thread::sleep(3 * timeout);
            send.wait().unwrap();
            assert!(matches!(&warnings()[..], [only] if only.contains("MPI_THREAD_MULTIPLE")));
        } else {
            comm.recv(&x, peer, 0).unwrap();
            assert_eq!(warnings(), [""; 0]);
        }
        assert_holds(&x, &noise(1, MIB));
    }
);

mpi_test!(
    PAIRS,
    fn a_borrow_ends_even_if_a_receive_into_it_never_meets_its_message() {
        let Rank { comm, device, peer, .. } = join();
        let mut bytes = vec![7u8; MIB];
        device.pin_during(&mut bytes, |host| std::mem::forget(comm.irecv(host, peer, 0).unwrap()));
        assert_same(&bytes, &vec![7; MIB]);
    }
);
