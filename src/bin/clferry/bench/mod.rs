//! `clferry bench`: sets up the devices, runs the chosen cases, and prints what they measured.

mod app;
mod backlog;
mod batch;
pub mod ceiling;
mod charts;
mod collective;
mod contexts;
pub mod copy;
#[cfg(feature = "cuda")]
mod cuda;
mod feed;
mod host;
mod html;
mod matrix;
pub mod measure;
mod pairs;
mod rect;
mod results;
mod shape;
mod site;
mod verdict;

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use clap::ValueEnum;
use clferry::{Engine, Route};

use self::app::CEngine;
use self::collective::Collective;
use self::measure::Method;
use self::results::Results;
pub use self::site::Site;
use crate::size::{KIB, MIB};
use crate::{WrongUsage, output, pair, size};

#[derive(clap::Args)]
pub struct Options {
    /// What to time; several can be given, with commas [default: copy]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    case: Vec<Case>,
    /// Time every pair of devices that fits --from and --to, and the host, as matrices
    #[arg(long)]
    all_pairs: bool,
    /// Write a report with charts; it adds the cases copy and contexts, and --all-pairs
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    ends: pair::Ends,
    /// Sizes, such as 4K,16M,1.5G. K, M and G are binary; MB and GB decimal
    #[arg(long, value_delimiter = ',', value_parser = size::parse)]
    sizes: Vec<usize>,
    /// Force a route; `clferry check` shows those that apply. Not local: each end has its own context
    #[arg(long)]
    route: Option<Route>,
    /// How many contexts take part in --case collective [default: 4]
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=64))]
    ranks: Option<u8>,
    /// Which collectives --case collective times [default: all]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    collectives: Vec<Collective>,
    /// Plan with the built-in costs, as an app does that never calls `calibrate`
    #[arg(long)]
    no_calibration: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV
    #[arg(long)]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Case {
    /// From one device to another
    Copy,
    /// Between ordinary host memory and the source device
    Host,
    /// Each face of a cube of f32; a size is the cube's
    Rect,
    /// Many short pieces; a size is one piece's
    Batch,
    /// A feed whose three stages take equally long; a size is one batch's
    Feed,
    /// Collectives among contexts that alternate between the two devices
    Collective,
    /// One context over both devices, against a context for each
    Contexts,
    /// Copies of one byte that are all pending at once; a size is their number
    Backlog,
    #[value(skip)]
    AllPairs,
}

impl Options {
    /// Refuses what cannot work, and flags that would do nothing.
    fn validate(&self) -> Result<(), WrongUsage> {
        let route = self.route.or_else(|| std::env::var("CLFERRY_ROUTE").ok()?.parse().ok());
        let tunes_collectives = self.ranks.is_some() || !self.collectives.is_empty();
        let one_device = self.steps().iter().all(|step| matches!(step.0, Case::Host | Case::Feed));
        if route == Some(Route::Local) {
            Err(WrongUsage(
                "route 'local' cannot apply: it stays within one context, and bench gives each end its own. \
                 `clferry check` verifies it, and `bench --case contexts` times the driver's copy within one context",
            ))
        } else if tunes_collectives && !self.case.contains(&Case::Collective) {
            Err(WrongUsage("--ranks and --collectives need --case collective"))
        } else if one_device && self.ends.to.is_some() && self.ends.from.is_none() {
            Err(WrongUsage(
                "the cases host and feed time one device; name it with --from, not --to",
            ))
        } else {
            Ok(())
        }
    }

    /// Each case to run, with each of its sizes.
    fn steps(&self) -> Vec<(Case, usize)> {
        let mut cases = self.case.clone();
        let report = self.html.is_some();
        let implied = [
            (Case::Copy, report || cases.is_empty() && !self.all_pairs),
            (Case::AllPairs, report || self.all_pairs),
            (Case::Contexts, report),
        ];
        cases.extend(
            implied
                .into_iter()
                .filter(|(case, due)| *due && !self.case.contains(case))
                .map(|implied| implied.0),
        );
        let sizes = |case: Case| match self.sizes.iter().max() {
            None => case.usual_sizes(),
            Some(largest)
                if case == Case::AllPairs
                    || case == Case::Contexts && !self.case.contains(&case) =>
            {
                std::slice::from_ref(largest)
            }
            Some(_) => &self.sizes,
        };
        cases
            .into_iter()
            .flat_map(|case| sizes(case).iter().map(move |&size| (case, size)))
            .collect()
    }
}

