//! Waiting for, polling, awaiting, cancelling and dropping a transfer.

use std::sync::Arc;
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use clferry::{Buffer, Device, Engine, Error, HostBuffer, Transfer};

use crate::support::*;

#[test]
fn everything_can_cross_threads() {
    fn shareable<T: Send + Sync + Clone + 'static>() {}
    shareable::<(Engine, Device, Buffer<f32>, HostBuffer<f32>, Transfer, Error)>();
    let (engine, a, _) = setup();
    let x = std::thread::spawn(move || a.upload(&[7u8]).unwrap()).join().unwrap();
    drop(engine);
    assert_holds(&x, &[7]);
}

#[test]
fn a_wait_that_times_out_leaves_the_transfer_going() {
    let (engine, a, b) = setup();
    let data = noise(1, 5 * MIB);
    let (x, y) = (a.alloc(data.len()).unwrap(), b.alloc(data.len()).unwrap());
    let gate = Gate::before_writing(&engine, &x, &data);
    let copy = engine.copy(&x, &y).unwrap();
    assert!(copy.wait_timeout(Duration::from_millis(20)).is_none() && copy.try_wait().is_none());
    assert_eq!(copy.bytes_done(), 0);
    gate.open();
    let report = copy.wait_timeout(Duration::MAX).unwrap().unwrap();
    assert!(report.queued >= Duration::from_millis(20) && report.elapsed > report.queued);
    assert_eq!((copy.bytes_done(), copy.wait().unwrap().elapsed), (data.len(), report.elapsed));
    assert_holds(&y, &data);
}

#[test]
fn the_future_wakes_its_task_with_no_runtime() {
    let (engine, a, b) = setup();
    let (x, y) = (a.alloc(MIB).unwrap(), b.alloc::<u8>(MIB).unwrap());
    let gate = Gate::before_writing(&engine, &x, &noise(2, MIB));
    let mut task = Box::pin(async { engine.copy(&x, &y)?.await });
    let (waker, woken) = signal();
    assert!(task.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    gate.open();
    woken.recv_timeout(DEADLINE).unwrap();
    let ended = task.as_mut().poll(&mut Context::from_waker(&waker));
    assert!(matches!(ended, Poll::Ready(Ok(report)) if report.bytes == MIB));
}

#[test]
fn a_transfer_that_nobody_drives_ends_even_after_the_engine_has_gone_to_sleep() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[3u8; 64]).unwrap(), b.alloc(64).unwrap());
    for pause in [0, 1, 9, 10, 11, 40] {
        std::thread::sleep(Duration::from_millis(pause));
        drop(engine.copy(&x, &y).unwrap());
        eventually("the copy ends", || engine.counters().pending == 0);
    }
    assert_holds(&y, &[3; 64]);
}

#[test]
fn a_transfer_outlives_its_engine_devices_and_source() {
    let (engine, a, b) = setup();
    let data = noise(3, 9 * MIB);
    let (x, y) = (a.alloc(data.len()).unwrap(), b.alloc::<u8>(data.len()).unwrap());
    let gate = Gate::before_writing(&engine, &x, &data);
    let copy = engine.copy(&x, &y).unwrap();
    drop((engine, a, b, x, y));
    gate.open();
    assert_eq!(copy.wait_timeout(DEADLINE).unwrap().unwrap().bytes, data.len());
}

#[test]
fn a_cancel_before_the_start_ends_at_once_and_keeps_the_old_contents() {
    let (engine, a, b) = setup();
    let (x, y) = (a.alloc(4).unwrap(), b.upload(&[9u8; 4]).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[1; 4]);
    let copy = engine.copy(&x, &y).unwrap();
    copy.cancel();
    assert!(matches!(copy.wait_timeout(DEADLINE), Some(Err(Error::Cancelled))));
    gate.open();
    assert_holds(&y, &[9; 4]);
}

