//! A cancel, wherever it finds the work.

use clferry::{Engine, Error, Grid, Placement, Route};

use crate::layered_test;
use crate::support::faults::{all_is_released, cancel_at_each_command};
use crate::support::layer::{count, tell};
use crate::support::*;

const GPUS: &str = "set gpus 2; set platform NVIDIA CUDA";
const HOLD: &str = "hold clEnqueue";

layered_test!(
    GPUS,
    fn a_cancel_at_any_chunk_never_leaves_half_written_bytes_readable() {
        let (engine, a, b) =
            setup_with(Engine::builder().pinned_budget(128 * KIB).route(Route::Staged));
        let (data, old) = (noise(4, MIB), noise(5, MIB));
        let (x, y) = (a.upload(&data).unwrap(), b.alloc(MIB).unwrap());
        for (call, chunk) in
            ["Read", "Write"].into_iter().flat_map(|call| (1..=16).map(move |n| (call, n)))
        {
            y.write(&old).unwrap();
            let fired = count("fired");
            tell(&format!("hold clEnqueue{call}Buffer nth={chunk}"));
            let copy = engine.copy(&x, &y).unwrap();
            eventually("the chunk is reached", || count("fired") > fired);
            copy.cancel();
            eventually("the copy ends", || {
                tell("clear; release");
                copy.try_wait().is_some()
            });
            match (copy.wait(), y.to_vec()) {
                (Ok(_), Ok(found)) if call == "Write" && chunk >= 15 => assert_same(&found, &data),
                (Err(Error::Cancelled), Ok(found)) if call == "Read" && chunk <= 2 => {
                    assert_same(&found, &old)
                }
                (Err(Error::Cancelled), Err(Error::Damaged { .. })) => {
                    assert!(copy.bytes_done() < MIB)
                }
                (outcome, found) => {
                    panic!("{call} {chunk}: {outcome:?}, readable: {}", found.is_ok())
                }
            }
            assert_eq!(engine.counters().pool_bytes_in_use, 0);
        }
        assert_holds(&x, &data);
    }
);

/// Three chunks on the routes that take no slots, and more on the others.
fn cancel_on_every_route() {
    let data = noise(1, 33 * MIB);
    for (route, engine, a, b) in each_route(&Engine::builder()) {
        let x = a.upload(&data).unwrap();
        let for_a = (route == Route::Mapped).then_some(Placement::PinnedFor(&a));
        for placement in [Placement::Default].into_iter().chain(for_a) {
            let y = b.alloc_with(data.len(), placement).unwrap();
            cancel_at_each_command(HOLD, &engine, &[&y], &data, || engine.copy(&x, &y));
        }
        assert_holds(&x, &data);
    }
}

layered_test!(
    "",
    fn each_route_between_cpus_can_be_cancelled_at_each_command() {
        all_is_released(cancel_on_every_route);
    }
);

layered_test!(
    "set gpus 1; set platform Unheard Of",
    fn each_route_between_a_gpu_and_a_cpu_can_be_cancelled_at_each_command() {
        all_is_released(cancel_on_every_route);
    }
);

layered_test!(
    "set gpus 2",
    fn a_rectangle_a_batch_and_a_broadcast_can_be_cancelled_at_each_command() {
        all_is_released(|| {
            let (engine, a, b) = setup_with(Engine::builder().pinned_budget(16 * KIB));
            let data = noise(2, 60 * KIB);
            let halves: Vec<_> = data.chunks(4).flat_map(|row| row[..2].to_vec()).collect();
            let (x, rows) = (a.upload(&data).unwrap(), halves.len() / 2);
            let ys = [&a, &b].map(|device| device.alloc(halves.len()).unwrap());
            let (y, mut batch) = (&ys[1], engine.batch());
            (0..rows).for_each(|row| batch.copy(&x, 4 * row..4 * row + 2, y, 2 * row).unwrap());
            let (batch, group) = (batch.prepare().unwrap(), engine.group(&[a, b]).unwrap());
            let rect = || engine.copy_rect(&x, Grid::rows(4), y, Grid::PACKED, [2, rows, 1]);
            let (head, expected) = (x.slice(..halves.len()).unwrap(), &data[..halves.len()]);
            let commands = [
                cancel_at_each_command(HOLD, &engine, &[y], &halves, rect),
                cancel_at_each_command(HOLD, &engine, &[y], &halves, || batch.submit()),
                cancel_at_each_command(HOLD, &engine, &ys.each_ref(), expected, || {
                    group.broadcast(&head, &ys)
                }),
            ];
            assert!(commands.iter().all(|&commands| commands >= 8), "{commands:?}");
            assert_holds(&x, &data);
        });
    }
);
