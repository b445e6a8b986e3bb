//! Which bytes of one slab are free.

use std::ops::Range;

#[derive(Debug)]
pub struct FreeList {
    /// In order, and never adjacent.
    free: Vec<Range<usize>>,
    len: usize,
}

impl FreeList {
    pub fn new(len: usize) -> Self {
        Self { free: std::iter::once(0..len).collect(), len }
    }

    pub fn is_idle(&self) -> bool {
        self.free.first() == Some(&(0..self.len))
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.free.iter().any(|range| range.len() >= len)
    }

    /// Takes the lowest range that fits, so that the same few bytes stay in use and in the cache.
    pub fn take(&mut self, len: usize) -> Option<Range<usize>> {
        let at = self.free.iter().position(|range| range.len() >= len)?;
        let start = self.free[at].start;
        self.free[at].start += len;
        if self.free[at].is_empty() {
            self.free.remove(at);
        }
        Some(start..start + len)
    }

    pub fn give(&mut self, range: Range<usize>) {
        let at = self.free.partition_point(|free| free.start < range.start);
        let meets_earlier = at > 0 && self.free[at - 1].end == range.start;
        let meets_later = self.free.get(at).is_some_and(|later| later.start == range.end);
        match (meets_earlier, meets_later) {
            (true, true) => self.free[at - 1].end = self.free.remove(at).end,
            (true, false) => self.free[at - 1].end = range.end,
            (false, true) => self.free[at].start = range.start,
            (false, false) => self.free.insert(at, range),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_byte_is_lent_twice_and_all_come_back(
            steps in prop::collection::vec((1..40usize, any::<bool>()), 0..200),
        ) {
            let mut list = FreeList::new(100);
            let mut lent: Vec<Range<usize>> = Vec::new();
            for (len, give) in steps {
                if give && !lent.is_empty() {
                    list.give(lent.remove(len % lent.len()));
                } else if let Some(new) = list.take(len) {
                    prop_assert!(new.len() == len && new.end <= 100);
                    prop_assert!(lent.iter().all(|old| old.end <= new.start || new.end <= old.start));
                    lent.push(new);
                }
                prop_assert_eq!(list.is_idle(), lent.is_empty());
            }
            lent.into_iter().for_each(|range| list.give(range));
            prop_assert!(list.is_idle());
        }
    }
}
