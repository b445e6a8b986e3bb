//! An exchange on CUDA memory runs behind the app's streams, and a join puts them behind it.

use cudarc::driver::sys::cuMemcpyDtoDAsync_v2;

use crate::support::app::*;
use crate::support::cuda::*;
use crate::support::places::*;
use crate::support::*;

/// Two allocations on one GPU with a stream each, and an exchange from the first to the second.
fn pair(ferry: &Ferry, len: usize, moved: usize) -> ([CudaApp; 2], CExchange) {
    let gpu = clferry::find(&selectors()[0]).unwrap();
    let apps = [(); 2].map(|()| CudaApp::new(gpu, Style::Primary, len));
    let exchange = CExchange::of(ferry, &[Piece(apps[0].at(0), apps[1].at(0), moved)]);
    (apps, exchange)
}

cuda_test!(
    2,
    "",
    "clear",
    fn a_time_loop_on_hardware_needs_no_wait() {
        const STEPS: usize = 40;
        let ferry = Ferry::new(&[]);
        let lens = [64, if on_stand_in() { 64 * KIB } else { 8 * MIB }];
        for (len, side) in itertools::iproduct!(lens, 0..2) {
            let apps = [0, side].map(|side| {
                CudaApp::new(
                    clferry::find(&selectors()[side]).unwrap(),
                    Style::Primary,
                    (1 + STEPS) * len,
                )
            });
            let (exchange, data) = (CExchange::of(&ferry, &[]), noise(1, (1 + STEPS) * len));
            let [src, dst] = apps.each_ref().map(|app| Rect(app.at(0), [0; 3], 16, 0));
            assert_eq!(exchange.add_rect(&src, &dst, [8, len / 16, 1]), 0);
            let mut expected = noise(2, data.len());
            apps[0].begin_upload(&data);
            apps[1].begin_upload(&expected);
            // The copies stand for the app's kernels, which make each face and use it.
            let copy = |app: &CudaApp, from: usize, to: usize| {
                let [from, to] = [from, to].map(|part| app.address + (part * len) as u64);
                app.within(|stream| unsafe { cuMemcpyDtoDAsync_v2(to, from, len, stream) });
            };
            for step in 1..=STEPS {
                copy(&apps[0], step, 0);
                assert_eq!((exchange.start(), exchange.join()), (0, 0), "{}", last_error());
                copy(&apps[1], 0, step);
            }
            let found = apps[1].download();
            for at in len..data.len() {
                expected[at] = if at % 16 < 8 { data[at] } else { expected[at % len] };
            }
            assert_same(&found[len..], &expected[len..]);
            assert_eq!(exchange.wait(), 0);
        }
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_join_does_not_wait_for_the_streams_and_later_calls_follow_it() {
        let ferry = Ferry::new(&[]);
        let ((apps, exchange), data, mut found) = (pair(&ferry, 8, 8), noise(1, 8), [0; 8]);
        let faces = [(); 2].map(|()| {
            CudaApp::new(clferry::find(&selectors()[0]).unwrap(), Style::Primary, 52 * 64)
        });
        for face in 0..52 {
            let [src, dst] = faces.each_ref().map(|app| Rect(app.at(face * 64), [0; 3], 8, 0));
            assert_eq!(exchange.add_rect(&src, &dst, [1 + face % 7, 8, 1]), 0);
        }
        apps[0].begin_held_upload(0, &data);
        assert_eq!((exchange.start(), exchange.join()), (0, 0));
        // This copy names neither stream.
        let other = CudaApp::new(clferry::find(&selectors()[0]).unwrap(), Style::Primary, 1);
        let unrelated = Place(other.stream, apps[1].at(0).1, apps[1].at(0).2, 0);
        let follower = CExchange::of(&ferry, &[Piece(unrelated, host(found.as_mut_ptr(), 0), 8)]);
        assert_eq!((follower.start(), follower.test(), exchange.test()), (0, None, None));
        cuda_tell("clear");
        assert_eq!((follower.wait(), &found[..], exchange.wait()), (0, &data[..], 0));
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn work_in_the_streams_after_the_start_holds_up_no_move() {
        let ferry = Ferry::new(&[]);
        let ((apps, exchange), data) = (pair(&ferry, 9, 8), noise(1, 9));
        apps[0].begin_upload(&data);
        assert_eq!(exchange.start(), 0);
        apps.iter().for_each(|app| app.begin_held_upload(8, &data[8..]));
        eventually("the run ends", || exchange.test() == Some(0));
        cuda_tell("clear");
        assert_eq!(apps.each_ref().map(CudaApp::download), [&data[..]; 2]);
    }
);

cuda_test!(
    2,
    "",
    "clear",
    fn a_failure_after_the_join_comes_from_the_wait_and_the_next_run_succeeds() {
        let ferry = Ferry::new(&[]);
        let ((apps, exchange), data) = (pair(&ferry, 8, 8), noise(1, 8));
        apps[0].begin_held_upload(0, &data);
        cuda_tell("late nth=1");
        assert_eq!((exchange.start(), exchange.join()), (0, 0));
        cuda_tell("clear");
        assert_ne!(exchange.wait(), 0);
        cuda_tell("clear");
        assert_eq!((exchange.run(), apps[1].download()), (0, data));
    }
);
