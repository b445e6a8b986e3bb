//! Which two devices to use when the user names fewer.

use anyhow::Result;
use clferry::{DeviceInfo, DeviceKind};

#[derive(clap::Args)]
pub struct Ends {
    /// The source device
    #[arg(long, value_name = "DEVICE")]
    pub from: Option<String>,
    /// The destination device
    #[arg(long, value_name = "DEVICE")]
    pub to: Option<String>,
}

type Info = &'static DeviceInfo;

impl Ends {
    fn named(&self) -> Result<[Option<Info>; 2]> {
        let find = |selector: &Option<String>| selector.as_deref().map(clferry::find).transpose();
        Ok([find(&self.from)?, find(&self.to)?])
    }

    /// The first two GPUs, or the only one twice. With no GPU, likewise of all devices.
    pub fn one_pair(&self) -> Result<[Info; 2]> {
        let mut usual = openable()?;
        if usual.iter().any(|info| info.kind == DeviceKind::Gpu) {
            usual.retain(|info| info.kind == DeviceKind::Gpu);
        }
        let partner =
            |of: Info| usual.iter().copied().find(|info| info.index != of.index).unwrap_or(of);
        Ok(match self.named()? {
            [Some(from), Some(to)] => [from, to],
            [None, Some(to)] => [partner(to), to],
            [from, None] => {
                let from = from.unwrap_or(usual[0]);
                [from, partner(from)]
            }
        })
    }

    /// Every ordered pair that fits what was named, each device with itself included.
    pub fn all_pairs(&self) -> Result<Vec<[Info; 2]>> {
        let devices = openable()?;
        let [from, to] =
            self.named()?.map(|named| named.map_or(devices.clone(), |info| vec![info]));
        Ok(from.iter().flat_map(|&from| to.iter().map(move |&to| [from, to])).collect())
    }
}

/// Each device of `pairs` once, by index.
pub fn members(pairs: &[[Info; 2]]) -> Vec<Info> {
    let mut devices: Vec<_> = pairs.iter().flatten().copied().collect();
    devices.sort_by_key(|info| info.index);
    devices.dedup_by_key(|info| info.index);
    devices
}

pub fn openable() -> Result<Vec<Info>> {
    let devices: Vec<_> = clferry::devices()?.iter().filter(|info| info.has_opencl).collect();
    if devices.is_empty() { Err(clferry::Error::NoDriver.into()) } else { Ok(devices) }
}
