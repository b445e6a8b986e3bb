//! Turns what a user types into one device of the list.

use crate::base::error::{Error, Result};
use crate::driver::info::{DeviceInfo, DeviceKind};

const MAKERS: [(&str, u32); 3] = [("nvidia", 0x10de), ("amd", 0x1002), ("intel", 0x8086)];

/// What people call a driver, and part of its platform's name.
const PLATFORM_NAMES: [(&str, &str); 2] =
    [("pocl", "portable computing language"), ("rocm", "amd accelerated")];

pub fn select<'a>(devices: &'a [DeviceInfo], selector: &str) -> Result<&'a DeviceInfo> {
    let found = matches(devices, &selector.trim().to_lowercase());
    let selector = selector.to_owned();
    match found[..] {
        [device] => Ok(device),
        [] => {
            let candidates = devices.iter().map(ToString::to_string).collect();
            Err(Error::UnknownDevice { selector, candidates })
        }
        _ => {
            let candidates = found.iter().map(ToString::to_string).collect();
            Err(Error::AmbiguousDevice { selector, candidates })
        }
    }
}

fn matches<'a>(devices: &'a [DeviceInfo], text: &str) -> Vec<&'a DeviceInfo> {
    let all = |test: &dyn Fn(&DeviceInfo) -> bool| devices.iter().filter(|d| test(d)).collect();
    if text.is_empty() {
        return Vec::new();
    }
    // A short number is only ever an index: a mistyped `5` must not pick an `avx512` device.
    if let Ok(index) = text.parse::<usize>()
        && (index < devices.len() || text.len() < 3)
    {
        return all(&|device| device.index == index);
    }
    if let Some((name, number)) = text.split_once(':')
        && let (Some(family), Ok(number)) = (family(devices, name), number.parse())
    {
        return family.into_iter().skip(number).take(1).collect();
    }
    family(devices, text).unwrap_or_else(|| {
        let named: Vec<_> = all(&|device| device.name.to_lowercase() == text);
        if !named.is_empty() {
            return named;
        }
        let found: Vec<_> = all(&|device| {
            device.name.to_lowercase().contains(text)
                || has_uuid(device, text)
                || has_pci_address(device, text)
        });
        if found.is_empty() { of_platform(devices, text) } else { found }
    })
}

/// The devices of the platform that `text` names, or with a suffix such as `:1` only that one.
fn of_platform<'a>(devices: &'a [DeviceInfo], text: &str) -> Vec<&'a DeviceInfo> {
    let (name, number) =
        text.split_once(':').map_or((text, None), |(name, number)| (name, Some(number)));
    let name = PLATFORM_NAMES.iter().find(|known| known.0 == name).map_or(name, |known| known.1);
    let members = devices
        .iter()
        .filter(|device| !name.is_empty() && device.platform.to_lowercase().contains(name));
    // A maker's name counts its devices in another order, which `family` has tried.
    let is_maker = MAKERS.iter().any(|maker| maker.0 == name);
    let fits = |index: usize| !is_maker && number.is_none_or(|number| number.parse() == Ok(index));
    members.enumerate().filter(|&(index, _)| fits(index)).map(|(_, device)| device).collect()
}

/// The devices that `gpu`, `cpu` or a maker's name counts through, GPUs first.
fn family<'a>(devices: &'a [DeviceInfo], name: &str) -> Option<Vec<&'a DeviceInfo>> {
    let mut members: Vec<_> = match name {
        "gpu" => devices.iter().filter(|device| device.kind == DeviceKind::Gpu).collect(),
        "cpu" => devices.iter().filter(|device| device.kind == DeviceKind::Cpu).collect(),
        "other" => devices.iter().filter(|device| device.kind == DeviceKind::Other).collect(),
        _ => {
            let &(_, id) = MAKERS.iter().find(|(maker, _)| *maker == name)?;
            // PoCL reports the processor's maker, but nobody means it by `amd:0`.
            let made = |device: &&DeviceInfo| match device.kind {
                DeviceKind::Cpu => device.platform.to_lowercase().contains(name),
                _ => device.vendor_id == id,
            };
            devices.iter().filter(made).collect()
        }
    };
    members.sort_by_key(|device| device.kind != DeviceKind::Gpu);
    Some(members)
}

