//! Turns at a whole allocation, for drivers on which a write from one queue must not meet any
//! command from another, even on other bytes.

use std::collections::VecDeque;
use std::sync::Mutex;

use smallvec::SmallVec;

use super::Root;
use crate::error::{Error, Result};
use crate::sync::{lock, unique_id};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Beside other readers.
    Read,
    /// Beside other writers on this in-order queue.
    Write(u64),
    Alone,
}

/// A place in the line of each of some roots. Dropping it leaves them all.
pub struct Turn<'a> {
    place: u64,
    claims: SmallVec<[(&'a Root, Mode); 2]>,
    /// Nobody was in its way when it joined, and so nobody will be.
    clear: bool,
}

impl<'a> Turn<'a> {
    /// Joins every line at once, so that two turns stand in the same order in all that they share.
    /// That rules out deadlock, as long as nobody asks for a turn or a slot while holding a turn.
    pub fn request(claims: impl IntoIterator<Item = Option<(&'a Root, Mode)>>) -> Self {
        static JOINING: Mutex<()> = Mutex::new(());
        let mut turn = Self { place: 0, claims: SmallVec::new(), clear: true };
        claims.into_iter().flatten().for_each(|claim| turn.claims.push(claim));
        if turn.claims.is_empty() {
            return turn;
        }
        // One place in each line: another turn could slip in between two.
        turn.claims.sort_unstable_by_key(|claim| std::ptr::from_ref(claim.0));
        turn.claims.dedup_by(|next, kept| {
            let same = std::ptr::eq(next.0, kept.0);
            if same && next.1 != kept.1 {
                kept.1 = Mode::Alone;
            }
            same
        });
        let _joining = (turn.claims.len() > 1).then(|| lock(&JOINING));
        turn.place = unique_id();
        for &(root, mode) in &turn.claims {
            let mut line = lock(&root.turns);
            turn.clear &= !is_barred(&line, turn.place, mode);
            line.push_back((turn.place, mode));
        }
        turn
    }

    pub fn has_come(&self) -> Result<bool> {
        if self.clear {
            return Ok(true);
        }
        for &(root, mode) in &self.claims {
            if is_barred(&lock(&root.turns), self.place, mode) {
                return if root.is_stuck() {
                    Err(Error::Stalled { what: "a buffer" })
                } else {
                    Ok(false)
                };
            }
        }
        Ok(true)
    }
}

fn is_barred(line: &VecDeque<(u64, Mode)>, place: u64, mode: Mode) -> bool {
    let mut ahead = line.iter().take_while(|other| other.0 != place);
    ahead.any(|&(_, other)| other != mode || mode == Mode::Alone)
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        for (root, _) in &self.claims {
            lock(&root.turns).retain(|(place, _)| *place != self.place);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_readers_or_writers_on_one_queue_share_a_turn() {
        let table = [
            (Mode::Read, Mode::Read, true),
            (Mode::Write(1), Mode::Write(1), true),
            (Mode::Write(1), Mode::Write(2), false),
            (Mode::Read, Mode::Write(1), false),
            (Mode::Alone, Mode::Alone, false),
        ];
        for (first, second, together) in table {
            let root = Root::new();
            let [first, second] = [first, second].map(|mode| Turn::request([Some((&root, mode))]));
            assert!(first.has_come().unwrap());
            assert_eq!(second.has_come().unwrap(), together);
            drop(first);
            assert!(second.has_come().unwrap());
        }
    }

    #[test]
    fn claims_on_one_root_take_one_place_that_bars_what_any_of_them_would() {
        for (second, merged) in [(Mode::Read, Mode::Read), (Mode::Write(1), Mode::Alone)] {
            let (root, other) = (Root::new(), Root::new());
            let claims = [(&root, Mode::Read), (&other, Mode::Read), (&root, second)];
            let turn = Turn::request(claims.map(Some));
            assert_eq!(*lock(&other.turns), [(turn.place, Mode::Read)]);
            assert_eq!(*lock(&root.turns), [(turn.place, merged)]);
        }
    }

    #[test]
    fn a_stream_of_readers_does_not_starve_a_writer() {
        let root = Root::new();
        let [_reading, _waiting, late] =
            [Mode::Read, Mode::Alone, Mode::Read].map(|mode| Turn::request([Some((&root, mode))]));
        assert!(!late.has_come().unwrap());
    }
}
