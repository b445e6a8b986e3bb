//! `clferry doctor`: what is slow, why, and what to do.

mod compute_mode;
mod examine;
mod findings;
mod system;

use std::path::PathBuf;

use anyhow::Result;
use clferry::{DeviceKind, Engine};
use serde::Serialize;

use self::examine::{DeviceReport, PairReport, Speeds};
use self::findings::{Facts, Finding, findings};
use self::system::System;
use crate::output::or_unknown;
use crate::{output, selection, size};

#[derive(clap::Args)]
pub struct Options {
    /// Read `sys` and `proc` under this folder, such as a host's from inside a container
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    sysroot: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    devices: Vec<DeviceReport>,
    pairs: Vec<PairReport>,
    findings: Vec<Finding>,
}

pub fn run(options: &Options) -> Result<()> {
    anyhow::ensure!(options.sysroot.is_dir(), "{} is no folder", options.sysroot.display());
    // With no driver there is still a bus to look at.
    let (engine, system, openable) =
        (Engine::new()?, System(options.sysroot.clone()), selection::openable());
    let infos = openable.as_deref().unwrap_or_default();
    let devices: Vec<_> =
        infos.iter().map(|info| examine::device(&engine, &system, info)).collect();

    // A device meets itself if it is the only one, or the only GPU.
    let gpus = infos.iter().filter(|info| info.kind == DeviceKind::Gpu).count();
    let alone =
        |end: &DeviceReport| infos.len() == 1 || gpus == 1 && end.info.kind == DeviceKind::Gpu;
    let ends = devices.iter().flat_map(|from| devices.iter().map(move |to| [from, to]));
    let ends: Vec<_> = ends.filter(|[from, to]| from.device != to.device || alone(from)).collect();
    let pairs: Vec<_> = output::progress(ends.len())
        .wrap_iter(ends.into_iter())
        .map(|ends| examine::pair(&engine, ends))
        .collect();

    let compute_modes: Vec<_> = (clferry::devices().unwrap_or_default().iter())
        .filter_map(|info| Some((info.index, compute_mode::restriction(info)?)))
        .collect();
    let findings = findings(&Facts {
        devices: &devices,
        pairs: &pairs,
        cards: &system.cards(),
        compute_modes: &compute_modes,
        locked_memory_limit: system.locked_memory_limit(),
        built_with_cuda: cfg!(feature = "cuda"),
    });
    let (failed, report) = (
        findings.iter().any(|finding| finding.kind == "failure"),
        Report { devices, pairs, findings },
    );
    if options.json { output::json(&report) } else { output::data(report.in_words().join("\n")) }?;
    anyhow::ensure!(!failed, "a device or a copy failed");
    openable.map(drop)
}

impl Report {
    fn in_words(&self) -> Vec<String> {
        let mut lines = Vec::new();
        let speeds = |speeds: Option<Speeds>| {
            or_unknown(speeds.map(|own| {
                format!("{:.1} GB/s up, {:.1} down", own.up_gb_per_s, own.down_gb_per_s)
            }))
        };
        for DeviceReport { info, driver, slot, pinned, pageable, .. } in &self.devices {
            lines.extend([info.to_string(), format!("  driver        {driver}")]);
            // A CPU is on no bus.
            if info.kind != DeviceKind::Cpu {
                let is_known =
                    slot.link_now != Default::default() || slot.link_most != Default::default();
                let link =
                    is_known.then(|| format!("{} now, {} at most", slot.link_now, slot.link_most));
                lines.push(format!("  link          {}", or_unknown(link)));
                lines.push(format!("  NUMA node     {}", or_unknown(slot.numa_node)));
            }
            lines.push(format!("  pinned        {}", speeds(*pinned)));
            lines.push(format!("  pageable      {}\n", speeds(*pageable)));
        }
        for pair in &self.pairs {
            let PairReport { from, to, .. } = pair;
            let [at_source, at_destination] = pair.pool_pinned.map(or_unknown);
            let [rate, ceiling] = [pair.gb_per_s, pair.ceiling_gb_per_s]
                .map(|rate| or_unknown(rate.map(|rate| format!("{rate:.1} GB/s"))));
            lines.push(format!(
                "from {from} to {to}{}",
                if pair.same_gpu { ", two contexts on the same GPU" } else { "" }
            ));
            lines.push(format!(
                "  route         {}: {rate} for {}",
                or_unknown(pair.route),
                or_unknown(pair.bytes.map(size::show))
            ));
            lines.extend(
                pair.other_routes
                    .iter()
                    .map(|lost| format!("  not {:10}{}", lost.route, lost.reason)),
            );
            lines.push(format!(
                "  pool pinned   source: {at_source}; destination: {at_destination}"
            ));
            lines.push(format!("  both legs     {ceiling} by a plain read and a plain write at once, which is about what staging can reach\n"));
        }
        lines.push(
            if self.findings.is_empty() { "No problem was found." } else { "Findings" }.into(),
        );
        lines.extend(
            self.findings
                .iter()
                .map(|finding| format!("- {}\n  {}", finding.problem, finding.remedy)),
        );
        lines
    }
}
