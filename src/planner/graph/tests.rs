//! Runs graphs on a model of devices, in every order that their dependencies allow.

use proptest::prelude::*;

use super::tiles::Tile;
use super::*;
use crate::base::units::{KIB, MIB};

/// Drivers that take these rectangles and kernels, in all buffers.
struct Drivers {
    rectangles: bool,
    kernels: bool,
}

impl Abilities for Drivers {
    fn by_command(&self, place: Place, _: Direction) -> bool {
        place.rect.is_contiguous() || self.rectangles && place.rect.for_driver().is_some()
    }

    fn by_kernel(&self, _: usize, _: Direction) -> bool {
        self.kernels
    }
}

const ALL: Drivers = Drivers { rectangles: true, kernels: true };

/// Buffer `n` lies on side `n % 3`. Sides 0 and 1 are two queues of one device.
fn plan(drivers: &Drivers, moves: &[[Place; 2]], is_cpu: bool) -> Option<Graph> {
    let sides =
        [0, 0, 2].map(|group| Side { group, location: group as u64, is_cpu, has_own_queues: true });
    let buffer = |at| Buffer { side: at % 3, space: at as u64, base: 0, handle: at };
    let is_local = |ends: &[Place; 2]| (ends[0].buffer % 3 == 2) == (ends[1].buffer % 3 == 2);
    let (local, staged) = moves.iter().partition(|ends| is_local(ends));
    let is_source = |space: &usize| moves.iter().any(|ends| ends[0].buffer == *space);
    let overwritten = moves.iter().map(|ends| ends[1].buffer).filter(is_source);
    Graph::plan(Request {
        sides: &sides,
        buffers: &(0..BUFFERS).map(buffer).collect::<Vec<_>>(),
        abilities: drivers,
        staged,
        local,
        overwritten: overwritten.map(|space| space as u64).collect(),
        in_app_queues: true,
    })
}

const BUFFERS: usize = 6;

fn linear(buffers: [usize; 2], offsets: [usize; 2], len: usize) -> [Place; 2] {
    [0, 1].map(|end| Place { buffer: buffers[end], rect: Rect::packed([len, 1, 1], offsets[end]) })
}

/// The reads, writes, copies and kernels of a graph.
fn commands(graph: &Graph) -> [usize; 4] {
    let mut counts = [0; 4];
    for command in graph.nodes.iter().flat_map(|node| &node.commands) {
        counts[match command {
            Command::Host(direction, ..) => direction.index(),
            Command::Copy(_) => 2,
            Command::Kernel(_) => 3,
        }] += 1;
    }
    counts
}

#[test]
fn a_side_needs_few_commands_for_any_number_of_short_faces() {
    let faces = |count: usize, to: usize, skew: usize| {
        let at = |face: usize| face * 16 * KIB + face * face * skew;
        (0..count).map(|face| linear([0, to], [at(face); 2], 4 * KIB)).collect::<Vec<_>>()
    };
    let table = [
        (faces(1, 2, 0), [1, 1, 0, 0]),
        (faces(26, 2, 0), [1, 1, 0, 0]),
        (faces(26, 2, 16), [1, 1, 0, 2]),
        (faces(1, 3, 0), [0, 0, 1, 0]),
        (faces(52, 1, 16), [0, 0, 0, 1]),
    ];
    for (moves, expected) in table {
        assert_eq!(commands(&plan(&ALL, &moves, false).unwrap()), expected, "{}", moves.len());
    }
}

#[test]
fn a_swap_in_place_has_the_commands_of_a_move_each_way_and_no_scratch_memory() {
    for len in [4 * KIB, 8 * MIB] {
        let [swap, apart] = [[0, 2], [3, 5]].map(|to| {
            let moves = [linear([0, to[1]], [0; 2], len), linear([2, to[0]], [0; 2], len)];
            plan(&ALL, &moves, false).unwrap()
        });
        assert_eq!((commands(&swap), swap.scratch.len()), (commands(&apart), 0));
        assert_eq!(swap.is_long, len > MIB);
    }
}

#[test]
fn rows_that_suit_neither_a_command_nor_a_kernel_are_refused() {
    let rect = Rect { offset: 0, size: [4, 8, 1], row_pitch: 16, slice_pitch: 128 };
    let moves = [[0, 2].map(|buffer| Place { buffer, rect })];
    assert!(plan(&Drivers { rectangles: false, kernels: false }, &moves, false).is_none());
}

/// The given buffers, the scratch buffers, and at last the staging memory.
struct Memory(Vec<Vec<u8>>);

impl Memory {
    fn read(&self, place: Place) -> Vec<u8> {
        place.rect.each_row().map(|row| &self.0[place.buffer][row]).collect::<Vec<_>>().concat()
    }

