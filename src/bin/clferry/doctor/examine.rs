//! What `doctor` measures of each device, and of each pair.

use anyhow::{Result, ensure};
use clferry::{DeviceInfo, DeviceKind, Engine};
use serde::Serialize;

use super::system::{Slot, System};
use crate::bench::app::ceiling::Ceiling;
use crate::bench::app::device::AppDevice;
use crate::bench::app::pair::Pair;
use crate::bench::model::measure::{best_seconds, median_seconds};
use crate::pattern::Pattern;
use crate::raw::Mem;
use crate::size::MIB;

#[derive(Serialize)]
pub struct DeviceReport {
    #[serde(skip)]
    pub info: &'static DeviceInfo,
    pub device: String,
    pub driver: &'static str,
    #[serde(flatten)]
    pub slot: Slot,
    pub pinned: Option<Speeds>,
    pub pageable: Option<Speeds>,
    pub error: Option<String>,
}

/// By the driver's own blocking calls.
#[derive(Clone, Copy, Serialize)]
pub struct Speeds {
    pub up_gb_per_s: f64,
    pub down_gb_per_s: f64,
}

#[derive(Default, Serialize)]
pub struct PairReport {
    pub from: String,
    pub to: String,
    pub same_gpu: bool,
    pub bytes: Option<usize>,
    pub route: Option<&'static str>,
    pub other_routes: Vec<Loser>,
    /// For the source, and for the destination: `yes`, `no` or `not needed`, if it is known.
    pub pool_pinned: [Option<&'static str>; 2],
    pub gb_per_s: Option<f64>,
    pub ceiling_gb_per_s: Option<f64>,
    pub share_of_ceiling: Option<f64>,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct Loser {
    pub route: &'static str,
    pub reason: &'static str,
}

/// The length of a pool's slab.
const SLAB: usize = 16 * MIB;

fn speeds(side: &AppDevice, host: &mut [u8]) -> Result<Speeds> {
    let (mem, gigabytes, host) =
        (side.queue.alloc(host.len())?, host.len() as f64 / 1e9, std::cell::RefCell::new(host));
    Ok(Speeds {
        up_gb_per_s: gigabytes
            / best_seconds(|| side.queue.write(&mem, 0, &host.borrow()).and(side.wait()))?,
        down_gb_per_s: gigabytes
            / best_seconds(|| side.queue.read(&mem, 0, &mut host.borrow_mut()))?,
    })
}

pub fn device(engine: &Engine, system: &System, info: &'static DeviceInfo) -> DeviceReport {
    let slot = || info.pci_address.as_ref().map(|address| system.slot(address)).unwrap_or_default();
    let measure = || -> Result<_> {
        let side = AppDevice::open(engine, info)?;
        let pageable = speeds(&side, &mut vec![1; SLAB])?;
        let pinned = speeds(&side, &mut side.queue.alloc_pinned(SLAB)?)?;
        // At once, since an idle card slows its link.
        Ok((Some(pinned), Some(pageable), slot(), None))
    };
    let (pinned, pageable, slot, error) =
        measure().unwrap_or_else(|error| (None, None, slot(), Some(format!("{error:#}"))));
    DeviceReport {
        info,
        device: info.index.to_string(),
        driver: &info.driver,
        slot,
        pinned,
        pageable,
        error,
    }
}

/// No query tells whether a device treats memory as pinned. So its speed with that memory, `found`,
/// is compared with its speeds with its own pinned memory and with pageable memory.
fn pinned_verdict(
    kind: DeviceKind,
    [pinned, pageable]: [Option<Speeds>; 2],
    found: Speeds,
) -> Option<&'static str> {
    let rate = |speeds: Speeds| (speeds.up_gb_per_s * speeds.down_gb_per_s).sqrt();
    match (pinned.map(rate), pageable.map(rate)) {
        _ if kind == DeviceKind::Cpu => Some("not needed"),
        (Some(pinned), Some(pageable)) if pinned > 1.3 * pageable => {
            Some(if rate(found) > (pinned * pageable).sqrt() { "yes" } else { "no" })
        }
        _ => None,
    }
}

pub fn pair(engine: &Engine, ends: [&DeviceReport; 2]) -> PairReport {
    let [from, to] = ends.map(|end| end.device.clone());
    let same_gpu = from == to && !ends[0].info.shares_host_memory;
    let mut report = PairReport { from, to, same_gpu, ..PairReport::default() };
    report.error = measure_pair(engine, ends, &mut report).err().map(|error| format!("{error:#}"));
    report
}

fn measure_pair(engine: &Engine, ends: [&DeviceReport; 2], report: &mut PairReport) -> Result<()> {
    let (from, to) =
        (&AppDevice::open(engine, ends[0].info)?, &AppDevice::open(engine, ends[1].info)?);
    engine.calibrate(&from.device, &to.device)?;
    // As long as a copy can be that takes about 20 ms.
    let affordable = 0.02 / engine.estimate(&from.device, &to.device, 64 * MIB)?.time.as_secs_f64()
        * (64 * MIB) as f64;
    let room = ends[0].info.max_allocation.min(ends[1].info.max_allocation);
    let len = 1 << (affordable as u64).clamp(4 << 20, 256 << 20).min(room).ilog2();

    let (x, y) = (from.device.alloc::<u8>(len)?, to.device.alloc::<u8>(len)?);
    for candidate in engine.explain(&x, &y)? {
        match (candidate.route.name(), candidate.chosen) {
            (route, true) => report.route = Some(route),
            (route, false) => report.other_routes.push(Loser { route, reason: candidate.reason }),
        }
    }
    // Host buffers are allocated and pinned as the pool's slabs are.
    let slab = if ends[0].info.kind == DeviceKind::Cpu { to } else { from }
        .device
        .alloc_host::<u8>(SLAB)?;
    for (index, side) in [from, to].into_iter().enumerate() {
        let (end, found) = (ends[index], slab.write_with(|bytes| speeds(side, bytes))??);
        report.pool_pinned[index] =
            pinned_verdict(end.info.kind, [end.pinned, end.pageable], found);
    }

    let (pair, pattern) =
        (Pair { from, to, src: Mem::of(&x)?, dst: Mem::of(&y)?, len }, Pattern::fresh());
    let ceiling = median_seconds(Ceiling::find(&pair)?.method().run)?;
    from.fill(&pair.src, len, pattern)?;
    let time = median_seconds(|| Ok(engine.copy(&x, &y)?.wait()?))?;
    ensure!(to.holds(&pair.dst, len, pattern)?, "a copy gave wrong bytes");
    (report.bytes, report.share_of_ceiling) = (Some(len), Some(ceiling / time));
    [report.gb_per_s, report.ceiling_gb_per_s] =
        [time, ceiling].map(|time| Some(len as f64 / time / 1e9));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cpu_needs_no_pinning() {
        let speed = |rate| Speeds { up_gb_per_s: rate, down_gb_per_s: rate };
        let table = [
            (DeviceKind::Cpu, 40.0, 10.0, Some("not needed")),
            (DeviceKind::Gpu, 40.0, 35.0, Some("yes")),
            (DeviceKind::Gpu, 40.0, 12.0, Some("no")),
            // An integrated GPU may be as fast with either kind of memory, and then nothing shows.
            (DeviceKind::Gpu, 11.0, 11.0, None),
        ];
        for (kind, pinned, found, verdict) in table {
            let own = [Some(speed(pinned)), Some(speed(10.0))];
            assert_eq!(pinned_verdict(kind, own, speed(found)), verdict);
        }
    }
}
