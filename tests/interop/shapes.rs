//! Host memory, rectangles and batches from C.

use std::ptr::null_mut;

use cl_sys::*;

use crate::support::app::*;
use crate::support::places::*;
use crate::support::*;

/// The flags of a source and of a destination: open, closed to the host, and closed to all.
const FLAGS: [(u64, u64); 3] = [
    (0, 0),
    (CL_MEM_HOST_NO_ACCESS, CL_MEM_HOST_NO_ACCESS),
    (CL_MEM_HOST_NO_ACCESS | CL_MEM_WRITE_ONLY, CL_MEM_HOST_NO_ACCESS | CL_MEM_READ_ONLY),
];

#[test]
fn pageable_and_pinned_memory_is_written_and_read() {
    let (ferry, [a, _], len) = (Ferry::new(&[]), app_contexts(0), 5 * MIB);
    let (data, x, pinned) =
        (noise(1, len), a.buffer(0, &vec![0; len + 1]), ferry.alloc_host(&a, len + 2).cast::<u8>());
    unsafe {
        assert_eq!(clferry_write(ferry.0, data.as_ptr(), a.queue.0, x.0, 1, len), 0);
        assert_eq!(clferry_read(ferry.0, a.queue.0, x.0, 1, pinned.add(2), len), 0);
        assert_ne!(last_route(), "staged");
        assert_same(std::slice::from_raw_parts(pinned, len + 2), &[&[0, 0], &data[..]].concat());
        assert_eq!(clferry_read(ferry.0, a.queue.0, x.0, 0, pinned.add(3), len), CL_INVALID_VALUE);
        assert_eq!(clferry_write(ferry.0, null_mut(), a.queue.0, x.0, 0, 1), CL_INVALID_VALUE);
        assert_eq!([0, 1].map(|_| clferry_free_host(ferry.0, pinned)), [0, CL_INVALID_VALUE]);
    }
}

#[test]
fn rectangles_copy_whatever_the_flags_and_widths() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    for ((at_src, at_dst), [width, rows]) in
        FLAGS.into_iter().flat_map(|flags| [(flags, [2, 5000]), (flags, [300, 7])])
    {
        let (pitch, len) = (width + 3, (width + 3) * (rows + 1));
        let (data, mut packed) = (noise(2, len), vec![0; width * rows]);
        let (x, y) = (a.buffer(at_src, &data), b.buffer(at_dst, &vec![0; len]));
        let (src, dst) =
            (Rect(on(&a, &x, 1), [2, 1, 0], pitch, 0), Rect(on(&b, &y, 0), [0; 3], pitch, 0));
        let (region, out) = ([width, rows, 1], Rect(host(packed.as_mut_ptr(), 0), [0; 3], 0, 0));
        unsafe {
            assert_eq!(
                clferry_copy_rect(ferry.0, &src, &dst, &[width, rows + 1, 1]),
                CL_INVALID_VALUE
            );
            assert_eq!(clferry_copy_rect(ferry.0, &src, &dst, &region), 0, "{}", last_error());
            assert_eq!(clferry_copy_rect(ferry.0, &dst, &out, &region), 0, "{}", last_error());
        }
        assert_same(
            &packed,
            &data.chunks(pitch).skip(1).flat_map(|row| row[3..].to_vec()).collect::<Vec<_>>(),
        );
        assert!(b.read(&y, len).chunks(pitch).all(|row| row[width..] == [0; 3]));
    }
}

#[test]
fn batches_copy_whatever_the_flags() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    for (at_src, at_dst) in FLAGS {
        let (data, extra, mut back) = (noise(3, 100), [7u8; 4], [0u8; 3]);
        let (x, y) = (a.buffer(at_src, &data), b.buffer(at_dst, &[0; 60]));
        let mut pieces: Vec<_> =
            (0..10).map(|i| Piece(on(&a, &x, 90 - 10 * i), on(&b, &y, 6 * i), 5)).collect();
        pieces.extend([
            Piece(host(extra.as_ptr(), 3), on(&b, &y, 59), 1),
            Piece(on(&a, &x, 1), host(back.as_mut_ptr(), 1), 2),
        ]);
        assert_eq!(
            unsafe { clferry_copy_batch(ferry.0, pieces.as_ptr(), pieces.len()) },
            0,
            "{}",
            last_error()
        );
        let expected = (0..10)
            .flat_map(|i| [&data[90 - 10 * i..][..5], &[if i == 9 { 7 } else { 0 }]].concat());
        assert_eq!((b.read(&y, 60), back), (expected.collect(), [0, data[1], data[2]]));

        pieces.push(Piece(on(&a, &x, 0), host(back.as_mut_ptr(), 0), 2));
        assert_eq!(
            unsafe { clferry_copy_batch(ferry.0, pieces.as_ptr(), pieces.len()) },
            CL_MEM_COPY_OVERLAP
        );
        assert_eq!(
            unsafe { clferry_copy_batch(ferry.0, pieces.as_ptr(), usize::MAX) },
            CL_INVALID_VALUE
        );
    }
}

#[test]
fn a_broadcast_reaches_each_place() {
    let (ferry, [a, b], len) = (Ferry::new(&[]), app_contexts(0), 3 * MIB);
    let (data, mut back) = (noise(4, len), vec![0; len]);
    let (x, y) = (a.buffer(0, &data), b.buffer(CL_MEM_HOST_NO_ACCESS, &vec![0; 2 * len]));
    let places = [on(&b, &y, 0), on(&b, &y, len), host(back.as_mut_ptr(), 0), on(&b, &y, 1)];
    let broadcast =
        |count| unsafe { clferry_broadcast(ferry.0, &on(&a, &x, 0), places.as_ptr(), count, len) };
    assert_eq!([4, 3].map(broadcast), [CL_MEM_COPY_OVERLAP, 0]);
    assert_same(&[b.read(&y, 2 * len), back].concat(), &data.repeat(3));
}

