//! A process that forks, is paused, or unloads the library.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use clferry::{Engine, Error};

use crate::layered_test;
use crate::support::app::*;
use crate::support::layer::{count, on_pocl, tell};
use crate::support::*;

/// Runs `body` and then `exit` in a forked child, which must succeed and print nothing.
fn in_forked_child(body: impl FnOnce()) {
    let ((mut said, writer), mut status, mut text) = (std::io::pipe().unwrap(), 0, String::new());
    // SAFETY: the child runs only `body`, and then exits.
    unsafe {
        if libc::fork() == 0 {
            libc::dup2(writer.as_raw_fd(), 2);
            // Less than the exit handler would wait for the parent's copies.
            libc::alarm(2);
            let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body)).is_err();
            libc::exit(failed.into());
        }
        drop(writer);
        libc::wait(&raw mut status);
    }
    said.read_to_string(&mut text).unwrap();
    assert_eq!((status, &*text), (0, ""));
}

layered_test!(
    "",
    fn a_forked_child_gets_errors_in_c_and_leaves_quietly() {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
        let (x, y, event) = (a.buffer(0, &[1]), b.buffer(0, &[0]), a.user_event());
        ferry.enqueue((&a, &x, 0), (&b, &y, 0), 1, &[&event]).unwrap();
        in_forked_child(|| ());
        in_forked_child(|| {
            assert_eq!(
                [ferry.copy((&a, &x, 0), (&b, &y, 0), 1), ferry.finish()],
                [cl_sys::CL_INVALID_OPERATION; 2]
            );
            assert!(last_error().contains("fork"));
            drop(Ferry(ferry.0));
        });
        event.set(0);
        assert_eq!((ferry.finish(), b.read(&y, 1)), (0, vec![1]));
    }
);

layered_test!(
    "set gpus 2",
    fn a_forked_child_gets_errors_in_rust_and_can_drop_all_that_it_inherited() {
        let (engine, a, b) = setup();
        let (x, y, host) =
            (a.upload(&[1u8]).unwrap(), b.alloc(1).unwrap(), a.alloc_host::<u8>(1).unwrap());
        let mut feed = a.feed(1, 1, |_: &mut [u8]| Ok(1)).unwrap();
        tell("hold clEnqueueWriteBuffer device=1");
        let (copy, result) = (engine.copy(&x, &y).unwrap(), y.clone());
        let mut inherited = Some(move || {
            let outcomes = [
                copy.wait().map(drop),
                copy.try_wait().unwrap().map(drop),
                engine.copy(&x, &y).map(drop),
                x.write(&[2]).map(drop),
                host.read_with(|_| ()),
                b.alloc::<u8>(1).map(drop),
                feed.next().unwrap().map(drop),
                Engine::new().map(drop),
            ];
            assert!(
                outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Forked))),
                "{outcomes:?}"
            );
        });
        in_forked_child(|| inherited.take().unwrap()());
        tell("clear; release");
        assert_holds(&result, &[1]);
    }
);

layered_test!(
    "set gpus 2",
    fn a_pause_longer_than_the_timeout_is_not_blamed_on_the_device() {
        let (engine, a, b) =
            setup_with(Engine::builder().timeout(Some(Duration::from_millis(1500))));
        let (x, y) = (a.upload(&[1u8]).unwrap(), b.alloc(1).unwrap());
        tell("hold clEnqueueWriteBuffer");
        let copy = engine.copy(&x, &y).unwrap();
        eventually("the write is held", || count("fired") == 1);
        let pause = format!("kill -STOP {0}; sleep 2; kill -CONT {0}", std::process::id());
        assert!(Command::new("sh").args(["-c", &pause]).status().unwrap().success());
        assert!(copy.wait_timeout(Duration::from_millis(50)).is_none());
        tell("release");
        copy.wait().unwrap();
    }
);

#[test]
fn a_program_survives_unloading_the_library_with_an_engine_running() {
    let (root, test) = (env!("CARGO_MANIFEST_DIR"), std::env::current_exe().unwrap());
    let program = format!("{}/unload", env!("CARGO_TARGET_TMPDIR"));
    let source = format!("{root}/tests/faults/unload.c");
    assert!(Command::new("cc").args([&source, "-o", &program, "-ldl"]).status().unwrap().success());
    let output =
        on_pocl(Command::new(program).arg(test.with_file_name("libclferry.so"))).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

layered_test!(
    "",
    fn the_eight_contexts_that_were_used_last_are_kept() {
        let ferry = Ferry::new(&[]);
        let contexts: Vec<_> = (0..8).map(|_| AppContext::new(&raw_devices()[..1], 0)).collect();
        let buffers: Vec<_> = contexts.iter().map(|context| context.buffer(0, &[1, 0])).collect();
        let queues_made_in_a_lap = || {
            let before = count("clCreateCommandQueue");
            for (context, buffer) in contexts.iter().zip(&buffers) {
                assert_eq!(ferry.copy((context, buffer, 0), (context, buffer, 1), 1), 0);
            }
            count("clCreateCommandQueue") - before
        };
        let laps = [(); 4].map(|()| queues_made_in_a_lap());
        assert_eq!(laps, [8, 0, 0, 0]);

        drop((buffers, contexts));
        let kept_after_a_new_context = || {
            let context = AppContext::new(&raw_devices()[..1], 0);
            let buffer = context.buffer(0, &[1, 0]);
            assert_eq!(ferry.copy((&context, &buffer, 0), (&context, &buffer, 1), 1), 0);
            drop((buffer, context));
            count("contexts")
        };
        let kept = [(); 10].map(|()| kept_after_a_new_context());
        assert_eq!(kept, [8; 10]);
    }
);

layered_test!(
    "set gpus 1",
    fn one_thread_frees_all_the_buffers_that_an_app_releases() {
        // Rust numbers its threads in the order in which they are made.
        let threads_so_far = || {
            let id = format!("{:?}", std::thread::spawn(|| ()).thread().id());
            id.trim_matches(|letter: char| !letter.is_numeric()).parse::<usize>().unwrap()
        };
        let (ferry, [gpu, cpu]) = (Ferry::new(&[]), app_contexts(0));
        let buffers: Vec<_> = (0..50).map(|_| ferry.alloc(&cpu, KIB, Some(&gpu))).collect();
        let before = threads_so_far();
        assert_eq!(count("maps"), 50);
        drop(buffers);
        eventually("all are unpinned", || count("maps") == 0);
        assert_eq!(threads_so_far(), before + 1);
    }
);
