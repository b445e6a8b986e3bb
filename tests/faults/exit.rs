//! Exiting with work in flight, and the app's exit handlers that run after ours.

use std::sync::Mutex;
use std::task::{Context, Waker};

use clferry::{Engine, Transfer};

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{child, count, is_child, tell};
use crate::support::*;

#[test]
fn exiting_with_work_in_flight_is_clean() {
    if is_child() {
        let (engine, a, b) = setup();
        let (x, y) = (a.alloc::<u8>(30 * MIB).unwrap(), b.alloc::<u8>(30 * MIB).unwrap());
        (0..1000).for_each(|_| std::mem::forget(engine.copy(&x, &y).unwrap()));
        if std::env::var("TEST_LAYER").unwrap().contains("hold") {
            eventually("a write is held", || count("fired") > 0);
        }
        std::process::exit(if engine.counters().pending > 0 { 42 } else { 1 });
    }
    for orders in ["", "set gpus 1", "set gpus 2", "set gpus 2; hold clEnqueueWriteBuffer"] {
        let output = child("exit::exiting_with_work_in_flight_is_clean", orders).output().unwrap();
        assert_eq!(output.status.code(), Some(42), "{orders}: {output:?}");
    }
}

/// Runs `main` now, and what it returns in an exit handler that is older than the library's.
fn at_exit<F: FnOnce() + 'static>(main: impl FnOnce() -> F) {
    struct LastWords(Box<dyn FnOnce()>);
    // SAFETY: the thread that made them has ended when they run.
    unsafe impl Send for LastWords {}
    static KEPT: Mutex<Option<LastWords>> = Mutex::new(None);
    extern "C" fn handler() {
        KEPT.lock().unwrap().take().unwrap().0();
    }
    clferry::devices().unwrap();
    // SAFETY: the handler takes no arguments.
    assert_eq!(unsafe { libc::atexit(handler) }, 0);
    *KEPT.lock().unwrap() = Some(LastWords(Box::new(main())));
}

layered_test!(
    "",
    fn a_handler_can_use_and_drop_an_engine() {
        at_exit(|| {
            let (engine, a, _) = setup();
            let x = a.alloc::<u8>(2 * MIB).unwrap();
            move || {
                engine.copy(&x.slice(..MIB).unwrap(), &x.slice(MIB..).unwrap()).unwrap();
                assert_holds(&x, &vec![0; 2 * MIB]);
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

layered_test!(
    "set gpus 2",
    fn a_handlers_wait_drives_the_work_that_has_the_slots() {
        copy_at_exit_with_no_slot_free(|copy| _ = copy.wait().unwrap());
    }
);

layered_test!(
    "set gpus 2",
    fn so_does_its_await() {
        struct Alarm(std::thread::Thread);
        impl std::task::Wake for Alarm {
            fn wake(self: std::sync::Arc<Self>) {
                self.0.unpark();
            }
        }
        copy_at_exit_with_no_slot_free(|copy| {
            let waker = Waker::from(std::sync::Arc::new(Alarm(std::thread::current())));
            let mut copy = std::pin::pin!(copy);
            while copy.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                std::thread::park();
            }
        });
    }
);

layered_test!(
    "delay clEnqueueWriteBuffer us=100000",
    fn an_enqueued_copy_ends_before_a_handler_uses_its_queues_and_a_new_one_blocks() {
        at_exit(|| {
            let (ferry, [a, b]) = (Ferry::new(&[]), sites(0));
            let (x, y) = (a.buffer(0, &[1, 2]), b.buffer(0, &[0; 2]));
            assert!(!ferry.enqueue((&a, &x, 0), (&b, &y, 0), 2, &[]).unwrap().is_complete());
            move || {
                assert_eq!((b.read(&y, 2), count("fired")), (vec![1, 2], 1));
                ferry.enqueue((&a, &x, 1), (&b, &y, 0), 1, &[]).unwrap();
                assert_eq!((b.read(&y, 2), ferry.finish()), (vec![2, 2], 0));
            }
        });
    }
);

layered_test!(
    "",
    fn an_enqueued_copy_that_never_gets_its_turn_is_cancelled_and_frees_the_queues() {
        at_exit(|| {
            let (ferry, [a, b]) = (Ferry::new(&[]), sites(0));
            let (x, y, never) = (a.buffer(0, &[1]), b.buffer(0, &[0]), a.user_event());
            ferry.enqueue((&a, &x, 0), (&b, &y, 0), 1, &[&never]).unwrap();
            move || {
                assert_eq!((a.read(&x, 1), b.read(&y, 1)), (vec![1], vec![0]));
                assert!(ferry.finish() != 0 && last_error().contains("cancelled"));
                drop(never);
            }
        });
    }
);
