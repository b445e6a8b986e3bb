//! The `clferry` command: lists devices, checks and times copies, says why they are slow, and speeds
//! up other programs.

mod bench;
mod check;
mod devices;
mod doctor;
mod location;
mod output;
mod pattern;
mod raw;
#[cfg(target_os = "linux")]
mod run;
mod selection;
mod size;

use std::io::Write;
use std::process::ExitCode;
use std::sync::LazyLock;

use clap::{Parser, Subcommand};

use crate::bench::cases::cold;

static VERSION: LazyLock<String> = LazyLock::new(|| {
    let features = if clferry::FEATURES.is_empty() { "none" } else { clferry::FEATURES };
    format!("{} (features: {features})", env!("CARGO_PKG_VERSION"))
});

/// Moves data between compute devices of any vendor at the speed of the link.
///
/// A device is named by its index, `gpu:0`, `cpu:0`, `nvidia:1`, `amd:0`, `intel:0`, part of its
/// name, its UUID or its PCI address. Set RUST_LOG=debug for more on stderr.
#[derive(Parser)]
#[command(version = VERSION.as_str())]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices of all platforms
    Devices(devices::Options),
    /// Move data by every route and compare every byte
    Check(check::Options),
    /// Time transfers beside the usual ways of doing them
    Bench(bench::options::Options),
    #[command(hide = true)]
    FirstCopy(cold::FirstCopy),
    /// Say what is slow on this machine, why, and what to do
    Doctor(doctor::Options),
    /// Run an unmodified OpenCL program, with clferry making its long reads and writes
    #[cfg(target_os = "linux")]
    Run(run::Options),
}

/// Flags that parse, but ask for what cannot be done.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongUsage(&'static str);

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn"))
        .format(|out, record| {
            writeln!(out, "{}: {}", record.level().as_str().to_lowercase(), record.args())
        })
        .init();
    let outcome = match Arguments::parse().command {
        Command::Devices(options) => devices::run(&options),
        Command::Check(options) => check::run(&options),
        Command::Bench(options) => bench::run(&options),
        Command::FirstCopy(options) => cold::first_copy(&options),
        Command::Doctor(options) => doctor::run(&options),
        #[cfg(target_os = "linux")]
        Command::Run(options) => match run::run(&options) {
            Ok(code) => return code,
            Err(error) => Err(error),
        },
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    output::note(format_args!("error: {error:#}"));
    let wrong_usage = error.is::<WrongUsage>()
        || matches!(
            error.downcast_ref(),
            Some(clferry::Error::UnknownDevice { .. } | clferry::Error::AmbiguousDevice { .. })
        );
    ExitCode::from(if wrong_usage { 2 } else { 1 })
}
