//! Fails each driver call of some work in turn, or cancels it at each command.

use clferry::{Buffer, Engine, Error, Result, Transfer};

use super::layer::{count, live};
use super::*;

/// Gives an order to the layer or, after the word `cuda`, to the stand-in for CUDA.
fn tell(order: &str) {
    #[cfg(feature = "cuda")]
    if let Some(order) = order.strip_prefix("cuda ") {
        return cuda::cuda_tell(order);
    }
    layer::tell(order);
}

fn clear() {
    tell("clear; release");
    #[cfg(feature = "cuda")]
    if cuda::on_stand_in() {
        tell("cuda clear");
    }
}

/// By the layer and the stand-in for CUDA together.
fn faults_fired() -> i64 {
    #[cfg(feature = "cuda")]
    if cuda::on_stand_in() {
        return count("fired") + cuda::cuda_count("fired");
    }
    count("fired")
}

/// Asserts that an error is the injected one, or was caused by it.
#[track_caller]
fn assert_injected(error: &Error, order: &str) {
    let root = if let Error::Damaged { cause, .. } = error { cause } else { error };
    let injected = if order.starts_with("cuda") { 2 } else { -5 };
    assert!(matches!(root, Error::Driver { code, .. } if *code == injected), "{order}: {error}");
}

/// Fails the first driver call of `work`, then the second, and so on until none is left; at
/// enqueue, at completion, and when asked after. `work` makes `results` equal to `expected`.
pub fn fail_each_call(
    engine: &Engine,
    results: &[&Buffer<u8>],
    expected: &[u8],
    intact: impl Fn(),
    work: impl Fn() -> Result<()>,
) {
    let faults = ["fail *", "late *", "set status; fail clGetEventInfo"];
    fail_calls(&faults, engine, results, expected, intact, work);
}

pub fn fail_calls(
    faults: &[&str],
    engine: &Engine,
    results: &[&Buffer<u8>],
    expected: &[u8],
    intact: impl Fn(),
    work: impl Fn() -> Result<()>,
) {
    let stale = noise(99, expected.len());
    work().unwrap();
    for fault in faults {
        // Polling never runs out of calls.
        for nth in 1..=if fault.contains("clGetEventInfo") { 4 } else { usize::MAX } {
            results.iter().for_each(|result| assert!(result.write(&stale).is_ok()));
            let ([.., events, maps], fired) = (live(), faults_fired());
            tell(&format!("{fault} nth={nth}"));
            let outcome = work();
            eventually("all work ends", || engine.counters().pending == 0);
            clear();
            if faults_fired() == fired {
                assert!(outcome.is_ok() && nth > 1, "{fault} never fired");
                break;
            }
            let error = outcome.expect_err(&format!("{fault} nth={nth} went unnoticed"));
            assert_injected(&error, &format!("{fault} nth={nth}"));
            // Each result is either refused or right.
            for found in results.iter().map(|result| result.to_vec()) {
                found.map_or_else(
                    |error| assert!(matches!(error, Error::Damaged { .. })),
                    |found| assert_same(&found, expected),
                );
            }
            let [.., events_now, maps_now] = live();
            let held = (events_now, maps_now, engine.counters().pool_bytes_in_use);
            assert_eq!(held, (events, maps, 0), "{fault} nth={nth}");
            intact();
            work().unwrap();
            results.iter().for_each(|result| assert_holds(result, expected));
        }
    }
}

/// As `fail_calls`, with the calls that only an engine's first transfer makes. `prepare` makes an
/// engine, its work, and a check of the bytes. A refusal that only costs speed need not be an error.
pub fn fail_each_first_call<Work: Fn() -> Result<()>, Check: Fn()>(
    fault: &str,
    prepare: impl Fn() -> (Engine, Work, Check),
) {
    let mut errors = 0;
    for nth in 1.. {
        let mut has_fired = false;
        all_is_released(|| {
            let ((engine, work, check), fired) = (prepare(), faults_fired());
            let order = format!("{fault} nth={nth}");
            eprintln!("{order}");
            tell(&order);
            let outcome = work();
            eventually("all work ends", || engine.counters().pending == 0);
            clear();
            has_fired = faults_fired() > fired;
            assert_eq!(engine.counters().pool_bytes_in_use, 0, "{order}");
            if let Err(error) = outcome {
                assert_injected(&error, &order);
                errors += 1;
                work().unwrap();
            }
            check();
        });
        if !has_fired {
            return assert!(errors > 0, "{fault} never failed the work");
        }
    }
}

/// Holds the first command that fits `hold` and cancels the work there, then the second, and so on.
/// The work makes `results` equal to `expected`. It gives how many commands there were.
pub fn cancel_at_each_command(
    hold: &str,
    engine: &Engine,
    results: &[&Buffer<u8>],
    expected: &[u8],
    submit: impl Fn() -> Result<Transfer>,
) -> usize {
    let old = noise(98, expected.len());
    submit().unwrap().wait().unwrap();
    for nth in 1.. {
        results.iter().for_each(|result| assert!(result.write(&old).is_ok()));
        let (maps, fired) = (count("maps"), faults_fired());
        tell(&format!("{hold} nth={nth}"));
        let transfer = submit().unwrap();
        eventually("it is held or ends", || {
            faults_fired() > fired || transfer.try_wait().is_some()
        });
        transfer.cancel();
        eventually("it ends", || {
            clear();
            transfer.try_wait().is_some()
        });
        let found: Vec<_> = results.iter().map(|result| result.to_vec()).collect();
        for found in found {
            match (transfer.wait(), found) {
                (Ok(_), Ok(found)) => assert_same(&found, expected),
                (Err(Error::Cancelled), Ok(found)) => assert_same(&found, &old),
                (Err(Error::Cancelled), Err(Error::Damaged { .. })) => {}
                (outcome, found) => panic!("{hold} {nth}: {outcome:?}, {:?}", found.map(drop)),
            }
        }
        assert_eq!((count("maps"), engine.counters().pool_bytes_in_use), (maps, 0));
        submit().unwrap().wait().unwrap();
        results.iter().for_each(|result| assert_holds(result, expected));
        if faults_fired() == fired {
            assert!(nth > 1, "{hold} never fired");
            return nth - 1;
        }
    }
    unreachable!()
}

/// Runs a test's body, which must leave no object of OpenCL's or CUDA's behind.
pub fn all_is_released(body: impl FnOnce()) {
    body();
    let began = Instant::now();
    eventually("OpenCL settles", || live() == [0; 6] || began.elapsed() > DEADLINE / 6);
    assert_eq!(live(), [0; 6], "contexts, queues, buffers, code, events and maps");
    #[cfg(feature = "cuda")]
    if cuda::on_stand_in() {
        eventually("all of CUDA's is released", || cuda::cuda_count("live") == 0);
    }
}
