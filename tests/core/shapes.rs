//! Rectangles and batches, held to plain byte arrays by seeded random cases.

use clferry::{Batch, Buffer, Device, Engine, Error, Grid, Route};

use crate::support::*;

/// Engines whose pools cut the same work very differently, each with two ends.
fn setups() -> Vec<(Engine, Device, Device)> {
    let (small, usual) = (setup_with(Engine::builder().pinned_budget(16 * KIB)), setup());
    let local = (usual.0.clone(), usual.1.clone(), usual.1.clone());
    vec![small, usual, local]
}

fn cases(device: &Device, usual: usize) -> usize {
    // Oclgrind interprets each work-item.
    if device.info().platform == "Oclgrind" { usual / 8 } else { usual }
}

/// A grid with random gaps and origin, the index of each of its elements, and the room it needs.
fn random_grid(
    random: &mut Random,
    [width, height, depth]: [usize; 3],
) -> (Grid, Vec<usize>, usize) {
    let mut gap = |most| if random.below(3) == 0 { 0 } else { random.below(most) };
    let origin = [gap(20), gap(3), gap(2)];
    let row = width + gap(40);
    let slice = row * (height + gap(4)) + gap(2) * gap(9);
    let first = origin[0] + origin[1] * row + origin[2] * slice;
    let rows = (0..depth).flat_map(|z| (0..height).map(move |y| first + y * row + z * slice));
    let indices: Vec<_> = rows.flat_map(|start| start..start + width).collect();
    let room = indices[indices.len() - 1] + 1 + gap(5);
    (Grid::slices(row, slice).at(origin), indices, room)
}

fn rectangles_match_the_model<T: bytemuck::Pod + PartialEq + std::fmt::Debug>(seed: u64) {
    let mut random = Random(seed);
    for (engine, a, b) in setups() {
        for case in 0..cases(&a, 48).min(cases(&b, 48)) {
            let most = [[3, 3000, 4], [40, 20, 6], [9000, 3, 2], [5, 1, 5]][case % 4];
            let size = most.map(|most| 1 + random.below(most));
            let ((from, read, src_len), (to, written, dst_len)) =
                (random_grid(&mut random, size), random_grid(&mut random, size));
            let mut elements = |len| {
                bytemuck::pod_collect_to_vec::<u8, T>(&noise(random.word(), len * size_of::<T>()))
            };
            let (source, before) = (elements(src_len), elements(dst_len));
            let mut expected = before.clone();
            read.iter().zip(&written).for_each(|(&from, &to)| expected[to] = source[from]);

            let (x, [y, z]) =
                (a.upload(&source).unwrap(), [0, 1].map(|_| b.upload(&before).unwrap()));
            let report = engine.copy_rect(&x, from, &y, to, size).unwrap().wait().unwrap();
            assert_eq!(report.bytes, read.len() * size_of::<T>());
            z.write_rect(to, &source, from, size).unwrap();
            let mut on_host = before.clone();
            x.read_rect(from, &mut on_host, to, size).unwrap();
            for found in [y.to_vec().unwrap(), z.to_vec().unwrap(), on_host] {
                assert_same(&found, &expected);
            }
        }
    }
}

#[test]
fn random_rectangles_of_bytes_match_the_model() {
    rectangles_match_the_model::<u8>(1);
}

#[test]
fn random_rectangles_of_wider_elements_match_the_model() {
    rectangles_match_the_model::<[u32; 4]>(2);
}

#[test]
fn a_square_whose_height_equals_both_pitches_keeps_its_gaps() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[1u8; 16]).unwrap(), b.alloc::<u8>(16).unwrap());
    engine.copy_rect(&x, Grid::rows(4), &y, Grid::rows(4), [2, 4, 1]).unwrap();
    assert_holds(&y, &[1, 1, 0, 0].repeat(4));
}

#[test]
fn interleaved_columns_of_one_buffer_copy_and_overlapping_ones_are_refused() {
    let (engine, a, _) = setup();
    let x = a.upload(&[1u8, 2, 3, 4, 5, 6, 7, 8, 9]).unwrap();
    let column = |x| Grid::rows(3).at([x, 0, 0]);
    assert!(matches!(
        engine.copy_rect(&x, column(0), &x, column(1), [2, 3, 1]),
        Err(Error::Overlap { .. })
    ));
    let report = engine.copy_rect(&x, column(0), &x, column(2), [1, 3, 1]).unwrap().wait().unwrap();
    assert_eq!(report.route, Route::Local);
    assert_holds(&x, &[1, 2, 1, 4, 5, 4, 7, 8, 7]);
}

