//! `clferry check`: every route between every pair, and every device against the host.

mod footprint;
mod soak;
mod sweep;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use clferry::{Device, DeviceInfo, Engine, Placement, Route};
use serde::Serialize;

use self::sweep::{End, Tally, sweep};
use crate::{output, pair, size};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    ends: pair::Ends,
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

#[derive(Serialize)]
struct Row {
    case: &'static str,
    method: &'static str,
    from: String,
    to: String,
    /// The one that most copies took, as in `bench`.
    route: Option<&'static str>,
    routes: Vec<&'static str>,
    copies: usize,
    bytes: usize,
    verified: bool,
    error: Option<String>,
}

impl Row {
    fn new(method: &'static str, [from, to]: [Option<&DeviceInfo>; 2], tally: Tally) -> Self {
        let name =
            |end: Option<&DeviceInfo>| end.map_or("host".into(), |info| info.index.to_string());
        let (routes, error) = (tally.route_names(), tally.error.map(|error| format!("{error:#}")));
        let (from, to, verified) = (name(from), name(to), error.is_none());
        Self {
            case: "check",
            method,
            from,
            to,
            route: routes.first().copied(),
            routes,
            copies: tally.routes.len(),
            bytes: tally.bytes,
            verified,
            error,
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let pairs = options.ends.all_pairs()?;
    let devices = pair::members(&pairs);
    if let Some(time) = options.soak {
        return run_soak(options, &devices, time);
    }

    let progress = output::progress(pairs.len() * Route::BETWEEN_DEVICES.len() + devices.len());
    let mut rows = Vec::new();
    for &route in Route::BETWEEN_DEVICES {
        let mut contexts = Contexts::new(Engine::builder().route(route).build()?);
        for &[from, to] in &pairs {
            progress.set_message(format!("{route}, {} to {}", from.index, to.index));
            if let Err(error) = between(&mut contexts, route, [from, to], &mut rows) {
                rows.push(Row::new("copy", [Some(from), Some(to)], Tally::failed(error)));
            }
            progress.inc(1);
        }
    }
    let mut contexts = Contexts::new(Engine::new()?);
    for info in devices {
        progress.set_message(format!("host and {}", info.index));
        if let Err(error) = with_host(&mut contexts, info, &mut rows) {
            rows.push(Row::new("pageable", [None, Some(info)], Tally::failed(error)));
        }
        progress.inc(1);
    }
    drop(progress);

    print(&rows, options.json)?;
    match rows.iter().filter(|row| !row.verified).count() {
        0 => Ok(()),
        failed => bail!("{failed} of {} checks failed", rows.len()),
    }
}

fn run_soak(options: &Options, infos: &[&DeviceInfo], time: Duration) -> Result<()> {
    let engine = Engine::new()?;
    // A single device gets two contexts.
    let open = infos
        .iter()
        .cycle()
        .take(infos.len().max(2))
        .map(|info| engine.open(&info.index.to_string()));
    let (devices, progress) =
        (open.collect::<Result<Vec<_>, _>>()?, output::progress(soak::PERIODS));
    let mut periods = Vec::new();
    let outcome = soak::run(&engine, &devices, time, options.seed, |period| {
        periods.push(period);
        progress.inc(1);
    });
    drop(progress);
    let transfers: u64 = periods.iter().map(|period| period.transfers).sum();
    if options.json {
        let names: Vec<_> = infos.iter().map(|info| info.index.to_string()).collect();
        let (verified, error) =
            (outcome.is_ok(), outcome.as_ref().err().map(|error| format!("{error:#}")));
        let result = serde_json::json!({
            "case": "soak", "devices": names, "seed": options.seed, "transfers": transfers,
            "periods": periods, "verified": verified, "error": error,
        });
        output::json(&serde_json::json!({ "results": [result] }))?;
    } else {
        let cells = |period: &soak::Period| {
            let held = &period.footprint;
            [
                Some(period.transfers.to_string()),
                Some(size::show_time(period.latency_s)),
                held.resident_bytes.map(size::show),
                held.heap_bytes.map(size::show),
                held.open_files.map(|files| files.to_string()),
            ]
            .map(|known| known.unwrap_or_else(|| "unknown".into()))
            .to_vec()
        };
        infos.iter().try_for_each(output::data)?;
        output::data("")?;
        output::data(output::table(
            &["transfers", "latency", "resident", "heap", "open files"],
            0,
            periods.iter().map(cells),
        ))?;
        if outcome.is_ok() {
            output::data(format_args!("{transfers} transfers, and no wrong byte."))?;
        }
    }
    outcome.with_context(|| format!("the soak with seed {} failed", options.seed))
}

/// Opens each device at most twice, since a context can cost a tenth of a second.
struct Contexts {
    engine: Engine,
    open: std::collections::HashMap<(usize, bool), Device>,
}

impl Contexts {
    fn new(engine: Engine) -> Self {
        Self { engine, open: Default::default() }
    }

    fn get(&mut self, info: &DeviceInfo, second: bool) -> Result<Device> {
        let key = (info.index, second);
        if !self.open.contains_key(&key) {
            self.open.insert(key, self.engine.open(&info.index.to_string())?);
        }
        Ok(self.open[&key].clone())
    }
}

fn between(
    contexts: &mut Contexts,
    route: Route,
    [from, to]: [&DeviceInfo; 2],
    rows: &mut Vec<Row>,
) -> Result<()> {
    let second = from.index == to.index && route != Route::Local;
    let (a, b, engine) = (contexts.get(from, false)?, contexts.get(to, second)?, &contexts.engine);
    let mut placements = vec![("copy", Placement::Default, Placement::Default)];
    if route == Route::Mapped && from.shares_host_memory != to.shares_host_memory {
        placements.push(("copy-pinned", Placement::PinnedFor(&b), Placement::PinnedFor(&a)));
    }
    if route == Route::CudaPeer {
        placements.push(("copy-plain", Placement::Plain, Placement::Plain));
    }
    for (method, at_src, at_dst) in placements {
        let (src, dst) = (End::device(&a, at_src)?, End::device(&b, at_dst)?);
        if sweep::applies(engine, &src, &dst)? {
            rows.push(Row::new(method, [Some(from), Some(to)], sweep(engine, src, dst)));
        }
    }
    Ok(())
}

fn with_host(contexts: &mut Contexts, info: &DeviceInfo, rows: &mut Vec<Row>) -> Result<()> {
    let (device, engine) = (contexts.get(info, false)?, &contexts.engine);
    let own = || End::device(&device, Placement::Default);
    for (method, pinned) in [("pageable", false), ("pinned", true)] {
        let host = || End::host(&device, pinned);
        rows.push(Row::new(method, [None, Some(info)], sweep(engine, host()?, own()?)));
        rows.push(Row::new(method, [Some(info), None], sweep(engine, own()?, host()?)));
    }
    Ok(())
}

fn print(rows: &[Row], json: bool) -> Result<()> {
    if json {
        return output::json(&serde_json::json!({ "results": rows }));
    }
    let cells = |row: &Row| {
        let result = row.error.as_ref().map_or("ok".into(), |error| format!("FAILED: {error}"));
        let moved = format!("{} copies, {}", row.copies, size::show(row.bytes));
        vec![
            row.from.clone(),
            row.to.clone(),
            row.method.into(),
            row.routes.join(", "),
            moved,
            result,
        ]
    };
    for info in clferry::devices()? {
        output::data(info)?;
    }
    let header = ["from", "to", "method", "route", "moved", "result"];
    output::data(format_args!("\n{}", output::table(&header, header.len(), rows.iter().map(cells))))
}
