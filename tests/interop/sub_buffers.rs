//! Every C call that moves bytes, on sub-buffers with every access flag.

use cl_sys::*;

use crate::support::app::*;
use crate::support::places::*;
use crate::support::*;

/// Where each sub-buffer starts in its parent, and its length.
const AT: usize = 4096;
const LEN: usize = 64 * KIB;

#[test]
fn every_call_moves_exactly_its_bytes_between_sub_buffers_with_any_flags() {
    let (ferry, [a, b], data) = (Ferry::new(&[]), app_contexts(0), noise(1, 2 * AT + LEN));
    let kernel_flags = [CL_MEM_READ_WRITE, CL_MEM_READ_ONLY, CL_MEM_WRITE_ONLY];
    let host_flags = [0, CL_MEM_HOST_READ_ONLY, CL_MEM_HOST_WRITE_ONLY, CL_MEM_HOST_NO_ACCESS];
    let all_flags = kernel_flags.iter().flat_map(|kernel| host_flags.map(|host| kernel | host));
    for (flags, to) in all_flags.flat_map(|flags| [(flags, &a), (flags, &b)]) {
        let src_parent = a.buffer(flags, &data);
        let x = src_parent.part(AT, LEN);
        // `call` must fill these rows of the destination from the same rows of the source.
        let check = |name: &str, [width, rows, pitch]: [usize; 3], call: &dyn Fn(&Owned) -> i32| {
            let mut expected = vec![0; data.len()];
            let parent = to.buffer(flags, &expected);
            let y = parent.part(AT, LEN);
            assert_eq!([call(&y), ferry.finish()], [0; 2], "{name}, {flags:#x}: {}", last_error());
            for start in (0..rows).map(|row| AT + row * pitch) {
                expected[start..start + width].copy_from_slice(&data[start..start + width]);
            }
            assert!(to.read(&parent, data.len()) == expected, "{name}, {flags:#x}, {width} bytes");
        };
        let (src, whole) = (on(&a, &x, 0), [LEN, 1, 0]);
        check("copy", whole, &|y| ferry.copy((&a, &x, 0), (to, y, 0), LEN));
        check("enqueue", whole, &|y| {
            ferry.enqueue((&a, &x, 0), (to, y, 0), LEN, &[]).err().unwrap_or(0)
        });
        check("broadcast", whole, &|y| unsafe {
            clferry_broadcast(ferry.0, &src, &on(to, y, 0), 1, LEN)
        });
        check("read and write", whole, &|y| unsafe {
            let mut host = vec![0; LEN];
            clferry_read(ferry.0, a.queue.0, x.0, 0, host.as_mut_ptr(), LEN)
                | clferry_write(ferry.0, host.as_ptr(), to.queue.0, y.0, 0, LEN)
        });
        for shape @ [width, rows, pitch] in [[4, 50, 16], [4096, 8, 8192], [101, 20, 203]] {
            let rect = |place| Rect(place, [0; 3], pitch, 0);
            check("rectangle", shape, &|y| unsafe {
                clferry_copy_rect(ferry.0, &rect(src), &rect(on(to, y, 0)), &[width, rows, 1])
            });
            check("batch", shape, &|y| {
                let piece = |row| Piece(on(&a, &x, row * pitch), on(to, y, row * pitch), width);
                let pieces: Vec<_> = (0..rows).map(piece).collect();
                unsafe { clferry_copy_batch(ferry.0, pieces.as_ptr(), rows) }
            });
        }
    }
}