#[test]
fn host_places_that_overlap_or_wrap_around_are_refused() {
    let (ferry, [a, _], mut data) = (Ferry::new(&[]), app_contexts(0), [1u8, 2, 3]);
    let (start, x) = (data.as_mut_ptr(), a.buffer(0, &[0; 2]));
    let rect = |offset| Rect(host(start, offset), [0; 3], 0, 0);
    unsafe {
        assert_eq!(clferry_copy_rect(ferry.0, &rect(0), &rect(1), &[2, 1, 1]), CL_MEM_COPY_OVERLAP);
        assert_eq!(
            clferry_copy_rect(ferry.0, &rect(0), &rect(usize::MAX), &[1, 1, 1]),
            CL_INVALID_VALUE
        );
        assert_eq!(
            clferry_copy_batch(ferry.0, &Piece(on(&a, &x, 0), host(start, usize::MAX), 1), 1),
            CL_INVALID_VALUE
        );
    }
    assert_eq!(data, [1, 2, 3]);
}

#[test]
fn a_host_place_waits_for_the_queue_that_it_names() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let rect = |place| Rect(place, [0; 3], 0, 0);
    let calls: [&dyn Fn(Place, Place) -> i32; 3] = [
        &|src, dst| unsafe { clferry_copy_batch(ferry.0, &Piece(src, dst, 4), 1) },
        &|src, dst| unsafe { clferry_broadcast(ferry.0, &src, &dst, 1, 4) },
        &|src, dst| unsafe { clferry_copy_rect(ferry.0, &rect(src), &rect(dst), &[4, 1, 1]) },
    ];
    for call in calls {
        let (x, y, gate) = (a.buffer(0, &[7; 4]), b.buffer(0, &[0; 4]), a.user_event());
        let mut between = [0u8; 4];
        let start = between.as_mut_ptr();
        let code = unsafe {
            clEnqueueReadBuffer(a.queue.0, x.0, 0, 0, 4, start.cast(), 1, &gate.0, null_mut())
        };
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(100));
                gate.set(CL_COMPLETE);
            });
            assert_eq!((code, call(Place(a.queue.0, null_mut(), start, 0), on(&b, &y, 0))), (0, 0));
        });
        assert_eq!(b.read(&y, 4), [7; 4]);
    }
}

#[test]
fn nothing_may_come_from_a_null_pointer_and_a_broadcast_needs_no_device() {
    let (ferry, [a, _], mut data) = (Ferry::new(&[]), app_contexts(0), [1u8, 0, 0]);
    let (start, x) = (data.as_mut_ptr(), a.buffer(0, &[0]));
    let dsts = [host(start, 1), host(start, 2)];
    let codes = unsafe {
        [
            clferry_write(ferry.0, null_mut(), a.queue.0, x.0, 0, 0),
            clferry_read(ferry.0, a.queue.0, x.0, 0, null_mut(), 0),
            clferry_broadcast(ferry.0, &host(start, 0), null_mut(), 0, 1),
            clferry_broadcast(ferry.0, &host(start, 0), dsts.as_ptr(), 2, 1),
        ]
    };
    assert_eq!((codes, data), ([0; 4], [1; 3]), "{}", last_error());
}

#[test]
fn an_error_names_the_end_the_piece_and_the_unit() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y) = (a.buffer(0, &[0; 16]), b.buffer(0, &[0; 8]));
    let said = |code: i32| if code == 0 { String::new() } else { last_error() };
    let piece = |from, to, size| Piece(on(&a, &x, from), on(&b, &y, to), size);
    let batch = |last| {
        said(unsafe {
            clferry_copy_batch(ferry.0, [piece(0, 0, 0), piece(0, 4, 4), last].as_ptr(), 3)
        })
    };
    let rect = |place, pitch| Rect(place, [0; 3], pitch, 0);
    let rects = |pitch| {
        said(unsafe {
            clferry_copy_rect(
                ferry.0,
                &rect(on(&a, &x, 0), 4),
                &rect(on(&b, &y, 0), pitch),
                &[4, 2, 1],
            )
        })
    };
    let places = [on(&b, &y, 0), on(&b, &y, 6)];
    let table = [
        (
            said(ferry.copy((&a, &x, 14), (&b, &y, 0), 4)),
            "source: range 14..18 does not lie within a buffer of 16 bytes",
        ),
        (
            said(ferry.copy((&a, &x, 0), (&a, &y, 0), 4)),
            "destination: a buffer is not of its queue's",
        ),
        (said(unsafe { clferry_write(ferry.0, null_mut(), b.queue.0, y.0, 0, 1) }), "source: "),
        (
            batch(piece(0, 7, 2)),
            "piece 2: destination: range 7..9 does not lie within a buffer of 8 bytes",
        ),
        (batch(piece(usize::MAX, 0, 2)), "piece 2: source: "),
        (
            batch(piece(0, 3, 2)),
            "the destination of piece 2 and the destination of piece 1 overlap",
        ),
        (rects(5), "destination: range 0..9 does not lie within a buffer of 8 bytes"),
        (rects(3), "destination: the row pitch is 3, but must be at least 4"),
        (
            said(unsafe { clferry_broadcast(ferry.0, &on(&a, &x, 0), places.as_ptr(), 2, 4) }),
            "destination 1: ",
        ),
    ];
    for (found, expected) in table {
        assert!(found.starts_with(expected), "{found}");
    }
}
