//! Images, between contexts, to and from buffers and the host, and in exchanges.

use std::ptr::{null, null_mut};

use cl_sys::*;
use clferry::{Engine, Grid, ImageEnd};
use itertools::iproduct;

use crate::support::app::*;
use crate::support::places::*;
use crate::support::*;

const RGBA8: [u32; 2] = [CL_RGBA, CL_UNSIGNED_INT8];

/// Copies `region` between two arrays of pixels on the host. Each end is its size and an origin.
fn copy_on_host(
    src: &[u8],
    dst: &mut [u8],
    ends: [([usize; 3], [usize; 3]); 2],
    region: [usize; 3],
    pixel: usize,
) {
    for (y, z) in iproduct!(0..region[1], 0..region[2]) {
        let [from, to] =
            ends.map(|(size, at)| (((at[2] + z) * size[1] + at[1] + y) * size[0] + at[0]) * pixel);
        dst[to..][..region[0] * pixel].copy_from_slice(&src[from..][..region[0] * pixel]);
    }
}

#[test]
fn every_type_and_format_is_copied_bit_for_bit() {
    let kinds = [
        (CL_MEM_OBJECT_IMAGE1D, [2000, 1, 1]),
        (CL_MEM_OBJECT_IMAGE1D_BUFFER, [2000, 1, 1]),
        (CL_MEM_OBJECT_IMAGE1D_ARRAY, [300, 9, 1]),
        (CL_MEM_OBJECT_IMAGE2D, [301, 40, 1]),
        (CL_MEM_OBJECT_IMAGE2D_ARRAY, [31, 20, 5]),
        (CL_MEM_OBJECT_IMAGE3D, [31, 20, 6]),
    ];
    // Random bits hold NaNs, and values that a conversion of signed pixels would change.
    let formats = [
        ([CL_R, CL_UNORM_INT8], 1),
        (RGBA8, 4),
        ([CL_RGBA, CL_SNORM_INT16], 8),
        ([CL_RGBA, CL_FLOAT], 16),
    ];
    // The small pool cuts rows and slices into several chunks.
    let (ferries, [a, b], mut copies) =
        ([Ferry::new(&[]), Ferry::new(&[1, 8192])], app_contexts(0), 0);
    let ways =
        [(&ferries[0], &b, 0), (&ferries[1], &b, CL_MEM_HOST_NO_ACCESS), (&ferries[0], &a, 0)];
    for ((kind, size), (format, pixel), (ferry, to, flags)) in iproduct!(kinds, formats, ways) {
        // NVIDIA's driver has no command left for such an image.
        if (kind, flags) == (CL_MEM_OBJECT_IMAGE1D_ARRAY, CL_MEM_HOST_NO_ACCESS) {
            continue;
        }
        let len = size.iter().product::<usize>() * pixel;
        let (data, mut model) = (noise(1, len), noise(2, len));
        let Some((x, y)) = a
            .image(flags, kind, format, size, &data)
            .zip(to.image(flags, kind, format, size, &model))
        else {
            continue;
        };
        let (from, at) = (size.map(|len| 2.min(len - 1)), size.map(|len| 1.min(len - 1)));
        let region = [0, 1, 2].map(|axis| size[axis] - from[axis]);
        let code = unsafe {
            clferry_copy_image(ferry.0, a.queue.0, x.0, &from, to.queue.0, y.0, &at, &region)
        };
        assert_eq!(code, 0, "{}", last_error());
        copy_on_host(&data, &mut model, [(size, from), (size, at)], region, pixel);
        assert!(
            to.read_image(&y, size, len) == model,
            "type {kind:#x}, format {format:x?}, flags {flags}"
        );
        copies += 1;
    }
    assert!(copies >= 36, "only {copies} formats and types were there");
}

