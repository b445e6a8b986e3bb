//! The C API takes every buffer that `clEnqueueCopyBuffer` does, and refuses with the same codes.

use std::ptr::{null, null_mut};

use cl_sys::*;

use crate::support::app::*;
use crate::support::*;

#[test]
fn buffers_copy_whatever_their_access_flags() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let flags = [
        0,
        CL_MEM_HOST_NO_ACCESS | CL_MEM_READ_ONLY,
        CL_MEM_HOST_READ_ONLY,
        CL_MEM_HOST_WRITE_ONLY | CL_MEM_WRITE_ONLY,
    ];
    for (len, (at_src, at_dst)) in [300, 5 * MIB]
        .into_iter()
        .flat_map(|len| flags.into_iter().flat_map(move |src| flags.map(|dst| (len, (src, dst)))))
    {
        let (data, mut model) = (noise(at_src, len), noise(at_dst + 1, len));
        let (x, y) = (a.buffer(at_src, &data), b.buffer(at_dst, &model));
        assert_eq!(ferry.copy((&a, &x, 3), (&b, &y, 5), len - 9), 0, "{}", last_error());
        model[5..len - 4].copy_from_slice(&data[3..len - 6]);
        assert_same(&b.read(&y, len), &model);
    }
}

#[test]
fn sub_buffers_copy_and_overlap_through_their_parent() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (data, mut model) = (noise(1, 16 * KIB), noise(2, 16 * KIB));
    let (x, y) = (a.buffer(CL_MEM_HOST_NO_ACCESS, &data), b.buffer(0, &model));
    let (src, dst, next) =
        (x.part(4 * KIB, 8 * KIB), y.part(8 * KIB, 4 * KIB), x.part(8 * KIB, 8 * KIB));
    assert_eq!(ferry.copy((&a, &src, 1), (&b, &dst, 2), 100), 0);
    assert_eq!(ferry.copy((&a, &src, 0), (&b, &dst, 0), 4 * KIB + 1), CL_INVALID_VALUE);
    assert_eq!(ferry.copy((&a, &src, 4 * KIB - 1), (&a, &next, 0), 2), CL_MEM_COPY_OVERLAP);
    assert_eq!(ferry.copy((&a, &x, 4 * KIB), (&a, &src, 0), 1), CL_MEM_COPY_OVERLAP);
    model[8 * KIB + 2..][..100].copy_from_slice(&data[4 * KIB + 1..][..100]);
    assert_same(&b.read(&y, model.len()), &model);
    assert_same(&a.read(&x, data.len()), &data);
}

#[test]
fn bad_arguments_get_opencls_codes_and_write_nothing() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[2; 8]));
    let (e, p, q, none) = (ferry.0, a.queue.0, b.queue.0, null_mut());
    let table = [
        (e, p, x.0, 1, q, y.0, 0, 8, CL_INVALID_VALUE),
        (e, p, x.0, 0, q, y.0, 9, 0, CL_INVALID_VALUE),
        (e, p, x.0, usize::MAX, q, y.0, 0, 2, CL_INVALID_VALUE),
        (none, p, x.0, 0, q, y.0, 0, 8, CL_INVALID_VALUE),
        (e, p, none, 0, q, y.0, 0, 8, CL_INVALID_MEM_OBJECT),
        (e, p, x.0, 0, none, y.0, 0, 8, CL_INVALID_COMMAND_QUEUE),
        (e, q, x.0, 0, q, y.0, 0, 8, CL_INVALID_CONTEXT),
        (e, q, y.0, 0, q, y.0, 3, 4, CL_MEM_COPY_OVERLAP),
        (e, p, x.0, 8, q, y.0, 8, 0, CL_SUCCESS),
    ];
    unsafe {
        for (e, p, x, from, q, y, to, size, code) in table {
            assert_eq!(clferry_copy(e, p, x, from, q, y, to, size), code);
            assert_eq!(
                clferry_enqueue_copy(e, p, x, from, q, y, to, size, 0, null(), null_mut()),
                code
            );
        }
        for (events, list) in [(1, null()), (0, &raw const none), (1, &raw const none)] {
            let code = clferry_enqueue_copy(e, p, x.0, 0, q, y.0, 0, 8, events, list, null_mut());
            assert_eq!(code, CL_INVALID_EVENT_WAIT_LIST);
        }
        assert_eq!(clferry_forget_context(e, none), CL_INVALID_CONTEXT);
        assert_eq!(clferry_alloc(e, p, 0, none, &mut null_mut()), CL_INVALID_BUFFER_SIZE);
        assert_eq!(clferry_alloc(e, p, usize::MAX, none, &mut null_mut()), CL_INVALID_BUFFER_SIZE);
        assert_eq!(
            (clferry_create(null_mut()), clferry_finish(none)),
            (CL_INVALID_VALUE, CL_INVALID_VALUE)
        );
        clferry_destroy(none);
    }
    assert_eq!((ferry.finish(), b.read(&y, 8)), (0, vec![2; 8]));
}

#[test]
fn the_last_error_is_in_words_and_this_threads_own() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let (x, y) = (a.buffer(0, &[1; 8]), b.buffer(0, &[2; 8]));
    assert_eq!(ferry.copy((&a, &x, 2), (&b, &y, 0), 7), CL_INVALID_VALUE);
    assert_eq!(last_error(), "source: range 2..9 does not lie within a buffer of 8 bytes");
    assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
}

#[test]
fn options_take_effect_and_unknown_ones_are_refused() {
    let [a, b] = app_contexts(0);
    let (x, y) = (a.buffer(0, &[1; 8]), a.buffer(0, &[2; 8]));
    for (options, route) in [(&[1, 65536, 2, 0, 4, 1][..], "local"), (&[3, 1], "staged")] {
        assert_eq!(
            (Ferry::new(options).copy((&a, &x, 0), (&a, &y, 0), 8), last_route()),
            (0, route.into())
        );
    }
    assert_eq!(
        Ferry::new(&[3, 2]).copy((&a, &x, 0), (&b, &b.buffer(0, &[0; 8]), 0), 8),
        CL_INVALID_OPERATION
    );
    for options in [[99, 1, 0], [3, 99, 0], [1, 5, 0]] {
        let mut engine = x.0;
        assert_eq!(
            unsafe { clferry_create_with(&raw mut engine, options.as_ptr()) },
            CL_INVALID_VALUE
        );
        assert!(engine.is_null());
    }
}

#[test]
fn an_allocated_buffer_is_zeroed_copies_and_outlives_its_engine() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let data = noise(3, 8 * MIB);
    let (x, y, z) = (
        a.buffer(0, &data),
        ferry.alloc(&b, data.len(), Some(&a)),
        ferry.alloc(&a, data.len(), None),
    );
    assert_same(&b.read(&y, data.len()), &vec![0; data.len()]);
    assert_eq!(unsafe { clferry_calibrate(ferry.0, a.queue.0, b.queue.0) }, 0);
    assert_eq!(ferry.copy((&a, &x, 0), (&b, &y, 0), data.len()), 0);
    assert_eq!(ferry.copy((&b, &y, 0), (&a, &z, 0), data.len()), 0);
    drop(ferry);
    assert_same(&b.read(&y, data.len()), &data);
    assert_same(&a.read(&z, data.len()), &data);
}
