//! The heap of a process that repeats one kind of work. The soak shows that memory grows; this
//! shows with what. It holds on real NVIDIA GPUs too, as `hardware` does, with no other test running.

use clferry::{Buffer, Engine, Grid, Route};

use crate::support::cuda::on_stand_in;
use crate::support::*;

/// A quarter of the least that `malloc` hands out.
const TOLERATED: f64 = 8.0;

/// What the real driver loses in a peer copy's four hand-overs: 32 bytes each, or 48 where `malloc`
/// fills a hole. The stand-in loses none, so that there it hides no leak of ours.
fn lost_in_hand_overs() -> f64 {
    if on_stand_in() { 0.0 } else { 4.0 * 48.0 }
}

/// The bytes that the library and the drivers hold from `malloc`, modulo 4 GiB.
fn heap() -> i32 {
    let info = unsafe { libc::mallinfo() };
    info.uordblks.wrapping_add(info.hblkhd)
}

/// Bytes per round, less a `known` leak. A cache that fills leaves some stretch of rounds calm, and
/// a leak does not. Each is longer than all before it, so that a list that doubles does so in each.
fn growth(work: &dyn Fn(), known: f64) -> f64 {
    let mut least = f64::INFINITY;
    for rounds in [1000, 2000, 4000, 8000] {
        let before = heap();
        (0..rounds).for_each(|_| work());
        least = least.min(f64::from(heap().wrapping_sub(before)) / f64::from(rounds) - known);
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
    fn no_kind_of_work_grows_the_heap_but_for_a_forced_routes_hand_overs() {
        let leak = || std::mem::forget(std::hint::black_box(Box::new(0u8)));
        assert!(growth(&leak, 0.0) > TOLERATED, "the measure sees the least leak");
        let list = std::cell::RefCell::new(Vec::new());
        assert!(
            growth(&|| list.borrow_mut().push(0u128), 0.0) > TOLERATED,
            "and a list that grows"
        );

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
        let lost = lost_in_hand_overs();
        let kinds: [(&str, f64, &dyn Fn()); 10] = [
            ("a short upload", 0.0, &|| _ = x.write(&data).unwrap()),
            ("a short download", 0.0, &|| _ = x.to_vec().unwrap()),
            ("a staged copy", 0.0, &|| copy(&engine, &x, &y)),
            ("a peer copy", lost, &|| copy(&peer, &w, &z)),
            ("a peer copy through a bounce buffer", lost, &|| copy(&peer, &w, &plain)),
            ("a peer copy on a new thread", lost, &on_a_thread),
            ("a short copy with no route forced", 0.0, &|| copy(&free, &u, &v)),
            ("a copy to a new buffer", 0.0, &|| copy(&engine, &x, &b.alloc(KIB).unwrap())),
            ("a rectangle", 0.0, &rectangle),
            ("a batch", 0.0, &batch),
        ];
        let found = kinds.map(|(kind, known, work)| (kind, growth(work, known)));
        assert!(found.iter().all(|&(_, bytes)| bytes < TOLERATED), "bytes per round: {found:.1?}");
    }
);
