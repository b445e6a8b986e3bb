//! CUDA memory is packed, unpacked and reduced by kernels. The tests that say so hold on real GPUs too.

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use half::{bf16, f16};
use itertools::{Itertools, iproduct};

use crate::support::app::*;
use crate::support::blocks::Decomposition;
use crate::support::cuda::*;
use crate::support::ends::*;
use crate::support::places::*;
use crate::support::*;

const CUDA_PEER: [u64; 2] = [3, 4];
const POINTER: Kind = Kind::Cuda(0, Style::Primary);

/// Every kind of end that a pointer can face. Managed memory is left to the stand-in.
fn kinds() -> Vec<Kind> {
    let mut kinds = vec![POINTER, Kind::Host, Kind::OpenCl(0), Kind::OpenCl(1)];
    kinds.extend(
        [(1, Style::Primary), (0, Style::Pooled), (0, Style::OwnContext)]
            .map(|(side, style)| Kind::Cuda(side, style)),
    );
    kinds.extend(on_stand_in().then_some(Kind::Cuda(1, Style::Managed)));
    kinds
}

fn copies() -> i64 {
    ["DtoHAsync_v2", "HtoDAsync_v2", "DtoDAsync_v2", "PeerAsync"]
        .iter()
        .map(|kind| cuda_count(&format!("cuMemcpy{kind}")))
        .sum()
}

/// Copies a rectangle and then many pieces, and compares. It gives the most copy commands that either took.
fn move_rows_and_pieces(ferry: &Ferry, ends: &Ends, [from, to]: [Kind; 2], seed: u64) -> i64 {
    let random = &mut Random(seed);
    let width = [1, 4, 8, 100, 256, 8 * KIB + 17][random.below(6)];
    let size = [width, if width > KIB { 10 } else { 60 }, 1 + random.below(3)];
    let [src_rect, dst_rect] = [(); 2].map(|()| {
        let row = width + [0, 3, 16][random.below(3)];
        (random.below(20), row, row * (size[1] + random.below(2)))
    });
    let len = 20 + (width + 16) * (size[1] + 1) * size[2];
    let (data, mut model) = (noise(seed, len), vec![0; len]);
    let (x, y) = (ends.holding(from, &data), ends.holding(to, &model));
    let counted = |call: &dyn Fn() -> i32| {
        let count = || if on_stand_in() { copies() } else { 0 };
        let before = count();
        assert_eq!(call(), 0, "{from:?} to {to:?}: {}", last_error());
        count() - before
    };

    let [src, dst] = [(&x, src_rect), (&y, dst_rect)]
        .map(|(end, rect)| Rect(end.at(rect.0), [0; 3], rect.1, rect.2));
    let for_rows = counted(&|| unsafe { clferry_copy_rect(ferry.0, &src, &dst, &size) });
    for (row, slice) in iproduct!(0..size[1], 0..size[2]) {
        let [from, to] = [src_rect, dst_rect].map(|rect| rect.0 + row * rect.1 + slice * rect.2);
        model[to..][..width].copy_from_slice(&data[from..][..width]);
    }
    assert_same(&y.read(), &model);

    let step = len / 50;
    let pieces = (0..50).map(|number| {
        let (from, to, len) = (random.below(len - step), number * step, 1 + random.below(step - 1));
        model[to..][..len].copy_from_slice(&data[from..][..len]);
        Piece(x.at(from), y.at(to), len)
    });
    let pieces = pieces.collect_vec();
    let for_pieces =
        counted(&|| unsafe { clferry_copy_batch(ferry.0, pieces.as_ptr(), pieces.len()) });
    assert_same(&y.read(), &model);
    for_rows.max(for_pieces)
}

