//! Finds the devices of all platforms, once per process.

use std::ptr::null_mut;
use std::sync::Mutex;

use cl3::device::*;
use cl3::error_codes::CL_DEVICE_NOT_FOUND;
use cl3::platform::CL_PLATFORM_NAME;

use super::Raw;
use super::call::{UNKNOWN, api, text};
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::driver::info::{DeviceInfo, DeviceKind, format_uuid};
use crate::driver::list::devices;
use crate::driver::quirks::Quirks;

const CL_DEVICE_NUM_P2P_DEVICES_AMD: u32 = 0x4088;
const CL_DEVICE_P2P_DEVICES_AMD: u32 = 0x4089;

/// The description of an app's device. A sub-device has its parent's.
pub fn info_of(mut device: Raw) -> Result<&'static DeviceInfo> {
    /// Devices of drivers that the app's loader knows and ours does not.
    static UNLISTED: Mutex<Vec<&DeviceInfo>> = Mutex::new(Vec::new());
    loop {
        let mut unlisted = lock(&UNLISTED);
        let mut known = devices().unwrap_or_default().iter().chain(unlisted.iter().copied());
        if let Some(info) = known.find(|info| info.handle == device as usize) {
            return Ok(info);
        }
        match parent_of(device) {
            Some(parent) => device = parent,
            None => unlisted.push(Box::leak(Box::new(describe(device)?))),
        }
    }
}

/// The device that a sub-device was cut from.
pub(super) fn parent_of(device: Raw) -> Option<Raw> {
    match cl_value!(&UNKNOWN, clGetDeviceInfo(device, CL_DEVICE_PARENT_DEVICE)) {
        Ok(parent @ 1usize..) => Some(parent as Raw),
        _ => None,
    }
}

pub fn enumerate() -> Result<Vec<DeviceInfo>> {
    api()?;
    let asking = DeviceInfo::named("a platform", DeviceKind::Other);
    let platforms = handles(|room, to, count| cl!(&asking, clGetPlatformIDs(room, to, count)));
    let mut found = Vec::new();
    for platform in platforms.unwrap_or_default() {
        let listed = handles(|room, to, count| {
            cl!(&asking, clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, room, to, count))
        });
        let devices = listed.unwrap_or_else(|error| {
            if !matches!(error, Error::Driver { code: CL_DEVICE_NOT_FOUND, .. }) {
                log::warn!("leaving out a platform: {error}");
            }
            Vec::new()
        });
        for device in devices {
            match describe(device) {
                Ok(info) => found.push(DeviceInfo { index: found.len(), ..info }),
                Err(error) => log::warn!("leaving out a device: {error}"),
            }
        }
    }
    if found.is_empty() { Err(Error::NoDriver) } else { Ok(found) }
}

fn handles(ask: impl Fn(u32, *mut Raw, *mut u32) -> Result<()>) -> Result<Vec<Raw>> {
    let mut count = 0;
    ask(0, null_mut(), &raw mut count)?;
    let mut handles = vec![null_mut(); count as usize];
    if count > 0 {
        ask(count, handles.as_mut_ptr(), null_mut())?;
    }
    Ok(handles)
}

/// The kind of a device that has these bits in its `CL_DEVICE_TYPE`.
pub fn kind_of(device_type: u64) -> DeviceKind {
    match device_type {
        // A simulator that claims every type at once runs on the CPU.
        bits if bits & CL_DEVICE_TYPE_CPU != 0 => DeviceKind::Cpu,
        bits if bits & CL_DEVICE_TYPE_GPU != 0 => DeviceKind::Gpu,
        _ => DeviceKind::Other,
    }
}

fn describe(device: Raw) -> Result<DeviceInfo> {
    let asking = &*UNKNOWN;
    let string = |what| cl_bytes!(asking, clGetDeviceInfo(device, what)).map(text);
    let long = |what| -> Result<u64> { cl_value!(asking, clGetDeviceInfo(device, what)) };
    let word = |what| -> Result<u32> { cl_value!(asking, clGetDeviceInfo(device, what)) };

    let kind = kind_of(long(CL_DEVICE_TYPE)?);
    let platform_handle: usize = cl_value!(asking, clGetDeviceInfo(device, CL_DEVICE_PLATFORM))?;
    let platform =
        text(cl_bytes!(asking, clGetPlatformInfo(platform_handle as Raw, CL_PLATFORM_NAME))?);
    let driver = string(CL_DRIVER_VERSION)?;
    let mut info = DeviceInfo {
        vendor: string(CL_DEVICE_VENDOR)?,
        vendor_id: word(CL_DEVICE_VENDOR_ID)?,

        memory: long(CL_DEVICE_GLOBAL_MEM_SIZE)?,
        max_allocation: long(CL_DEVICE_MAX_MEM_ALLOC_SIZE)?,
        extensions: string(CL_DEVICE_EXTENSIONS)?,
        handle: device as usize,
        platform_handle,
        quirks: Quirks::of(&platform, kind, &driver),
        driver,
        platform,
        has_opencl: true,
        largest_work_group: cl_value!(
            asking,
            clGetDeviceInfo(device, CL_DEVICE_MAX_WORK_GROUP_SIZE)
        )?,
        ..DeviceInfo::named(&string(CL_DEVICE_NAME)?, kind)
    };
    info.shares_host_memory |= word(CL_DEVICE_HOST_UNIFIED_MEMORY).is_ok_and(|yes| yes != 0);
    if info.has_extension("cl_khr_device_uuid") {
        let uuid: Result<[u8; 16]> = cl_value!(asking, clGetDeviceInfo(device, CL_DEVICE_UUID_KHR));
        info.uuid = uuid.ok().and_then(|uuid| format_uuid(&uuid));
    }
    info.pci_address = pci_address(&info).map(|[domain, bus, slot, function]| {
        format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}")
    });
    // The extension is always there; only the list says whether it is any good.
    if info.has_extension("cl_amd_copy_buffer_p2p")
        && word(CL_DEVICE_NUM_P2P_DEVICES_AMD).is_ok_and(|n| n > 0)
    {
        let list = cl_bytes!(asking, clGetDeviceInfo(device, CL_DEVICE_P2P_DEVICES_AMD))
            .unwrap_or_default();
        info.amd_peers = list.as_chunks().0.iter().copied().map(usize::from_ne_bytes).collect();
    }
    Ok(info)
}

fn pci_address(info: &DeviceInfo) -> Option<[u32; 4]> {
    let device = info.handle as Raw;
    if info.has_extension("cl_khr_pci_bus_info") {
        cl_value!(info, clGetDeviceInfo(device, CL_DEVICE_PCI_BUS_INFO_KHR)).ok()
    } else if info.has_extension("cl_amd_device_attribute_query") {
        let topology: [u8; 24] =
            cl_value!(info, clGetDeviceInfo(device, CL_DEVICE_TOPOLOGY_AMD)).ok()?;
        let [.., bus, slot, function] = topology.map(u32::from);
        Some([0, bus, slot, function])
    } else {
        None
    }
}
