//! A timeout that does not run while the process is paused.

use std::time::{Duration, Instant};

/// Counts only the time in which its owner keeps checking it.
///
/// A debugger, Ctrl-Z or a batch system can stop the process for any time. The device gets no new
/// commands meanwhile, and a driver's own threads stop too, so that time must not count against it.
pub struct Timeout {
    limit: Duration,
    waited: Duration,
    last_check: Instant,
}

impl Timeout {
    pub fn new(limit: Duration) -> Self {
        Self { limit, waited: Duration::ZERO, last_check: Instant::now() }
    }

    /// A longer time between two checks is taken for a pause, and counts only as this much.
    pub fn max_gap(&self) -> Duration {
        self.limit / 8
    }

    pub fn has_expired(&mut self) -> bool {
        self.check_at(Instant::now())
    }

    fn check_at(&mut self, now: Instant) -> bool {
        self.waited += (now - self.last_check).min(self.max_gap());
        self.last_check = now;
        self.waited > self.limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pause_counts_as_an_eighth_of_the_limit_and_steady_checks_count_in_full() {
        let mut timeout = Timeout::new(Duration::from_secs(8));
        let resumed = timeout.last_check + Duration::from_secs(3600);
        let expired = (0..100)
            .position(|tenth| timeout.check_at(resumed + Duration::from_millis(100 * tenth)));
        assert_eq!(expired, Some(71));
    }
}
