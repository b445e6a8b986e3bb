//! The results for a reader: a table for each case, with its legend and its verdict.

use anyhow::Result;

use crate::bench::model::names::ALL_PAIRS;
use crate::bench::model::results::{Results, Row};
use crate::bench::model::shape::Shape;
use crate::bench::report::legend;
use crate::bench::report::matrix::{LEGEND, Matrix};
use crate::{output, size};

/// Ratios closer to 1 than this are within the noise of most hosts.
const TIE: f64 = 0.05;

pub fn print(results: &Results) -> Result<()> {
    let mut blocks = vec![results.notes.join("\n")];
    blocks.extend(of_each_case(results));
    let matrices = Matrix::all(&results.results);
    if !matrices.is_empty() {
        let devices = clferry::devices()?.iter().map(|info| format!("{info}\n"));
        blocks.push(devices.chain([LEGEND.into()]).collect());
        blocks.extend(matrices.iter().map(Matrix::table));
    }
    blocks.push(results.closing_words().collect::<Vec<_>>().join("\n"));
    blocks.retain(|block| !block.is_empty());
    output::data(blocks.join("\n\n"))
}

/// The rows of `--all-pairs` are left to the matrices.
pub fn of_each_case(results: &Results) -> Vec<String> {
    let describe = |rows: &[Row]| {
        let mut header = vec![
            rows[0].case,
            "size",
            "method",
            "route",
            "time",
            "spread",
            "GB/s",
            "speed-up",
            "data",
        ];
        header.extend(rows[0].compression_ratio.map(|_| "compression"));
        // A row that does not count must not be the first thing that the reader sees.
        let (discarded, counted): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.moves_nothing);
        let table = output::table(&header, 4, counted.into_iter().chain(discarded).map(cells));
        [table, legend::of(rows)].into_iter().chain(verdict(rows)).collect::<Vec<_>>().join("\n\n")
    };
    let cases = results.results.chunk_by(|a, b| (a.case, a.baseline) == (b.case, b.baseline));
    cases.filter(|rows| rows[0].case != ALL_PAIRS).map(describe).collect()
}

/// The ends and the shape of a row's work.
fn work(row: &Row) -> String {
    let arrow = if matches!(row.shape, Some(Shape::Faces { .. })) { '↔' } else { '→' };
    let shape = row.shape.map_or_else(String::new, |shape| format!(", {shape}"));
    format!(
        "{} {arrow} {}{}{shape}",
        row.from,
        row.to,
        if row.same_gpu { " (same GPU)" } else { "" }
    )
}

fn cells(row: &Row) -> Vec<String> {
    let shown =
        |value: Option<f64>, show: &dyn Fn(f64) -> String| value.map_or_else(String::new, show);
    let spread = || Some((row.p90_s? - row.p10_s?) / 2.0 / row.median_s?);
    let bus = shown(row.bus_gb_per_s, &|bus| format!(" (bus {bus:.2})"));
    [
        work(row),
        size::show(row.bytes),
        row.method.into(),
        row.route.unwrap_or_default().into(),
        row.shown_time(),
        shown(spread(), &|spread| format!("±{:.0}%", 100.0 * spread)),
        shown(row.gb_per_s.filter(|_| !row.moves_nothing), &|rate| format!("{rate:.2}{bus}")),
        if row.moves_nothing {
            "not counted".into()
        } else {
            shown(row.ratio, &|ratio| format!("{ratio:.2}×"))
        },
        if row.verified { "correct" } else { "WRONG" }.into(),
    ]
    .into_iter()
    .chain(row.compression_ratio.map(|ratio| format!("{ratio:.3}")))
    .collect()
}

/// How the method `clferry` did against the baseline. The case `contexts` has a verdict of its own.
fn verdict(rows: &[Row]) -> Option<String> {
    let baseline = rows[0].baseline.filter(|_| rows[0].case != "contexts")?;
    if rows.iter().any(|row| !row.verified) {
        return Some("Verdict: a method gave wrong bytes, so these times mean nothing.".into());
    }
    let mut own: Vec<_> = rows
        .iter()
        .filter(|row| row.method == "clferry")
        .filter_map(|row| Some((row.ratio?, row)))
        .collect();
    own.sort_by(|a, b| a.0.total_cmp(&b.0));
    let describe = |&(ratio, row): &(f64, &Row)| {
        format!("{ratio:.2}× for {} ({})", size::show(row.bytes), work(row))
    };
    let (worst, best) = (describe(own.first()?), describe(own.last()?));
    let faster = own.iter().filter(|row| row.0 > 1.0 + TIE).count();
    let slower = own.iter().filter(|row| row.0 < 1.0 - TIE).count();
    Some(match own.len() {
        1 => format!("Verdict: against {baseline}, clferry's speed is {best}."),
        all => format!(
            "Verdict: against {baseline}, clferry is faster in {faster} of {all} rows, level in {} and slower in {slower}.\n\
             At best it is {best}, and at worst {worst}.",
            all - faster - slower
        ),
    })
}
