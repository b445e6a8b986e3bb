//! The engine: its shared state, and the devices that it opens.

mod at_once;
mod builder;
mod calibrate;
mod copy;
mod estimate;
mod rect;

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use rustc_hash::FxHashMap;

pub use self::builder::EngineBuilder;
#[cfg(feature = "mpi")]
pub(crate) use self::builder::from_environment;
pub use self::calibrate::Calibration;
pub(crate) use self::calibrate::Trial;
pub(crate) use self::copy::Planned;
pub use self::estimate::Estimate;
use crate::backend::info::DeviceInfo;
use crate::backend::list::devices;
use crate::backend::opencl::{Context, Raw};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::interop::IdleContexts;
use crate::peer::Peers;
use crate::plan::cost::Tuning;
use crate::plan::route::Route;
use crate::plan::select::select;
use crate::pool::{Pool, User};
use crate::route::{Means, Task, Threads};
use crate::schedule::{Counters, Scheduler, Spec};
use crate::sync::{lock, unique_id};
use crate::trace::Trace;
use crate::transfer::Transfer;

/// Moves data between the devices that it has opened.
///
/// Work that touches the same bytes, where either piece writes them, runs in the order submitted.
/// All other work overlaps. Clones are the same engine, and any thread may use one. Work that is
/// in flight when the last clone, device and buffer drop still runs to its end.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Core>);

pub(crate) struct Core {
    id: u64,
    pub scheduler: Arc<Scheduler>,
    pub forced: Option<Route>,
    pub peers: Peers,
    /// By the addresses of the two devices' descriptions.
    tunings: Mutex<FxHashMap<[usize; 2], Arc<Tuning>>>,
    untuned: Arc<Tuning>,
    contexts: Mutex<Vec<Weak<Context>>>,
    pub idle_contexts: IdleContexts,
}

impl Drop for Core {
    fn drop(&mut self) {
        self.scheduler.close();
    }
}

impl Engine {
    /// An engine with the default settings; see [`EngineBuilder::build`].
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Settings to change before building an engine.
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    fn start(settings: EngineBuilder) -> Result<Self> {
        // Load the drivers first: the scheduler's exit handler must come after theirs.
        let _ = devices();
        let means = Means {
            pool: Pool::new(settings.pinned_budget, settings.timeout),
            threads: Threads::new(settings.copy_threads),
            trace: settings.trace.as_deref().map(Trace::open).transpose()?,
            #[cfg(feature = "cuda")]
            cuda: crate::route::CudaContexts::new(settings.trust == crate::peer::Trust::Blindly),
            #[cfg(feature = "cuda")]
            leak_limit: crate::route::LeakLimit::new(settings.leak_mib, settings.route),
        };
        let scheduler = Scheduler::start(means, settings.timeout)?;
        Ok(Self(Arc::new(Core {
            id: unique_id(),
            forced: settings.route,
            peers: Peers::new(settings.trust, settings.timeout, &scheduler.means),
            scheduler,
            tunings: Mutex::default(),
            untuned: Arc::default(),
            contexts: Mutex::default(),
            idle_contexts: IdleContexts::default(),
        })))
    }

    /// Makes a context on the device that `selector` names; see [`find`].
    ///
    /// Opening a device again gives a second context, which counts as another device.
    pub fn open(&self, selector: &str) -> Result<Device> {
        self.open_described(find(selector)?)
    }

    pub(crate) fn open_described(&self, info: &'static DeviceInfo) -> Result<Device> {
        if !info.has_opencl {
            return Err(Error::Invalid(format!(
                "{info} cannot be opened: NVIDIA's OpenCL driver is not installed"
            )));
        }
        let context = Context::create(info);
        let context = Arc::new(context.map_err(|error| error.during("opening a device"))?);
        self.pool().pinner.offer_home(&context);
        self.contexts().push(Arc::downgrade(&context));
        Ok(Device { context, engine: self.clone() })
    }

    /// The context that we have for these handles, or else the one that `adopt` makes. Each holds
    /// a reference to its handle, so a recycled value is never taken for the old object.
    pub(crate) fn context_for(
        &self,
        raw: Raw,
        device: Raw,
        adopt: impl FnOnce() -> Result<Context>,
    ) -> Result<Arc<Context>> {
        let mut contexts = self.contexts();
        let mut known = contexts.iter().filter_map(Weak::upgrade);
        if let Some(known) = known.find(|known| (known.raw(), known.raw_device()) == (raw, device))
        {
            return Ok(known);
        }
        let adopted = Arc::new(adopt()?);
        contexts.push(Arc::downgrade(&adopted));
        Ok(adopted)
    }

    fn contexts(&self) -> MutexGuard<'_, Vec<Weak<Context>>> {
        let mut contexts = lock(&self.0.contexts);
        contexts.retain(|known| known.strong_count() > 0);
        contexts
    }

    /// Everyone whom new host memory should be pinned for, `first` first.
    pub(crate) fn users(&self, first: &Arc<Context>) -> Vec<User> {
        let others: Vec<_> = self.contexts().iter().filter_map(Weak::upgrade).collect();
        std::iter::once(first).chain(&others).filter_map(User::of).collect()
    }

    /// What the engine has done so far, and what it holds now.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// engine.open("0")?.upload(&[0u8; 64])?;
    /// assert_eq!(engine.counters().bytes_moved, 64);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn counters(&self) -> Counters {
        self.0.scheduler.counters()
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.0.scheduler.means.pool
    }

    #[inline]
    pub(crate) fn check_owns(&self, other: &Self) -> Result<()> {
        let (owner, engine) = (other.0.id, self.0.id);
        if owner == engine { Ok(()) } else { Err(Error::WrongEngine { owner, engine }) }
    }

    pub(crate) fn submit<F>(
        &self,
        spec: Spec,
        work: impl FnOnce(Arc<Task>) -> F,
    ) -> Result<Transfer>
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let scheduler = self.0.scheduler.clone();
        Ok(Transfer { job: scheduler.submit(spec, work)?, scheduler })
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("id", &self.0.id).finish_non_exhaustive()
    }
}

/// The one device that `selector` names, in any letter case.
///
/// | Selector | Device |
/// |---|---|
/// | `2` | that index in [`devices`] |
/// | `gpu:0`, `cpu:0`, `other:0` | the first of that kind |
/// | `nvidia:1`, `amd:0`, `intel:0` | counted among that maker's, GPUs first |
/// | `gpu`, `nvidia` and so on | the only one of that kind or maker |
/// | `3090` | the only one with this in its name |
/// | a UUID, or its first eight digits | the one with that UUID |
/// | `0000:3b:00.0`, `3b:00.0` | the one at that PCI address |
///
/// ```
/// let first = clferry::find("0")?;
/// println!("{} has {} bytes", first.name, first.memory);
/// assert!(clferry::find("no such card").is_err());
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// # Errors
/// [`Error::UnknownDevice`] or [`Error::AmbiguousDevice`], which list the candidates.
pub fn find(selector: &str) -> Result<&'static DeviceInfo> {
    select(devices()?, selector)
}
