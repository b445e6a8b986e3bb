//! The heap of a process that repeats one kind of work. The soak shows that memory grows; this
//! shows with what. It holds on real NVIDIA GPUs too, as `hardware` does, with no other test running.

use clferry::{Buffer, Engine, Grid, Route};

use crate::support::*;

/// A quarter of the least that `malloc` hands out.
const TOLERATED: f64 = 8.0;

/// The bytes that the library and the drivers hold from `malloc`, modulo 4 GiB.
fn heap() -> i32 {
    let info = unsafe { libc::mallinfo() };
    info.uordblks.wrapping_add(info.hblkhd)
}

/// Bytes per round. A cache that fills leaves some stretch of rounds calm, and
/// a leak does not. Each is longer than all before it, so that a list that doubles does so in each.
fn growth(work: &dyn Fn()) -> f64 {
    let mut least = f64::INFINITY;
    for rounds in [1000, 2000, 4000, 8000] {
        let before = heap();
        (0..rounds).for_each(|_| work());
        least = least.min(f64::from(heap().wrapping_sub(before)) / f64::from(rounds));
        if least < TOLERATED {
            break;
        }
    }
    least
}

fn copy(engine: &Engine, x: &Buffer<u8>, y: &Buffer<u8>) {
    engine.copy(x, y).unwrap().wait().unwrap();
}

cuda_test!(
    2,
    "",
    "clear",
    fn no_kind_of_work_grows_the_heap() {
        let leak = || std::mem::forget(std::hint::black_box(Box::new(0u8)));
        assert!(growth(&leak) > TOLERATED, "the measure sees the least leak");
        let list = std::cell::RefCell::new(Vec::new());
        assert!(growth(&|| list.borrow_mut().push(0u128)) > TOLERATED, "and a list that grows");

        let (engine, a, b) = setup_with(Engine::builder().route(Route::Staged));
        let (peer, c, d) = setup_with(Engine::builder().route(Route::CudaPeer));
        let [x, y, w, z] =
            [&a, &b, &c, &d].map(|gpu| gpu.alloc::<u8>(2 * MIB).unwrap().slice(..KIB).unwrap());
        let (plain, data) = (d.alloc::<u8>(KIB).unwrap(), noise(1, KIB));
        let rectangle = || {
            let transfer = engine.copy_rect(&x, Grid::rows(32), &y, Grid::rows(16), [3, 20, 1]);
            transfer.unwrap().wait().unwrap();
        };
        let batch = || {
            let mut batch = engine.batch();
            for piece in 0..8 {
                batch.copy(&x, piece * 9..piece * 9 + 5, &y, piece * 7).unwrap();
            }
            batch.prepare().unwrap().submit().unwrap().wait().unwrap();
        };
        let on_a_thread = || std::thread::scope(|scope| _ = scope.spawn(|| copy(&peer, &w, &z)));
        let (free, e, f) = setup();
        let [u, v] = [&e, &f].map(|gpu| gpu.alloc::<u8>(2 * MIB).unwrap().slice(..64).unwrap());
        let kinds: [(&str, &dyn Fn()); 10] = [
            ("a short upload", &|| _ = x.write(&data).unwrap()),
            ("a short download", &|| _ = x.to_vec().unwrap()),
            ("a staged copy", &|| copy(&engine, &x, &y)),
            ("a peer copy", &|| copy(&peer, &w, &z)),
            ("a peer copy through a bounce buffer", &|| copy(&peer, &w, &plain)),
            ("a peer copy on a new thread", &on_a_thread),
            ("a short copy with no route forced", &|| copy(&free, &u, &v)),
            ("a copy to a new buffer", &|| copy(&engine, &x, &b.alloc(KIB).unwrap())),
            ("a rectangle", &rectangle),
            ("a batch", &batch),
        ];
        let found = kinds.map(|(kind, work)| (kind, growth(work)));
        assert!(found.iter().all(|&(_, bytes)| bytes < TOLERATED), "bytes per round: {found:.1?}");
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_program_that_keeps_freeing_long_buffers_gets_plain_ones_and_keeps_the_peer_route() {
        let (engine, a, b) = setup_with(Engine::builder().route(Route::CudaPeer));
        let data = noise(1, 2 * MIB);
        let (x, churn) = (a.upload(&data).unwrap(), || drop(b.alloc::<u8>(data.len()).unwrap()));
        (0..4096).for_each(|_| churn());
        if cuda::on_stand_in() {
            churn();
            assert_eq!(layer::count("import"), 4097);
        } else {
            assert!(growth(&churn) < TOLERATED);
        }
        let y = b.alloc(data.len()).unwrap();
        assert_eq!(engine.copy(&x, &y).unwrap().wait().unwrap().route, Route::CudaPeer);
        assert_holds(&y, &data);
    }
);