cuda_test!(
    2,
    "",
    "set gpus 2",
    fn rows_and_pieces_on_hardware_take_a_few_commands_with_every_kind_of_end() {
        layer::warnings();
        let (ends, mut seeds) = (Ends::new(), 0..);
        let peers = vec![Kind::Cuda(1, Style::Primary), Kind::OpenCl(0), Kind::OpenCl(1)];
        let peers = if selectors()[0] == selectors()[1] { peers[1..].to_vec() } else { peers };
        for (options, others) in
            [(&CUDA_PEER[..], peers), (&time_loop::STAGED, kinds()), (&[], kinds())]
        {
            let ferry = Ferry::new(options);
            for (other, _) in iproduct!(others, 0..if on_stand_in() { 1 } else { 20 }) {
                for pair in [[POINTER, other], [other, POINTER]] {
                    // The copies of a peer route's probe are counted too.
                    eventually("a copy takes a few commands", || {
                        move_rows_and_pieces(&ferry, &ends, pair, seeds.next().unwrap()) <= 6
                    });
                }
            }
        }
        assert_eq!(layer::warnings(), [""; 0]);
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_driver_that_compiles_no_ptx_takes_a_command_for_each_row_and_warns_once() {
        let (ferry, ends, _keeps_the_context) = (
            Ferry::new(&[]),
            Ends::new(),
            CudaApp::new(clferry::find("gpu:0").unwrap(), Style::Primary, 1),
        );
        cuda_refuse("cuModuleLoadData");
        for (seed, pair) in
            [[POINTER, Kind::Host], [Kind::Host, POINTER], [POINTER; 2]].into_iter().enumerate()
        {
            assert!(move_rows_and_pieces(&ferry, &ends, pair, seed as u64) >= 50);
        }
        super::assert_one_warning("take a command each");
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn blocks_on_hardware_lie_in_any_mix_of_memory() {
        let (ferry, ends, kinds) = (Ferry::new(&[]), Ends::new(), kinds());
        for seed in 0..if on_stand_in() { 9 } else { 150 } {
            let kind_of = |block: usize| match seed % 3 {
                0 => Some(POINTER),
                1 => Some(Kind::Cuda(block % 2, Style::Primary)),
                _ => Some(kinds[(block + seed) % kinds.len()]),
            };
            let exchange = CExchange::of(&ferry, &[]);
            Decomposition::random(seed as u64).check(
                &ends,
                exchange,
                kind_of,
                CExchange::add_blocks,
            );
        }
    }
);

const OPERATIONS: [u32; 5] = [11, 12, 13, 14, 15];

/// All-reduces three sources in place. `expected` has each operation's result from an element of each.
fn check_reductions<T: Pod + std::fmt::Debug + PartialEq>(
    ferry: &Ferry,
    ends: &Ends,
    kinds: [Kind; 3],
    data_type: u32,
    value: impl Fn(u64) -> T,
    expected: impl Fn([T; 3]) -> Vec<T>,
) {
    const LEN: usize = 3001;
    let data = [1, 2, 3]
        .map(|seed| (0..LEN as u64).map(|at| value(Random(seed << 32 | at).word())).collect_vec());
    let results = (0..LEN).map(|at| expected(data.each_ref().map(|each| each[at]))).collect_vec();
    for (index, &operation) in OPERATIONS[..results[0].len()].iter().enumerate() {
        let own = [0, 1, 2].map(|rank| ends.holding(kinds[rank], cast_slice(&data[rank])));
        let places = own.each_ref().map(|end| end.at(0));
        let code = unsafe {
            clferry_all_reduce(
                ferry.0,
                places.as_ptr(),
                places.as_ptr(),
                3,
                LEN,
                data_type,
                operation,
            )
        };
        assert_eq!(code, 0, "{}", last_error());
        let expected = results.iter().map(|each| each[index]).collect_vec();
        own.iter().for_each(|end| assert_same(&pod_collect_to_vec::<_, T>(&end.read()), &expected));
    }
}

fn check_every_type(ferry: &Ferry, ends: &Ends, kinds: [Kind; 3]) {
    macro_rules! integers {
        ($($data_type:literal $type:ty),*) => {$(
            check_reductions(ferry, ends, kinds, $data_type, |word| word as $type, |[a, b, c]| {
                vec![a.wrapping_add(b).wrapping_add(c), a.wrapping_mul(b).wrapping_mul(c), a.min(b).min(c), a.max(b).max(c)]
            });
        )*};
    }
    macro_rules! floats {
        ($($data_type:literal $wide:ty, $round:expr);*) => {$(
            check_reductions(ferry, ends, kinds, $data_type, |word| $round(word as i32 as $wide / 1e8), |values| {
                let [a, b, c] = values.map(<$wide>::from);
                [a + b + c, a * b * c, a.min(b).min(c), a.max(b).max(c), (a + b + c) / 3.0].map($round).to_vec()
            });
        )*};
    }
    integers!(1 i32, 2 u32, 3 i64, 4 u64);
    floats!(5 f32, f32::from; 6 f64, f64::from; 7 f32, f16::from_f32; 8 f32, bf16::from_f32);
}

cuda_test!(
    2,
    "",
    "clear",
    fn reductions_on_hardware_give_the_hosts_bits_and_stay_on_the_gpu() {
        let (ferry, ends) = (Ferry::new(&[]), Ends::new());
        check_every_type(&ferry, &ends, [POINTER; 3]);
        if on_stand_in() {
            // Those are the test's own uploads and downloads.
            let calls = ["cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"].map(cuda_count);
            assert_eq!((calls, layer::count("clEnqueueNDRangeKernel")), ([3 * 36; 2], 0));
        }
        check_every_type(
            &ferry,
            &ends,
            [Kind::Host, *kinds().last().unwrap(), Kind::Cuda(1, Style::Primary)],
        );
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn each_call_of_a_rectangle_in_cuda_memory_can_fail() {
        faults::all_is_released(|| {
            let (engine, a, _) = setup();
            let apps = [(); 2].map(|()| CudaApp::new(a.info(), Style::Primary, 4000));
            let ([p, q], cpu) =
                (apps.each_ref().map(|app| app.adopt(&engine)), engine.open("cpu:0").unwrap());
            let ([x, y], round) =
                ([(); 2].map(|()| cpu.alloc::<u8>(2000).unwrap()), std::cell::Cell::new(0));
            let (tight, spread, size) =
                (clferry::Grid::PACKED, clferry::Grid::rows(8), [4, 500, 1]);
            let work = || {
                x.write(&noise(round.replace(round.get() + 1) + 1, 2000))?;
                engine.copy_rect(&x, tight, &p, spread, size)?.wait()?;
                engine.copy_rect(&p, spread, &q, spread, size)?.wait()?;
                engine.copy_rect(&q, spread, &y, tight, size)?.wait()?;
                assert_holds(&y, &noise(round.get(), 2000));
                Ok(())
            };
            let intact = || assert_holds(&x, &noise(round.get(), 2000));
            faults::fail_calls(&["cuda fail", "cuda late"], &engine, &[], &[], intact, work);
        });
    }
);
