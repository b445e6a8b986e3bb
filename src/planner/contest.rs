//! Decides whether a GPU's driver or the engine's threads move pageable memory sooner, by timing the
//! app's own calls.
//!
//! Hosts differ too much for a fixed rule. Threads that have slept are slow to wake, and they draw the
//! app's data out of its own core's cache. The app pays for that after the call, so where its calls follow
//! each other closely, the time until the next call counts too.

use crate::base::direction::Direction;
use crate::base::units::MIB;
use crate::planner::choice::{FITS_CACHE, is_short};

/// Beyond this length the threads have won on every host.
const MAX_CONTESTED: usize = 32 * MIB;

/// A pause of more than this many times a call's own length is mostly other work.
const MAX_PAUSE: f64 = 4.0;

/// How much quicker the threads must be if only the calls themselves can be compared.
const MARGIN: f64 = 1.3;

/// Each way has this many calls in a row, since its first also pays for the change.
const TRIAL: usize = 2;

/// The loser gets another trial once in this many calls.
const ROUND: usize = 128;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Way {
    Threads,
    Driver,
}

/// Seconds per byte.
#[derive(Debug, Clone, Copy)]
struct Sample {
    call: f64,
    with_pause: Option<f64>,
}

/// The calls of one device, one direction and one class of size.
#[derive(Debug, Default)]
pub struct Contest {
    calls: usize,
    /// For each way, its latest calls, the last one first.
    latest: [[Option<Sample>; TRIAL]; 2],
    /// The way and the length of the last call.
    last: Option<(Way, usize)>,
}

/// The class of a length at which either way may win. `direction` is what happens to the GPU's end.
pub fn size_class(bytes: usize, direction: Direction) -> Option<u32> {
    // A shorter download is copied out of its slots by the caller's own thread, which beats the driver.
    let may_lose =
        if direction.is_write() { !is_short(bytes, direction) } else { bytes > FITS_CACHE };
    (may_lose && bytes <= MAX_CONTESTED).then(|| bytes.next_power_of_two().ilog2())
}

impl Contest {
    /// The way for a call that begins `pause` seconds after the last has ended.
    pub fn next(&mut self, pause: f64) -> Way {
        if let Some((way, bytes)) = self.last.take()
            && let Some(sample) = &mut self.latest[way as usize][0]
        {
            let pause = pause / bytes as f64;
            sample.with_pause = (pause <= MAX_PAUSE * sample.call).then_some(sample.call + pause);
        }
        let is_losers_turn = self.calls % ROUND / TRIAL == 1;
        let favours_threads = self.calls < 2 * TRIAL || self.threads_win();
        self.calls += 1;
        if favours_threads != is_losers_turn { Way::Threads } else { Way::Driver }
    }

    fn threads_win(&self) -> bool {
        let best = |time: fn(Sample) -> Option<f64>| {
            let [threads, driver] =
                self.latest.map(|way| way.into_iter().flatten().filter_map(time).reduce(f64::min));
            threads.zip(driver)
        };
        match best(|sample| sample.with_pause) {
            Some((threads, driver)) => threads < driver,
            None => best(|sample| Some(sample.call))
                .is_none_or(|(threads, driver)| threads * MARGIN < driver),
        }
    }

    pub fn record(&mut self, way: Way, bytes: usize, seconds: f64) {
        let latest = &mut self.latest[way as usize];
        latest.rotate_right(1);
        latest[0] = Some(Sample { call: seconds / bytes as f64, with_pause: None });
        self.last = Some((way, bytes));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a round's calls go to the driver. Each way has a time for its call, and for the pause after it.
    fn by_driver(contest: &mut Contest, threads: [f64; 2], driver: [f64; 2]) -> usize {
        let mut pause = driver[1];
        let mut call = || {
            let way = contest.next(pause);
            let [own, after] = if way == Way::Driver { driver } else { threads };
            contest.record(way, 1, own);
            pause = after;
            way
        };
        (0..ROUND).filter(|_| call() == Way::Driver).count()
    }

    #[test]
    fn after_long_pauses_the_threads_must_win_clearly_and_a_change_is_noticed() {
        let mut contest = Contest::default();
        let mut round = |share| by_driver(&mut contest, [share, 100.0], [1.0, 100.0]);
        assert_eq!(round(0.5), TRIAL);
        assert!(round(0.9) >= ROUND - 2 * TRIAL);
        assert_eq!(round(0.9), ROUND - TRIAL);
        assert!(round(0.5) <= 2 * TRIAL);
    }

    #[test]
    fn what_the_app_pays_after_a_call_counts() {
        assert_eq!(by_driver(&mut Contest::default(), [0.6, 2.0], [1.0, 1.0]), ROUND - TRIAL);
        assert_eq!(by_driver(&mut Contest::default(), [0.9, 1.0], [1.0, 1.0]), TRIAL);
    }

    #[test]
    fn only_lengths_at_which_either_way_may_win_are_contested() {
        let classes =
            |direction| [0, 1, 2, 5, 32, 33].map(|size| size_class(size * MIB, direction));
        assert_eq!(classes(Direction::Write), [None, Some(20), Some(21), Some(23), Some(25), None]);
        assert_eq!(classes(Direction::Read), [None, None, Some(21), Some(23), Some(25), None]);
    }
}