impl Case {
    fn name(self) -> String {
        self.to_possible_value().map_or(pairs::CASE.into(), |value| value.get_name().into())
    }

    fn usual_sizes(self) -> &'static [usize] {
        match self {
            Self::Copy | Self::Host => &[4 * KIB, 256 * KIB, 4 * MIB, 16 * MIB, 256 * MIB],
            Self::Rect => &[512 * MIB],
            Self::Batch => &[KIB],
            Self::Backlog => &[100_000],
            Self::Feed | Self::Collective | Self::Contexts | Self::AllPairs => &[64 * MIB],
        }
    }

    fn run(self, bench: &mut Bench<'_>, size: usize) -> Result<()> {
        match self {
            Self::Copy => copy::run(bench, size),
            Self::Host => host::run(bench, size),
            Self::Rect => rect::run(bench, size),
            Self::Batch => batch::run(bench, size),
            Self::Backlog => backlog::run(bench, size),
            Self::Feed => feed::run(bench, size),
            Self::Collective => collective::run(bench, size),
            Self::Contexts => contexts::run(bench, size),
            Self::AllPairs => pairs::run(bench, size),
        }
    }
}

/// What a case works with.
pub struct Bench<'a> {
    pub engine: &'a Engine,
    options: &'a Options,
    pub c_engine: CEngine,
    /// Always stages, for comparison with a peer route.
    pub staging_engine: CEngine,
    pub from: &'a Site,
    pub to: &'a Site,
    pub results: Results,
}

impl Bench<'_> {
    /// Stops at the first failure. What was finished by then stays in the results.
    fn run_steps(&mut self) -> Result<()> {
        let steps = self.options.steps();
        if steps.iter().any(|step| step.0 != Case::AllPairs) {
            self.introduce()?;
        }
        let progress = output::progress(steps.len());
        let [from, to] = [self.from, self.to].map(|site| site.device.info().max_allocation);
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
        let [from, to] = [self.from, self.to].map(|site| site.device.info());
        let kind = if from.shares_host_memory { "device" } else { "GPU" };
        let caveat = "so staging shares one link and a peer copy crosses none";
        self.results.note(match from.index == to.index {
            true => format!("Two contexts on the same {kind}, {caveat}: {from}."),
            false => format!("From {from} to {to}."),
        });
        if !self.options.no_calibration {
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

pub fn run(options: &Options) -> Result<()> {
    options.validate()?;
    // Now, so that a bad path costs no measurements.
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    if let Some(path) = &options.html {
        html::try_path(path).with_context(|| cannot_write(path))?;
    }
    let mut builder = Engine::builder();
    if let Some(route) = options.route {
        builder = builder.route(route);
    }
    let (infos, engine) = (options.ends.one_pair()?, builder.build()?);
    let (from, to) = (Site::open(&engine, infos[0])?, Site::open(&engine, infos[1])?);
    let mut bench = Bench {
        engine: &engine,
        options,
        c_engine: CEngine::new(options.route)?,
        staging_engine: CEngine::new(Some(Route::Staged))?,
        from: &from,
        to: &to,
        results: Results::default(),
    };
    let outcome = bench.run_steps();
    bench.results.error = outcome.as_ref().err().map(|error| format!("{error:#}"));

    match (options.json, options.csv) {
        (true, _) => bench.results.print_json(),
        (_, true) => bench.results.print_csv(),
        _ => bench.results.print_table(),
    }?;
    outcome?;
    if let Some(path) = &options.html {
        std::fs::write(path, html::page(&bench.results)?).with_context(|| cannot_write(path))?;
    }
    if !bench.results.all_verified() {
        bail!("a method gave wrong bytes; run `clferry check`");
    }
    Ok(())
}
