//! Exchanges on the engine's own buffers, and the halos of decomposed grids.

use clferry::{Buffer, Decomposition, Error, Grid};

use crate::support::*;

/// The number of the grid's cell that a block's padded cell shows after an exchange, if any does.
fn cell_shown(
    at: [isize; 3],
    own: [std::ops::Range<isize>; 3],
    size: [usize; 3],
    periodic: [bool; 3],
    corners: bool,
) -> Option<u32> {
    let outside = (0..3).filter(|&axis| !own[axis].contains(&at[axis])).count();
    let mut number = 0;
    for axis in (0..3).rev() {
        let len = size[axis] as isize;
        (periodic[axis] || (0..len).contains(&at[axis])).then_some(())?;
        number = number * len + at[axis].rem_euclid(len);
    }
    (corners || outside <= 1).then_some(number as u32 + 1)
}

#[test]
fn every_ghost_cell_gets_its_neighbours_value_and_no_other_cell_changes() {
    let ((engine, a, b), mut random) = (setup(), Random(5));
    for round in 0..24 {
        let axes = 1 + round % 3;
        let blocks: [usize; 3] =
            std::array::from_fn(|axis| if axis < axes { 1 + random.below(3) } else { 1 });
        let halo: [usize; 3] =
            std::array::from_fn(|axis| if axis < axes { random.below(3) } else { 0 });
        let size =
            std::array::from_fn(
                |axis| if axis < axes { 2 * blocks[axis] + random.below(6) } else { 1 },
            );
        let (periodic, corners) = ([(); 3].map(|()| random.below(2) == 0), random.below(2) == 0);
        let grid =
            Decomposition::new(size, blocks, halo).unwrap().periodic(periodic).corners(corners);
        assert_eq!(
            grid.blocks().map(|block| block.size.iter().product::<usize>()).sum::<usize>(),
            size.iter().product::<usize>()
        );

        let contents = |block: clferry::GridBlock, with_halo: bool| -> Vec<u32> {
            let [nx, ny, nz] = block.padded;
            let own = std::array::from_fn(|axis| {
                block.origin[axis] as isize..(block.origin[axis] + block.size[axis]) as isize
            });
            let cell = |i: usize| {
                let at: [isize; 3] = std::array::from_fn(|axis| {
                    ([i % nx, i / nx % ny, i / nx / ny][axis] + block.origin[axis]) as isize
                        - halo[axis] as isize
                });
                let is_own = (0..3).all(|axis| own[axis].contains(&at[axis]));
                cell_shown(at, own.clone(), size, periodic, corners)
                    .filter(|_| is_own || with_halo)
                    .unwrap_or(0)
            };
            (0..nx * ny * nz).map(cell).collect()
        };
        // The second field has another element type.
        let widen = |cells: Vec<u32>| cells.into_iter().map(f64::from).collect::<Vec<_>>();
        let placed = || grid.blocks().zip([&a, &b].into_iter().cycle());
        let ids: Vec<Buffer<u32>> =
            placed().map(|(block, on)| on.upload(&contents(block, false)).unwrap()).collect();
        let wide: Vec<Buffer<f64>> = placed()
            .map(|(block, on)| on.upload(&widen(contents(block, false))).unwrap())
            .collect();
        let mut exchange = engine.exchange();
        exchange.add_halos(&grid, &ids).unwrap();
        exchange.add_halos(&grid, &wide).unwrap();
        exchange.run().unwrap();
        for (number, block) in grid.blocks().enumerate() {
            assert_eq!(ids[number].to_vec().unwrap(), contents(block, true), "{grid:?}");
            assert_eq!(wide[number].to_vec().unwrap(), widen(contents(block, true)), "{grid:?}");
        }
    }
}

