//! Chooses a device for each rank on a node.

use rustc_hash::FxHashSet;

use crate::driver::info::{DeviceInfo, DeviceKind};

/// Assigns the GPUs round-robin, discrete cards first, or all devices if there is no GPU. A card
/// that several drivers offer counts once, under the first of them.
pub fn device_for_rank(devices: &[DeviceInfo], node_rank: usize) -> Option<&DeviceInfo> {
    let mut usable: Vec<_> = devices.iter().filter(|info| info.has_opencl).collect();
    if usable.iter().any(|info| info.kind == DeviceKind::Gpu) {
        let mut seen = FxHashSet::default();
        usable.retain(|info| info.kind == DeviceKind::Gpu);
        usable.retain(|info| info.pci_address.as_ref().is_none_or(|at| seen.insert(at.clone())));
        usable.sort_by_key(|info| info.shares_host_memory);
    }
    Some(usable[node_rank.checked_rem(usable.len())?])
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a kind, optionally followed by `@` and a PCI address.
    fn describe((index, text): (usize, &str)) -> DeviceInfo {
        let (kind, address) = text.split_once('@').map_or((text, None), |(a, b)| (a, Some(b)));
        DeviceInfo {
            index,
            has_opencl: kind != "cuda-only",
            shares_host_memory: matches!(kind, "cpu" | "integrated"),
            pci_address: address.map(str::to_owned),
            ..DeviceInfo::named(kind, if kind == "cpu" { DeviceKind::Cpu } else { DeviceKind::Gpu })
        }
    }

    #[test]
    fn ranks_get_discrete_cards_first_and_each_card_counts_once() {
        let table: [(&str, &[usize]); 9] = [
            ("", &[]),
            ("cuda-only@1", &[]),
            ("cpu cpu cuda-only@1", &[0, 1, 0, 1]),
            ("cpu integrated@0", &[1, 1, 1, 1]),
            ("integrated@0 card@1 cpu card@2", &[1, 3, 0, 1]),
            ("card@1 card@1 card@2 card@2", &[0, 2, 0, 2]),
            ("card@1 card@2 card@2 card@1", &[0, 1, 0, 1]),
            ("integrated@0 integrated@0 card@1", &[2, 0, 2, 0]),
            ("card card card@1", &[0, 1, 2, 0]),
        ];
        for (node, expected) in table {
            let devices: Vec<_> = node.split_whitespace().enumerate().map(describe).collect();
            let chosen = (0..4).filter_map(|rank| device_for_rank(&devices, rank));
            assert_eq!(chosen.map(|info| info.index).collect::<Vec<_>>(), expected, "{node}");
        }
    }
}
