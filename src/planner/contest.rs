//! Decides whether a GPU's driver or the engine's threads move pageable memory sooner, by timing the
//! app's own calls.
//!
//! Hosts differ too much for a fixed rule. Threads that have slept are slow to wake, and they draw the
//! app's data out of its own core's cache.

use crate::base::direction::Direction;
use crate::base::units::MIB;
use crate::planner::choice::{FITS_CACHE, is_short};

/// Beyond this length the threads have won on every host.
const MAX_CONTESTED: usize = 32 * MIB;

/// How much quicker the threads must be. The app pays for its cold cache after the call, which is not timed.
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

/// The calls of one device, one direction and one class of size.
#[derive(Debug, Default)]
pub struct Contest {
    calls: usize,
    /// For each way, the seconds per byte of its latest calls.
    latest: [[Option<f64>; TRIAL]; 2],
}

/// The class of a length at which either way may win. `direction` is what happens to the GPU's end.
pub fn size_class(bytes: usize, direction: Direction) -> Option<u32> {
    // A shorter download is copied out of its slots by the caller's own thread, which beats the driver.
    let may_lose = if direction.is_write() { !is_short(bytes, direction) } else { bytes > FITS_CACHE };
    (may_lose && bytes <= MAX_CONTESTED).then(|| bytes.next_power_of_two().ilog2())
}

impl Contest {
    /// The way for the next call.
    pub fn next(&mut self) -> Way {
        let [threads, driver] = self.latest.map(|times| times.into_iter().flatten().reduce(f64::min));
        let threads_win = threads.zip(driver).is_none_or(|(threads, driver)| threads * MARGIN < driver);
        let is_losers_turn = self.calls % ROUND / TRIAL == 1;
        self.calls += 1;
        let is_first_trial = self.calls <= 2 * TRIAL;
        if (threads_win || is_first_trial) != is_losers_turn { Way::Threads } else { Way::Driver }
    }

    pub fn record(&mut self, way: Way, bytes: usize, seconds: f64) {
        let latest = &mut self.latest[way as usize];
        latest.rotate_right(1);
        latest[0] = Some(seconds / bytes as f64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of a round's calls go to the driver, if the threads take this share of its time.
    fn by_driver(contest: &mut Contest, share: f64) -> usize {
        let mut call = || {
            let way = contest.next();
            contest.record(way, 1, if way == Way::Driver { 1.0 } else { share });
            way
        };
        (0..ROUND).filter(|_| call() == Way::Driver).count()
    }

    #[test]
    fn the_threads_must_win_clearly_and_a_change_is_noticed() {
        let mut contest = Contest::default();
        assert_eq!(by_driver(&mut contest, 0.5), TRIAL);
        assert!(by_driver(&mut contest, 0.9) >= ROUND - 2 * TRIAL);
        assert_eq!(by_driver(&mut contest, 0.9), ROUND - TRIAL);
        assert!(by_driver(&mut contest, 0.5) <= 2 * TRIAL);
    }

    #[test]
    fn only_lengths_at_which_either_way_may_win_are_contested() {
        let classes = |direction| [0, 1, 4, 5, 32, 33].map(|size| size_class(size * MIB, direction));
        assert_eq!(classes(Direction::Write), [None, Some(20), Some(22), Some(23), Some(25), None]);
        assert_eq!(classes(Direction::Read), [None, None, None, Some(23), Some(25), None]);
    }
}
