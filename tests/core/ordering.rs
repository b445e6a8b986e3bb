//! Work on the same bytes runs in the order submitted, and all other work overlaps.

use clferry::{Engine, Route};

use crate::support::*;

#[test]
fn random_copies_with_no_waits_match_the_same_copies_made_one_by_one() {
    for (seed, len) in [(1, 300), (2, 3 * MIB)] {
        let (engine, a, b) = setup();
        let mut random = Random(seed);
        let mut models: Vec<_> = (0..4).map(|i| noise(i, len)).collect();
        let buffers: Vec<_> =
            models.iter().zip([&a, &b, &a, &b]).map(|(m, d)| d.upload(m).unwrap()).collect();
        for _ in 0..200 {
            let (src, count) = (random.below(4), 1 + random.below(len / 2));
            let (dst, from, to) = (
                (src + 1 + random.below(3)) % 4,
                random.below(len - count),
                random.below(len - count),
            );
            let ends = (buffers[src].slice(from..from + count), buffers[dst].slice(to..to + count));
            engine.copy(&ends.0.unwrap(), &ends.1.unwrap()).unwrap();
            let moved = models[src][from..from + count].to_vec();
            models[dst][to..to + count].copy_from_slice(&moved);
        }
        buffers.iter().zip(&models).for_each(|(buffer, model)| assert_holds(buffer, model));
    }
}

#[test]
fn work_on_other_bytes_of_the_same_buffer_does_not_wait() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[1u8; 8]).unwrap(), b.alloc(8).unwrap());
    let gate = Gate::before_writing(&engine, &x.slice(..4).unwrap(), &[2; 4]);
    let [held, free] = [0..4, 4..8]
        .map(|r| engine.copy(&x.slice(r.clone()).unwrap(), &y.slice(r).unwrap()).unwrap());
    free.wait_timeout(DEADLINE).unwrap().unwrap();
    assert!(held.try_wait().is_none());
    gate.open();
    assert_holds(&y, &[2, 2, 2, 2, 1, 1, 1, 1]);
}

#[test]
fn threads_copy_in_both_directions_through_two_slots() {
    let (engine, a, b) =
        setup_with(Engine::builder().pinned_budget(128 * KIB).route(Route::Staged));
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let (engine, (from, to)) = (&engine, if thread % 2 == 0 { (&a, &b) } else { (&b, &a) });
            scope.spawn(move || {
                let len = 1 + thread * 70 * KIB;
                let (x, y) = (from.alloc(len).unwrap(), to.alloc(len).unwrap());
                for round in 0..25 {
                    let data = noise((thread * 100 + round) as u64, len);
                    x.write(&data).unwrap();
                    engine.copy(&x, &y).unwrap();
                    assert_holds(&y, &data);
                }
            });
        }
    });
    assert_eq!(engine.counters().pool_bytes_in_use, 0);
}

#[test]
fn a_hundred_thousand_pending_copies_all_arrive() {
    const COUNT: usize = 100_000;
    let ((engine, a, _), data) = (setup(), noise(3, COUNT));
    let (x, y) = (a.alloc(COUNT).unwrap(), a.alloc(COUNT).unwrap());
    let gate = Gate::before_writing(&engine, &x, &data);
    for at in 0..COUNT {
        engine.copy(&x.slice(at..=at).unwrap(), &y.slice(at..=at).unwrap()).unwrap();
    }
    assert!(engine.counters().pending > COUNT);
    gate.open();
    assert_holds(&y, &data);
}
