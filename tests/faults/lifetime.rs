//! What is left behind: after drops in any order, and when idle.

use std::any::Any;
use std::time::Duration;

use crate::layered_test;
use crate::support::layer::{count, live, tell};
use crate::support::*;

layered_test!(
    "set gpus 2",
    fn dropping_everything_in_every_order_with_work_in_flight_leaks_nothing() {
        for mut order in 0..120 {
            let (engine, a, b) = setup_with(clferry::Engine::builder().pinned_budget(64 * KIB));
            let (x, y) = (a.alloc::<u8>(100 * KIB).unwrap(), b.alloc::<u8>(100 * KIB).unwrap());
            let fired = count("fired");
            tell("hold clEnqueueReadBuffer nth=1");
            let copy = engine.copy(&x, &y).unwrap();
            eventually("the copy is in flight", || count("fired") > fired);
            let mut things: Vec<Box<dyn Any>> =
                vec![Box::new(engine), Box::new((a, b)), Box::new(x), Box::new(y), Box::new(copy)];
            for left in (1..=things.len()).rev() {
                drop(things.remove(order % left));
                order /= left;
            }
            eventually("every handle is released", || {
                tell("clear; release");
                live() == [0; 6]
            });
        }
    }
);

/// How often this process's `clferry` threads have gone to sleep.
fn context_switches() -> usize {
    let of_thread = |task: std::io::Result<std::fs::DirEntry>| {
        let status = std::fs::read_to_string(task.unwrap().path().join("status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        let ours = field("Name:").starts_with("clferry");
        assert!(!ours || field("State:").starts_with('S'), "{} is awake", field("Name:"));
        ours.then(|| field("voluntary_ctxt_switches:").parse::<usize>().unwrap())
    };
    std::fs::read_dir("/proc/self/task").unwrap().filter_map(of_thread).sum()
}

layered_test!(
    "",
    fn an_idle_engine_never_wakes() {
        let (engine, a, b) = setup();
        let (x, y) = (a.alloc::<u8>(30 * MIB).unwrap(), b.alloc::<u8>(30 * MIB).unwrap());
        engine.copy(&x, &y).unwrap().wait().unwrap();
        std::thread::sleep(Duration::from_secs(1));
        let before = context_switches();
        std::thread::sleep(Duration::from_millis(500));
        assert!(before > 0 && context_switches() == before);
    }
);

#[test]
fn past_a_million_pending_transfers_submitting_is_refused_and_nothing_is_lost() {
    let (engine, a, _) = setup();
    let [x, y] = [(); 2].map(|()| a.alloc_host::<u8>(1).unwrap());
    let ((hold, held), (open, opened)) = (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    std::thread::scope(|scope| {
        let x = &x;
        scope.spawn(move || {
            x.write_with(|byte| {
                hold.send(()).unwrap();
                byte[0] = opened.recv().unwrap();
            })
        });
        held.recv().unwrap();
        let refused =
            std::iter::repeat_with(|| engine.copy(x, &y)).take(2_000_000).find_map(Result::err);
        let pending = engine.counters().pending;
        open.send(7).unwrap();
        assert!(
            matches!(refused, Some(clferry::Error::Limit { limit: 1_000_000, .. }))
                && pending == 1_000_000
        );
    });
    eventually("all work ends", || engine.counters().pending == 0);
    assert_eq!((y.read_with(|byte| byte[0]).unwrap(), engine.counters().failed), (7, 0));
}
