//! What the examples share: choosing devices and options from the arguments.
#![allow(dead_code, reason = "each example uses a part")]

use anyhow::Result;
use clferry::{Device, DeviceKind, Engine};

/// The selectors among the arguments. If there are fewer than `least`, the GPUs are added in turn,
/// or all devices if there is no GPU; a device that comes twice gets two contexts.
pub fn selectors(least: usize) -> Result<Vec<String>> {
    let mut selectors: Vec<_> =
        std::env::args().skip(1).filter(|arg| !arg.starts_with("--")).collect();
    let devices: Vec<_> = clferry::devices()?.iter().filter(|info| info.has_opencl).collect();
    let any_gpu = devices.iter().any(|info| info.kind == DeviceKind::Gpu);
    let usual = devices.iter().filter(|info| !any_gpu || info.kind == DeviceKind::Gpu).cycle();
    selectors.extend(usual.take(least).skip(selectors.len()).map(|info| info.index.to_string()));
    Ok(selectors)
}

/// Opens the [`selectors`], and says which devices they are.
pub fn open(engine: &Engine, least: usize) -> Result<Vec<Device>> {
    let open = |selector: &String| {
        let device = engine.open(selector)?;
        println!("using {}", device.info());
        Ok(device)
    };
    selectors(least)?.iter().map(open).collect()
}

/// As [`open`], for a program that works on any number: those named, or else two.
pub fn open_any(engine: &Engine) -> Result<Vec<Device>> {
    open(engine, if selectors(0)?.is_empty() { 2 } else { 1 })
}

/// The selectors are dealt out among a node's ranks. With none, the communicator chooses.
#[cfg(feature = "mpi")]
pub fn open_for_rank(engine: &Engine, comm: &clferry::mpi::Communicator) -> Result<Device> {
    let named = selectors(0)?;
    let device = named
        .iter()
        .cycle()
        .nth(comm.node_rank())
        .map_or_else(|| comm.open_device(), |own| engine.open(own))?;
    println!("rank {} uses {}", comm.rank(), device.info());
    Ok(device)
}

/// The value of an argument `--name=value`.
pub fn option(name: &str) -> Option<String> {
    std::env::args().find_map(|arg| arg.strip_prefix(&format!("--{name}=")).map(str::to_owned))
}
