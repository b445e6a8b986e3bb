//! What a benchmark found, as a table, JSON or CSV.

use std::fmt;

use anyhow::Result;
use serde::Serialize;

use super::Site;
use super::matrix::{LEGEND, Matrix};
use super::measure::Timing;
use super::pairs;
use super::shape::Shape;
use crate::{output, size};

#[derive(Default, Serialize)]
pub struct Results {
    pub notes: Vec<String>,
    pub results: Vec<Row>,
    pub skipped: Vec<Skipped>,
    /// Of the case `contexts`, at the largest of its sizes.
    pub verdict: Option<String>,
    /// Why the run stopped early, if it did.
    pub error: Option<String>,
    #[serde(skip)]
    verdict_bytes: usize,
}

#[derive(Serialize, PartialEq)]
pub struct Skipped {
    method: &'static str,
    reason: String,
}

impl fmt::Display for Skipped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Skipped {}: {}.", self.method, self.reason)
    }
}

/// What a group of methods was asked to do.
#[derive(Clone)]
pub struct Work {
    pub case: &'static str,
    pub shape: Option<Shape>,
    pub from: String,
    pub to: String,
    pub same_gpu: bool,
    pub bytes: usize,
    /// Bus bandwidth over `bytes` per second, for a collective.
    pub bus_factor: Option<f64>,
    /// What `Engine::estimate` expects of the method `clferry`, in seconds.
    pub estimate: Option<f64>,
    /// The method that ratios refer to.
    pub baseline: Option<&'static str>,
}

impl Work {
    pub fn between(
        case: &'static str,
        from: &Site,
        to: &Site,
        bytes: usize,
        baseline: &'static str,
    ) -> Self {
        let same_gpu = from.name() == to.name() && !from.device.info().shares_host_memory;
        Self {
            case,
            shape: None,
            from: from.name(),
            to: to.name(),
            same_gpu,
            bytes,
            bus_factor: None,
            estimate: None,
            baseline: Some(baseline),
        }
    }
}

#[derive(Serialize, Clone)]
pub struct Row {
    pub case: &'static str,
    pub shape: Option<Shape>,
    count: Option<usize>,
    pub method: &'static str,
    pub from: String,
    pub to: String,
    pub bytes: usize,
    route: Option<&'static str>,
    /// `None`, like all that follows from it, if the time is too short to measure.
    pub median_s: Option<f64>,
    p10_s: Option<f64>,
    p90_s: Option<f64>,
    samples: usize,
    pub gb_per_s: Option<f64>,
    baseline: Option<&'static str>,
    /// The baseline's median over this method's.
    ratio: Option<f64>,
    pub verified: bool,
    /// Both ends are on one GPU, so the figure says nothing of a link between two.
    pub same_gpu: bool,
    bus_gb_per_s: Option<f64>,
    estimate_s: Option<f64>,
    pub from_name: String,
    to_name: String,
}

fn name_of(end: &str) -> String {
    clferry::find(end).ok().filter(|_| end != "host").map_or(end, |info| &info.name).into()
}

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(name: &str) -> String {
    let is_plain = name.starts_with(char::is_alphabetic);
    format!("{}{name}", if is_plain { "" } else { "'" })
}

impl Results {
    pub fn note(&mut self, note: String) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub fn skip(&mut self, method: &'static str, reason: String) {
        let skipped = Skipped { method, reason };
        if !self.skipped.contains(&skipped) {
            self.skipped.push(skipped);
        }
    }

    pub fn conclude(&mut self, bytes: usize, verdict: String) {
        if bytes >= self.verdict_bytes {
            (self.verdict_bytes, self.verdict) = (bytes, Some(verdict));
        }
    }

