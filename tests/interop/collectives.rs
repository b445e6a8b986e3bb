//! Collectives on an app's own handles, from C and from Rust, and SVM pointers as places.

use std::ptr::{null, null_mut, without_provenance_mut};
use std::time::Duration;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use cl_sys::*;
use clferry::{Engine, Reduction};

use crate::support::app::*;
use crate::support::places::*;
use crate::support::*;

type Places = *const Place;

unsafe extern "C" {
    fn clferry_scatter(
        engine: Raw,
        src: Places,
        dsts: Places,
        count: usize,
        sizes: *const usize,
    ) -> i32;
    fn clferry_gather(
        engine: Raw,
        srcs: Places,
        dst: Places,
        count: usize,
        sizes: *const usize,
    ) -> i32;
    fn clferry_all_gather(
        engine: Raw,
        srcs: Places,
        dsts: Places,
        count: usize,
        sizes: *const usize,
    ) -> i32;
    fn clferry_all_to_all(
        engine: Raw,
        srcs: Places,
        dsts: Places,
        count: usize,
        size: usize,
    ) -> i32;
    fn clferry_reduce(
        engine: Raw,
        srcs: Places,
        dst: Places,
        count: usize,
        length: usize,
        kind: u32,
        op: u32,
    ) -> i32;
    fn clferry_reduce_scatter(
        engine: Raw,
        srcs: Places,
        dsts: Places,
        count: usize,
        lengths: *const usize,
        kind: u32,
        op: u32,
    ) -> i32;
}

const INT32: u32 = 1;
const SUM: u32 = 11;

/// Calls a collective on two ranks whose destinations start as zeros, and returns its code and those.
fn on_two_ranks<T: Pod>(
    data: [&[T]; 2],
    call: impl Fn(Raw, Places, Places) -> i32,
) -> (i32, [Vec<T>; 2]) {
    let (ferry, contexts, len) = (Ferry::new(&[]), app_contexts(0), 4 * size_of::<T>());
    let srcs = [0, 1].map(|rank| contexts[rank].buffer(0, cast_slice(data[rank])));
    let dsts = [0, 1].map(|rank| contexts[rank].buffer(0, &vec![0; len]));
    let [from, to] =
        [&srcs, &dsts].map(|mems| [0, 1].map(|rank| on(&contexts[rank], &mems[rank], 0)));
    let code = call(ferry.0, from.as_ptr(), to.as_ptr());
    (code, [0, 1].map(|rank| pod_collect_to_vec(&contexts[rank].read(&dsts[rank], len))))
}

type Call<'a> = &'a dyn Fn(Raw, Places, Places) -> i32;