#[test]
fn a_grid_or_buffers_that_do_not_fit_are_refused() {
    let refused = |size, blocks, halo| {
        Decomposition::new([8, size, 1], [1, blocks, 1], [0, halo, 0]).unwrap_err()
    };
    for (size, blocks, halo) in [(0, 1, 0), (4, 0, 0), (4, 5, 0), (5, 2, 3)] {
        assert!(refused(size, blocks, halo).to_string().starts_with("along y"));
    }
    assert!(matches!(refused(usize::MAX / 4, 1, 0), Error::Overflow { .. }));
    let ((engine, a, _), grid) =
        (setup(), Decomposition::new([4, 1, 1], [2, 1, 1], [1, 0, 0]).unwrap());
    let (mut exchange, blocks) = (engine.exchange(), [4, 3].map(|len| a.alloc::<u8>(len).unwrap()));
    assert!(matches!(exchange.add_halos(&grid, &blocks[..1]), Err(Error::Invalid(_))));
    assert!(
        exchange
            .add_halos(&grid, &blocks)
            .unwrap_err()
            .to_string()
            .starts_with("block 1: range 0..4")
    );
    assert_eq!(exchange.run().unwrap().bytes, 0);
}

#[test]
fn sources_are_read_before_they_are_overwritten_by_every_route() {
    for (route, engine, a, b) in each_route(&clferry::Engine::builder()) {
        let len = 5 * MIB;
        let (mut at_x, mut at_y) = (noise(1, len), noise(2, len));
        let (x, y, mut exchange) =
            (a.upload(&at_x).unwrap(), b.upload(&at_y).unwrap(), engine.exchange());
        // All of `x` moves up by one byte, while its old bytes replace those of `y`.
        exchange.add(&x.slice(..len - 1).unwrap(), &x.slice(1..).unwrap()).unwrap();
        exchange.add(&y.slice(len - 1..).unwrap(), &x.slice(..1).unwrap()).unwrap();
        exchange.add(&x, &y).unwrap();
        for _ in 0..2 {
            assert_eq!(exchange.run().unwrap().bytes, 2 * len, "{route}");
            let shifted = [&at_y[len - 1..], &at_x[..len - 1]].concat();
            at_y = std::mem::replace(&mut at_x, shifted);
            assert_holds(&x, &at_x);
            assert_holds(&y, &at_y);
        }
    }
}

#[test]
fn an_exchange_takes_its_place_in_the_engines_order() {
    let (engine, a, b) = setup();
    let (x, y, mut exchange) =
        (a.alloc::<u8>(4).unwrap(), b.alloc::<u8>(4).unwrap(), engine.exchange());
    exchange.add(&x, &y).unwrap();
    let gate = Gate::before_writing(&engine, &x, &[1, 2, 3, 4]);
    exchange.start().unwrap();
    assert!(exchange.try_wait().is_none() && exchange.add(&y, &x).is_err());
    gate.open();
    assert_holds(&y, &[1, 2, 3, 4]);
    assert_eq!(exchange.wait().unwrap().bytes, 4);
}

#[test]
fn opposite_faces_of_one_grid_do_not_wait_for_each_other() {
    let (engine, a, b) = setup();
    let (grid, column) = (b.alloc::<u8>(12).unwrap(), |x| Grid::rows(4).at([x, 0, 0]));
    let (late, ready) = (a.alloc::<u8>(3).unwrap(), a.upload(&[7u8, 8, 9]).unwrap());
    let gate = Gate::before_writing(&engine, &late, &[1, 2, 3]);
    let left = engine.copy_rect(&late, Grid::PACKED, &grid, column(0), [1, 3, 1]).unwrap();
    let right = engine.copy_rect(&ready, Grid::PACKED, &grid, column(3), [1, 3, 1]).unwrap();
    assert!(right.wait_timeout(DEADLINE).unwrap().is_ok() && left.try_wait().is_none());
    gate.open();
    assert_holds(&grid, &[1, 0, 0, 7, 2, 0, 0, 8, 3, 0, 0, 9]);
}
