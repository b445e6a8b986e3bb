//! What a benchmark found. The fields are those of its JSON and CSV.

use std::fmt;

use serde::Serialize;

use crate::bench::app::device::AppDevice;
use crate::bench::model::measure::Timing;
use crate::bench::model::shape::Shape;
use crate::size;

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
        from: &AppDevice,
        to: &AppDevice,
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
    pub count: Option<usize>,
    pub method: &'static str,
    pub from: String,
    pub to: String,
    pub bytes: usize,
    pub route: Option<&'static str>,
    /// `None`, like all that follows from it, if the time is too short to measure.
    pub median_s: Option<f64>,
    pub p10_s: Option<f64>,
    pub p90_s: Option<f64>,
    pub samples: usize,
    pub gb_per_s: Option<f64>,
    pub baseline: Option<&'static str>,
    /// The baseline's median over this method's.
    pub ratio: Option<f64>,
    pub verified: bool,
    /// Both ends are on one GPU, so the figure says nothing of a link between two.
    pub same_gpu: bool,
    pub bus_gb_per_s: Option<f64>,
    pub estimate_s: Option<f64>,
    pub from_name: String,
    pub to_name: String,
    /// The bytes moved over the bytes that crossed the link, in the case `compress`.
    pub compression_ratio: Option<f64>,
    /// The method need move nothing between these ends, so its time says nothing of a copy.
    #[serde(skip)]
    pub moves_nothing: bool,
}

fn name_of(end: &str) -> String {
    clferry::find(end).ok().filter(|_| end != "host").map_or(end, |info| &info.name).into()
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
                moves_nothing: false,
                compression_ratio: None,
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

    pub fn closing_words(&self) -> impl Iterator<Item = String> {
        self.skipped.iter().map(Skipped::to_string).chain(self.verdict.clone())
    }
}

impl Row {
    pub fn shown_time(&self) -> String {
        self.median_s.map_or("too short".into(), size::show_time)
    }
}
