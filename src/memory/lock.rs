//! A first-come, first-served lock on whole allocations. On most drivers, a write from one queue
//! must not run beside any command from another queue, even on other bytes of the same buffer.

use std::collections::VecDeque;
use std::sync::Mutex;

use smallvec::SmallVec;

use super::allocation::Allocation;
use crate::base::error::{Error, Result};
use crate::base::sync::{lock, unique_id};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LockMode {
    /// Shared with other readers.
    Read,
    /// Shared with other readers, and with writers in the in-order queue that has this ID.
    ReadIn(u64),
    /// Shared with other writers in the in-order queue that has this ID.
    Write(u64),
    Exclusive,
}

/// A request for the locks of some allocations. Dropping it withdraws the request or releases them.
pub struct BufferLock<'a> {
    id: u64,
    requests: SmallVec<[(&'a Allocation, LockMode); 2]>,
    /// The lock was granted at once. Later requests queue behind it, so it stays granted.
    granted_at_once: bool,
}

impl<'a> BufferLock<'a> {
    /// Joins all the allocations' queues in one step, so that two requests have the same order in every
    /// queue that they share. That rules out deadlock, as long as no holder of a lock asks for another
    /// lock or for a slot.
    pub fn request(requests: impl IntoIterator<Item = Option<(&'a Allocation, LockMode)>>) -> Self {
        static ENQUEUING: Mutex<()> = Mutex::new(());
        let mut buffer_lock = Self { id: 0, requests: SmallVec::new(), granted_at_once: true };
        requests
            .into_iter()
            .flatten()
            .for_each(|lock_request| buffer_lock.requests.push(lock_request));
        if buffer_lock.requests.is_empty() {
            return buffer_lock;
        }
        // An allocation is requested only once, or another request could get in between the two.
        buffer_lock
            .requests
            .sort_unstable_by_key(|lock_request| std::ptr::from_ref(lock_request.0));
        buffer_lock.requests.dedup_by(|next, kept| {
            let same = std::ptr::eq(next.0, kept.0);
            if same && next.1 != kept.1 {
                kept.1 = LockMode::Exclusive;
            }
            same
        });
        let _enqueuing = (buffer_lock.requests.len() > 1).then(|| lock(&ENQUEUING));
        buffer_lock.id = unique_id();
        for &(allocation, mode) in &buffer_lock.requests {
            let mut queue = lock(&allocation.lock_queue);
            buffer_lock.granted_at_once &= !is_blocked(&queue, buffer_lock.id, mode);
            queue.push_back((buffer_lock.id, mode));
        }
        buffer_lock
    }

    pub fn is_granted(&self) -> Result<bool> {
        if self.granted_at_once {
            return Ok(true);
        }
        for &(allocation, mode) in &self.requests {
            if is_blocked(&lock(&allocation.lock_queue), self.id, mode) {
                return if allocation.is_stuck() {
                    Err(Error::Stalled { what: "a buffer" })
                } else {
                    Ok(false)
                };
            }
        }
        Ok(true)
    }
}

fn is_blocked(queue: &VecDeque<(u64, LockMode)>, id: u64, mode: LockMode) -> bool {
    let mut ahead = queue.iter().take_while(|other| other.0 != id);
    ahead.any(|&(_, other)| !mode.is_shared_with(other))
}

impl LockMode {
    fn is_shared_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Read | Self::ReadIn(_), Self::Read | Self::ReadIn(_)) => true,
            (Self::ReadIn(own) | Self::Write(own), Self::ReadIn(other) | Self::Write(other)) => {
                own == other
            }
            _ => false,
        }
    }
}

impl Drop for BufferLock<'_> {
    fn drop(&mut self) {
        for (allocation, _) in &self.requests {
            lock(&allocation.lock_queue).retain(|(id, _)| *id != self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_readers_or_writers_on_one_queue_share_the_lock() {
        let table = [
            (LockMode::Read, LockMode::Read, true),
            (LockMode::Write(1), LockMode::Write(1), true),
            (LockMode::Write(1), LockMode::Write(2), false),
            (LockMode::Read, LockMode::Write(1), false),
            (LockMode::ReadIn(1), LockMode::Read, true),
            (LockMode::Write(1), LockMode::ReadIn(1), true),
            (LockMode::ReadIn(1), LockMode::Write(2), false),
            (LockMode::Exclusive, LockMode::Exclusive, false),
        ];
        for (first, second, together) in table {
            let allocation = Allocation::new();
            let [first, second] =
                [first, second].map(|mode| BufferLock::request([Some((&allocation, mode))]));
            assert!(first.is_granted().unwrap());
            assert_eq!(second.is_granted().unwrap(), together);
            drop(first);
            assert!(second.is_granted().unwrap());
        }
    }

    #[test]
    fn requests_for_one_allocation_merge_into_one_that_excludes_what_either_would() {
        for (second, merged) in
            [(LockMode::Read, LockMode::Read), (LockMode::Write(1), LockMode::Exclusive)]
        {
            let (allocation, other) = (Allocation::new(), Allocation::new());
            let requests =
                [(&allocation, LockMode::Read), (&other, LockMode::Read), (&allocation, second)];
            let buffer_lock = BufferLock::request(requests.map(Some));
            assert_eq!(*lock(&other.lock_queue), [(buffer_lock.id, LockMode::Read)]);
            assert_eq!(*lock(&allocation.lock_queue), [(buffer_lock.id, merged)]);
        }
    }

    #[test]
    fn a_stream_of_readers_does_not_starve_a_writer() {
        let allocation = Allocation::new();
        let [_reading, _waiting, late] = [LockMode::Read, LockMode::Exclusive, LockMode::Read]
            .map(|mode| BufferLock::request([Some((&allocation, mode))]));
        assert!(!late.is_granted().unwrap());
    }
}
