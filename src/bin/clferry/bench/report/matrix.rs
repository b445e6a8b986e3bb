//! The rows of `--all-pairs`, as four matrices.

use crate::bench::model::names::{ALL_PAIRS, BOTH_WAYS, ONE_WAY};
use crate::bench::model::results::Row;
use crate::bench::model::shape::Shape;
use crate::{output, size};

pub struct Matrix<'a> {
    pub title: String,
    /// The host, and then the devices.
    pub ends: Vec<&'a str>,
    is_latency: bool,
    rows: Vec<&'a Row>,
}

pub const LEGEND: &str = "Rows are sources. The host's memory is pinned. A device meets itself as a second context; * marks the same GPU.";

impl<'a> Matrix<'a> {
    pub fn all(rows: &'a [Row]) -> Vec<Self> {
        let kinds = [Shape::Bandwidth, Shape::Latency]
            .into_iter()
            .flat_map(|shape| [(shape, ONE_WAY), (shape, BOTH_WAYS)]);
        let matrix = |(shape, method): (Shape, &str)| {
            let rows: Vec<_> = rows
                .iter()
                .filter(|row| (row.case, row.shape, row.method) == (ALL_PAIRS, Some(shape), method))
                .collect();
            let mut ends: Vec<_> = rows.iter().flat_map(|row| [&*row.from, &*row.to]).collect();
            ends.sort_by_key(|end| end.parse::<usize>().ok());
            ends.dedup();
            let (is_latency, bytes) = (shape == Shape::Latency, size::show(rows.first()?.bytes));
            let ways = if method == ONE_WAY { "one way" } else { "both ways at once" };
            let title = format!(
                "{}, {ways}, {bytes} in all",
                if is_latency { "Latency in µs" } else { "Bandwidth in GB/s" }
            );
            Some(Self { title, ends, is_latency, rows })
        };
        kinds.filter_map(matrix).collect()
    }

    /// The text of a cell, and how good it is: from 0, to 1 for the best.
    pub fn cell(&self, from: &str, to: &str) -> Option<(String, f64)> {
        let row = self.rows.iter().rev().find(|row| row.from == from && row.to == to)?;
        let best = self.rows.iter().filter_map(|row| row.median_s).fold(f64::MAX, f64::min);
        let value = if self.is_latency { row.median_s? * 1e6 } else { row.gb_per_s? };
        let mark = if row.verified { ["", "*"][usize::from(row.same_gpu)] } else { " WRONG" };
        Some((format!("{value:.1}{mark}"), best / row.median_s?))
    }

    pub fn table(&self) -> String {
        let line = |from: &&str| {
            let cells =
                self.ends.iter().map(|to| self.cell(from, to).map_or("-".into(), |cell| cell.0));
            [from.to_string()].into_iter().chain(cells).collect()
        };
        format!(
            "{}\n{}",
            self.title,
            output::table(
                &[&["from \\ to"], &self.ends[..]].concat(),
                1,
                self.ends.iter().map(line)
            )
        )
    }
}
