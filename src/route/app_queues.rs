//! How a job that puts its commands into the app's own queues stands in them.
//!
//! Such a job needs no marker, since its commands follow the app's earlier work by their place in the
//! queue. If the caller *joins* it, the job *detaches* once all its commands are enqueued. It then leaves
//! the order, and what is left of it is its *tail*.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use smallvec::SmallVec;

use crate::base::error::Result;
use crate::base::sync::lock;
use crate::driver::opencl::{Event, Queue};

/// The queues of a plan that runs in them.
pub struct Homes {
    /// The queue of each of the plan's sides.
    pub queues: Vec<Arc<Queue>>,
    /// Each space that the plan uses, with the ID of each queue that it is named with. It is sorted.
    pub spaces: Vec<(u64, u64)>,
    /// Whether a buffer lies in memory that the app frees itself, which no command keeps alive.
    pub borrows_memory: bool,
    /// Whether the plan's commands hold locks on their buffers while they wait in the queues.
    pub holds_locks: bool,
}

impl Homes {
    /// Whether the queues alone put this plan behind a joined plan, in every space that both use.
    pub fn follow(&self, joined: &Self) -> bool {
        let is_ordered = |named: &(u64, u64)| {
            joined.spaces.binary_search(named).is_ok()
                || joined.spaces.binary_search_by_key(&named.0, |other| other.0).is_err()
        };
        std::ptr::eq(self, joined) || self.spaces.iter().all(is_ordered)
    }
}

/// What the job's caller has committed itself to.
#[derive(Clone, Copy, PartialEq, Default)]
pub enum Commitment {
    /// Nothing, so a cancel may yet come. No destination is written before the app's earlier work has ended.
    #[default]
    None,
    /// It waits for the end, so the writes may be queued behind the app's work.
    Waits,
    /// As `Waits`, but only until the writes are queued.
    Joins,
}

pub struct AppQueues {
    pub homes: Arc<Homes>,
    standing: Mutex<Standing>,
    /// Whether the thread that is polling the job has nothing to do but wait for it.
    may_block: AtomicBool,
    detachment: OnceLock<Result<()>>,
}

/// Whoever enqueues a command of the job in an app's queue holds the lock on this.
#[derive(Default)]
pub struct Standing {
    pub commitment: Commitment,
    /// Whether the job must keep out of the app's queues from now on, and follow its markers instead.
    pub is_closed: bool,
    /// The markers that have not been seen to end. It is `None` until the queues are marked.
    markers: Option<Result<SmallVec<[Event; 2]>>>,
}

impl AppQueues {
    pub fn new(homes: Arc<Homes>) -> Self {
        let standing = Mutex::default();
        Self { homes, standing, may_block: false.into(), detachment: OnceLock::new() }
    }

    pub fn standing(&self) -> MutexGuard<'_, Standing> {
        lock(&self.standing)
    }

    /// Keeps the job's further commands out of the queues, because later work there may wait for the job.
    pub fn close(&self) {
        let mut standing = self.standing();
        standing.is_closed = true;
        self.markers(&mut standing);
    }

    fn markers<'s>(&self, standing: &'s mut Standing) -> &'s mut Result<SmallVec<[Event; 2]>> {
        let mark_all = || self.homes.queues.iter().map(|queue| queue.marker()).collect();
        standing.markers.get_or_insert_with(mark_all)
    }

    /// Whether the app's earlier work has ended in all the queues. The first call marks them.
    pub fn have_markers_passed(&self, standing: &mut Standing) -> Result<bool> {
        let markers = self.markers(standing).as_mut().map_err(|error| error.clone())?;
        while let Some(marker) = markers.last() {
            if !marker.is_complete()? {
                return Ok(false);
            }
            markers.pop();
        }
        Ok(true)
    }

    /// Releases the markers, since a caller's handle keeps the task long after its work.
    pub fn release_markers(&self) {
        self.standing().markers = Some(Ok(SmallVec::new()));
    }

    pub fn may_block(&self) -> bool {
        self.may_block.load(Relaxed)
    }

    /// For the thread that holds the job's lock.
    pub fn allow_blocking(&self, may_block: bool) {
        self.may_block.store(may_block, Relaxed);
    }

    /// Tells the scheduler that the job has only its tail left, and how it has fared so far.
    pub fn detach(&self, outcome: Result<()>) {
        self.detachment.get_or_init(|| outcome);
    }

    pub fn detachment(&self) -> Option<&Result<()>> {
        self.detachment.get()
    }
}
