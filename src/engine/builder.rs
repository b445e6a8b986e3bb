//! An engine's settings, from code and from the environment.

use std::path::PathBuf;
use std::time::Duration;

use super::Engine;
use crate::error::{Error, Result};
use crate::peer::Trust;
use crate::plan::route::Route;
use crate::pool::SMALLEST_BUDGET;
use crate::units::MIB;

/// More threads than this gain nothing: memory bandwidth is the limit.
const MOST_USEFUL_THREADS: usize = 12;

const MOST_THREADS: usize = 1024;

/// Settings for an [`Engine`]. What is set here wins over the environment.
///
/// ```
/// use clferry::{Engine, Route};
///
/// let engine = Engine::builder()
///     .pinned_budget(32 << 20)
///     .route(Route::Staged)
///     .timeout(Some(std::time::Duration::from_secs(5)))
///     .peer_routes(false)
///     .copy_threads(2)
///     .build()?;
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct EngineBuilder {
    pub(super) pinned_budget: usize,
    pub(super) timeout: Option<Duration>,
    pub(super) route: Option<Route>,
    pub(super) copy_threads: usize,
    peer_routes: Option<bool>,
    pub(super) trace: Option<PathBuf>,
    pub(crate) trust: Trust,
    pub(super) leak_mib: usize,
}

impl Default for EngineBuilder {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            pinned_budget: 128 * MIB,
            timeout: Some(Duration::from_secs(60)),
            route: None,
            peer_routes: None,
            trace: None,
            trust: Trust::AfterProbe,
            leak_mib: 1024,
            copy_threads: cores.min(MOST_USEFUL_THREADS),
        }
    }
}

impl EngineBuilder {
    /// The most pinned memory that staging may use, in bytes: 128 MiB unless set, and at least
    /// 8 KiB. Buffers that the caller pins are counted apart.
    pub fn pinned_budget(self, bytes: usize) -> Self {
        Self { pinned_budget: bytes, ..self }
    }

    /// How long a device may leave a transfer's command unanswered: 60 s unless set, and for ever
    /// with `None`. It limits neither a transfer that is moving nor the caller's kernels, nor
    /// allocating, nor a transfer while it has lent a driver the caller's slice or pointer.
    pub fn timeout(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// Sends every copy between devices by this route, as `CLFERRY_ROUTE` does. A copy that it
    /// cannot serve is refused.
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }

    /// With `false`, as with `CLFERRY_PEER=0`, no peer route is probed or used, and no buffer is
    /// shared with CUDA.
    pub fn peer_routes(self, allowed: bool) -> Self {
        Self { peer_routes: Some(allowed), ..self }
    }

    /// How many threads share a copy in host memory: one per core, up to 12, unless set.
    pub fn copy_threads(self, threads: usize) -> Self {
        Self { copy_threads: threads, ..self }
    }

    /// Writes a timeline to this file, as `CLFERRY_TRACE` does, in the Chrome trace format that
    /// Perfetto opens. `%p` in the name becomes the process's number. The file is complete once the
    /// engine and its work have gone, or the process has exited; engines that name one file share it.
    ///
    /// ```
    /// # let file = std::env::temp_dir().join(format!("clferry-{}.json", std::process::id()));
    /// let engine = clferry::Engine::builder().trace(&file).build()?;
    /// # drop(engine);
    /// # assert!(std::fs::remove_file(file).is_ok());
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Makes the engine. It opens no device and pins nothing yet.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting or environment variable that makes no sense.
    pub fn build(mut self) -> Result<Engine> {
        let invalid = |text| Err(Error::Invalid(text));
        if self.pinned_budget < SMALLEST_BUDGET {
            let budget = self.pinned_budget;
            return invalid(format!(
                "a pinned budget of {budget} bytes is under {SMALLEST_BUDGET}"
            ));
        }
        if !(1..=MOST_THREADS).contains(&self.copy_threads) {
            let threads = self.copy_threads;
            return invalid(format!("{threads} copy threads is not from 1 to {MOST_THREADS}"));
        }
        if self.timeout == Some(Duration::ZERO) {
            return invalid("a timeout of zero would fail every transfer".into());
        }
        self.route = match self.route {
            Some(route) => Some(route.name().parse()?),
            None => from_environment("CLFERRY_ROUTE", str::parse)?,
        };
        let switch = |text: &str| match text.trim().to_lowercase().as_str() {
            "0" | "off" | "false" | "no" => Ok(false),
            "1" | "on" | "true" | "yes" => Ok(true),
            _ => Err(Error::Invalid(format!("'{text}' is neither 0 nor 1"))),
        };
        if self.peer_routes.is_none() {
            self.peer_routes = from_environment("CLFERRY_PEER", switch)?;
        }
        if self.peer_routes == Some(false) {
            self.trust = Trust::Never;
        }
        let number = |text: &str| {
            text.trim().parse().map_err(|_| Error::Invalid(format!("'{text}' is no whole number")))
        };
        self.leak_mib = from_environment("CLFERRY_LEAK_MIB", number)?.unwrap_or(self.leak_mib);
        let named = || std::env::var_os("CLFERRY_TRACE").filter(|name| !name.is_empty());
        self.trace = self.trace.or_else(|| named().map(PathBuf::from));
        Engine::start(self)
    }
}

/// An empty variable counts as unset.
pub(crate) fn from_environment<T>(
    name: &str,
    parse: impl FnOnce(&str) -> Result<T>,
) -> Result<Option<T>> {
    let text = std::env::var_os(name).filter(|text| !text.is_empty());
    let parsed = text.map(|text| parse(&text.to_string_lossy())).transpose();
    parsed.map_err(|error| Error::Invalid(format!("{name}: {error}")))
}