#[test]
fn bad_rectangles_are_refused_and_empty_ones_do_nothing() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[1u32; 12]).unwrap(), b.alloc::<u32>(12).unwrap());
    let copy = |grid, size| {
        engine.copy_rect(&x, Grid::PACKED, &y, grid, size).and_then(|copy| copy.wait())
    };
    assert!(matches!(
        copy(Grid::rows(4).at([3, 1, 0]), [2, 2, 1]),
        Err(Error::OutOfBounds { start: 7, end: 13, len: 12, .. })
    ));
    assert!(matches!(copy(Grid::rows(1), [2, 2, 1]), Err(Error::Invalid(_))));
    assert!(matches!(copy(Grid::slices(2, 3), [2, 2, 2]), Err(Error::Invalid(_))));
    assert!(matches!(copy(Grid::rows(usize::MAX), [2, 3, 1]), Err(Error::Overflow { .. })));
    assert_eq!(copy(Grid::rows(4), [2, 0, 1]).unwrap().bytes, 0);
    assert_eq!(y.to_vec().unwrap(), [0; 12]);
}

#[test]
fn a_cancelled_rectangle_damages_its_rows_and_not_its_gaps() {
    let (engine, a, b) = setup();
    let (x, y) = (a.alloc::<u8>(2).unwrap(), b.upload(&[5u8; 4]).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[1, 2]);
    let copy = engine.copy_rect(&x, Grid::PACKED, &y, Grid::rows(3), [1, 2, 1]).unwrap();
    engine.copy(&y, &a.alloc(4).unwrap()).unwrap();
    copy.cancel();
    gate.open();
    assert!(matches!(y.slice(3..).unwrap().to_vec(), Err(Error::Damaged { .. })));
    assert_holds(&y.slice(1..3).unwrap(), &[5, 5]);
}

#[test]
fn random_batches_over_many_buffers_and_slices_match_the_model_each_time_they_run() {
    let mut random = Random(3);
    for (engine, a, b) in setups() {
        for case in 0..cases(&a, 24).min(cases(&b, 24)) {
            let (count, len, longest) =
                [(40, 600, 20), (2, 60 * KIB, 3 * KIB), (1, 5 * MIB, 2 * MIB)][case % 3];
            let longest =
                if cases(&a, 8).min(cases(&b, 8)) < 8 { longest.min(3 * KIB) } else { longest };
            let alloc = |i: usize| [&a, &a, &b][i % 3].alloc::<u8>(len).unwrap();
            let [sources, targets] =
                [0, 2].map(|shift| (shift..shift + count).map(alloc).collect::<Vec<Buffer<u8>>>());
            let (from_host, mut to_host) = (noise(random.word(), len), vec![0; len]);

            // The last index at either end is the host. Destinations tile their buffers, with gaps.
            let mut pieces = Vec::new();
            for target in 0..=count {
                let (mut at, mut last) = (0, (0, 0));
                while let size = 1 + random.below(longest)
                    && at + size + 40 < len.min(60 * longest)
                {
                    let hosts = usize::from(target < count);
                    let fresh = (random.below(count + hosts), random.below(len - size));
                    let (source, from) =
                        if random.below(4) == 0 && last.1 + size < len { last } else { fresh };
                    at += random.below(2) * random.below(40);
                    pieces.push((source, from, target, at, size));
                    (at, last) = (at + size, (source, from + size));
                }
            }
            let (mut batch, mut rest, mut taken) = (engine.batch(), &mut to_host[..], 0);
            for &(source, from, target, to, size) in &pieces {
                match (sources.get(source), targets.get(target)) {
                    (Some(x), Some(y)) => batch.copy(x, from..from + size, y, to),
                    (None, Some(y)) => batch.upload(&from_host[from..from + size], y, to),
                    (x, None) => {
                        let slice =
                            &mut rest.split_off_mut(..to + size - taken).unwrap()[to - taken..];
                        taken = to + size;
                        batch.download(x.unwrap(), from, slice)
                    }
                }
                .unwrap();
            }
            let (batch, mut models) = (batch.prepare().unwrap(), vec![vec![0; len]; count + 1]);
            for _ in 0..2 {
                let mut data: Vec<_> = (0..count).map(|_| noise(random.word(), len)).collect();
                sources.iter().zip(&data).for_each(|(x, data)| assert!(x.write(data).is_ok()));
                data.push(from_host.clone());
                assert_eq!(
                    batch.run().unwrap().bytes,
                    pieces.iter().map(|piece| piece.4).sum::<usize>()
                );
                for &(source, from, target, to, size) in &pieces {
                    models[target][to..to + size].copy_from_slice(&data[source][from..from + size]);
                }
                targets.iter().zip(&models).for_each(|(y, model)| assert_holds(y, model));
            }
            drop(batch);
            assert_same(&to_host, &models[count]);
        }
    }
}

