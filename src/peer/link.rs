//! The process's record of each ordered pair's probe, and the thread that each probe runs on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::kit::{HUNG, LONGEST_PROBE};
use super::probe::{self, Times};
use crate::backend::info::DeviceInfo;
use crate::error::Error;
use crate::exit::Inside;
use crate::plan::route::Route;
use crate::storage::Storage;
use crate::sync::lock;

/// One end of a link: a device, reached through OpenCL or by CUDA pointers.
#[derive(Clone, Copy)]
pub struct Side {
    pub info: &'static DeviceInfo,
    pub opencl: bool,
}

impl Side {
    pub fn of(storage: &Storage) -> Option<Self> {
        Some(Self { info: storage.info()?, opencl: storage.on_device().is_some() })
    }
}

impl PartialEq for Side {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.info, other.info) && self.opencl == other.opencl
    }
}

#[derive(Clone)]
pub enum Verdict {
    Trusted(Arc<Times>),
    Refused(&'static str),
}

struct Record {
    route: Route,
    sides: [Side; 2],
    verdict: OnceLock<Verdict>,
}

/// An ordered pair that has no verdict yet.
#[derive(Clone)]
pub struct Link {
    record: Arc<Record>,
    patience: Duration,
}

static RECORDS: Mutex<Vec<Arc<Record>>> = Mutex::new(Vec::new());

/// The probe that is running, and when it counts as hung. Two at once would skew their timings.
static RUNNING: Mutex<Option<(Arc<Record>, Instant)>> = Mutex::new(None);

impl Link {
    /// The verdict, or else the link that will get one.
    pub fn find(route: Route, sides: [Side; 2], patience: Duration) -> Result<Verdict, Self> {
        let mut records = lock(&RECORDS);
        let at = records.iter().position(|known| known.sides == sides).unwrap_or_else(|| {
            records.push(Arc::new(Record { route, sides, verdict: OnceLock::new() }));
            records.len() - 1
        });
        let record = &records[at];
        record.verdict.get().cloned().ok_or_else(|| Self { record: record.clone(), patience })
    }

    /// Whether there is a verdict. Asking starts the probe, when its turn has come.
    pub fn is_settled(&self) -> bool {
        let mut running = lock(&RUNNING);
        if let Some((other, deadline)) = &*running
            && other.verdict.get().is_none()
        {
            if Instant::now() < *deadline {
                return self.record.verdict.get().is_some();
            }
            // Its thread is left to itself, with its own contexts and memory.
            other.refuse(HUNG, "");
        }
        if self.record.verdict.get().is_some() {
            return true;
        }
        *running = Some((self.record.clone(), Instant::now() + LONGEST_PROBE));
        let (record, patience) = (self.record.clone(), self.patience);
        match Inside::ask()
            .map(|inside| inside.spawn("clferry-probe", move || record.probe(patience)))
        {
            Some(Ok(())) => {}
            Some(Err(error)) => {
                self.record.refuse("its probe could not be started", &error.to_string())
            }
            None => self.record.refuse("the process is exiting", ""),
        }
        false
    }

    pub fn settle(&self) {
        while !self.is_settled() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Record {
    fn probe(&self, patience: Duration) {
        let outcome =
            catch_unwind(AssertUnwindSafe(|| probe::run(self.route, self.sides, patience)));
        match outcome.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))) {
            Ok(times) => _ = self.verdict.set(Verdict::Trusted(Arc::new(times))),
            Err(Error::RouteUnavailable { reason, .. }) => self.refuse(reason, ""),
            Err(Error::TimedOut { .. }) => self.refuse(HUNG, ""),
            Err(error) => self.refuse("a driver refused its probe", &error.to_string()),
        }
    }

    fn refuse(&self, reason: &'static str, detail: &str) {
        self.verdict.get_or_init(|| {
            let ([from, to], route) = (self.sides.map(|side| side.info), self.route);
            log::warn!("copies from {from} to {to} go staged, not by {route}: {reason}. {detail}");
            Verdict::Refused(reason)
        });
    }
}
