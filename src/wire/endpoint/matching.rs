//! Pairs messages with receives by MPI's rule: the oldest that fits, on either side.
//!
//! Both sides are indexed by rank and tag, so a match takes logarithmic time in any posting order.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

/// The rank and tag that a receive accepts. `None` accepts any.
pub type Pattern<T = i32> = (Option<T>, Option<T>);

/// Identifies a posted receive by its pattern and sequence number.
pub type ReceiveKey<T = i32> = (Pattern<T>, u64);

/// Holds receives `R` and messages `M`. Ranks and tags are a `T` so that tests can count comparisons.
pub struct Matcher<R, M, T = i32> {
    posted: BTreeMap<ReceiveKey<T>, R>,
    /// The messages that no receive has matched, with their rank and tag, by sequence number.
    unexpected: BTreeMap<u64, (T, T, M)>,
    /// Lists each unexpected message under all four patterns that accept it.
    by_pattern: BTreeSet<(Pattern<T>, u64)>,
    sequence: u64,
}

/// Negative tags are for our collectives and exchanges, and no wildcard accepts those.
fn patterns_accepting<T: Copy + Ord + Default>(
    rank: T,
    tag: T,
) -> impl Iterator<Item = Pattern<T>> {
    let all = [(Some(rank), Some(tag)), (Some(rank), None), (None, Some(tag)), (None, None)];
    all.into_iter().take(if tag < T::default() { 1 } else { 4 })
}

fn keys_with<T: Copy>(pattern: Pattern<T>) -> RangeInclusive<ReceiveKey<T>> {
    (pattern, 0)..=(pattern, u64::MAX)
}

impl<R, M, T: Ord + Copy + Default> Matcher<R, M, T> {
    pub fn new() -> Self {
        Self {
            posted: BTreeMap::new(),
            unexpected: BTreeMap::new(),
            by_pattern: BTreeSet::new(),
            sequence: 0,
        }
    }

    /// Removes the oldest unexpected message that the pattern accepts.
    pub fn take_message(&mut self, pattern: Pattern<T>) -> Option<M> {
        let &(_, sequence) = self.by_pattern.range(keys_with(pattern)).next()?;
        self.remove_message(sequence)
    }

    /// The message that `take_message` would remove.
    pub fn peek_message(&self, pattern: Pattern<T>) -> Option<&M> {
        let (_, sequence) = self.by_pattern.range(keys_with(pattern)).next()?;
        self.unexpected.get(sequence).map(|(_, _, message)| message)
    }

    /// Removes the oldest unexpected message, whatever its tag.
    pub fn take_oldest_message(&mut self) -> Option<M> {
        self.remove_message(*self.unexpected.keys().next()?)
    }

    fn remove_message(&mut self, sequence: u64) -> Option<M> {
        let (rank, tag, message) = self.unexpected.remove(&sequence)?;
        for pattern in patterns_accepting(rank, tag) {
            self.by_pattern.remove(&(pattern, sequence));
        }
        Some(message)
    }

    /// Removes the oldest posted receive that accepts this rank and tag.
    pub fn take_receive(&mut self, rank: T, tag: T) -> Option<R> {
        let oldest = |pattern| self.posted.range(keys_with(pattern)).next().map(|(key, _)| *key);
        let candidates = patterns_accepting(rank, tag).filter_map(oldest);
        self.cancel(candidates.min_by_key(|&(_, sequence)| sequence)?)
    }

    pub fn add_message(&mut self, rank: T, tag: T, message: M) {
        self.sequence += 1;
        self.unexpected.insert(self.sequence, (rank, tag, message));
        self.by_pattern.extend(patterns_accepting(rank, tag).map(|key| (key, self.sequence)));
    }

    pub fn add_receive(&mut self, pattern: Pattern<T>, receive: R) -> ReceiveKey<T> {
        self.sequence += 1;
        self.posted.insert((pattern, self.sequence), receive);
        (pattern, self.sequence)
    }

    /// Removes a receive, unless it has been matched.
    pub fn cancel(&mut self, key: ReceiveKey<T>) -> Option<R> {
        self.posted.remove(&key)
    }

    /// Removes one of the receives that accept only this rank.
    pub fn cancel_one_from(&mut self, rank: T) -> Option<R> {
        let (&key, _) = self.posted.range(((Some(rank), None), 0)..).next()?;
        let ((from, _), _) = key;
        if from == Some(rank) { self.cancel(key) } else { None }
    }

    /// Puts another receive in the place of one that has not been matched.
    pub fn replace_receive(&mut self, key: ReceiveKey<T>, receive: R) {
        self.posted.insert(key, receive);
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::cmp::Ordering;

    use proptest::prelude::*;
    use proptest::{collection, option};

    use super::*;

    proptest! {
        #[test]
        fn matches_are_those_of_a_search_from_the_oldest(
            steps in collection::vec((any::<bool>(), option::of(0..3), option::of(0..3)), 0..80),
        ) {
            let fits = |(from, wanted): Pattern, (rank, tag): (i32, i32)| {
                from.is_none_or(|from| from == rank) && wanted.is_none_or(|wanted| wanted == tag)
            };
            let (mut matcher, mut receives, mut messages) = (Matcher::new(), vec![], vec![]);
            for (id, (is_receive, rank, tag)) in steps.into_iter().enumerate() {
                if is_receive {
                    let at = messages.iter().position(|&(sent, _)| fits((rank, tag), sent));
                    let expected = at.map(|at| messages.remove(at).1);
                    prop_assert_eq!(matcher.peek_message((rank, tag)), expected.as_ref());
                    prop_assert_eq!(matcher.take_message((rank, tag)), expected);
                    if expected.is_none() {
                        matcher.add_receive((rank, tag), id);
                        receives.push(((rank, tag), id));
                    }
                } else {
                    let (rank, tag) = (rank.unwrap_or(0), tag.unwrap_or(0));
                    let at = receives.iter().position(|&(pattern, _)| fits(pattern, (rank, tag)));
                    let expected = at.map(|at| receives.remove(at).1);
                    prop_assert_eq!(matcher.take_receive(rank, tag), expected);
                    if expected.is_none() {
                        matcher.add_message(rank, tag, id);
                        messages.push(((rank, tag), id));
                    }
                }
            }
        }
    }

    thread_local!(static COMPARISONS: Cell<usize> = const { Cell::new(0) });

    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    struct Counted(usize);

    impl Ord for Counted {
        fn cmp(&self, other: &Self) -> Ordering {
            COMPARISONS.set(COMPARISONS.get() + 1);
            self.0.cmp(&other.0)
        }
    }

    impl PartialOrd for Counted {
        fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
            Some(self.cmp(other))
        }
    }

    #[test]
    fn matching_in_reverse_order_is_not_quadratic() {
        let comparisons = |count: usize| {
            let (mut matcher, rank) = (Matcher::new(), Counted(0));
            let pattern = |tag| (Some(rank), Some(Counted(tag)));
            (0..count).for_each(|tag| _ = matcher.add_receive(pattern(tag), tag));
            (0..count).for_each(|tag| matcher.add_message(rank, Counted(count + tag), tag));
            for tag in (0..count).rev() {
                assert_eq!(matcher.take_receive(rank, Counted(tag)), Some(tag));
                assert_eq!(matcher.take_message(pattern(count + tag)), Some(tag));
            }
            COMPARISONS.take()
        };
        assert!((1..20 * comparisons(1000)).contains(&comparisons(10_000)));
    }
}
