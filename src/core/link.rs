//! What the process knows of the peer route from one device to another, and when that is probed.

use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use std::{ptr, thread};

use crate::base::error::{Error, Result};
use crate::base::exit::CompilerGuard;
use crate::base::sync::lock;
use crate::base::worker::Worker;
use crate::driver::info::DeviceInfo;
use crate::memory::storage::Storage;
use crate::planner::cost::Curve;
use crate::planner::route::Route;

/// Making four contexts takes a probe a second or two. After this long, a call has blocked for good.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
pub const HUNG: &str =
    "its probe never ended, most likely because of an IOMMU or of ACS on a PCIe switch";

/// Tries a route between two sides, and waits for each command for at most the given time. It fails
/// with [`Error::RouteUnavailable`] if it can name the cause.
pub type Probe = fn(Route, [Side; 2], Duration) -> Result<Times>;

/// One end of a link: a device, reached through OpenCL or by CUDA pointers.
#[derive(Clone, Copy)]
pub struct Side {
    pub info: &'static DeviceInfo,
    pub opencl: bool,
}

impl Side {
    pub fn of(storage: &Storage) -> Option<Self> {
        Some(Self { info: storage.device()?, opencl: storage.opencl().is_some() })
    }
}

impl PartialEq for Side {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self.info, other.info) && self.opencl == other.opencl
    }
}

/// What a probe measured.
pub struct Times {
    pub direct: Curve,
    pub bounced: Curve,
    pub staged: Curve,
}

/// An ordered pair of devices that has a peer route. There is one for the whole process.
pub struct Link {
    route: Route,
    sides: [Side; 2],
    /// The probe's timings, or why the route must not be used.
    verdict: OnceLock<Result<Times, &'static str>>,
}

impl Link {
    pub fn between(route: Route, sides: [Side; 2]) -> &'static Self {
        static LINKS: Mutex<Vec<&Link>> = Mutex::new(Vec::new());
        let mut links = lock(&LINKS);
        links.iter().copied().find(|link| link.sides == sides).unwrap_or_else(|| {
            let link = &*Box::leak(Box::new(Self { route, sides, verdict: OnceLock::new() }));
            links.push(link);
            link
        })
    }

    pub fn verdict(&self) -> Option<&Result<Times, &'static str>> {
        self.verdict.get()
    }

    fn conclude(&self, outcome: Result<Times>) {
        self.verdict.get_or_init(|| {
            outcome.map_err(|error| {
                let (reason, detail) = match error {
                    // Nobody needs to hear of this one.
                    Error::Cancelled => return "the process is exiting",
                    Error::RouteUnavailable { reason, .. } => (reason, String::new()),
                    Error::TimedOut { .. } => (HUNG, String::new()),
                    error => ("a driver refused its probe", error.to_string()),
                };
                let ([from, to], route) = (self.sides.map(|side| side.info), self.route);
                log::warn!(
                    "copies from {from} to {to} go staged, not by {route}: {reason}. {detail}"
                );
                reason
            })
        });
    }
}

/// A link that has no verdict yet, and the means to get one.
#[derive(Clone, Copy)]
pub struct PendingProbe {
    pub link: &'static Link,
    pub probe: Probe,
    pub timeout: Duration,
}

impl PendingProbe {
    /// Whether the link has its verdict. If not, this starts the probe unless another is running,
    /// because two at once would skew each other's timings.
    pub fn poll(self) -> bool {
        static RUNNING: Mutex<Option<(&Link, Worker<()>)>> = Mutex::new(None);
        let (Self { link, probe, timeout }, mut running) = (self, lock(&RUNNING));
        if let Some((other, worker)) = &mut *running {
            let hung = || Error::RouteUnavailable { route: other.route.name(), reason: HUNG };
            let Some(ended) = worker.poll(hung) else { return link.verdict().is_some() };
            ended.unwrap_or_else(|error| other.conclude(Err(error)));
            // A thread that hangs is abandoned, with its own contexts and memory.
            *running = None;
        }
        if link.verdict().is_none() {
            let run = move || {
                let _probing = CompilerGuard::for_probe();
                link.conclude(probe(link.route, link.sides, timeout));
                Ok(())
            };
            match Worker::spawn("clferry-probe", PROBE_TIMEOUT, run) {
                Ok(worker) => *running = Some((link, worker)),
                Err(error) => link.conclude(Err(error)),
            }
        }
        link.verdict().is_some()
    }

    pub fn wait(self) {
        while !self.poll() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
