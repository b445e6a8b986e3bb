//! Blocks, from C and from Rust.

use cl_sys::CL_INVALID_VALUE;
use clferry::Block;

use crate::support::app::*;
use crate::support::blocks::*;
use crate::support::ends::*;
use crate::support::places::*;
use crate::support::*;

const BYTES: Cells = Cells { size: 1, period: [0; 3], corners: false };

#[test]
fn random_decompositions_fill_each_wanted_cell_and_no_other() {
    let (ferry, ends) = (Ferry::new(&[]), Ends::new());
    for seed in 0..12 {
        // Only an exchange with no host end runs in the app's queues.
        let kinds = &[Kind::OpenCl(0), Kind::OpenCl(1), Kind::Host][..1 + seed % 3];
        let kind_of = |block| Some(kinds[block % kinds.len()]);
        let exchange = CExchange::of(&ferry, &[]);
        Decomposition::random(seed as u64).check(&ends, exchange, kind_of, CExchange::add_blocks);
    }
}

#[test]
fn blocks_that_do_not_fit_are_named_and_add_nothing() {
    let (ferry, ends, none, row) = (Ferry::new(&[]), Ends::new(), CBox::default(), CBox::row);
    let [x, y] = [0, 1].map(|side| ends.holding(Kind::OpenCl(side), &[1 + side as u8; 4]));
    let exchange = CExchange::of(&ferry, &[]);
    let after_a_good_one = |place, boxes, cells| {
        let good = CBlock(x.at(0), [row(0, 4), row(0, 2), row(0, 4)]);
        exchange.add_blocks(&[good, CBlock(place, boxes)], &cells)
    };
    let fitting = [row(0, 4), row(2, 2), row(0, 4)];
    let table = [
        (y.at(0), [row(0, 4), row(1, 3), none], BYTES, "block 0 and block 1 both own"),
        (y.at(0), [row(0, 4), row(2, 3), none], BYTES, "block 1 owns"),
        (y.at(0), [row(0, 4), row(2, 2), row(-1, 2)], BYTES, "block 1 wants"),
        (y.at(0), fitting, Cells { period: [3, 0, 0], ..BYTES }, "both own"),
        (y.at(0), fitting, Cells { size: 0, ..BYTES }, "size of a cell"),
        (y.at(1), fitting, BYTES, "block 1"),
        (y.at(0), [CBox([0; 3], [usize::MAX; 3]), none, none], BYTES, "block 1"),
    ];
    for (place, boxes, cells, words) in table {
        assert_eq!(after_a_good_one(place, boxes, cells), CL_INVALID_VALUE, "{}", last_error());
        assert!(last_error().contains(words), "{}", last_error());
    }
    assert_eq!((exchange.run(), x.read(), y.read()), (0, vec![1; 4], vec![2; 4]));
    assert_eq!(after_a_good_one(y.at(0), fitting, BYTES), 0);
    assert_eq!((exchange.run(), x.read(), y.read()), (0, vec![1, 1, 2, 2], vec![1, 1, 2, 2]));
}

#[test]
fn blocks_that_only_own_and_blocks_that_only_want_make_a_transpose() {
    let (engine, a, b) = setup();
    let cells =
        |x, y, [width, height]: [usize; 2]| clferry::Cells::new([x, y, 0], [width, height, 1]);
    let rows = [a.upload(&[0u16, 1, 2]).unwrap(), b.upload(&[3, 4, 5, 6, 7, 8]).unwrap()];
    let columns = [a.alloc::<u16>(6).unwrap(), b.alloc(3).unwrap()];
    let owning = |buffer, cells| Block::new(buffer, cells).owning(cells);
    let wanting = |buffer, cells| Block::new(buffer, cells).wanting(cells);
    let blocks = [
        owning(&rows[0], cells(0, 0, [3, 1])),
        owning(&rows[1], cells(0, 1, [3, 2])),
        wanting(&columns[0], cells(0, 0, [2, 3])),
        wanting(&columns[1], cells(2, 0, [1, 3])),
    ];
    let mut exchange = engine.exchange();
    exchange.add_blocks(&blocks, [0; 3], false).unwrap();
    exchange.run().unwrap();
    assert_eq!(
        columns.each_ref().map(|column| column.to_vec().unwrap()),
        [vec![0, 1, 3, 4, 6, 7], vec![2, 5, 8]]
    );
    let too_long = wanting(&rows[0], cells(0, 0, [4, 1]));
    assert!(
        exchange
            .add_blocks(&[too_long], [0; 3], false)
            .unwrap_err()
            .to_string()
            .contains("block 0")
    );
}
