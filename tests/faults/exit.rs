//! Exiting with work in flight, and the app's exit handlers that run after ours.

use std::sync::Mutex;
use std::task::Context;

use clferry::{Engine, Transfer};

use crate::support::app::*;
use crate::support::layer::{child, count, is_child, tell};
use crate::support::*;

const EXIT_CODE: i32 = 42;

#[test]
fn exiting_with_work_in_flight_is_clean() {
    if is_child() {
        let (engine, a, b) = setup();
        let (x, y) = (a.alloc::<u8>(30 * MIB).unwrap(), b.alloc::<u8>(30 * MIB).unwrap());
        (0..1000).for_each(|_| std::mem::forget(engine.copy(&x, &y).unwrap()));
        if std::env::var("TEST_LAYER").unwrap().contains("hold") {
            eventually("a write is held", || count("fired") > 0);
        }
        std::process::exit(if engine.counters().pending > 0 { EXIT_CODE } else { 1 });
    }
    for orders in ["", "set gpus 1", "set gpus 2", "set gpus 2; hold clEnqueueWriteBuffer"] {
        let output = child("exit::exiting_with_work_in_flight_is_clean", orders).output().unwrap();
        assert_eq!(output.status.code(), Some(EXIT_CODE), "{orders}: {output:?}");
    }
}

crate::layered_test!(
    "delay clBuildProgram us=500000",
    fn the_process_can_end_while_another_thread_builds_a_kernel() {
        let (_engine, a, _) = setup();
        std::thread::spawn(move || {
            // The kernel is kept, since this thread must not use the driver after the build.
            std::mem::forget(a.build_kernel("kernel void idle() {}", "idle"));
            std::mem::forget(a);
        });
        eventually("the thread is in the compiler", || count("fired") > 0);
    }
);

/// Defines a test whose body ends in `at_exit`.
macro_rules! exit_test {
    ($orders:expr, fn $name:ident() $body:block) => {
        #[test]
        fn $name() {
            if is_child() {
                $body
            }
            let output = child(concat!("exit::", stringify!($name)), $orders).output().unwrap();
            let said = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.status.code() == Some(EXIT_CODE) && said.contains("handled"),
                "{output:?}"
            );
        }
    };
}

/// Runs `main` and exits. What it returns runs in an exit handler that is older than the library's.
fn at_exit<F: FnOnce() + Send + 'static>(main: impl FnOnce() -> F) {
    static KEPT: Mutex<Option<Box<dyn FnOnce() + Send>>> = Mutex::new(None);
    extern "C" fn handler() {
        KEPT.lock().unwrap().take().unwrap()();
        eprintln!("handled");
    }
    clferry::devices().unwrap();
    // SAFETY: the handler takes no arguments.
    assert_eq!(unsafe { libc::atexit(handler) }, 0);
    *KEPT.lock().unwrap() = Some(Box::new(main()));
    std::process::exit(EXIT_CODE);
}

exit_test!(
    "",
    fn a_handler_can_use_and_drop_an_engine() {
        at_exit(|| {
            let (engine, a, _) = setup();
            let (x, host) = (a.alloc::<u8>(2 * MIB).unwrap(), a.alloc_host::<u8>(1).unwrap());
            host.write_with(|bytes| bytes[0] = 7).unwrap();
            move || {
                engine.copy(&x.slice(..MIB).unwrap(), &x.slice(MIB..).unwrap()).unwrap();
                assert_holds(&x, &vec![0; 2 * MIB]);
                assert_eq!(host.read_with(|bytes| bytes[0]).unwrap(), 7);
            }
        });
    }
);

/// Exits while a detached copy has every slot. The handler then has `wait` see another through.
fn copy_at_exit_with_no_slot_free(wait: fn(Transfer)) {
    at_exit(|| {
        let ((engine, a, b), data) =
            (setup_with(Engine::builder().pinned_budget(64 * KIB)), noise(1, MIB));
        let [x, y, p, q] = [&a, &b, &a, &b].map(|gpu| gpu.alloc::<u8>(MIB).unwrap());
        p.write(&data).unwrap();
        tell("hold clEnqueueWriteBuffer");
        engine.copy(&x, &y).unwrap();
        eventually("both slots are taken", || count("fired") == 2);
        move || {
            tell("clear; release");
            wait(engine.copy(&p, &q).unwrap());
            assert_holds(&q, &data);
        }
    });
}

