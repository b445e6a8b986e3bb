//! Remembers how often host memory has been moved without a pin, and says when that has paid for one.

use std::ops::Range;

use rangemap::RangeMap;

/// What a pin costs, as the bytes on which it saves as much time.
#[derive(Clone, Copy)]
pub struct Price {
    pub fixed: u64,
    /// For each byte that is pinned.
    pub passes: u64,
}

impl Price {
    /// On an H200, to watch, pin and unpin takes about 0.6 ms and 0.1 ms for each MiB. A pin then saves from
    /// 0.01 ms for each MiB that would have been staged to 0.1 ms for each that the driver would have moved.
    pub const MEASURED: Self = Self { fixed: 8 << 20, passes: 3 };
    pub const SECOND_USE: Self = Self { fixed: 0, passes: 2 };

    pub fn of(self, range: &Range<usize>) -> u64 {
        self.fixed + self.passes * range.len() as u64
    }
}

/// `Heat::passes` counts in parts of this, since a rectangle moves only some of the bytes that it spans.
const ONE_PASS: u64 = 1 << 16;

/// Each strike makes the next pin four times as dear, up to this many.
const MAX_STRIKES: u32 = 8;

/// Past this many ranges, all are forgotten.
const MAX_RANGES: usize = 2048;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Heat {
    /// How often the bytes have been moved since they were last due for a pin.
    passes: u64,
    /// How many tries at a pin in a row have not lasted long enough to pay.
    strikes: u32,
}

#[derive(Default)]
pub struct History(RangeMap<usize, Heat>);

impl History {
    /// Notes a call that moves `moved` of the bytes in `range`.
    pub fn note(&mut self, range: &Range<usize>, moved: usize) {
        if self.0.len() > MAX_RANGES {
            self.0.clear();
        }
        let passes = (moved as u128 * u128::from(ONE_PASS)).div_ceil(range.len() as u128) as u64;
        self.change(range, |heat| Heat { passes: heat.passes + passes, ..heat });
    }

    /// The range to pin, if any is due: `range` with the memory next to it that recurs too, or `range` alone.
    pub fn due(&self, range: Range<usize>, price: Price, longest: usize) -> Option<Range<usize>> {
        let prices_paid = |range: &Range<usize>| {
            let (moved, prices_due) = self.account(range);
            let paid = if range.len() <= longest { moved / u128::from(price.of(range)) } else { 0 };
            (paid, paid >= prices_due)
        };
        let wide = self.with_recurring_neighbours(range.clone());
        let (paid_for_wide, is_wide_due) = prices_paid(&wide);
        if !is_wide_due && (wide == range || !prices_paid(&range).1) {
            return None;
        }
        // Strikes make a busy middle due first, but the calls beside it would run over a pin of it alone.
        Some(if paid_for_wide > 0 { wide } else { range })
    }

    /// Notes a try at a pin, which counts as a strike until it is forgiven.
    pub fn spend(&mut self, range: &Range<usize>) {
        self.change(range, |heat| Heat { passes: 0, strikes: MAX_STRIKES.min(heat.strikes + 1) });
    }

    /// Notes that a pin has lasted long enough to pay.
    pub fn forgive(&mut self, range: &Range<usize>) {
        self.change(range, |heat| Heat { strikes: 0, ..heat });
    }

    fn with_recurring_neighbours(&self, mut range: Range<usize>) -> Range<usize> {
        let recurring_at = |address: usize| {
            let (neighbour, heat) = self.0.get_key_value(&address)?;
            (heat.passes >= 2 * ONE_PASS).then_some(neighbour)
        };
        while let Some(before) = range.start.checked_sub(1).and_then(recurring_at) {
            range.start = before.start;
        }
        while let Some(after) = recurring_at(range.end) {
            range.end = after.end;
        }
        range
    }

    /// The bytes that have been moved in the range, and the factor by which its strikes raise its price.
    fn account(&self, range: &Range<usize>) -> (u128, u128) {
        let (mut moved, mut strikes) = (0, 0);
        for (part, heat) in self.0.overlapping(range) {
            let len = part.end.min(range.end) - part.start.max(range.start);
            moved += len as u128 * u128::from(heat.passes);
            strikes = heat.strikes.max(strikes);
        }
        (moved / u128::from(ONE_PASS), 4u128.pow(strikes))
    }

    fn change(&mut self, range: &Range<usize>, change: impl Fn(Heat) -> Heat) {
        let mut start = range.start;
        while start < range.end {
            let (end, heat) = match self.0.overlapping(start..range.end).next() {
                Some((part, &heat)) if part.start <= start => (part.end.min(range.end), heat),
                Some((part, _)) => (part.start, Heat::default()),
                None => (range.end, Heat::default()),
            };
            self.0.insert(start..end, change(heat));
            start = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn call(history: &mut History, range: Range<usize>) -> Option<Range<usize>> {
        history.note(&range, range.len());
        history.due(range, Price::MEASURED, 1024 * MIB).inspect(|due| history.spend(due))
    }

    fn uses_until_due(history: &mut History, range: Range<usize>) -> Option<usize> {
        (1..10_000).find(|_| call(history, range.clone()).is_some())
    }

    #[test]
    fn a_short_range_must_recur_more_often_and_one_past_the_limit_is_never_due() {
        let uses = |len| uses_until_due(&mut History::default(), 16..16 + len);
        let lens = [MIB / 4, 4 * MIB, 256 * MIB, 1025 * MIB];
        assert_eq!(lens.map(uses), [Some(35), Some(5), Some(4), None]);
    }

    #[test]
    fn each_pin_that_does_not_last_makes_the_next_one_dearer() {
        let mut history = History::default();
        let uses = [(); 3].map(|()| uses_until_due(&mut history, 0..4 * MIB));
        assert_eq!(uses, [Some(5), Some(20), Some(80)]);
        history.forgive(&(0..4 * MIB));
        assert_eq!(uses_until_due(&mut history, 0..4 * MIB), Some(5));
    }

    #[test]
    fn a_window_that_slides_over_new_memory_is_never_due_and_is_forgotten() {
        let mut history = History::default();
        assert!((0..9999).all(|at| call(&mut history, at * MIB..(at + 2) * MIB).is_none()));
        assert!(
            (0..9999).all(
                |at| call(&mut history, (at + 10_002) * MIB..(at + 10_003) * MIB - 1).is_none()
            )
        );
        assert!(history.0.len() <= MAX_RANGES + 1);
    }

    #[test]
    fn parts_that_meet_are_due_together_but_an_array_that_was_moved_once_is_not() {
        let mut history = History::default();
        call(&mut history, 0..512 * MIB);
        let parts = [MIB..3 * MIB, 2 * MIB..4 * MIB, 4 * MIB..5 * MIB].into_iter().cycle();
        let due = parts.take(99).find_map(|part| call(&mut history, part));
        assert_eq!(due, Some(MIB..5 * MIB));
    }

    #[test]
    fn a_rectangle_pays_only_for_the_bytes_that_it_moves() {
        let mut history = History::default();
        let mut is_due = |_: &usize| {
            history.note(&(0..8 * MIB), MIB);
            history.due(0..8 * MIB, Price::MEASURED, usize::MAX).is_some()
        };
        assert_eq!((1..99).find(&mut is_due), Some(32));
    }
}