#[test]
fn pixels_go_to_and_from_buffers_and_host_memory_with_pitches() {
    let (ferry, [a, b], size) = (Ferry::new(&[]), app_contexts(0), [700, 600, 1]);
    let (len, region, padded) = (700 * 600 * 4, [650, 590, 1], [703, 600, 1]);
    let (data, mut back) = (noise(1, 703 * 600 * 4), vec![0; 703 * 600 * 4]);
    let [x, y] =
        [&a, &b].map(|on| on.image(0, CL_MEM_OBJECT_IMAGE2D, RGBA8, size, &vec![0; len]).unwrap());
    let between = b.buffer(0, &vec![0; len]);
    let pitched = |start| Rect(host(start, 0), [8, 3, 0], 703 * 4, 0);
    let (packed, x_at, y_at) = (
        Rect(on(&b, &between, 1), [0; 3], 0, 0),
        in_image(&a, &x, [5, 7, 0]),
        in_image(&b, &y, [0; 3]),
    );
    for (src, dst) in [
        (&pitched(data.as_ptr()), &x_at),
        (&x_at, &packed),
        (&packed, &y_at),
        (&y_at, &pitched(back.as_mut_ptr())),
    ] {
        assert_eq!(
            unsafe { clferry_copy_image_rect(ferry.0, src, dst, &region) },
            0,
            "{}",
            last_error()
        );
    }
    let (mut in_x, mut expected) = (vec![0; len], vec![0; back.len()]);
    copy_on_host(&data, &mut in_x, [(padded, [2, 3, 0]), (size, [5, 7, 0])], region, 4);
    copy_on_host(&data, &mut expected, [(padded, [2, 3, 0]); 2], region, 4);
    assert_same(&a.read_image(&x, size, len), &in_x);
    assert_same(&back, &expected);
}

#[test]
fn an_exchange_swaps_columns_of_two_images_in_place() {
    let (ferry, [a, b], size) = (Ferry::new(&[]), app_contexts(0), [2, 2, 1]);
    let image = |on: &AppContext, first: u8| {
        on.image(
            0,
            CL_MEM_OBJECT_IMAGE2D,
            RGBA8,
            size,
            &[0, 1, 2, 3].map(|i| [first + i; 4]).concat(),
        )
        .unwrap()
    };
    let (x, y, exchange) = (image(&a, 10), image(&b, 20), CExchange::of(&ferry, &[]));
    let ends = [in_image(&a, &x, [1, 0, 0]), in_image(&b, &y, [0; 3])];
    for from in 0..2 {
        assert_eq!(
            unsafe {
                clferry_exchange_add_image(exchange.0, &ends[from], &ends[1 - from], &[1, 2, 1])
            },
            0
        );
    }
    assert_eq!([exchange.start(), exchange.wait()], [0; 2], "{}", last_error());
    let found = [a.read_image(&x, size, 16), b.read_image(&y, size, 16)].concat();
    assert_eq!(found, [10, 20, 12, 22, 11, 21, 13, 23].map(|pixel| [pixel; 4]).concat());
}

