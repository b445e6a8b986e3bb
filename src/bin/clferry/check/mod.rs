//! `clferry check`: moves data between the devices and the host, and compares every byte.

mod memory;
mod pairs;
mod row;
mod shape;
mod soak;
mod suite;
mod summary;
mod verify;

use std::time::Duration;

use anyhow::{Result, bail};

use self::row::Row;
use crate::{output, selection, size};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    ends: selection::Ends,
    /// Run random work from eight threads for this long instead, such as 30s or 10m
    #[arg(long, value_name = "TIME", value_parser = size::parse_time)]
    soak: Option<Duration>,
    /// The seed of that work
    #[arg(long, requires = "soak", default_value_t = 1)]
    seed: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let pairs = options.ends.all_pairs()?;
    if let Some(time) = options.soak {
        return soak::run(&selection::members(&pairs), time, options.seed, options.json);
    }
    let rows = pairs::check_all(&pairs)?;
    if options.json {
        output::json(&serde_json::json!({ "results": rows }))?;
    } else {
        print(&rows)?;
    }
    match rows.iter().filter(|row| !row.verified).count() {
        0 => Ok(()),
        failed => bail!("{failed} of {} checks failed", rows.len()),
    }
}

fn print(rows: &[Row]) -> Result<()> {
    let cells = |row: &Row| {
        vec![
            row.from.to_string(),
            row.to.to_string(),
            row.method.name().into(),
            row.routes.join(", "),
            format!("{} transfers, {}", row.copies, size::show(row.bytes)),
            if row.verified { "ok" } else { "FAILED" }.into(),
        ]
    };
    clferry::devices()?.iter().try_for_each(output::data)?;
    let header = ["from", "to", "method", "route", "moved", "result"];
    let table = output::table(&header, header.len(), rows.iter().map(cells));
    output::data(format_args!("\n{table}\n\n{}", summary::summary(rows).join("\n")))
}