#[test]
fn each_collective_puts_each_part_in_its_place() {
    let (bytes, lengths) = ([4, 12].as_ptr(), [1, 3].as_ptr());
    let table: [(Call<'_>, [[i32; 4]; 2]); 7] = unsafe {
        [
            (&|e, x, y| clferry_scatter(e, x, y, 2, bytes), [[1, 0, 0, 0], [2, 3, 4, 0]]),
            (&|e, x, y| clferry_gather(e, x, y.add(1), 2, bytes), [[0; 4], [1, 10, 20, 30]]),
            (&|e, x, y| clferry_all_gather(e, x, y, 2, bytes), [[1, 10, 20, 30]; 2]),
            (&|e, x, y| clferry_all_to_all(e, x, y, 2, 8), [[1, 2, 10, 20], [3, 4, 30, 40]]),
            (&|e, x, y| clferry_reduce(e, x, y, 2, 3, INT32, SUM), [[11, 22, 33, 0], [0; 4]]),
            (&|e, x, y| clferry_all_reduce(e, x, y, 2, 4, INT32, 12), [[10, 40, 90, 160]; 2]),
            (
                &|e, x, y| clferry_reduce_scatter(e, x, y, 2, lengths, INT32, SUM),
                [[11, 0, 0, 0], [22, 33, 44, 0]],
            ),
        ]
    };
    for (call, expected) in table {
        assert_eq!(
            on_two_ranks([&[1, 2, 3, 4], &[10, 20, 30, 40]], call),
            (0, expected.map(Vec::from)),
            "{}",
            last_error()
        );
    }
}

#[test]
fn each_type_is_compared_as_itself() {
    fn least_and_greatest<T: Pod + PartialEq + std::fmt::Debug>(kind: u32, low: T, high: T) {
        for (operation, expected) in [(13, low), (14, high)] {
            let (code, found) = on_two_ranks([&[low, high], &[high, low]], |e, x, y| unsafe {
                clferry_all_reduce(e, x, y, 2, 2, kind, operation)
            });
            if code != 0 && last_error().contains("no double precision") {
                return;
            }
            assert_eq!((code, &found[1][..2]), (0, &[expected; 2][..]));
        }
    }
    least_and_greatest(1, -1i32, 1);
    least_and_greatest(2, 1, u32::MAX);
    least_and_greatest(3, -1i64 << 40, 1);
    least_and_greatest(4, 1, u64::MAX);
    least_and_greatest(5, -2f32, -1.0);
    least_and_greatest(6, -2f64, -1.0);
}

#[test]
fn bad_arguments_are_named_and_nothing_is_written() {
    let table: [(Call<'_>, &str); 7] = unsafe {
        [
            (&|e, x, y| clferry_all_reduce(e, x, y, 2, 1, SUM, SUM), "'data_type'"),
            (&|e, x, y| clferry_all_reduce(e, x, y, 2, 1, INT32, INT32), "'operation'"),
            (&|e, x, y| clferry_reduce(e, x, y, 0, 1, INT32, SUM), "'count'"),
            (&|e, x, y| clferry_all_reduce(e, x, y, 2, 2, INT32, SUM), "source 1: range 0..8"),
            (&|e, x, y| clferry_scatter(e, x, y, 2, null()), "'sizes'"),
            (&|e, x, _| clferry_all_to_all(e, x, null(), 2, 1), "'dsts'"),
            (&|e, x, y| clferry_gather(e, x, y, 2, [usize::MAX, 1].as_ptr()), "overflows"),
        ]
    };
    for (call, words) in table {
        assert_eq!(
            on_two_ranks([&[1, 2], &[3]], call),
            (CL_INVALID_VALUE, [vec![0; 4], vec![0; 4]])
        );
        assert!(last_error().contains(words), "{}", last_error());
    }
}

/// The second source is written by a command that is still held back when `sum` is called.
fn sums_what_the_queue_has_yet_to_write(sum: impl Fn(&[AppContext; 2], &[Owned; 2]) -> u32) {
    let contexts = app_contexts(0);
    let (mems, gate) =
        (contexts.each_ref().map(|on| on.buffer(0, &[1, 0, 0, 0])), contexts[1].user_event());
    contexts[1].fill(&mems[1], 1, 7, Some(&gate));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(300));
            gate.set(CL_COMPLETE);
        });
        assert_eq!(sum(&contexts, &mems), 8);
    });
}

#[test]
fn a_collective_follows_the_apps_queues() {
    sums_what_the_queue_has_yet_to_write(|contexts, mems| {
        let (srcs, mut sum) = ([0, 1].map(|rank| on(&contexts[rank], &mems[rank], 0)), 0u32);
        let dst = host((&raw mut sum).cast(), 0);
        assert_eq!(
            unsafe { clferry_reduce(Ferry::new(&[]).0, srcs.as_ptr(), &dst, 2, 1, INT32, SUM) },
            0
        );
        sum
    });
    for through_device in [false, true] {
        sums_what_the_queue_has_yet_to_write(|contexts, mems| unsafe {
            let engine = Engine::new().unwrap();
            let queues = contexts.each_ref().map(|on| engine.adopt_queue(on.queue.0).unwrap());
            let buffers = [0, 1].map(|rank| match through_device {
                true => queues[rank].device().adopt_buffer::<u32>(mems[rank].0).unwrap(),
                false => queues[rank].adopt_buffer(mems[rank].0).unwrap(),
            });
            let group =
                engine.group(&queues.each_ref().map(|queue| queue.device().clone())).unwrap();
            group.all_reduce(Reduction::Sum, &buffers, &buffers).unwrap();
            contexts[0].read(&mems[0], 4)[0].into()
        });
    }
}

