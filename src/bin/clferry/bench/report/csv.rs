//! The rows as CSV on stdout. Everything in words goes to stderr.

use anyhow::Result;

use crate::bench::model::results::{Results, Row};
use crate::output;

/// A spreadsheet would run a cell that starts like a formula.
fn as_text(name: &str) -> String {
    let is_plain = name.starts_with(char::is_alphabetic);
    format!("{}{name}", if is_plain { "" } else { "'" })
}

pub fn print(results: &Results) -> Result<()> {
    results.notes.iter().cloned().chain(results.closing_words()).for_each(output::note);
    if results.results.is_empty() {
        return Ok(());
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in &results.results {
        writer.serialize(Row {
            from_name: as_text(&row.from_name),
            to_name: as_text(&row.to_name),
            ..row.clone()
        })?;
    }
    output::data(String::from_utf8(writer.into_inner()?)?.trim_end())
}