fn wait(copy: Transfer) {
    copy.wait().unwrap();
}

fn block_on(copy: Transfer) {
    let (waker, woken) = signal();
    let mut copy = std::pin::pin!(copy);
    while copy.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
        woken.recv().unwrap();
    }
}

exit_test!(
    "set gpus 2",
    fn a_handlers_wait_drives_the_work_that_has_the_slots() {
        copy_at_exit_with_no_slot_free(wait);
    }
);

exit_test!(
    "set gpus 2",
    fn a_handlers_await_drives_the_work_that_has_the_slots() {
        copy_at_exit_with_no_slot_free(block_on);
    }
);

exit_test!(
    "set gpus 2",
    fn a_handler_can_join_threads_that_were_asleep_behind_other_work() {
        at_exit(|| {
            let (engine, a, b) = setup();
            let (x, y) = (a.upload(&[1u8, 2]).unwrap(), b.alloc(2).unwrap());
            tell("hold clEnqueueWriteBuffer nth=1");
            engine.copy(&x, &y).unwrap();
            let waiters = [wait, block_on].map(|wait| {
                let z = a.alloc(2).unwrap();
                let copy = engine.copy(&y, &z).unwrap();
                (std::thread::spawn(move || wait(copy)), z)
            });
            eventually("the first copy is held", || count("fired") == 1);
            std::thread::sleep(std::time::Duration::from_millis(200));
            move || {
                tell("release");
                for (waiter, z) in waiters {
                    waiter.join().unwrap();
                    assert_holds(&z, &[1, 2]);
                }
            }
        });
    }
);

exit_test!(
    "set platform AMD Accelerated; set gpus 2; set amd 0>1 1>0",
    fn a_handlers_first_copy_does_not_wait_for_a_probe() {
        at_exit(|| {
            let ((engine, a, b), data) = (setup(), noise(2, 8 * MIB));
            let (x, y) = (a.upload(&data).unwrap(), b.alloc(data.len()).unwrap());
            move || {
                wait(engine.copy(&x, &y).unwrap());
                assert_holds(&y, &data);
                let reasons = engine.explain(&x, &y).unwrap();
                assert!(
                    reasons.iter().any(|route| route.reason.contains("exiting")),
                    "{reasons:?}"
                );
            }
        });
    }
);

exit_test!(
    "delay clEnqueueWriteBuffer us=100000",
    fn an_enqueued_copy_ends_before_a_handler_uses_its_queues_and_a_new_one_blocks() {
        at_exit(|| {
            let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
            let (x, y, gate) = (a.buffer(0, &[1, 2]), b.buffer(0, &[0; 2]), a.user_event());
            let copied = ferry.enqueue((&a, &x, 0), (&b, &y, 0), 2, &[&gate]).unwrap();
            gate.set(0);
            assert!(!copied.is_complete());
            move || {
                assert_eq!((b.read(&y, 2), count("fired")), (vec![1, 2], 1));
                ferry.enqueue((&a, &x, 1), (&b, &y, 0), 1, &[]).unwrap();
                assert_eq!((b.read(&y, 2), ferry.finish()), (vec![2, 2], 0));
            }
        });
    }
);

exit_test!(
    "",
    fn an_enqueued_copy_that_never_gets_its_turn_is_cancelled_and_frees_the_queues() {
        at_exit(|| {
            let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
            let (x, y, never) = (a.buffer(0, &[1]), b.buffer(0, &[0]), a.user_event());
            ferry.enqueue((&a, &x, 0), (&b, &y, 0), 1, &[&never]).unwrap();
            move || {
                assert_eq!((a.read(&x, 1), b.read(&y, 1)), (vec![1], vec![0]));
                assert!(ferry.finish() != 0 && last_error().contains("cancelled"));
                never.set(0);
            }
        });
    }
);

#[test]
fn exit_with_copies_pending_prints_one_line_that_says_why() {
    if is_child() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y, never) = (a.buffer(0, &[1]), b.buffer(0, &[0]), a.user_event());
        (0..5).for_each(|_| drop(ferry.enqueue((&a, &x, 0), (&b, &y, 0), 1, &[&never]).unwrap()));
        std::process::exit(EXIT_CODE);
    }
    let output =
        child("exit::exit_with_copies_pending_prints_one_line_that_says_why", "").output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        said.lines().count() == 1 && said.contains("exiting") && said.contains("5 of them"),
        "{said}"
    );
}
