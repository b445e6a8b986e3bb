//! Ordinary host memory: blocking calls, scopes, and pinning what the caller has.

use std::panic::{AssertUnwindSafe, catch_unwind};

use clferry::{Engine, Error};
use rayon::prelude::*;

use crate::support::*;

#[test]
fn slices_of_any_length_and_alignment_go_up_and_down_with_any_number_of_threads() {
    for threads in [1, 2, 7] {
        let (_engine, a, _) = setup_with(Engine::builder().copy_threads(threads));
        let (data, x) = (noise(threads as u64, 21 * MIB), a.alloc(21 * MIB).unwrap());
        for len in [1, 32 * KIB, 32 * KIB + 1, 256 * KIB + 1, 4 * MIB, 20 * MIB + 77] {
            let (part, mut back) = (x.slice(5..5 + len).unwrap(), vec![9; len + 4]);
            assert_eq!(part.write(&data[3..3 + len]).unwrap().bytes, len);
            part.read(&mut back[1..1 + len]).unwrap();
            assert_same(&back, &[&[9], &data[3..3 + len], &[9; 3]].concat());
        }
    }
}

#[test]
fn calls_from_inside_the_callers_own_rayon_pool_do_not_deadlock() {
    let (_engine, a, _) = setup();
    for threads in [1, 3] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| {
            (0..6).into_par_iter().for_each(|seed| {
                let data = noise(seed, 9 * MIB);
                assert_holds(&a.upload(&data).unwrap(), &data);
            });
        });
    }
}

#[test]
fn a_scope_waits_on_every_way_out() {
    let (engine, a, _) = setup();
    let x = a.alloc(MIB).unwrap();
    for way in ["return", "error", "panic"] {
        let (data, mut back) = (noise(way.len() as u64, MIB), vec![0; MIB]);
        let gate = Gate::before_writing(&engine, &x, &data);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            engine.scope(|scope| {
                std::mem::forget(scope.download(&x, &mut back)?);
                std::thread::spawn(|| {
                    std::thread::sleep(std::time::Duration::from_millis(50));
                    gate.open();
                });
                match way {
                    "return" => Ok(()),
                    "error" => scope.upload(&[0], &x).map(drop),
                    _ => panic!("leaving early"),
                }
            })
        }));
        assert!(matches!(
            (way, outcome),
            ("return", Ok(Ok(())))
                | ("error", Ok(Err(Error::LengthMismatch { .. })))
                | ("panic", Err(_))
        ));
        assert_same(&back, &data);
    }
}

#[test]
fn a_scope_reports_a_transfer_that_nobody_asked_after() {
    let (engine, a, _) = setup();
    let (x, mut back) = (a.alloc(4).unwrap(), [0u8; 4]);
    let gate = Gate::before_writing(&engine, &x, &[1; 4]);
    let outcome =
        engine.scope(|scope| scope.download(&x, &mut back).map(|download| download.cancel()));
    assert!(matches!(outcome, Err(Error::Cancelled)));
    gate.open();
}

#[test]
fn a_vector_is_pinned_where_it_lies() {
    let (engine, a, b) = setup();
    let data = noise(1, 5 * MIB + 1);
    let (given, x) = (data.clone(), b.alloc(data.len()).unwrap());
    let start = given.as_ptr();
    let host = a.pin(given);
    assert_eq!(host.read_with(<[u8]>::as_ptr).unwrap(), start);
    assert_ne!(engine.copy(&host, &x).unwrap().wait().unwrap().route, clferry::Route::Staged);
    assert_holds(&x, &data);
    assert!(a.pin(Vec::<f32>::new()).is_empty());
}

#[test]
fn a_slice_that_is_pinned_for_a_while_is_waited_for_and_then_out_of_reach() {
    let (engine, a, _) = setup();
    let (data, mut back) = (noise(2, 5 * MIB), vec![0; 5 * MIB]);
    let x = a.upload(&data).unwrap();
    let kept = a.pin_during(&mut back, |host| {
        drop(engine.copy(&x, host).unwrap());
        host.clone()
    });
    assert_same(&back, &data);
    drop(back);
    assert!(matches!(kept.read_with(|bytes| bytes[0]), Err(Error::Invalid(_))));
    assert!(matches!(engine.copy(&x, &kept).unwrap().wait(), Err(Error::Invalid(_))));
}

#[test]
fn a_closure_that_holds_a_host_buffer_may_transfer_its_slice_on_any_thread() {
    let (_engine, a, _) = setup();
    for len in [8, 2 * MIB] {
        let (data, host) = (noise(1, len), a.alloc_host::<u8>(len).unwrap());
        let (x, y) = (a.upload(&data).unwrap(), a.alloc::<u8>(len).unwrap());
        let relay = |bytes: &mut [u8]| {
            x.read(bytes).unwrap();
            std::thread::scope(|scope| scope.spawn(|| y.write(bytes)).join().unwrap()).unwrap();
        };
        host.write_with(relay).unwrap();
        assert_holds(&y, &data);
    }
}