#[test]
fn bad_arguments_get_opencls_codes_and_a_buffer_call_names_the_right_one() {
    let (ferry, [a, _], size) = (Ferry::new(&[]), app_contexts(0), [4, 4, 1]);
    let image =
        |format, byte| a.image(0, CL_MEM_OBJECT_IMAGE2D, format, size, &[byte; 64]).unwrap();
    let (x, y, other, buffer) = (
        image(RGBA8, 1),
        image(RGBA8, 2),
        image([CL_RGBA, CL_UNORM_INT8], 3),
        a.buffer(0, &[0; 64]),
    );
    let (queue, zero) = (a.queue.0, &[0; 3]);
    let table: [(_, *const _, _, _, _); 9] = [
        (other.0, zero, size, CL_IMAGE_FORMAT_MISMATCH, "differ in format"),
        (buffer.0, zero, size, CL_INVALID_MEM_OBJECT, "source: a memory object is a buffer"),
        (null_mut(), zero, size, CL_INVALID_MEM_OBJECT, "source: "),
        (x.0, null(), size, CL_INVALID_VALUE, "'src_origin'"),
        (x.0, &[1, 0, 0], size, CL_INVALID_VALUE, "source: the region"),
        (x.0, &[0, 0, 1], [1; 3], CL_INVALID_VALUE, "source: the region"),
        (x.0, &[usize::MAX, 0, 0], [1; 3], CL_INVALID_VALUE, "source: the region"),
        (x.0, zero, [4, 4, 0], CL_INVALID_VALUE, "size of 0"),
        (y.0, &[1, 1, 0], [2, 2, 1], CL_MEM_COPY_OVERLAP, "overlap"),
    ];
    for (src, origin, region, code, words) in table {
        assert_eq!(
            unsafe { clferry_copy_image(ferry.0, queue, src, origin, queue, y.0, zero, &region) },
            code,
            "{words}"
        );
        assert!(last_error().contains(words), "{}", last_error());
    }
    let whole = |mem| Rect(on(&a, mem, 0), [0; 3], 0, 0);
    let rects =
        |src: &Rect, dst: &Rect| unsafe { clferry_copy_image_rect(ferry.0, src, dst, &size) };
    assert_eq!(rects(&whole(&buffer), &whole(&buffer)), CL_INVALID_MEM_OBJECT);
    assert_eq!(rects(&whole(&buffer), &Rect(on(&a, &y, 0), [0; 3], 16, 0)), CL_INVALID_VALUE);
    assert_eq!(rects(&Rect(on(&a, &buffer, 1), [0; 3], 0, 0), &whole(&y)), CL_INVALID_VALUE);

    let exchange = CExchange::of(&ferry, &[]);
    let calls: [&dyn Fn() -> i32; 2] = [&|| ferry.copy((&a, &buffer, 0), (&a, &y, 0), 4), &|| {
        exchange.add(&[Piece(on(&a, &buffer, 0), on(&a, &y, 0), 4)])
    }];
    for call in calls {
        assert!(
            call() == CL_INVALID_MEM_OBJECT && last_error().contains("use clferry_copy_image"),
            "{}",
            last_error()
        );
    }
    assert_eq!(a.read_image(&y, size, 64), [2; 64]);
}

#[test]
fn rust_moves_pixels_with_grids_that_count_elements() {
    let (engine, [a, b]) = (Engine::new().unwrap(), app_contexts(0));
    let mems =
        [&a, &b].map(|on| on.image(0, CL_MEM_OBJECT_IMAGE2D, RGBA8, [2, 2, 1], &[0; 16]).unwrap());
    let queues = [&a, &b].map(|on| unsafe { engine.adopt_queue(on.queue.0) }.unwrap());
    let [x, y] = [0, 1].map(|side| unsafe { queues[side].adopt_image(mems[side].0) }.unwrap());
    x.write([0; 3], &[0u32, 1, 2, 0, 3, 4], Grid::rows(3).at([1, 0, 0]), x.size()).unwrap();
    let (mut exchange, column) = (engine.exchange(), queues[1].device().alloc::<u32>(2).unwrap());
    exchange.add_image(x.at([0; 3]), y.at([0; 3]), [2, 2, 1]).unwrap();
    exchange
        .add_image(x.at([1, 0, 0]), ImageEnd::buffer(&column, Grid::PACKED), [1, 2, 1])
        .unwrap();
    assert_eq!(exchange.run().unwrap().bytes, 24);
    let mut found = [9u32; 5];
    y.read([0; 3], &mut found, Grid::rows(3), y.size()).unwrap();
    assert_eq!((found, column.to_vec().unwrap()), ([1, 2, 9, 3, 4], vec![2, 4]));
    assert!(
        unsafe { queues[0].adopt_buffer::<u8>(mems[0].0) }
            .unwrap_err()
            .to_string()
            .contains("adopt_image")
    );
}
