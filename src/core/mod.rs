//! The engine below its public handles. It prepares plans of moves, and submits them.
//!
//! A caller lists [`Moves`](moves::Moves), [`Core::prepare`] checks them and chooses their routes,
//! and [`Core::submit`] runs the resulting [`Plan`](plan::Plan) as one job, as often as needed.

pub mod alloc;
pub mod channel;
mod conflicts;
mod contexts;
#[cfg_attr(not(feature = "cuda"), path = "no_device_slots.rs")]
pub mod device_slots;
pub mod exchange;
pub mod flow;
mod graph;
pub mod host;
mod inline;
pub mod link;
pub mod moves;
pub mod peers;
mod pinned_ends;
pub mod plan;
mod prepare;
pub mod recent;
pub mod reducer;
pub mod reusable;
pub mod routing;
pub mod sample;
mod snapshots;
mod submit;

use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::unique_id;
use crate::base::units::MIB;
use crate::core::peers::{PeerPolicy, Peers};
use crate::core::recent::RecentContexts;
use crate::core::routing::Tunings;
use crate::driver::cuda;
use crate::driver::list::devices;
use crate::driver::opencl::Context;
use crate::memory::pool::Pool;
use crate::planner::compression::Compression;
use crate::planner::route::Route;
use crate::route::task::Resources;
use crate::route::threads::Threads;
use crate::schedule::Scheduler;
use crate::trace::Trace;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub struct Settings {
    pub pinned_budget: usize,
    pub timeout: Option<Duration>,
    pub forced: Option<Route>,
    pub copy_threads: usize,
    pub trace: Option<PathBuf>,
    pub peer_policy: PeerPolicy,
    pub compression: Compression,
}

impl Settings {
    /// The defaults.
    pub fn new(peer_policy: PeerPolicy) -> Self {
        /// More threads than this gain nothing, because memory bandwidth is the limit.
        const MAX_USEFUL_THREADS: usize = 12;
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self {
            pinned_budget: 128 * MIB,
            timeout: Some(DEFAULT_TIMEOUT),
            forced: None,
            copy_threads: cores.min(MAX_USEFUL_THREADS),
            trace: None,
            peer_policy,
            compression: Compression::Off,
        }
    }
}

pub struct Core {
    pub id: u64,
    pub scheduler: Arc<Scheduler>,
    /// The route that every copy between devices must take, if there is one.
    pub forced: Option<Route>,
    pub compression: Compression,
    /// Whether the app has shortened the timeout, and so wants it even where that costs some speed.
    pub has_short_timeout: bool,
    pub peers: Arc<Peers>,
    pub tunings: Tunings,
    /// Every context that is open or adopted now.
    contexts: Mutex<Vec<Weak<Context>>>,
    pub recent_contexts: RecentContexts,
}

impl Core {
    pub fn start(settings: &Settings) -> Result<Arc<Self>> {
        process::refuse_if_forked()?;
        // The drivers are loaded first, so that the scheduler's exit handler runs before theirs.
        let _ = devices();
        process::prepare();
        let resources = Resources {
            pool: Pool::new(settings.pinned_budget, settings.timeout),
            threads: Threads::new(settings.copy_threads),
            trace: settings.trace.as_deref().map(Trace::open).transpose()?,
            cuda: cuda::Contexts::new(matches!(settings.peer_policy, PeerPolicy::Unprobed)),
        };
        let id = unique_id();
        let scheduler = Scheduler::start(id, resources, settings.timeout)?;
        Ok(Arc::new(Self {
            id,
            forced: settings.forced,
            compression: settings.compression,
            has_short_timeout: settings.timeout.is_some_and(|timeout| timeout < DEFAULT_TIMEOUT),
            peers: Arc::new(Peers::new(settings, scheduler.resources.clone())),
            scheduler,
            tunings: Tunings::default(),
            contexts: Mutex::default(),
            recent_contexts: RecentContexts::default(),
        }))
    }

    pub fn pool(&self) -> &Pool {
        &self.scheduler.resources.pool
    }

    /// Refuses a handle that belongs to another engine.
    #[inline]
    pub fn check_owns(&self, owner: &Self) -> Result<()> {
        let (owner, engine) = (owner.id, self.id);
        if owner == engine { Ok(()) } else { Err(Error::WrongEngine { owner, engine }) }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        self.scheduler.close();
    }
}
