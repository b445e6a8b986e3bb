//! Warns once if messages that only the app's own calls can move have stood still for the engine's timeout.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use super::Endpoint;
use crate::base::sync::lock;
use crate::base::timeout::Timeout;

const FOR_NETWORK: &str = "or start MPI by MPI_Init_thread with MPI_THREAD_MULTIPLE, which lets messages between nodes go on by themselves";
const FOR_DRIVER: &str = "or use an OpenCL driver that takes calls from several threads";

pub struct Neglect {
    watch: Mutex<Watch>,
    /// A message has used a driver that takes one thread at a time.
    has_deferred_work: AtomicBool,
}

struct Watch {
    /// It is `None` once the warning has been given.
    limit: Option<Duration>,
    app_polls: u64,
    timeout: Option<Timeout>,
}

impl Neglect {
    pub fn new(limit: Option<Duration>) -> Self {
        Self {
            watch: Mutex::new(Watch { limit, app_polls: 0, timeout: None }),
            has_deferred_work: false.into(),
        }
    }
}

impl Endpoint {
    /// Records that a job with one of this endpoint's lanes is left to the app's threads.
    pub fn note_deferred_work(&self) {
        self.neglect.has_deferred_work.store(true, SeqCst);
    }

    pub(super) fn warn_if_neglected(&self) {
        let mut watch = lock(&self.neglect.watch);
        let Some(limit) = watch.limit else { return };
        let app_polls = self.app_polls.load(SeqCst);
        if std::mem::replace(&mut watch.app_polls, app_polls) != app_polls {
            watch.timeout = None;
        } else if watch.timeout.get_or_insert_with(|| Timeout::new(limit)).has_expired() {
            watch.timeout = None;
            let Some(remedy) = self.remedy() else { return };
            watch.limit = None;
            log::warn!(
                "rank {} has started messages that have not moved for {limit:?}, and other ranks may be \
                 waiting for them. They move only while this rank is in a call on a communicator, a request \
                 or an exchange. Wait for them before a blocking MPI call, {remedy}",
                self.rank
            );
        }
    }

    /// What would let the pending messages move by themselves, unless they can already.
    fn remedy(&self) -> Option<&'static str> {
        let state = lock(&self.state);
        let is_far = |rank| rank != self.rank && !self.shares_memory_with(rank);
        let uses_mpi = !self.mailbox.is_idle() || self.needs_mpi() && state.has_lane_with(is_far);
        if self.neglect.has_deferred_work.load(SeqCst) && state.has_lane_with(|_| true) {
            Some(FOR_DRIVER)
        } else if uses_mpi && !self.mailbox.allows_any_thread() {
            Some(FOR_NETWORK)
        } else {
            None
        }
    }
}
