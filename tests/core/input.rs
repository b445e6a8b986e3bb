//! Bad input gets a typed error with the numbers in it, and changes nothing.

use std::ops::Bound;
use std::time::Duration;

use clferry::{Engine, Error, Placement, Route};

use crate::support::*;

#[test]
fn ranges_outside_a_buffer_are_refused() {
    let (_engine, a, _) = setup();
    let x = a.alloc::<u32>(10).unwrap();
    let error = x.slice(4..11).unwrap_err();
    assert!(matches!(error, Error::OutOfBounds { start: 4, end: 11, len: 10, .. }));
    assert_eq!(error.to_string(), "range 4..11 does not lie within a buffer of 10 elements");
    let reversed = (Bound::Included(5), Bound::Excluded(4));
    assert!(matches!(x.slice(reversed), Err(Error::OutOfBounds { .. })));
    assert!(matches!(x.slice(11..), Err(Error::OutOfBounds { .. })));
    assert!(matches!(x.slice(2..8).unwrap().slice(..7), Err(Error::OutOfBounds { len: 6, .. })));
    assert!(matches!(x.slice(..=usize::MAX), Err(Error::Overflow { left: usize::MAX, .. })));
    assert!(matches!(a.alloc_host::<u8>(3).unwrap().slice(..4), Err(Error::OutOfBounds { .. })));
}

#[test]
fn unequal_lengths_and_overlap_are_refused_and_change_nothing() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[1u32, 2, 3, 4]).unwrap(), b.upload(&[9u32; 3]).unwrap());
    assert!(matches!(engine.copy(&x, &y), Err(Error::LengthMismatch { src: 4, dst: 3, .. })));
    assert!(matches!(y.write(&[0; 2]), Err(Error::LengthMismatch { src: 2, dst: 3, .. })));
    assert!(matches!(y.read(&mut [0; 5]), Err(Error::LengthMismatch { src: 3, dst: 5, .. })));
    match engine.copy(&x.slice(..3).unwrap(), &x.slice(1..).unwrap()) {
        Err(Error::Overlap { first, second, .. }) => assert_eq!((first, second), (0..12, 4..16)),
        other => panic!("{other:?}"),
    }
    assert!(matches!(engine.copy(&x, &x), Err(Error::Overlap { .. })));
    assert_eq!((x.to_vec().unwrap(), y.to_vec().unwrap()), (vec![1, 2, 3, 4], vec![9; 3]));
}

#[test]
fn what_another_engine_made_is_refused() {
    let ((engine, a, _), (_other, foreign, _)) = (setup(), setup());
    let (x, y) = (a.alloc::<u8>(1).unwrap(), foreign.alloc::<u8>(1).unwrap());
    assert!(matches!(engine.copy(&x, &y), Err(Error::WrongEngine { .. })));
    assert!(matches!(engine.copy(&y, &x), Err(Error::WrongEngine { .. })));
    assert!(matches!(engine.calibrate(&a, &foreign), Err(Error::WrongEngine { .. })));
    let placed = a.alloc_with::<u8>(1, Placement::PinnedFor(&foreign));
    assert!(matches!(placed, Err(Error::WrongEngine { .. })));
}

#[test]
fn impossible_allocations_are_refused() {
    let (_engine, a, _) = setup();
    let most = a.info().max_allocation;
    match a.alloc::<u8>(most as usize + 1) {
        Err(Error::TooLarge { bytes, limit, .. }) => {
            assert_eq!((bytes as u64, limit), (most + 1, most))
        }
        other => panic!("{other:?}"),
    }
    assert!(matches!(a.alloc::<u64>(usize::MAX / 4), Err(Error::Overflow { right: 8, .. })));
    assert!(matches!(a.alloc_host::<u8>(usize::MAX / 4), Err(Error::OutOfHostMemory { .. })));
}

#[test]
fn size_zero_succeeds_at_once_and_does_nothing() {
    let (engine, a, b) = setup();
    let (x, y) = (a.alloc::<u8>(4).unwrap(), b.upload(&[5u8; 4]).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[1; 4]);
    let nothing = engine.copy(&x.slice(2..2).unwrap(), &y.slice(4..).unwrap()).unwrap();
    assert_eq!(nothing.try_wait().unwrap().unwrap().bytes, 0);
    gate.open();
    assert_holds(&y, &[5; 4]);

    let (empty, host) = (a.upload::<f32>(&[]).unwrap(), b.alloc_host::<f32>(0).unwrap());
    engine.copy(&empty, &b.alloc(0).unwrap()).unwrap().wait().unwrap();
    engine.copy(&empty, &host).unwrap().wait().unwrap();
    assert!(empty.to_vec().unwrap().is_empty() && host.read_with(<[f32]>::is_empty).unwrap());
    assert_eq!(a.alloc::<()>(3).unwrap().to_vec().unwrap().len(), 3);
}

#[test]
fn a_forced_route_that_cannot_apply_is_an_error() {
    let (engine, a, b) = setup_with(Engine::builder().route(Route::Local));
    let (x, y) = (a.upload(&[1u8]).unwrap(), b.alloc::<u8>(1).unwrap());
    assert!(matches!(engine.copy(&x, &y), Err(Error::RouteUnavailable { route: "local", .. })));
    assert_holds(&y, &[0]);
}

#[test]
fn senseless_settings_are_refused() {
    let builder = Engine::builder;
    for settings in [
        builder().pinned_budget(100),
        builder().copy_threads(0),
        builder().timeout(Some(Duration::ZERO)),
        builder().route(Route::Kernel),
    ] {
        assert!(matches!(settings.build(), Err(Error::Invalid(_))));
    }
}