#[test]
fn safe_calls_on_opencl3_objects_follow_the_queue() {
    #[cfg(feature = "opencl3")]
    sums_what_the_queue_has_yet_to_write(|contexts, mems| {
        use std::mem::ManuallyDrop;
        let engine = Engine::new().unwrap();
        let cl_queue =
            ManuallyDrop::new(opencl3::command_queue::CommandQueue::new(contexts[1].queue.0, 3));
        let cl_buffer = ManuallyDrop::new(opencl3::memory::Buffer::<u32>::new(mems[1].0));
        let (queue, own) =
            (engine.queue(&cl_queue).unwrap(), engine.open(&selectors()[0]).unwrap());
        let y = queue.device().alloc_with::<u32>(1, clferry::Placement::PinnedFor(&own)).unwrap();
        engine.copy(&queue.buffer(&cl_buffer).unwrap(), &y).unwrap();
        // The view keeps the memory that lies behind the buffer.
        let view = y.cl_buffer().unwrap();
        drop(y);
        1 + queue.buffer(&view).unwrap().to_vec().unwrap()[0]
    });
    sums_what_the_queue_has_yet_to_write(|contexts, mems| unsafe {
        let queue = Engine::new().unwrap().adopt_queue(contexts[1].queue.0).unwrap();
        1 + queue.adopt_buffer::<u32>(mems[1].0).unwrap().to_vec().unwrap()[0]
    });
}

crate::layered_test!(
    "",
    fn svm_and_cuda_pointers_are_places() {
        let (ferry, [a, b], data) = (Ferry::new(&[]), app_contexts(0), noise(1, 8 * MIB));
        let start =
            unsafe { opencl3::memory::svm_alloc(a.context.0, 1, 8 * MIB, 0) }.unwrap().cast::<u8>();
        let svm = |start, offset| Place(a.queue.0, without_provenance_mut(1), start, offset);
        let (x, y) = (b.buffer(0, &data), b.buffer(0, &vec![0; 8 * MIB]));
        let batch = |pieces: &[Piece]| unsafe {
            clferry_copy_batch(ferry.0, pieces.as_ptr(), pieces.len())
        };
        assert_eq!(
            batch(&[
                Piece(on(&b, &x, 0), svm(start, 0), 5),
                Piece(on(&b, &x, 5), svm(start, 5), 8 * MIB - 5)
            ]),
            0
        );
        assert_eq!(
            CExchange::of(&ferry, &[Piece(svm(start, 3), on(&b, &y, 0), 8 * MIB - 3)]).run(),
            0
        );
        assert_same(&b.read(&y, 8 * MIB - 3), &data[3..]);
        assert_eq!(batch(&[Piece(svm(start, 0), svm(start, 1), 2)]), CL_MEM_COPY_OVERLAP);
        assert_eq!(batch(&[Piece(svm(null_mut(), 0), on(&b, &y, 0), 1)]), CL_INVALID_MEM_OBJECT);

        let cuda = Place(null_mut(), without_provenance_mut(2), data.as_ptr(), 0);
        let (code, words) = if cfg!(feature = "cuda") {
            (CL_INVALID_VALUE, "finds no GPU")
        } else {
            (CL_INVALID_OPERATION, "feature `cuda`")
        };
        assert!(
            batch(&[Piece(cuda, on(&b, &y, 0), 1)]) == code && last_error().contains(words),
            "{}",
            last_error()
        );
    }
);

#[test]
fn a_collective_or_a_grid_with_too_many_moves_is_refused_before_they_are_made() {
    let (ferry, mut bytes) = (Ferry::new(&[]), vec![0u8; 4 * MIB]);
    let places: Vec<_> = (0..1 << 20).map(|rank| host(bytes.as_mut_ptr(), rank)).collect();
    let (places, ranks) = (places.as_ptr(), 20_000);
    assert_eq!(unsafe { clferry_all_to_all(ferry.0, places, places, ranks, 1) }, CL_INVALID_VALUE);
    assert!(last_error().starts_with("400000000 pieces is past the limit"), "{}", last_error());

    let (size, halo, periodic) = ([100; 3], [1; 3], [1; 3]);
    let grid = CGrid { size, blocks: size, halo, periodic, corners: 1 };
    let exchange = CExchange::of(&ferry, &[]);
    assert_eq!(
        unsafe { clferry_exchange_add_halos(exchange.0, &grid, 1, places) },
        CL_INVALID_VALUE
    );
    assert!(last_error().starts_with("26000000 "), "{}", last_error());
}
