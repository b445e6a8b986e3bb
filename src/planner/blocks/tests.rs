use std::collections::BTreeMap;

use itertools::iproduct;
use proptest::prelude::*;

use super::strided::{Axis, Rects};
use super::*;

type Cell = [i64; 3];

fn cells_of(cells: Cells) -> impl Iterator<Item = Cell> {
    let along = |axis: usize| cells.origin[axis]..cells.origin[axis] + cells.size[axis] as i64;
    iproduct!(along(2), along(1), along(0)).map(|(z, y, x)| [x, y, z])
}

fn shape(owned: Cells, wanted: Cells) -> BlockShape {
    BlockShape { stored: Cells::new([-9; 3], [30; 3]), owned, wanted, order: FIRST_AXIS_FASTEST }
}

fn plan(field: Field, shapes: &[BlockShape], local: Range<usize>) -> Result<Vec<BlockMove>> {
    let mut moves = Vec::new();
    let plan = BlockPlan::new(field, shapes, local, 1 << 24, |block| format!("block {block}"))?;
    plan.try_for_each(|mv| {
        moves.push(mv);
        Ok(())
    })?;
    Ok(moves)
}

/// For each block's cell that is filled, the block and the cell that it comes from, found cell by cell.
/// It is `None` if a cell has two owners.
fn by_the_rules(
    field: Field,
    shapes: &[BlockShape],
) -> Option<BTreeMap<(usize, Cell), (usize, Cell)>> {
    let wrapped = |cell: Cell| -> Cell {
        array::from_fn(|axis| {
            cell[axis].checked_rem_euclid(field.period[axis] as i64).unwrap_or(cell[axis])
        })
    };
    let (mut owners, mut filled) = (BTreeMap::new(), BTreeMap::new());
    for (block, shape) in shapes.iter().enumerate() {
        for cell in cells_of(shape.owned) {
            if owners.insert(wrapped(cell), (block, cell)).is_some() {
                return None;
            }
        }
    }
    for (block, shape) in shapes.iter().enumerate() {
        for cell in cells_of(shape.wanted) {
            let is_outside = |&axis: &usize| !shape.owned.along(axis).contains(&cell[axis].into());
            let outside = (0..3).filter(is_outside).count();
            if shape.owned.is_empty() || outside == 1 || outside > 1 && field.corners {
                filled.extend(owners.get(&wrapped(cell)).map(|&owner| ((block, cell), owner)));
            }
        }
    }
    Some(filled)
}

fn any_cells(longest: usize) -> impl Strategy<Value = Cells> {
    let size = || prop_oneof![1 => Just(0), 12 => 1..=longest];
    ([-5..5i64, -3..3i64, -2..2i64], [size(), size(), size()])
        .prop_map(|(origin, size)| Cells { origin, size })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(1500))]

    #[test]
    fn each_wanted_cell_comes_once_from_its_owner_and_ranks_agree_on_the_order(
        boxes in prop::collection::vec((any_cells(3), any_cells(9)), 1..6),
        period in [0..9usize, 0..6usize, 0..4usize],
        corners: bool,
        cut in 0..6usize,
    ) {
        let shapes: Vec<_> = boxes.into_iter().map(|(owned, wanted)| shape(owned, wanted)).collect();
        let (field, cut) = (Field::new(1, period, corners), cut.min(shapes.len()));
        let planned = plan(field, &shapes, 0..shapes.len());
        let Some(expected) = by_the_rules(field, &shapes) else {
            prop_assert!(matches!(planned, Err(Error::Invalid(_))));
            return Ok(());
        };
        let (moves, mut filled) = (planned.unwrap(), BTreeMap::new());
        for mv in &moves {
            let [from, to] = mv.starts.map(|start| cells_of(Cells::new(start.map(|at| at as i64 - 9), mv.size)));
            for (from, to) in from.zip(to) {
                prop_assert!(filled.insert((mv.blocks[1], to), (mv.blocks[0], from)).is_none());
            }
        }
        prop_assert_eq!(filled, expected);
        for local in [0..cut, cut..shapes.len()] {
            let is_local = |mv: &BlockMove| mv.blocks.iter().any(|block| local.contains(block));
            let concerned: Vec<_> = moves.iter().copied().filter(is_local).collect();
            prop_assert_eq!(plan(field, &shapes, local).unwrap(), concerned);
        }
    }

    #[test]
    fn rectangles_hold_the_elements_in_the_order_of_the_axes(
        lens in [1..4usize, 1..4usize, 1..4usize, 1..4usize],
        ends in prop::array::uniform2((Just(vec![0usize, 1, 2, 3]).prop_shuffle(), prop::array::uniform4(0..2usize))),
    ) {
        let strides = ends.map(|(order, padding)| {
            let (mut strides, mut stride) = ([0; 4], 2);
            for axis in order {
                strides[axis] = stride;
                stride *= lens[axis] + padding[axis];
            }
            strides
        });
        let axes = (0..4).map(|axis| Axis { len: lens[axis], strides: strides.map(|end| end[axis]) });
        let rects = Rects::new([5, 7], 2, axes);
        for (end, (offset, strides)) in [5, 7].into_iter().zip(strides).enumerate() {
            let elements = iproduct!(0..lens[3], 0..lens[2], 0..lens[1], 0..lens[0], 0..2);
            let expected = elements.map(|(d, c, b, a, byte)| {
                offset + a * strides[0] + b * strides[1] + c * strides[2] + d * strides[3] + byte
            });
            prop_assert!(rects.each().flat_map(|both| both[end].each_row().flatten()).eq(expected));
            prop_assert!(rects.each().all(|both| both[end].each_row().flatten().is_sorted()));
        }
    }
}

#[test]
fn an_error_names_the_blocks_and_the_axes_as_the_caller_does() {
    let (field, none) = (Field::new(4, [0, 8, 0], false), Cells::default());
    let numpy = Field { numpy_dimensions: Some(2), ..field };
    let row = |origin, size| shape(Cells::new([1, origin, 0], [1, size, 1]), none);
    let too_wide = shape(none, Cells::new([0; 3], [22, 1, 1]));
    let table: [(_, &[_], _); 5] = [
        (
            field,
            &[row(0, 3), row(3, 1), row(7, 2)],
            "block 0 and block 2 both own the cell (1, 0, 0)",
        ),
        (numpy, &[row(0, 3), row(2, 1)], "block 0 and block 1 both own the cell (2, 1)"),
        (
            field,
            &[row(0, 1), too_wide],
            "block 1 wants the cells 0..22 along x, but stores only -9..21",
        ),
        (numpy, &[too_wide], "block 0 wants the cells 0..22 along axis 1, but stores only -9..21"),
        (
            numpy,
            &[row(0, 9)],
            "block 0 owns 9 cells along axis 0, whose period is 8, and so owns some twice",
        ),
    ];
    for (field, shapes, text) in table {
        assert_eq!(plan(field, shapes, 0..1).unwrap_err().to_string(), text);
    }
}

#[test]
fn extreme_boxes_are_planned_or_refused_at_once() {
    let all = Cells::new([i64::MIN; 3], [usize::MAX; 3]);
    let block = |owned, wanted| BlockShape { stored: all, ..shape(owned, wanted) };
    let shapes = [block(Cells::new([i64::MAX - 1; 3], [1; 3]), all)];
    assert_eq!(plan(Field::new(1, [0; 3], true), &shapes, 0..1).unwrap(), []);
    assert!(matches!(plan(Field::new(1, [1; 3], true), &shapes, 0..1), Err(Error::Limit { .. })));
}
