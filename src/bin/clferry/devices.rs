//! `clferry devices`.

use anyhow::Result;
use clferry::DeviceInfo;
use serde::Serialize;

use crate::{output, size};

#[derive(clap::Args)]
pub struct Options {
    /// List only the devices that this fits, such as gpu, nvidia, pocl or part of a name
    device: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Described {
    index: usize,
    name: &'static str,
    kind: String,
    vendor: &'static str,
    platform: &'static str,
    driver: &'static str,
    memory_bytes: u64,
    max_allocation_bytes: u64,
    shares_host_memory: bool,
    uuid: Option<&'static str>,
    pci_address: Option<&'static str>,
    has_opencl: bool,
    cuda_ordinal: Option<u32>,
}

impl From<&'static DeviceInfo> for Described {
    fn from(info: &'static DeviceInfo) -> Self {
        Self {
            index: info.index,
            name: &info.name,
            kind: info.kind.to_string(),
            vendor: &info.vendor,
            platform: &info.platform,
            driver: &info.driver,
            memory_bytes: info.memory,
            max_allocation_bytes: info.max_allocation,
            shares_host_memory: info.shares_host_memory,
            uuid: info.uuid.as_deref(),
            pci_address: info.pci_address.as_deref(),
            has_opencl: info.has_opencl,
            cuda_ordinal: info.cuda_ordinal,
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let devices = clferry::devices()?;
    let listed: Vec<_> = match options.device.as_deref().map(clferry::find) {
        None => devices.iter().collect(),
        Some(Err(clferry::Error::AmbiguousDevice { candidates, .. })) => {
            devices.iter().filter(|info| candidates.contains(&info.to_string())).collect()
        }
        Some(found) => vec![found?],
    };
    if options.json {
        let results: Vec<_> = listed.into_iter().map(Described::from).collect();
        return output::json(&serde_json::json!({ "results": results }));
    }
    let row = |info: &DeviceInfo| {
        let among_kind = devices[..info.index].iter().filter(|other| other.kind == info.kind);
        let known = |text: &Option<String>| text.clone().unwrap_or_else(|| "-".into());
        vec![
            info.index.to_string(),
            format!("{}:{}", info.kind, among_kind.count()),
            size::show(info.memory as usize),
            info.platform.clone(),
            known(&info.pci_address),
            known(&info.uuid.as_ref().map(|uuid| uuid.chars().take(8).collect())),
            info.name.clone(),
        ]
    };
    // The name comes last, so that a long one does not push the other columns off the screen.
    let header = ["#", "kind", "memory", "platform", "PCI", "UUID", "name"];
    output::data(output::table(&header, header.len(), listed.into_iter().map(row)))
}