    pub fn add(&mut self, work: &Work, timings: &[Timing]) {
        let baseline = timings.iter().find(|timing| Some(timing.method) == work.baseline);
        self.results.extend(timings.iter().map(|timing| {
            let Work {
                case,
                shape,
                from,
                to,
                same_gpu,
                bytes,
                bus_factor,
                estimate,
                baseline: name,
            } = work.clone();
            let median_s = timing.median();
            let gb_per_s = median_s.map(|median| bytes as f64 / median / 1e9);
            Row {
                from_name: name_of(&from),
                to_name: name_of(&to),
                case,
                shape,
                count: shape.and_then(Shape::count),
                method: timing.method,
                from,
                to,
                bytes,
                route: timing.route.map(clferry::Route::name),
                median_s,
                p10_s: median_s.map(|_| timing.quantile(0.1)),
                p90_s: median_s.map(|_| timing.quantile(0.9)),
                samples: timing.samples.len(),
                gb_per_s,
                baseline: name,
                ratio: baseline
                    .and_then(Timing::median)
                    .zip(median_s)
                    .map(|(base, own)| base / own),
                verified: timing.verified,
                same_gpu,
                bus_gb_per_s: bus_factor.zip(gb_per_s).map(|(factor, rate)| factor * rate),
                estimate_s: estimate.filter(|_| timing.method == "clferry"),
            }
        }));
    }

    pub fn all_verified(&self) -> bool {
        self.results.iter().all(|row| row.verified)
    }

    fn closing_words(&self) -> impl Iterator<Item = String> {
        self.skipped.iter().map(Skipped::to_string).chain(self.verdict.clone())
    }

    pub fn print_json(&self) -> Result<()> {
        self.notes.iter().for_each(output::note);
        output::json(self)
    }

    pub fn print_csv(&self) -> Result<()> {
        self.notes.iter().cloned().chain(self.closing_words()).for_each(output::note);
        if self.results.is_empty() {
            return Ok(());
        }
        let mut writer = csv::Writer::from_writer(Vec::new());
        for row in &self.results {
            writer.serialize(Row {
                from_name: as_text(&row.from_name),
                to_name: as_text(&row.to_name),
                ..row.clone()
            })?;
        }
        output::data(String::from_utf8(writer.into_inner()?)?.trim_end())
    }

    /// One for each case, but for the matrices.
    pub fn tables(&self) -> Vec<String> {
        let table = |rows: &[Row]| {
            let ratio = format!("vs {}", rows[0].baseline.unwrap_or_default());
            let header = [
                rows[0].case,
                "size",
                "method",
                "route",
                "median",
                "spread",
                "GB/s",
                &ratio,
                "bytes",
            ];
            output::table(&header, 4, rows.iter().map(Row::cells))
        };
        let cases = self.results.chunk_by(|a, b| (a.case, a.baseline) == (b.case, b.baseline));
        cases.filter(|rows| rows[0].case != pairs::CASE).map(table).collect()
    }

    pub fn print_table(&self) -> Result<()> {
        let mut blocks = self.tables();
        let matrices = Matrix::all(&self.results);
        if !matrices.is_empty() {
            let devices = clferry::devices()?.iter().map(|info| format!("{info}\n"));
            blocks.push(devices.chain([LEGEND.into()]).collect());
            blocks.extend(matrices.iter().map(Matrix::table));
        }
        blocks.insert(0, self.notes.join("\n"));
        blocks.push(self.closing_words().collect::<Vec<_>>().join("\n"));
        blocks.retain(|block| !block.is_empty());
        output::data(blocks.join("\n\n"))
    }
}

impl Row {
    pub fn shown_time(&self) -> String {
        self.median_s.map_or("too short".into(), size::show_time)
    }

    fn spread(&self) -> Option<f64> {
        Some((self.p90_s? - self.p10_s?) / 2.0 / self.median_s?)
    }

    fn cells(&self) -> Vec<String> {
        let bus = self.bus_gb_per_s.map_or_else(String::new, |bus| format!(" (bus {bus:.2})"));
        vec![
            format!(
                "{} > {}{} {}",
                self.from,
                self.to,
                if self.same_gpu { " same GPU" } else { "" },
                self.shape.map_or_else(String::new, |shape| shape.to_string())
            )
            .trim_end()
            .into(),
            size::show(self.bytes),
            self.method.into(),
            self.route.unwrap_or_default().into(),
            self.shown_time(),
            self.spread().map_or_else(String::new, |spread| format!("±{:.0}%", 100.0 * spread)),
            self.gb_per_s.map_or_else(String::new, |rate| format!("{rate:.2}{bus}")),
            self.ratio.map_or_else(String::new, |ratio| format!("{ratio:.2}×")),
            if self.verified { "ok" } else { "WRONG" }.into(),
        ]
    }
}