/// Whole, or its first eight digits or more; `nvidia-smi` puts `GPU-` in front.
fn has_uuid(device: &DeviceInfo, text: &str) -> bool {
    let digits = text.trim_start_matches("gpu-").replace('-', "");
    let starts = |uuid: &String| uuid.replace('-', "").starts_with(&digits);
    digits.len() >= 8 && device.uuid.as_ref().is_some_and(starts)
}

/// With a domain of any width, or with none as `lspci` prints it.
fn has_pci_address(device: &DeviceInfo, text: &str) -> bool {
    let numbers = |address: &str| -> Option<Vec<u32>> {
        address.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect()
    };
    match (device.pci_address.as_deref().and_then(numbers), numbers(text)) {
        (Some(own), Some(asked)) => asked.len() >= 3 && own.ends_with(&asked),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine() -> Vec<DeviceInfo> {
        let rows = [
            ("cpu-avx512-AMD EPYC", DeviceKind::Cpu, 0x1002, "Portable Computing Language"),
            ("Xeon", DeviceKind::Cpu, 0x8086, "Intel(R) OpenCL"),
            ("GeForce RTX 3090", DeviceKind::Gpu, 0x10de, "NVIDIA CUDA"),
            ("GeForce RTX 3090 Ti", DeviceKind::Gpu, 0x10de, "NVIDIA CUDA"),
            ("gfx1100", DeviceKind::Gpu, 0x1002, "AMD Accelerated Parallel Processing"),
            ("Arc A770", DeviceKind::Gpu, 0x8086, "Intel(R) OpenCL Graphics"),
        ];
        let describe =
            |(index, (name, kind, vendor_id, platform)): (_, (_, _, _, &str))| DeviceInfo {
                index,
                vendor_id,
                platform: platform.to_owned(),
                uuid: Some(format!("abcdef0{index}-e0b6-089f-b8b0-9dbda05b1423")),
                pci_address: Some(format!("0000:{index}b:00.0")),
                ..DeviceInfo::named(name, kind)
            };
        rows.into_iter().enumerate().map(describe).collect()
    }

    #[test]
    fn every_form_of_selector_finds_its_device() {
        let table = [
            ("4", 4),
            (" GPU:0 ", 2),
            ("cpu:1", 1),
            ("NVIDIA:1", 3),
            ("amd:0", 4),
            ("amd", 4),
            ("intel:0", 5),
            ("intel:1", 1),
            ("epyc", 0),
            ("PoCL", 0),
            ("pocl:0", 0),
            ("rocm", 4),
            ("cuda:1", 3),
            ("opencl graphics", 5),
            ("770", 5),
            ("geforce rtx 3090", 2),
            ("GPU-ABCDEF03-E0B6-089F-B8B0-9DBDA05B1423", 3),
            ("abcdef02", 2),
            ("0000:4B:00.0", 4),
            ("00000000:4b:00.0", 4),
            ("3b:00.0", 3),
        ];
        for (selector, index) in table {
            assert_eq!(select(&machine(), selector).unwrap().index, index, "{selector}");
        }
    }

    #[test]
    fn an_unknown_selector_lists_every_device() {
        for selector in ["", "12", "gpu:4", "amd:1", "gpu:-1", "voodoo", "pocl:1", ":0", "00.0"] {
            let error = select(&machine(), selector).unwrap_err();
            assert!(
                matches!(&error, Error::UnknownDevice { candidates, .. } if candidates.len() == 6),
                "{selector}: {error}"
            );
        }
    }

    #[test]
    fn an_ambiguous_selector_lists_only_its_matches() {
        for selector in ["3090", "nvidia"] {
            let text = select(&machine(), selector).unwrap_err().to_string();
            assert!(text.contains("device 2:") && text.contains("device 3:"), "{text}");
            assert!(!text.contains("gfx1100"), "{text}");
        }
    }
}