#[test]
fn a_batch_takes_its_place_in_the_order_alone_or_in_a_scope() {
    let (engine, a, b) = setup();
    let (x, y, mut back) = (a.alloc::<u8>(4).unwrap(), b.alloc::<u8>(4).unwrap(), [0; 2]);
    let (mut reverse, mut fetch) = (engine.batch(), engine.batch());
    (0..4).for_each(|i| reverse.copy(&x, i..i + 1, &y, 3 - i).unwrap());
    fetch.download(&y, 1, &mut back).unwrap();
    let (reverse, fetch) = (reverse.prepare().unwrap(), fetch.prepare().unwrap());
    let gate = Gate::before_writing(&engine, &x, &[1, 2, 3, 4]);
    assert!(reverse.submit().unwrap().try_wait().is_none());
    engine.scope(|scope| scope.submit(&fetch).map(|_| gate.open())).unwrap();
    drop(fetch);
    assert_eq!(back, [3, 2]);
}

#[test]
fn bad_batches_are_refused_before_anything_moves() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[1u8; 8]).unwrap(), b.alloc::<u8>(8).unwrap());
    for (src, dst, to) in [(&x, &y, 3), (&y, &x, 3)] {
        let mut batch = engine.batch();
        batch.copy(&x, 0..4, &y, 0).unwrap();
        batch.copy(src, 4..8, dst, to).unwrap();
        assert!(matches!(batch.prepare(), Err(Error::Overlap { .. })));
    }
    let mut batch = engine.batch();
    assert!(matches!(batch.copy(&x, 5..9, &y, 0), Err(Error::OutOfBounds { .. })));
    assert!(matches!(batch.upload(&[1, 2], &y, 7), Err(Error::OutOfBounds { .. })));
    assert!(matches!(batch.copy(&x, 0..2, &y, usize::MAX), Err(Error::Overflow { .. })));
    assert!(matches!(
        batch.copy(&setup().1.alloc(1).unwrap(), 0..1, &y, 0),
        Err(Error::WrongEngine { .. })
    ));
    assert_eq!(batch.prepare().unwrap().run().unwrap().bytes, 0);
    assert_holds(&y, &[0; 8]);
}

#[test]
fn a_batch_holds_its_stated_number_of_pieces_and_refuses_one_more() {
    const MOST: usize = Batch::MOST_PIECES;
    let (engine, a, b) = setup();
    let data = noise(4, MOST);
    let (x, y) = (a.upload(&data).unwrap(), b.alloc::<u8>(MOST).unwrap());
    // Runs of 65536 in reverse, so that the pieces need sorting and merging.
    let (mut batch, place) = (engine.batch(), |i: usize| i ^ 0xff_0000);
    (0..MOST).for_each(|i| batch.copy(&x, i..i + 1, &y, place(i)).unwrap());
    assert!(matches!(batch.copy(&x, 0..1, &y, 0), Err(Error::Limit { limit: 10_000_000.., .. })));
    if cases(&a, 8).min(cases(&b, 8)) == 8 {
        batch.prepare().unwrap().run().unwrap();
        assert_holds(&y, &(0..MOST).map(|i| data[place(i)]).collect::<Vec<_>>());
    }
}

#[test]
fn rows_too_wide_for_one_work_item_arrive_whole() {
    let (engine, a, b) = setup();
    // An origin that makes rows wrap around the pitch rules out the drivers' rectangle commands.
    for width in [58_835, 200_001] {
        let (pitch, rows) = (width + 13, 3);
        let (data, grid) = (noise(9, (rows + 1) * pitch), Grid::rows(pitch).at([21, 0, 0]));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
        engine.copy_rect(&x, grid, &y, grid.at([22, 0, 0]), [width, rows, 1]).unwrap();
        let mut expected = vec![0; data.len()];
        for start in (0..rows).map(|row| row * pitch + 21) {
            expected[start + 1..][..width].copy_from_slice(&data[start..][..width]);
        }
        assert_holds(&y, &expected);
    }
}
