//! `clferry bench`: sets up the devices, runs the chosen cases, and prints what they measured.

pub mod app;
pub mod cases;
mod input;
pub mod model;
pub mod options;
mod report;

use std::path::PathBuf;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use clferry::{Engine, Route};

use self::options::Options;
use self::report::html;
use crate::bench::app::c_api::CEngine;
use crate::bench::app::device::AppDevice;
use crate::bench::cases::Bench;
use crate::bench::model::results::Results;
use crate::{output, raw};

pub fn run(options: &Options) -> Result<()> {
    options.validate()?;
    LazyLock::force(&raw::DRIVER_LIST);
    for warning in options.sizes.iter().filter_map(|list| list.warning.as_ref()) {
        output::note(format_args!("note: {warning}"));
    }
    // Now, so that a bad path costs no measurements.
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    if let Some(path) = &options.html {
        html::try_path(path).with_context(|| cannot_write(path))?;
    }
    let data = options.data_to_compress()?;
    let mut builder = Engine::builder();
    if let Some(route) = options.route {
        builder = builder.route(route);
    }
    let (infos, engine) = (options.ends.one_pair()?, builder.build()?);
    let (from, to) = (AppDevice::open(&engine, infos[0])?, AppDevice::open(&engine, infos[1])?);
    let mut bench = Bench {
        engine: &engine,
        options,
        c_engine: CEngine::new(options.route)?,
        staging_engine: CEngine::new(Some(Route::Staged))?,
        from: &from,
        to: &to,
        data: &data,
        results: Results::default(),
    };
    let outcome = bench.run_steps();
    bench.results.error = outcome.as_ref().err().map(|error| format!("{error:#}"));

    match (options.json, options.csv) {
        (true, _) => {
            bench.results.notes.iter().for_each(output::note);
            output::json(&bench.results)
        }
        (_, true) => report::csv::print(&bench.results),
        _ => report::table::print(&bench.results),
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
