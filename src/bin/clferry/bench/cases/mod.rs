//! The cases of `bench`, one in each file, and what they work with.

mod backlog;
mod batch;
mod buffers;
pub mod cold;
mod collective;
mod compress;
mod contexts;
mod contexts_verdict;
mod copy;
#[cfg(feature = "cuda")]
mod cuda;
mod exchange;
mod feed;
mod host;
mod image;
mod pairs;
mod rect;

use anyhow::{Context, Result};
use clferry::Engine;

use crate::bench::app::c_api::CEngine;
use crate::bench::app::device::AppDevice;
use crate::bench::model::results::Results;
use crate::bench::options::{Case, Options};
use crate::{output, size};

/// What a case works with.
pub struct Bench<'a> {
    pub engine: &'a Engine,
    pub options: &'a Options,
    pub c_engine: CEngine,
    /// Always stages, for comparison with a peer route.
    pub staging_engine: CEngine,
    pub from: &'a AppDevice,
    pub to: &'a AppDevice,
    /// What the case `compress` copies.
    pub data: &'a [crate::bench::input::Data],
    pub results: Results,
}

impl Bench<'_> {
    /// Stops at the first failure. What was finished by then stays in the results.
    pub fn run_steps(&mut self) -> Result<()> {
        let steps = self.options.steps();
        if steps.iter().any(|step| step.0 != Case::AllPairs) {
            self.introduce()?;
        }
        let progress = output::progress(steps.len());
        let [from, to] = [self.from, self.to].map(|side| side.device.info().max_allocation);
        for (case, size) in steps {
            let shown = size::show(size);
            progress.set_message(shown.clone());
            if self.options.sizes.is_empty() && size as u64 > from.min(to) && case != Case::AllPairs
            {
                self.results.note(format!("Skipped {shown}: a device cannot allocate it."));
            } else {
                case.run(self, size).with_context(|| format!("{} at {shown}", case.name()))?;
            }
            progress.inc(1);
        }
        Ok(())
    }

    /// Says which pair is timed, and calibrates it.
    fn introduce(&mut self) -> Result<()> {
        let [from, to] = [self.from, self.to].map(|side| side.device.info());
        let kind = if from.shares_host_memory { "device" } else { "GPU" };
        let caveat = "so staging shares one link and a peer copy crosses none";
        if from.index == to.index {
            self.results.note(format!("Two contexts on the same {kind}, {caveat}."));
            self.results.note(format!("On {from}"));
        } else {
            self.results.note(format!("From {from}"));
            self.results.note(format!("To   {to}"));
        }
        if !self.options.no_calibration
            && self
                .options
                .steps()
                .iter()
                .any(|step| !matches!(step.0, Case::Cold | Case::Compress))
        {
            self.c_engine.calibrate(self.from, self.to)?;
            let found = self.engine.calibrate(&self.from.device, &self.to.device)?;
            let (time, chunk) =
                (size::show_time(found.elapsed.as_secs_f64()), size::show(found.chunk));
            self.results.note(format!(
                "Calibrated in {time}: staging keeps {} chunks of {chunk} in flight.",
                found.depth
            ));
        }
        Ok(())
    }
}

impl Case {
    fn run(self, bench: &mut Bench<'_>, size: usize) -> Result<()> {
        match self {
            Self::Copy => copy::run(bench, size),
            Self::Exchange => exchange::run(bench, size),
            Self::Cold => cold::run(bench, size),
            Self::Host => host::run(bench, size),
            Self::Image => image::run(bench, size),
            Self::Rect => rect::run(bench, size),
            Self::Batch => batch::run(bench, size),
            Self::Backlog => backlog::run(bench, size),
            Self::Feed => feed::run(bench, size),
            Self::Collective => collective::run(bench, size),
            Self::Compress => compress::run(bench, size),
            Self::Contexts => contexts::run(bench, size),
            Self::AllPairs => pairs::run(bench, size),
        }
    }
}
