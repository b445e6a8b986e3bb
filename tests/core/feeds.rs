//! A feed prepares a bounded number of batches ahead, and stops cleanly.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use clferry::{Device, Error, Feed};

use crate::support::*;

/// Batch `n` holds `n` elements of value `n`, from 1 on. `stop` is asked about each number first.
fn counting(
    device: &Device,
    ahead: usize,
    stop: fn(u32) -> Result<bool, &'static str>,
) -> (Feed<u32>, Arc<AtomicU32>) {
    let calls = Arc::new(AtomicU32::new(0));
    let seen = calls.clone();
    let fill = move |batch: &mut [u32]| {
        let number = calls.fetch_add(1, SeqCst) + 1;
        batch.fill(number);
        Ok(if stop(number)? { 0 } else { number as usize })
    };
    (device.feed(100, ahead, fill).unwrap(), seen)
}

#[test]
fn batches_that_are_kept_are_never_overwritten() {
    let (_engine, a, _) = setup();
    let batches: Vec<_> = counting(&a, 2, |number| Ok(number > 30)).0.map(Result::unwrap).collect();
    assert_eq!(batches.len(), 30);
    (1..)
        .zip(&batches)
        .for_each(|(n, batch)| assert_eq!(batch.to_vec().unwrap(), vec![n; n as usize]));
}

#[test]
fn batches_that_are_dropped_are_reused_only_after_their_transfers() {
    let (engine, a, b) = setup();
    let (all, mut handles) = (b.alloc::<u32>(90).unwrap(), std::collections::BTreeSet::new());
    for (i, batch) in counting(&a, 3, |number| Ok(number > 90)).0.map(Result::unwrap).enumerate() {
        handles.insert(batch.raw());
        engine.copy(&batch.slice(i..).unwrap(), &all.slice(i..=i).unwrap()).unwrap();
    }
    assert!(all.to_vec().unwrap().into_iter().eq(1..=90));
    assert!(handles.len() <= 5, "{}", handles.len());
}

#[test]
fn it_runs_only_so_far_ahead_and_stops_when_dropped() {
    let (_engine, a, _) = setup();
    for ahead in [1, 4] {
        let (mut feed, calls) = counting(&a, ahead as usize, |_| Ok(false));
        feed.next().unwrap().unwrap();
        eventually("it has run ahead", || calls.load(SeqCst) == 1 + ahead);
        std::thread::sleep(std::time::Duration::from_millis(50));
        drop(feed);
        assert_eq!((calls.load(SeqCst), Arc::strong_count(&calls)), (1 + ahead, 1));
    }
    assert!(matches!(a.feed(1, 0, |_: &mut [u8]| Ok(0)), Err(Error::Invalid(_))));
}

#[test]
fn an_error_a_panic_or_too_long_a_batch_comes_after_the_good_batches_and_ends_the_feed() {
    let (_engine, a, _) = setup();
    let last = |stop, good| {
        let mut all: Vec<_> = counting(&a, 2, stop).0.collect();
        assert!(all.len() == good + 1 && all[..good].iter().all(Result::is_ok));
        all.pop().unwrap().unwrap_err()
    };
    assert!(
        matches!(last(|n| if n == 3 { Err("disk full") } else { Ok(false) }, 2), Error::Closure(e) if e.to_string() == "disk full")
    );
    assert!(
        matches!(last(|n| if n == 3 { panic!("bad row") } else { Ok(false) }, 2), Error::Panic(text) if text == "bad row")
    );
    assert!(matches!(last(|_| Ok(false), 100), Error::OutOfBounds { end: 101, len: 100, .. }));
}
