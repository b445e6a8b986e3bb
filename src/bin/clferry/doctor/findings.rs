//! Turns what was read and measured into problems, each with its remedy. It is all pure.

use clferry::DeviceKind;
use serde::Serialize;

use super::compute_mode::ComputeMode;
use super::examine::{DeviceReport, PairReport};
use super::system::{AMD, Card, NVIDIA};
use crate::size::{self, MIB};

#[derive(Serialize)]
pub struct Finding {
    pub kind: &'static str,
    pub problem: String,
    pub remedy: &'static str,
}

pub struct Facts<'a> {
    pub devices: &'a [DeviceReport],
    pub pairs: &'a [PairReport],
    pub cards: &'a [Card],
    /// The index and mode of each GPU that is not in the default compute mode.
    pub compute_modes: &'a [(usize, ComputeMode)],
    pub locked_memory_limit: Option<u64>,
    pub built_with_cuda: bool,
}

/// The pool's default budget.
const POOL: usize = 128 * MIB;
const LOW_SHARE: f64 = 0.6;
/// Below this many GB/s, as on PCIe 3, a card's kernels are many times faster than its link.
const SLOW_LINK: f64 = 16.0;

pub fn findings(facts: &Facts<'_>) -> Vec<Finding> {
    let mut all = Vec::new();
    let mut add = |kind, problem, remedy| all.push(Finding { kind, problem, remedy });
    let gpus = || facts.devices.iter().filter(|device| device.info.kind == DeviceKind::Gpu);

    if facts.devices.is_empty() {
        add(
            "no-driver",
            "No OpenCL device was found, so nothing was measured.".into(),
            "Install an OpenCL loader and your device's OpenCL driver. The error on stderr names the packages.",
        );
    }
    for (device, mode) in facts.compute_modes {
        let effect = match mode {
            ComputeMode::ExclusiveProcess => {
                "exclusive-process compute mode. Other processes, such as MPI ranks, cannot use it at the same time, and the driver may refuse the further contexts that clferry creates"
            }
            ComputeMode::Prohibited => {
                "prohibited compute mode, so no process can create a context on it"
            }
        };
        add(
            "compute-mode",
            format!("Device {device} is in {effect}."),
            "As root, run `nvidia-smi --compute-mode=DEFAULT`; `--id=PCI_ADDRESS` limits that to one GPU. On a cluster, ask the scheduler or the administrator for the default mode.",
        );
    }
    for DeviceReport { device, slot, info, error, .. } in facts.devices {
        let (now, most) = (slot.link_now, slot.link_most);
        if now.lanes_worth().zip(most.lanes_worth()).is_some_and(|(now, most)| now < most) {
            add(
                "narrow-link",
                format!("Device {device} runs at {now} under load, but can do {most}."),
                "Move it to a slot that is wired for that, reseat it and any riser, and check the firmware's PCIe generation and lane sharing.",
            );
        }
        let peers = gpus().filter(|other| other.info.vendor_id == info.vendor_id).count();
        if slot.iommu == Some(true) && info.kind == DeviceKind::Gpu && peers > 1 {
            add(
                "iommu",
                format!(
                    "An IOMMU translates the addresses of device {device}, which can make peer copies slow, wrong or refused."
                ),
                "On bare metal, boot with iommu=pt or turn the IOMMU off, and turn ACS off on PCIe switches. Until then, a direction that fails its probe goes staged.",
            );
        }
        if let Some(error) = error {
            add(
                "failure",
                format!("Device {device} could not be measured: {error}"),
                "Run `clferry check` to test the driver.",
            );
        }
    }
    for PairReport { from, to, pool_pinned, share_of_ceiling, error, .. } in facts.pairs {
        for (device, _) in
            [from, to].into_iter().zip(pool_pinned).filter(|end| *end.1 == Some("no"))
        {
            add(
                "unpinned-pool",
                format!(
                    "Between {from} and {to}, device {device} reaches the pool no faster than pageable memory."
                ),
                "Raise the locked-memory limit, and update the driver. A warning on stderr says if it refused to pin.",
            );
        }
        if let Some(share) = share_of_ceiling.filter(|share| *share < LOW_SHARE) {
            add(
                "below-ceiling",
                format!(
                    "From {from} to {to}, copies reach only {:.0}% of the speed of a plain read and write at once.",
                    100.0 * share
                ),
                "The host relays each chunk, so leave it a free core, on the devices' NUMA node (numactl), and stop other work.",
            );
        }
        if let Some(error) = error {
            add(
                "failure",
                format!("Copies from {from} to {to} failed: {error}"),
                "Run `clferry check` to test the driver.",
            );
        }
    }
    for pair in facts.pairs.iter().filter(|pair| pair.route == Some("staged")) {
        let is_card =
            |end: &String| gpus().any(|gpu| gpu.device == *end && !gpu.info.shares_host_memory);
        let PairReport { from, to, .. } = pair;
        if let Some(rate) =
            pair.ceiling_gb_per_s.filter(|&rate| rate < SLOW_LINK && is_card(from) && is_card(to))
        {
            add(
                "slow-link",
                format!(
                    "From {from} to {to}, the link carries only {rate:.1} GB/s, so compression is likely to gain."
                ),
                "Try your data with `clferry bench --case compress --input FILE`, and set CLFERRY_COMPRESS=auto if it gains.",
            );
        }
    }
    if let Some(limit) =
        facts.locked_memory_limit.filter(|&limit| limit < POOL as u64 && gpus().next().is_some())
    {
        add(
            "locked-memory",
            format!(
                "Locked memory is limited to {}, and the pool may pin {}. Some drivers, and MPI over InfiniBand, count against that limit.",
                size::show(limit as usize),
                size::show(POOL)
            ),
            "Raise it: `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or `docker run --ulimit memlock=-1`.",
        );
    }
    for Card { address, vendor_id } in facts.cards {
        // A driver that gives no address may be offering any card of its maker's.
        let offered = gpus().any(|gpu| {
            gpu.info
                .pci_address
                .as_ref()
                .map_or(gpu.info.vendor_id == *vendor_id, |own| own == address)
        });
        let remedy = match *vendor_id {
            NVIDIA => {
                "Install NVIDIA's OpenCL driver, and put the line libnvidia-opencl.so.1 in /etc/OpenCL/vendors/nvidia.icd. Check CUDA_VISIBLE_DEVICES, OCL_ICD_VENDORS and OCL_ICD_FILENAMES."
            }
            AMD => {
                "Install ROCm's OpenCL runtime, or Mesa's with RUSTICL_ENABLE=radeonsi, and join the group render."
            }
            _ => "Install Intel's compute runtime (intel-opencl-icd), and join the group render.",
        };
        if !offered {
            add(
                "unregistered-gpu",
                format!("No OpenCL driver offers the GPU at {address}."),
                remedy,
            );
        }
    }
    let vendors = || {
        facts.cards.iter().map(|card| card.vendor_id).chain(gpus().map(|gpu| gpu.info.vendor_id))
    };
    if !facts.built_with_cuda && vendors().any(|vendor| vendor == NVIDIA) {
        add("no-cuda", "This build lacks the feature `cuda`, so copies between NVIDIA contexts go through the host.".into(),
            "Build with `--features cuda`. It needs no toolkit.");
    }
    all
}
