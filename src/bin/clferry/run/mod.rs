//! `clferry run`: runs a program with our loader layer, and sums up what the layer did.

mod child;
mod loader;

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::{env, io};

use anyhow::{Context, Result, anyhow};
use clferry::untyped::layer::summary::{self, Counters, REASONS, REFUSALS};
use serde_json::json;

use crate::output;

const LAYER: &str = "libclferry_layer.so";

#[derive(clap::Args)]
pub struct Options {
    /// Take every call that can safely be taken and pin every range that recurs, at any size and on any
    /// device; for testing
    #[arg(long)]
    always: bool,
    /// Print no summary
    #[arg(long, short)]
    quiet: bool,
    /// Write the summary to this file, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let layer = find_layer()?;
    // It is opened first, so that a wrong path is not found out only after a long run.
    let open = |path: &PathBuf| {
        let file = File::options().create(true).append(true).open(path);
        file.map(drop).with_context(|| format!("cannot write the report {}", path.display()))
    };
    options.report.as_ref().map(open).transpose()?;
    let mut folder = tempfile::Builder::new().prefix("clferry-run-").tempdir()?;
    let counters_file = folder.path().join("counters");
    fs::write(&counters_file, [0; size_of::<Counters<u64>>()])?;

    let mut command = Command::new(&options.command[0]);
    // Any `clferry run` around this one goes on counting in its own file.
    let files: Vec<_> =
        env::var_os(summary::FILES).into_iter().chain([counters_file.clone().into()]).collect();
    command.args(&options.command[1..]).env(summary::FILES, files.join(OsStr::new("\n")));
    let others = env::var_os("OPENCL_LAYERS").unwrap_or_default();
    let others =
        env::split_paths(&others).filter(|path| path.file_name().is_some_and(|name| name != LAYER));
    // The last layer is the first to see a call.
    command.env("OPENCL_LAYERS", env::join_paths(others.chain([layer]))?);
    for (variable, is_on) in [(summary::ALWAYS, options.always), (summary::QUIET, options.quiet)] {
        command.envs(is_on.then_some((variable, "1")));
    }
    let has_loader = loader::use_one_with_layers(&mut command, folder.path())?;

    let status = match child::run(&mut command) {
        Ok(status) => status,
        Err(error) => {
            output::note(format_args!(
                "error: cannot run {}: {error}",
                options.command[0].display()
            ));
            return Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound {
                127
            } else {
                126
            }));
        }
    };
    let bytes = fs::read(&counters_file)?;
    // A process that outlives the program may still need a loader that has been set up there.
    let has_more_than_counters = fs::read_dir(folder.path())?.count() > 1;
    folder.disable_cleanup(has_more_than_counters && child::has_left_processes());
    drop(folder);
    let mut values = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
    let counters = Counters::<u64>::default().map(|_| values.next().unwrap_or(0));
    if counters.processes == 0 {
        output::note(why_not_loaded(has_loader));
    } else if !options.quiet && !summary::is_set(summary::QUIET) {
        output::note(counters);
    }
    if let Some(path) = &options.report {
        fs::write(path, format!("{:#}\n", report(&counters)))
            .with_context(|| format!("cannot write the report {}", path.display()))?;
    }
    Ok(child::end_like(status))
}

/// It lies beside the command in a build folder, and under `lib` in an installation.
fn find_layer() -> Result<PathBuf> {
    let own = env::current_exe()?;
    let places = [own.with_file_name(LAYER), own.with_file_name("../lib").join(LAYER)];
    places.iter().find_map(|place| place.canonicalize().ok()).ok_or_else(|| {
        anyhow!(
            "the layer {LAYER} is neither beside {} nor in ../lib. `cargo install` installs no \
             libraries. In clferry's source, run `scripts/install PREFIX` or `pip install .`, which \
             install both the command and the layer",
            own.display()
        )
    })
}

fn why_not_loaded(has_loader: bool) -> String {
    let cause = match has_loader {
        true => {
            "Either the program made no OpenCL call, or it cleared its environment, or it brings an \
                 OpenCL loader of its own that ignores OPENCL_LAYERS. For the last, set LD_PRELOAD to \
                 the system's libOpenCL.so.1."
        }
        false => {
            "This machine has no OpenCL loader that loads layers. Install ocl-icd 2.3 or later: \
                  ocl-icd-libopencl1 on Debian and Ubuntu, or ocl-icd on Fedora and Arch."
        }
    };
    format!("clferry: the layer was never loaded, so nothing was made quicker. {cause}")
}

fn report(counters: &Counters<u64>) -> serde_json::Value {
    let passed = counters.passed.iter().zip(REASONS).filter(|(pair, _)| pair[0] > 0);
    let reasons: Vec<_> = passed
        .map(|([calls, bytes], (reason, _))| json!({"reason": reason, "calls": calls, "bytes": bytes}))
        .collect();
    let refusals = counters.refusals.iter().zip(REFUSALS).filter(|(count, _)| **count > 0);
    let not_pinned: Vec<_> = refusals.map(|(_, (reason, _))| reason).collect();
    let [calls_passed, bytes_passed] = counters.all_passed();
    json!({
        "format": 1,
        "processes": counters.processes,
        "calls_taken": counters.taken[0],
        "bytes_taken": counters.taken[1],
        "gb_per_s": counters.gb_per_s(),
        "calls_pinned": counters.pinned[0],
        "bytes_pinned": counters.pinned[1],
        "not_pinned": not_pinned,
        "calls_passed": calls_passed,
        "bytes_passed": bytes_passed,
        "reasons": reasons,
        "calls_relayed": counters.relayed[0],
        "bytes_relayed": counters.relayed[1],
    })
}