    fn write(&mut self, place: Place, bytes: &[u8]) {
        for (row, bytes) in place.rect.each_row().zip(bytes.chunks(place.rect.size[0])) {
            self.0[place.buffer][row].copy_from_slice(bytes);
        }
    }

    fn copy(&mut self, [src, dst]: [Place; 2]) {
        self.write(dst, &self.read(src));
    }

    fn run(&mut self, command: &Command) {
        match *command {
            Command::Host(direction, place, at) => {
                let rect = Rect::packed(place.rect.size, at);
                self.copy(direction.source_first(place, Place { buffer: self.0.len() - 1, rect }));
            }
            Command::Copy(ends) => self.copy(ends),
            Command::Kernel(ref launch) => {
                for &Tile { places, pitches, width, rows, lanes_per_row } in
                    launch.tiles.iter().rev()
                {
                    assert!(launch.lanes.is_multiple_of(lanes_per_row.into()));
                    self.copy([0, 1].map(|end| Place {
                        buffer: launch.buffers[(places[end] >> 56) as usize],
                        rect: Rect {
                            row_pitch: pitches[end] as usize,
                            ..Rect::packed(
                                [width as usize, rows.into(), 1],
                                (places[end] << 8 >> 8) as usize,
                            )
                        },
                    }));
                }
            }
        }
    }
}

/// The destinations are distinct cells, and the sources are anywhere.
fn any_moves(cell: usize) -> impl Strategy<Value = Vec<[Place; 2]>> {
    const CELLS: usize = 4;
    let shape = prop_oneof![
        Just([cell / 2, 1, 1]),
        Just([cell, 1, 1]),
        (1..cell).prop_map(|len| [len, 1, 1]),
        [1..cell / 16, 1..4, 1..4],
    ];
    let source = (0..BUFFERS, 0..CELLS, prop_oneof![3 => Just(0), 1 => 0..cell], shape);
    prop::collection::btree_map((0..BUFFERS, 0..CELLS), source, 1..14).prop_map(move |moves| {
        let place = |buffer, offset, size| Place {
            buffer,
            rect: Rect { offset, size, row_pitch: cell / 16, slice_pitch: cell / 4 },
        };
        let ends = |((to, to_cell), (from, from_cell, shift, size)): (
            (_, usize),
            (_, usize, usize, _),
        )| {
            [place(from, from_cell * cell + shift, size), place(to, to_cell * cell, size)]
        };
        moves.into_iter().map(ends).collect()
    })
}

fn check(moves: &[[Place; 2]], rectangles: bool, is_cpu: bool, mut order: Vec<usize>) {
    let graph = plan(&Drivers { rectangles, kernels: true }, moves, is_cpu).unwrap();
    let len = moves.as_flattened().iter().map(|place| place.rect.bounds().end).max().unwrap();
    let noise =
        |seed: usize| (0..len).map(|at| (((at + seed * len) * 0x9E37_79B9) >> 23) as u8).collect();
    let before = Memory((0..BUFFERS).map(noise).collect());
    let mut expected = Memory(before.0.clone());
    moves.iter().for_each(|&[src, dst]| expected.write(dst, &before.read(src)));

    let lengths = graph.scratch.iter().map(|&(_, len)| len).chain([graph.staging_len]);
    let mut memory = Memory(before.0.into_iter().chain(lengths.map(|len| vec![0; len])).collect());
    let mut has_run = vec![false; graph.nodes.len()];
    for _ in &graph.nodes {
        let is_ready = |&index: &usize| {
            let Node { fed_by, after, behind, .. } = &graph.nodes[index];
            !has_run[index] && fed_by.iter().chain(after).chain(behind).all(|&other| has_run[other])
        };
        let ready: Vec<_> = (0..has_run.len()).filter(is_ready).collect();
        // Once `order` is used up, the latest node runs, which is the likeliest to overtake.
        let index = ready[order.pop().map_or(ready.len() - 1, |choice| choice % ready.len())];
        graph.nodes[index].commands.iter().for_each(|command| memory.run(command));
        has_run[index] = true;
    }
    assert!(memory.0[..BUFFERS] == expected.0[..], "{moves:?}");
    let bytes: usize = moves.iter().map(|ends| ends[0].rect.bytes()).sum();
    assert_eq!(graph.nodes.iter().map(Node::bytes).sum::<usize>(), bytes);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn short_steps_read_every_source_before_they_overwrite_it(
        moves in any_moves(2 * KIB),
        (rectangles, is_cpu) in any::<(bool, bool)>(),
        order in prop::collection::vec(0..64usize, 0..20),
    ) {
        check(&moves, rectangles, is_cpu, order);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn long_steps_read_every_source_before_they_overwrite_it(
        moves in any_moves(2 * MIB),
        rectangles in any::<bool>(),
        order in prop::collection::vec(0..64usize, 0..20),
    ) {
        check(&moves, rectangles, false, order);
    }
}
