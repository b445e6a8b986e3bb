//! Collectives across ranks. On one node the long ones are messages, and all others are MPI's own.

use clferry::{Engine, Error, Reduction};

use crate::failures::{GPUS, under};
use crate::launch::*;
use crate::support::layer::tell;
use crate::support::*;

mpi_test!(
    [PAIRS[0], GPUS[1], Job { ranks: 3, ..TWO }, Job { ranks: 3, ..PAIRS[1] }],
    fn each_collective_puts_each_part_in_its_place() {
        // The ranks' slots differ in length, and a wildcard receive must not take a collective's message.
        let budget =
            if mpi::traits::Communicator::rank(&world()) == 1 { 8 * MIB } else { 128 * MIB };
        let Rank { comm, device, rank, .. } = &join_with(Engine::builder().pinned_budget(budget));
        let (own, ranks, spare) =
            (*rank as usize, comm.size() as usize, device.alloc::<u8>(1).unwrap());
        let wildcard = comm.irecv(&spare, None, None).unwrap();
        for len in [0, 5, 300_001] {
            let data = |rank: usize| {
                bytemuck::pod_collect_to_vec::<_, u32>(&noise(rank as u64, 4 * len * ranks))
            };
            let part = |rank, index: usize| data(rank)[index * len..][..len].to_vec();
            let (x, y) =
                (device.upload(&data(own)).unwrap(), device.alloc::<u32>(len * ranks).unwrap());
            let transposed: Vec<_> = (0..ranks).flat_map(|from| part(from, own)).collect();
            let combined = |combine: fn(u32, u32) -> u32| {
                (0..ranks)
                    .map(data)
                    .reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect())
                    .unwrap()
            };

            comm.all_to_all(&x, &y).unwrap();
            assert_same(&y.to_vec().unwrap(), &transposed);
            comm.all_to_all(&y, &y).unwrap();
            assert_same(&y.to_vec().unwrap(), &data(own));
            comm.all_gather(&y.slice(own * len..(own + 1) * len).unwrap(), &y).unwrap();
            assert_same(
                &y.to_vec().unwrap(),
                &(0..ranks).flat_map(|from| part(from, from)).collect::<Vec<_>>(),
            );
            comm.all_gather(&x.slice(..len).unwrap(), &y).unwrap();
            assert_same(
                &y.to_vec().unwrap(),
                &(0..ranks).flat_map(|from| part(from, 0)).collect::<Vec<_>>(),
            );
            comm.all_reduce(Reduction::Max, &x, &y).unwrap();
            assert_same(&y.to_vec().unwrap(), &combined(u32::max));
            comm.all_reduce(Reduction::Sum, &x, &x).unwrap();
            assert_same(&x.to_vec().unwrap(), &combined(u32::wrapping_add));
            x.write(&data(own)).unwrap();
            comm.broadcast(&x, 1).unwrap();
            assert_same(&x.to_vec().unwrap(), &data(1));
        }
        comm.send(&device.upload(&[7u8]).unwrap(), *rank, 5).unwrap();
        assert_eq!(wildcard.wait().unwrap().tag, 5);
    }
);

mpi_test!(
    under(""),
    fn one_ranks_mistake_or_failure_is_an_error_on_all() {
        let Rank { comm, device, rank, first, .. } = join();
        let (x, y) = (device.upload(&vec![1; MIB]).unwrap(), device.alloc::<i32>(MIB).unwrap());
        let (short, says) = (x.slice(rank as usize..).unwrap(), |outcome: clferry::Result<()>| {
            outcome.unwrap_err().to_string()
        });
        assert!(says(comm.broadcast(&short, 0)).contains("differ in size"));
        assert!(says(comm.broadcast(&x, rank)).contains("root"));
        assert!(
            says(if first { comm.broadcast(&x, 0) } else { comm.all_to_all(&x, &y) })
                .contains("differ")
        );
        match comm.all_reduce(Reduction::Sum, &short, &y) {
            Err(Error::Remote { rank: 1, .. }) => assert!(first),
            other => assert!(matches!(other, Err(Error::LengthMismatch { .. }))),
        }
        assert_same(&y.to_vec().unwrap(), &vec![0; MIB]);

        tell(if first { "fail clEnqueueReadBuffer; fail clEnqueueMapBuffer" } else { "" });
        assert!(comm.all_reduce(Reduction::Sum, &x, &y).is_err());
        tell("clear");
        assert!(matches!(y.to_vec(), Err(Error::Damaged { .. })));
        comm.all_reduce(Reduction::Sum, &x, &y).unwrap();
        assert_same(&y.to_vec().unwrap(), &vec![2; MIB]);
        if first {
            assert!(says(comm.broadcast(&x, 0)).contains("closed"));
        }
    }
);
