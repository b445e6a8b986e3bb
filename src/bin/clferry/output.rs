//! Everything that is printed: data on stdout, the rest on stderr.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use crate::devices::Described;

/// Prints data. A reader that has gone away is no error, so the exit code still tells the result.
pub fn data(text: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("writing to stdout"),
    }
}

pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn or_unknown(value: Option<impl ToString>) -> String {
    value.map_or("unknown".into(), |value| value.to_string())
}

/// The columns from `numbers_from` on are aligned to the right.
pub fn table(
    header: &[&str],
    numbers_from: usize,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if index >= numbers_from {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Drawn only when stderr is a terminal.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}");
    ProgressBar::new(steps as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}

#[derive(Serialize)]
struct Document<'a, T> {
    format: u32,
    machine: Machine,
    #[serde(flatten)]
    body: &'a T,
}

#[derive(Serialize)]
struct Machine {
    clferry: &'static str,
    os: &'static str,
    arch: &'static str,
    cores: usize,
    devices: Vec<Described>,
}

/// Prints `body`'s fields after the format number and the description of this machine.
pub fn json(body: &impl Serialize) -> Result<()> {
    let machine = Machine {
        clferry: env!("CARGO_PKG_VERSION"),
        os: std::env::consts::OS,
        arch: std::env::consts::ARCH,
        cores: std::thread::available_parallelism().map_or(1, usize::from),
        devices: clferry::devices().unwrap_or_default().iter().map(Described::from).collect(),
    };
    data(serde_json::to_string_pretty(&Document { format: 1, machine, body })?)
}
