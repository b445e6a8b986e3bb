//! Counts the fences in an app's queue, and keeps them few on drivers that slow down with each command held there.

use std::sync::{Condvar, LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::Queue;
use crate::base::sync::lock;
use crate::driver::info::DeviceInfo;

/// A queue that makes no progress for this long may be waiting for the caller, so the limit is lifted.
const TIMEOUT: Duration = Duration::from_secs(1);

struct Backlog {
    fences: usize,
    moved: Instant,
}

/// By the queue's handle, for all engines.
static BACKLOGS: LazyLock<Mutex<FxHashMap<usize, Backlog>>> = LazyLock::new(Mutex::default);
static MOVED: Condvar = Condvar::new();

fn max_fences(info: &DeviceInfo) -> usize {
    info.quirks.max_barriers.unwrap_or(usize::MAX)
}

/// Counts one fence against the limit of each of its queues, until it drops.
pub struct Permit {
    queues: SmallVec<[usize; 2]>,
    is_first: bool,
}

impl Permit {
    /// Waits until each queue has room, or has stopped moving.
    pub fn wait_for(queues: &[Queue]) -> Self {
        let limited = queues
            .iter()
            .map(|queue| (queue.queue.raw().addr(), max_fences(queue.device().info())));
        let mut backlogs = lock(&BACKLOGS);
        loop {
            let time_left = |(queue, max)| {
                let full = backlogs.get(&queue).filter(|backlog| backlog.fences >= max)?;
                TIMEOUT.checked_sub(full.moved.elapsed())
            };
            let Some(time) = limited.clone().find_map(time_left) else { break };
            backlogs = MOVED.wait_timeout(backlogs, time).unwrap_or_else(PoisonError::into_inner).0;
        }
        Self::join(&mut backlogs, limited.map(|(queue, _)| queue).collect())
    }

    /// It is `None` if the queue with this address has no room now.
    pub fn try_for(queue: usize, info: &DeviceInfo) -> Option<Self> {
        let mut backlogs = lock(&BACKLOGS);
        let fences = backlogs.get(&queue).map_or(0, |backlog| backlog.fences);
        (fences < max_fences(info)).then(|| Self::join(&mut backlogs, smallvec![queue]))
    }

    fn join(backlogs: &mut FxHashMap<usize, Backlog>, queues: SmallVec<[usize; 2]>) -> Self {
        let is_first = queues.iter().all(|queue| !backlogs.contains_key(queue));
        for &queue in &queues {
            let empty = || Backlog { fences: 0, moved: Instant::now() };
            backlogs.entry(queue).or_insert_with(empty).fences += 1;
        }
        Self { queues, is_first }
    }

    /// Whether the queues had no other fence.
    pub fn is_first(&self) -> bool {
        self.is_first
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut backlogs = lock(&BACKLOGS);
        for queue in &self.queues {
            if let Some(Backlog { fences: fences @ 2.., .. }) = backlogs.remove(queue) {
                backlogs.insert(*queue, Backlog { fences: fences - 1, moved: Instant::now() });
            }
        }
        MOVED.notify_all();
    }
}
