//! A copy acts as if it stood in both of the app's queues.

use std::time::Duration;

use cl_sys::*;

use crate::support::app::*;
use crate::support::*;

const LEN: usize = 2 * MIB;

#[test]
fn a_blocking_copy_starts_after_earlier_work_in_either_queue() {
    for properties in [0, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE] {
        let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(properties));
        let (x, y) = (a.buffer(0, &[0; LEN]), b.buffer(0, &[0; LEN]));
        let (first, second) = (a.user_event(), b.user_event());
        let _fills = (a.fill(&x, LEN, 1, Some(&first)), b.fill(&y, LEN, 2, Some(&second)));
        std::thread::scope(|scope| {
            let copy = scope.spawn(|| ferry.copy((&a, &x, 0), (&b, &y, 0), LEN));
            for gate in [&first, &second] {
                std::thread::sleep(Duration::from_millis(30));
                assert!(!copy.is_finished());
                gate.set(CL_COMPLETE);
            }
            assert_eq!(copy.join().unwrap(), 0);
        });
        assert_same(&b.read(&y, LEN), &[1; LEN]);
    }
}

#[test]
fn an_enqueued_copy_returns_at_once_and_stands_between_earlier_and_later_work() {
    for properties in [0, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE] {
        // The timeout is far shorter than the wait, and must not have started.
        let (ferry, [a, b], [third, _]) =
            (Ferry::new(&[2, 300]), app_contexts(properties), app_contexts(0));
        let (x, y) = (a.buffer(0, &[0; LEN]), b.buffer(0, &[0; LEN]));
        let (in_queue, elsewhere) = (a.user_event(), third.user_event());
        let _earlier = (a.fill(&x, LEN, 1, Some(&in_queue)), b.fill(&y, LEN, 2, None));
        let copied = ferry.enqueue((&a, &x, 0), (&b, &y, 0), LEN, &[&elsewhere]).unwrap();
        let later = a.fill(&x, LEN, 3, None);
        for gate in [&in_queue, &elsewhere] {
            std::thread::sleep(Duration::from_millis(200));
            assert!(!copied.is_complete() && !later.is_complete());
            gate.set(CL_COMPLETE);
        }
        assert_same(&b.read(&y, LEN), &[1; LEN]);
        eventually("the event completes", || copied.is_complete());
        // Only an event of its own context can stand in the destination's wait list.
        drop(b.fill(&y, 1, 0, Some(&copied)));
        assert_eq!(unsafe { clFinish(a.queue.0) | clFinish(b.queue.0) } | ferry.finish(), 0);
    }
}

#[test]
fn a_copy_that_waits_for_the_app_holds_up_no_copy_of_other_bytes_in_other_queues() {
    let (ferry, [a, b]) = (Ferry::new(&[]), app_contexts(0));
    let [on_a, on_b] = raw_devices();
    let (other_a, other_b) = (a.sibling(on_a), b.sibling(on_b));
    let (x, y, z) = (a.buffer(0, &[1; 16]), b.buffer(0, &[0; 8]), b.buffer(0, &[7; 8]));
    let gate = a.user_event();
    let _copied = ferry.enqueue((&a, &x, 0), (&b, &y, 0), 8, &[&gate]).unwrap();
    assert_eq!(ferry.copy((&other_b, &z, 0), (&other_a, &x, 8), 8), 0);
    gate.set(CL_COMPLETE);
    assert_eq!([b.read(&y, 8), a.read(&x, 16).split_off(8)], [[1; 8], [7; 8]]);
}

#[test]
fn threads_that_enqueue_in_opposite_directions_form_no_cycle() {
    let (ferries, [a, b]) = ([Ferry::new(&[]), Ferry::new(&[])], app_contexts(0));
    let data = noise(1, 500);
    std::thread::scope(|scope| {
        for (ferry, from, to) in ferries.iter().flat_map(|ferry| [(ferry, &a, &b), (ferry, &b, &a)])
        {
            let (x, y, data) = (from.buffer(0, &data), to.buffer(0, &[0; 500]), &data);
            scope.spawn(move || {
                (0..500).for_each(|at| {
                    drop(ferry.enqueue((from, &x, at), (to, &y, at), 1, &[]).unwrap())
                });
                assert_eq!(ferry.finish(), 0);
                assert_same(&to.read(&y, 500), data);
            });
        }
    });
}

#[test]
fn the_app_may_release_its_handles_right_after_the_call_and_destroy_waits() {
    let (ferry, [a, b], [third, _]) = (Ferry::new(&[]), app_contexts(0), app_contexts(0));
    let (data, reader) = (noise(2, LEN), b.sibling(raw_devices()[1]));
    let (x, y, gate) = (a.buffer(0, &data), b.buffer(0, &[0; LEN]), third.user_event());
    let copied = ferry.enqueue((&a, &x, 0), (&b, &y, 0), LEN, &[&gate]).unwrap();
    ferry.forget(&a);
    drop((copied, x, a, b));
    gate.set(CL_COMPLETE);
    drop((gate, ferry));
    assert_same(&reader.read(&y, LEN), &data);
}

#[test]
fn one_queue_can_be_both_ends() {
    let (ferry, [a, _]) = (Ferry::new(&[]), app_contexts(0));
    let x = a.buffer(0, &[1, 2, 3, 4]);
    let _copied = ferry.enqueue((&a, &x, 0), (&a, &x, 2), 2, &[]).unwrap();
    assert_eq!(a.read(&x, 4), [1, 2, 1, 2]);
}

#[test]
fn an_enqueued_copy_reports_its_wait_as_queued_and_is_one_span() {
    let (file, [a, b]) = (
        std::env::temp_dir().join(format!("clferry-fence-{}.json", std::process::id())),
        app_contexts(0),
    );
    let engine = clferry::Engine::builder().trace(&file).build().unwrap();
    let (x, y, gate) = (a.buffer(0, &[1; 8]), b.buffer(0, &[0; 8]), a.user_event());
    let [src, dst] = [(&a, &x), (&b, &y)].map(|(context, mem)| clferry::RawEnd {
        queue: context.queue.0,
        mem: mem.0,
        offset: 0,
    });
    let enqueued = unsafe { engine.enqueue_copy_raw(src, dst, 8, &[gate.0]) }.unwrap();
    let wait = Duration::from_millis(50);
    std::thread::sleep(wait);
    gate.set(CL_COMPLETE);
    let report = enqueued.transfer.wait().unwrap();
    assert!(wait <= report.queued && report.queued < report.elapsed, "{report:?}");
    drop((enqueued, engine));
    let spans = || std::fs::read_to_string(&file).unwrap().matches("\"route\"").count();
    eventually("the trace is written", || spans() > 0);
    assert_eq!(spans(), 1);
    std::fs::remove_file(file).unwrap();
}
