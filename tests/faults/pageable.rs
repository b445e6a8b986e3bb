//! Pageable memory: exchanges pin it where it lies, and blocking calls leave it to a driver that is quicker.
#![allow(clippy::undocumented_unsafe_blocks, reason = "calls on memory that each test owns")]

use cl_sys::CL_COMPLETE;

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{count, tell};
use crate::support::places::*;
use crate::support::*;

const GPUS: &str = "set gpus 2; set platform NVIDIA CUDA";
const LEN: usize = 2 * MIB;

/// The route of each of three runs, which send fresh bytes from `start` on.
fn routes(exchange: &CExchange, start: *mut u8, (side, mem): (&AppContext, &Owned)) -> [String; 3] {
    [1, 2, 3].map(|step| {
        unsafe { start.write_bytes(step, LEN) };
        assert_eq!([exchange.start(), exchange.join()], [0; 2], "{}", last_error());
        assert_same(&side.read(mem, LEN), &vec![step; LEN]);
        exchange.report().unwrap().0
    })
}

fn upload(ferry: &Ferry, start: *mut u8, (side, mem): (&AppContext, &Owned)) -> CExchange {
    CExchange::of(ferry, &[Piece(host(start, 0), on(side, mem, 0), LEN)])
}

layered_test!(
    GPUS,
    fn an_exchange_pins_its_ends_from_its_second_run_until_it_is_destroyed() {
        let (ferry, [a, _], mut bytes) = (Ferry::new(&[]), app_contexts(0), vec![0; 2 * LEN]);
        let (x, start) = (a.buffer(0, &bytes), bytes[1..].as_mut_ptr());
        let first = upload(&ferry, start, (&a, &x));
        assert_eq!(routes(&first, start, (&a, &x)), ["staged", "direct", "direct"]);
        let (maps, unpinned) = (count("maps"), count("unpinned"));
        assert_eq!((first.run(), count("unpinned")), (0, unpinned));

        // An equal range shares the pin, and a range that only overlaps it is staged.
        let (equal, shifted) =
            (upload(&ferry, start, (&a, &x)), upload(&ferry, start.wrapping_add(8), (&a, &x)));
        assert_eq!(routes(&equal, start, (&a, &x)), ["staged", "direct", "direct"]);
        assert_eq!(routes(&shifted, start.wrapping_add(8), (&a, &x)), ["staged"; 3]);
        drop(first);
        assert_eq!(count("maps"), maps);
        drop(equal);
        assert_eq!(count("maps"), maps - 1);
    }
);

layered_test!(
    GPUS,
    fn memory_that_cannot_be_pinned_or_is_past_the_limit_is_staged() {
        let (ferry, [a, _], mut bytes) = (Ferry::new(&[]), app_contexts(0), vec![0; LEN]);
        let (x, start) = (a.buffer(0, &bytes), bytes.as_mut_ptr());
        assert_eq!(upload(&ferry, start, (&a, &x)).run(), 0);
        tell("fail clEnqueueMapBuffer");
        assert_eq!(routes(&upload(&ferry, start, (&a, &x)), start, (&a, &x)), ["staged"; 3]);
        assert_eq!(count("fired"), 1);
        tell("clear");

        let map = |len, flags| unsafe {
            libc::mmap(std::ptr::null_mut(), len, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0)
                .cast()
        };
        let shared = map(LEN, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        assert_eq!(routes(&upload(&ferry, shared, (&a, &x)), shared, (&a, &x)), ["staged"; 3]);

        // These pieces join up to a range of just over a GiB, whose pages are never written.
        let (len, pieces) = (32 * MIB, 33);
        let vast: *mut u8 =
            map(pieces * len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        let ends: Vec<_> = (0..pieces).map(|_| ferry.alloc(&a, len, None)).collect();
        let piece = |(number, mem)| Piece(host(vast, number * len), on(&a, mem, 0), len);
        let exchange =
            CExchange::of(&ferry, &ends.iter().enumerate().map(piece).collect::<Vec<_>>());
        assert_eq!(([exchange.run(), exchange.run()], last_route()), ([0; 2], "staged".into()));
    }
);

layered_test!(
    "set gpus 2; set platform AMD Accelerated",
    fn nothing_is_pinned_where_the_apps_own_commands_would_run_past_the_pin() {
        let (ferry, [a, _], mut bytes) = (Ferry::new(&[]), app_contexts(0), vec![0; LEN]);
        let (x, start) = (a.buffer(0, &bytes), bytes.as_mut_ptr());
        assert_eq!(routes(&upload(&ferry, start, (&a, &x)), start, (&a, &x)), ["staged"; 3]);
    }
);

layered_test!(
    GPUS,
    fn blocking_writes_take_the_way_that_has_been_quicker() {
        let ([a, _], bytes) = (app_contexts(0), noise(1, LEN));
        // Only the driver's own way is one command for all the bytes.
        let slow_driver = format!("delay clEnqueueWriteBuffer us=200000 min={LEN}");
        for (order, route) in
            [(&*slow_driver, "staged"), ("delay clEnqueueWriteBuffer us=50000", "direct")]
        {
            let (ferry, x) = (Ferry::new(&[]), a.buffer(0, &vec![0; LEN]));
            tell(&format!("clear; {order}"));
            for _ in 0..6 {
                assert_eq!(
                    unsafe { clferry_write(ferry.0, bytes.as_ptr(), a.queue.0, x.0, 0, LEN) },
                    0
                );
            }
            assert_eq!(last_route(), route);
            assert_same(&a.read(&x, LEN), &bytes);
        }
    }
);

layered_test!(
    GPUS,
    fn a_short_copy_sends_what_another_thread_writes_while_either_queue_is_busy() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y, other) =
            (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]), a.sibling(raw_devices()[0]));
        assert_eq!(ferry.copy((&a, &x, 0), (&b, &y, 0), 8), 0);
        for (byte, busy, by_clferry) in [(2, &a, true), (3, &b, true), (4, &b, false)] {
            let (gate, spare) = (busy.user_event(), busy.buffer(0, &[0]));
            busy.fill(&spare, 1, 0, Some(&gate));
            std::thread::scope(|scope| {
                let copying = scope.spawn(|| ferry.copy((&a, &x, 0), (&b, &y, 0), 8));
                std::thread::sleep(std::time::Duration::from_millis(20));
                if by_clferry {
                    let bytes = [byte; 8];
                    assert_eq!(
                        unsafe { clferry_write(ferry.0, bytes.as_ptr(), other.queue.0, x.0, 0, 8) },
                        0
                    );
                } else {
                    other.fill(&x, 8, byte, None);
                    other.read(&x, 8);
                }
                gate.set(CL_COMPLETE);
                assert_eq!(copying.join().unwrap(), 0);
            });
            assert_eq!(b.read(&y, 8), [byte; 8]);
        }
    }
);