#[test]
fn work_that_counted_on_a_cancelled_copy_fails_until_the_bytes_are_written_again() {
    let (engine, a, b) = setup();
    let (x, y, z) = (a.alloc(4).unwrap(), b.upload(&[9u8; 6]).unwrap(), a.alloc::<u8>(6).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[1; 4]);
    let copy = engine.copy(&x, &y.slice(1..5).unwrap()).unwrap();
    let onward = engine.copy(&y, &z).unwrap();
    copy.cancel();
    gate.open();
    match onward.wait() {
        Err(Error::Damaged { bytes, cause, .. }) => {
            assert!(bytes == (1..5) && matches!(*cause, Error::Cancelled))
        }
        other => panic!("{other:?}"),
    }
    assert!(matches!(z.to_vec(), Err(Error::Damaged { .. })));
    assert_holds(&y.slice(5..).unwrap(), &[9]);
    y.slice(1..4).unwrap().write(&[2; 3]).unwrap();
    assert!(matches!(y.to_vec(), Err(Error::Damaged { bytes, .. }) if bytes == (4..5)));
    y.slice(4..5).unwrap().write(&[3]).unwrap();
    assert_holds(&y, &[9, 2, 2, 2, 3, 9]);
}

#[test]
fn a_cancel_after_the_end_changes_nothing() {
    let (engine, a, b) = setup();
    let (x, y) = (a.upload(&[1u8]).unwrap(), b.alloc(1).unwrap());
    let copy = engine.copy(&x, &y).unwrap();
    copy.wait().unwrap();
    copy.cancel();
    assert!(copy.wait().is_ok());
    assert_holds(&y, &[1]);
}

#[test]
fn a_host_closure_cannot_wait_for_itself_and_a_panic_in_it_is_contained() {
    let (engine, a, _) = setup();
    let (host, x) = (a.alloc_host::<u8>(8).unwrap(), a.alloc::<u8>(8).unwrap());
    let inner =
        host.write_with(|_| (engine.copy(&host, &x).map(drop), host.read_with(|_| ()))).unwrap();
    assert!(matches!(inner, (Err(Error::InUse { .. }), Err(Error::InUse { .. }))));
    host.read_with(|_| engine.copy(&host, &x).unwrap().wait().unwrap()).unwrap();

    let inside = host.clone();
    assert!(std::thread::spawn(move || inside.write_with(|_| panic!("half done"))).join().is_err());
    assert!(matches!(host.read_with(|_| ()), Err(Error::Damaged { .. })));
    host.write_with(|bytes| bytes.fill(4)).unwrap();
    assert_eq!(host.read_with(<[u8]>::to_vec).unwrap(), [4; 8]);
}

#[test]
fn a_waker_that_panics_harms_nobody() {
    struct Bomb;
    impl Wake for Bomb {
        fn wake(self: Arc<Self>) {
            panic!("from a waker");
        }
    }

    let (engine, a, b) = setup();
    let (x, y) = (a.alloc(4).unwrap(), b.alloc::<u8>(4).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[5; 4]);
    let mut copy = Box::pin(engine.copy(&x, &y).unwrap());
    assert!(copy.as_mut().poll(&mut Context::from_waker(&Arc::new(Bomb).into())).is_pending());
    gate.open();
    assert_holds(&y, &[5; 4]);
    drop(engine.copy(&y, &x).unwrap());
    eventually("the background thread still works", || engine.counters().pending == 0);
}

#[test]
fn a_timeline_is_whole_once_its_engine_has_gone_and_shows_waiting_and_failure() {
    let file = std::env::temp_dir().join(format!("clferry-trace-{}.json", std::process::id()));
    let (engine, a, b) = setup_with(clferry::Engine::builder().trace(&file));
    let (x, y) = (a.alloc::<u8>(77).unwrap(), b.alloc::<u8>(77).unwrap());
    let gate = Gate::before_writing(&engine, &x, &[1; 77]);
    let copy = engine.copy(&x, &y).unwrap();
    std::thread::sleep(std::time::Duration::from_millis(20));
    copy.cancel();
    gate.open();
    assert_holds(&x, &[1; 77]);
    eventually("all work ends", || engine.counters().pending == 0);
    drop((engine, a, b, x, y));

    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    std::fs::remove_file(file).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let at = events
        .iter()
        .position(|event| event["args"]["error"] == "the transfer was cancelled")
        .unwrap();
    let [whole, from, until] = events[at..at + 3].as_array().unwrap();
    assert!(whole["args"]["bytes"] == 77 && from["name"] == "waiting");
    assert!(until["ts"].as_f64().unwrap() - from["ts"].as_f64().unwrap() >= 20_000.0);
}
