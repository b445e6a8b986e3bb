//! An engine's settings, from code and from the environment.

use std::path::PathBuf;
use std::time::Duration;

use super::Engine;
use crate::base::error::{Error, Result};
use crate::core::peers::PeerPolicy;
use crate::core::{Core, Settings};
use crate::memory::pool::MIN_BUDGET;
use crate::planner::compression::Compression;
use crate::planner::route::Route;
use crate::probe;

const MAX_THREADS: usize = 1024;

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
    settings: Settings,
    peer_routes: Option<bool>,
    compression: Option<Compression>,
}

impl Default for EngineBuilder {
    fn default() -> Self {
        Self {
            settings: Settings::new(PeerPolicy::AfterProbe(probe::peer::run)),
            peer_routes: None,
            compression: None,
        }
    }
}

impl EngineBuilder {
    /// The most pinned memory that staging may use, in bytes: 128 MiB unless set, and at least
    /// 8 KiB. Buffers that the caller pins are counted apart.
    pub fn pinned_budget(mut self, bytes: usize) -> Self {
        self.settings.pinned_budget = bytes;
        self
    }

    /// How long a device may leave a transfer's command unanswered: 60 s unless set, and for ever
    /// with `None`. It limits neither a transfer that is moving nor the caller's kernels, nor
    /// allocating, nor a transfer while it has lent a driver the caller's slice or pointer.
    pub fn timeout(mut self, timeout: Option<Duration>) -> Self {
        self.settings.timeout = timeout;
        self
    }

    /// Sends every copy between devices by this route, as `CLFERRY_ROUTE` does. A copy that it
    /// cannot serve is refused.
    pub fn route(mut self, route: Route) -> Self {
        self.settings.forced = Some(route);
        self
    }

    /// With `false`, as with `CLFERRY_PEER=0`, no peer route is probed or used, and no buffer is
    /// shared with CUDA.
    pub fn peer_routes(self, allowed: bool) -> Self {
        Self { peer_routes: Some(allowed), ..self }
    }

    /// When to compress on the device, as `CLFERRY_COMPRESS` says: never unless set.
    ///
    /// ```
    /// use clferry::{Compression, Engine, Route};
    ///
    /// let engine = Engine::builder().compression(Compression::Always).route(Route::Staged).build()?;
    /// let ramp: Vec<u32> = (0..100_000).collect();
    /// let (x, y) = (engine.open("0")?.upload(&ramp)?, engine.open("0")?.alloc(ramp.len())?);
    /// let report = engine.copy(&x, &y)?.wait()?;
    /// assert!(report.link_bytes < report.bytes / 4 && y.to_vec()? == ramp);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression: Some(compression), ..self }
    }

    /// How many threads share a copy in host memory: one per core, up to 12, unless set.
    pub fn copy_threads(mut self, threads: usize) -> Self {
        self.settings.copy_threads = threads;
        self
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
    pub fn trace(mut self, file: impl Into<PathBuf>) -> Self {
        self.settings.trace = Some(file.into());
        self
    }

    /// Makes the engine. It opens no device and pins nothing yet.
    ///
    /// # Errors
    /// [`Error::Invalid`] for a setting or environment variable that makes no sense.
    pub fn build(self) -> Result<Engine> {
        let Self { mut settings, peer_routes, compression } = self;
        let (budget, threads, invalid) =
            (settings.pinned_budget, settings.copy_threads, |text| Err(Error::Invalid(text)));
        if budget < MIN_BUDGET {
            return invalid(format!("a pinned budget of {budget} bytes is under {MIN_BUDGET}"));
        }
        if !(1..=MAX_THREADS).contains(&threads) {
            return invalid(format!("{threads} copy threads is not from 1 to {MAX_THREADS}"));
        }
        if settings.timeout == Some(Duration::ZERO) {
            return invalid("a timeout of zero would fail every transfer".into());
        }
        settings.forced = match settings.forced {
            Some(route) => Some(route.name().parse()?),
            None => from_environment("CLFERRY_ROUTE", str::parse)?,
        };
        settings.compression = match compression {
            Some(set) => set,
            None => from_environment("CLFERRY_COMPRESS", str::parse)?.unwrap_or_default(),
        };
        let switch = |text: &str| match text.trim().to_lowercase().as_str() {
            "0" | "off" | "false" | "no" => Ok(false),
            "1" | "on" | "true" | "yes" => Ok(true),
            _ => Err(Error::Invalid(format!("'{text}' is neither 0 nor 1"))),
        };
        if peer_routes
            .map_or_else(|| from_environment("CLFERRY_PEER", switch), |set| Ok(Some(set)))?
            == Some(false)
        {
            settings.peer_policy = PeerPolicy::Never;
        }
        let named = || std::env::var_os("CLFERRY_TRACE").filter(|name| !name.is_empty());
        settings.trace = settings.trace.or_else(|| named().map(PathBuf::from));
        Core::start(&settings).map(Engine)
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
