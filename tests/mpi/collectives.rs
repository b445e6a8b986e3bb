//! Collectives across ranks. On one node the long ones are messages, and all others are MPI's own.

use clferry::{Engine, Error, Reduction};
use itertools::iproduct;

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
    [PAIRS[0], Job { ranks: 3, ..TWO }, Job { ranks: 3, ..PAIRS[1] }],
    fn a_nan_loses_in_a_minimum_or_maximum_of_any_length() {
        const VALUES: [f64; 8] =
            [f64::NAN, -f64::NAN, f64::INFINITY, -f64::INFINITY, -2.5, -1.0, 0.0, 3.0];
        let Rank { comm, device, rank, .. } = &join();
        let extremes = [(Reduction::Min, f64::min as fn(_, _) -> _), (Reduction::Max, f64::max)];
        for (len, (reduction, extreme)) in iproduct!([13, 1001, 600_001], extremes) {
            // The elements go through every choice of a value for each rank.
            let value = |rank: i32, at: usize| VALUES[at >> (3 * rank) & 7];
            let own = (0..len).map(|at| value(*rank, at));
            let wide = device.upload(&own.clone().collect::<Vec<_>>()).unwrap();
            let narrow = device.upload(&own.map(|own| own as f32).collect::<Vec<_>>()).unwrap();
            comm.all_reduce(reduction, &wide, &wide).unwrap();
            comm.all_reduce(reduction, &narrow, &narrow).unwrap();
            let results = wide.to_vec().unwrap().into_iter().zip(narrow.to_vec().unwrap());
            for (at, (wide, narrow)) in results.enumerate() {
                let expected = (0..comm.size()).map(|rank| value(rank, at)).fold(f64::NAN, extreme);
                let is_right = |got: f64| got == expected || got.is_nan() && expected.is_nan();
                assert!(is_right(wide) && is_right(narrow.into()), "{reduction:?}, {at} of {len}");
            }
        }
    }
);

mpi_test!(
    [PAIRS[0], PAIRS[1]],
    fn unsigned_extremes_count_the_top_bit_as_large() {
        let Rank { comm, device, first, .. } = &join();
        let own = if *first { u64::MAX - 1 } else { 1 };
        for (reduction, expected) in [(Reduction::Min, 1), (Reduction::Max, u64::MAX - 1)] {
            let x = device.upload(&[own; 101]).unwrap();
            comm.all_reduce(reduction, &x, &x).unwrap();
            assert_eq!(x.to_vec().unwrap(), [expected; 101]);
        }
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

mpi_test!(
    [Job { ranks: 3, ..TWO }, Job { ranks: 3, ..PAIRS[1] }],
    fn halves_are_rounded_once_and_a_mean_refuses_integers() {
        let Rank { comm, device, rank, .. } = &join();
        macro_rules! check {
            ($($type:ty, $big:expr);*) => {$(
                // Each small value is lost if it is added to the big one by itself.
                let value = |rank: i32, at: usize| if at as i32 % 3 == rank { $big } else { 1.0f32 };
                let results = [(Reduction::Sum, $big + 2.0), (Reduction::Mean, ($big + 2.0) / 3.0), (Reduction::Max, $big)];
                for (len, (reduction, result)) in iproduct!([7, 600_001], results) {
                    let x = device.upload(&(0..len).map(|at| <$type>::from_f32(value(*rank, at))).collect::<Vec<_>>()).unwrap();
                    comm.all_reduce(reduction, &x, &x).unwrap();
                    assert_same(&x.to_vec().unwrap(), &vec![<$type>::from_f32(result); len]);
                }
            )*};
        }
        check!(half::f16, 2048.0; half::bf16, 256.0);
        let (x, y) = (device.upload(&[*rank as f64; 5]).unwrap(), device.upload(&[1; 5]).unwrap());
        comm.all_reduce(Reduction::Mean, &x, &x).unwrap();
        assert_eq!(x.to_vec().unwrap(), [1.0; 5]);
        assert!(comm.all_reduce(Reduction::Mean, &y, &y).unwrap_err().to_string().contains("mean"));
    }
);
