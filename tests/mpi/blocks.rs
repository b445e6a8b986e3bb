//! Blocks on several ranks.

use cl_sys::CL_INVALID_VALUE;
use mpi::traits::Communicator as _;

use crate::c_api::CComm;
use crate::launch::*;
use crate::support::app::{Ferry, last_error};
use crate::support::blocks::*;
use crate::support::ends::*;
use crate::support::places::CExchange;

/// The blocks go round the ranks, or round all but the last, and round these kinds of memory.
pub fn check_random_blocks(kinds: &[Kind], seeds: usize) {
    let (ferry, ends, world) = (Ferry::new(&[]), Ends::new(), world());
    let (comm, rank) = (CComm::new(&ferry, &world), world.rank() as usize);
    for seed in 0..seeds {
        let ranks = world.size() as usize - usize::from(seed % 4 == 3);
        let kind_of = |block: usize| {
            (block % ranks == rank).then(|| kinds[(block / ranks + rank + seed) % kinds.len()])
        };
        let add = |exchange: &CExchange, blocks: &[CBlock], cells: &Cells| {
            comm.add_blocks(exchange, blocks, cells, 3)
        };
        Decomposition::random(seed as u64).check(&ends, CExchange::of(&ferry, &[]), kind_of, add);
    }
}

mpi_test!(
    [Job { ranks: 3, ..TWO }, PAIRS[1]],
    fn random_decompositions_fill_each_wanted_cell_and_no_other() {
        check_random_blocks(&[Kind::OpenCl(0), Kind::OpenCl(1), Kind::Host], 8);
    }
);

mpi_test!(
    [TWO],
    fn a_mistake_on_one_rank_is_named_on_all_and_adds_nothing() {
        let (ferry, ends, rank, row) = (Ferry::new(&[]), Ends::new(), world().rank(), CBox::row);
        let (comm, exchange) = (CComm::new(&ferry, &world()), CExchange::of(&ferry, &[]));
        let x = ends.holding(Kind::OpenCl(0), &[1 + rank as u8; 4]);
        let (all, own, bytes) = (
            row(0, 4),
            row(2 * i64::from(rank), 2),
            Cells { size: 1, period: [0; 3], corners: false },
        );
        let add = |(offset, boxes, cells, tag)| {
            comm.add_blocks(&exchange, &[CBlock(x.at(offset), boxes)], &cells, tag)
        };
        let right = (0, [all, own, all], bytes, 0);
        let table = [
            (
                (0, [all, row(1, 3), all], bytes, 0),
                "block 0 of rank 0 and block 0 of rank 1 both own",
            ),
            ((0, [all, own, row(0, 5)], bytes, 0), "block 0 of rank 1 wants"),
            ((0, [all, own, all], Cells { period: [4, 0, 0], ..bytes }, 0), "differ in the period"),
            ((0, [all, own, all], Cells { corners: true, ..bytes }, 0), "differ in the corners"),
            ((0, [all, own, all], bytes, 1), "differ in the tag"),
        ];
        for (wrong, words) in table {
            assert_eq!(add(if rank == 1 { wrong } else { right }), CL_INVALID_VALUE);
            assert!(last_error().contains(words), "{}", last_error());
        }
        assert_ne!(add(if rank == 1 { (1, [all, own, all], bytes, 0) } else { right }), 0);
        assert!(last_error().contains(["rank 1", "block 0"][rank as usize]), "{}", last_error());
        assert_eq!((add(right), exchange.run(), x.read()), (0, 0, vec![1, 1, 2, 2]));
        assert_eq!(exchange.report().unwrap().1, 4);
    }
);
