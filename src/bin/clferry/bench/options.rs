//! The flags of `bench`, and the cases and sizes that they ask for.

use crate::bench::input::{Data, ElementType};
use anyhow::Context;
use std::path::PathBuf;

use clap::ValueEnum;
use clferry::Route;

use crate::bench::model::names::ALL_PAIRS;
use crate::bench::model::shape::Collective;
use crate::size::{KIB, MIB};
use crate::{WrongUsage, selection, size};

#[derive(clap::Args)]
pub struct Options {
    /// What to time; several can be given, with commas [default: copy]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    pub case: Vec<Case>,
    /// Time every pair of devices that fits --from and --to, and the host, as matrices
    #[arg(long)]
    pub all_pairs: bool,
    /// Write a report with charts; it adds the cases copy and contexts, and --all-pairs
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub ends: selection::Ends,
    /// Sizes, such as 4K,16M,1.5G. K, M and G are binary; MB and GB decimal
    #[arg(long, value_parser = size::parse_list)]
    pub sizes: Vec<size::SizeList>,
    /// Force a route; `clferry check` shows those that apply. Not local: each end has its own context
    #[arg(long)]
    pub route: Option<Route>,
    /// How many contexts take part in --case collective [default: 4]
    #[arg(long, value_parser = clap::value_parser!(u8).range(2..=64))]
    pub ranks: Option<u8>,
    /// Which collectives --case collective times [default: all]
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    pub collectives: Vec<Collective>,
    /// Your own data for --case compress: a raw array named as FILE.f32 is, or a .npy file
    #[arg(long, value_name = "FILE")]
    pub input: Option<PathBuf>,
    /// The type of its elements, in place of what its suffix or its header says
    #[arg(long = "type", value_name = "TYPE", value_enum, ignore_case = true, requires = "input")]
    element_type: Option<ElementType>,
    /// Plan with the built-in costs, as an app does that never calls `calibrate`
    #[arg(long)]
    pub no_calibration: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "csv")]
    pub json: bool,
    /// Print CSV
    #[arg(long)]
    pub csv: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Case {
    /// From one device to another
    Copy,
    /// A time loop that swaps faces between an app's own buffers; a size is one face's
    Exchange,
    /// The first copy of a fresh process, with all its set-up
    Cold,
    /// Between ordinary host memory and the source device
    Host,
    /// Each face of a cube of f32; a size is the cube's
    Rect,
    /// An RGBA float image, up, down and between the devices; a size is the image's
    Image,
    /// Many short pieces; a size is one piece's
    Batch,
    /// A feed whose three stages take equally long; a size is one batch's
    Feed,
    /// Collectives among contexts that alternate between the two devices
    Collective,
    /// A staged copy with and without compression, of --input or of made-up data
    Compress,
    /// One context over both devices, against a context for each
    Contexts,
    /// Copies of one byte that are all pending at once; a size is their number
    Backlog,
    #[value(skip)]
    AllPairs,
}

impl Options {
    /// Refuses what cannot work, and flags that would do nothing.
    pub fn validate(&self) -> Result<(), WrongUsage> {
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
        } else if self.input.is_some() && !self.case.contains(&Case::Compress) {
            Err(WrongUsage("--input needs --case compress"))
        } else if self.case.contains(&Case::Compress)
            && self.route.is_some_and(|route| route != Route::Staged)
        {
            Err(WrongUsage("only the route 'staged' compresses"))
        } else if one_device && self.ends.to.is_some() && self.ends.from.is_none() {
            Err(WrongUsage(
                "the cases host and feed time one device; name it with --from, not --to",
            ))
        } else {
            Ok(())
        }
    }

    /// What the case `compress` copies, if it is to run.
    pub fn data_to_compress(&self) -> anyhow::Result<Vec<Data>> {
        let longest =
            self.steps().iter().filter(|step| step.0 == Case::Compress).map(|step| step.1).max();
        Ok(match (longest, &self.input) {
            (None, _) => Vec::new(),
            (Some(_), None) => Data::made_up(),
            (Some(most), Some(path)) => {
                vec![
                    Data::read(path, self.element_type, most)
                        .with_context(|| format!("cannot use {}", path.display()))?,
                ]
            }
        })
    }

    /// Each case to run, with each of its sizes.
    pub fn steps(&self) -> Vec<(Case, usize)> {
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
        let given: Vec<_> = self.sizes.iter().flat_map(|list| list.sizes.clone()).collect();
        let sizes = |case: Case| match given.iter().max() {
            None => case.usual_sizes(),
            Some(largest)
                if case == Case::AllPairs
                    || case == Case::Contexts && !self.case.contains(&case) =>
            {
                std::slice::from_ref(largest)
            }
            Some(_) => &given,
        };
        cases
            .into_iter()
            .flat_map(|case| sizes(case).iter().map(move |&size| (case, size)))
            .collect()
    }
}

impl Case {
    pub fn name(self) -> String {
        self.to_possible_value().map_or(ALL_PAIRS.into(), |value| value.get_name().into())
    }

    fn usual_sizes(self) -> &'static [usize] {
        match self {
            Self::Copy | Self::Host => &[4 * KIB, 256 * KIB, 4 * MIB, 16 * MIB, 256 * MIB],
            Self::Exchange => &[4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB],
            Self::Cold => &[MIB, 64 * MIB],
            Self::Rect => &[512 * MIB],
            Self::Image => &[6000 * 4000 * 16],
            Self::Compress => &[16 * MIB, 256 * MIB],
            Self::Batch => &[KIB],
            Self::Backlog => &[100_000],
            Self::Feed | Self::Collective | Self::Contexts | Self::AllPairs => &[64 * MIB],
        }
    }
}
