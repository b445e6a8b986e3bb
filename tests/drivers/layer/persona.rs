//! Makes PoCL pose as another driver.
//!
//! | Setting | Effect |
//! |---|---|
//! | `platform NAME` | the platform's name, which selects the library's quirks |
//! | `platform-N NAME` | the same, for device N alone |
//! | `integrated` | the GPUs claim to share the host's memory |
//! | `no-compiler` | every program fails to build |
//! | `gpus N` | the first N devices are discrete GPUs, with UUIDs and PCI addresses |
//! | `name TEXT`, `vendor NUMBER` | those GPUs' name and maker |
//! | `pageable MICROSECONDS` | a read or write takes that much longer unless its context has mapped the memory |
//! | `old-pages` | pins go stale as on a card; see `pins.rs` |
//! | `most BYTES` | the largest allocation |
//! | `shadow` | `USE_HOST_PTR` buffers are copies, brought into step only by maps |
//! | `fussy` | rectangle commands give `CL_INVALID_VALUE` |
//! | `mipmaps` | every image has four levels; the fourth words of origins add up in the count `levels` |
//! | `usm` | every odd address is Intel's USM on the device |
//! | `lazy` | no command runs until its queue is flushed |
//! | `broken` | a first platform that answers every question with an error |
//! | `peaks` | prints at exit how many objects were live at once |
//! | `watch` | counts `violations` |

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::commands::queue_info;
use crate::host_memory::Owners;
use crate::peers::amd_peers;
use crate::rules::{count, setting};
use crate::{Raw, answer, pins, put};

const BROKEN_PLATFORM: Raw = std::ptr::without_provenance_mut(8);

static DEVICES: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// The host memory that each shadowing buffer stands for.
static SHADOWS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// The offset and length of a writable mapping.
type Writable = Option<(usize, usize)>;
static SHADOW_MAPS: Mutex<Vec<(usize, Writable)>> = Mutex::new(Vec::new());

pub fn number(name: &str) -> Option<u64> {
    setting(name).map(|value| value.parse().unwrap())
}

/// Devices are numbered as they are first listed, which is the library's order.
pub fn index_of(device: Raw) -> usize {
    let mut devices = DEVICES.lock().unwrap();
    devices.iter().position(|&known| known == device as usize).unwrap_or_else(|| {
        devices.push(device as usize);
        devices.len() - 1
    })
}

pub fn shadowed(mem: Raw) -> Option<Raw> {
    SHADOWS.lock().unwrap().get(&(mem as usize)).map(|&host| host as Raw)
}

pub fn note_map(start: Raw, writable: Writable) {
    SHADOW_MAPS.lock().unwrap().push((start as usize, writable));
}

pub fn take_map(start: Raw) -> Writable {
    let mut maps = SHADOW_MAPS.lock().unwrap();
    let at = maps.iter().position(|map| map.0 == start as usize).unwrap();
    maps.remove(at).1
}

pub fn is_gpu(device: usize) -> bool {
    (device as u64) < number("gpus").unwrap_or(0)
}

pub fn platform_of(device: usize) -> String {
    setting(&format!("platform-{device}")).or_else(|| setting("platform")).unwrap_or_default()
}

/// Reads the level as a driver does for a mipmapped 3D image.
pub fn note_level(origin: *const usize) {
    if setting("mipmaps").is_some() {
        count("levels", unsafe { *origin.add(3) }.min(1000) as i64);
    }
}

/// The buffer offset that a copy to or from an image really uses. ROCm drops its remainder.
pub fn image_copy_offset(queue: Raw, offset: usize) -> usize {
    let is_rocm = platform_of(index_of(queue_info(queue, CL_QUEUE_DEVICE))).contains("AMD");
    if is_rocm { offset & !3 } else { offset }
}

pub extern "C" fn usm_info(
    _context: Raw,
    address: usize,
    _what: u32,
    room: usize,
    to: Raw,
    size: *mut usize,
) -> i32 {
    let kind = if address % 2 == 1 { CL_MEM_TYPE_DEVICE_INTEL } else { CL_MEM_TYPE_UNKNOWN_INTEL };
    answer(&kind.to_ne_bytes(), room, to, size)
}

thread_local! {
    /// PoCL has one platform, so the name to give for it is that of the device last asked about.
    static LAST_DEVICE: std::cell::Cell<usize> = const { std::cell::Cell::new(0) };
}

pub fn create_buffer(context: Raw, flags: u64, len: usize, host: Raw, code: *mut i32) -> Raw {
    let checked = crate::host_memory::check_buffer(context, flags, len, host as usize);
    let Ok(mut flags) = checked.map_err(|refusal| put(code, refusal)) else { return null_mut() };
    if number("most").is_some_and(|most| len as u64 > most) {
        put(code, CL_INVALID_BUFFER_SIZE);
        return null_mut();
    }
    let shadows = flags & CL_MEM_USE_HOST_PTR != 0 && setting("shadow").is_some();
    if shadows {
        flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
        count("shadows", 1);
    }
    let owners = Owners::of_context(context);
    let used = pins::look_up(owners, host as usize, len).0;
    let mem = next!(clCreateBuffer(context, flags, len, used as Raw, code));
    pins::note_created(mem, owners, host as usize, len);
    let mut all = SHADOWS.lock().unwrap();
    all.remove(&(mem as usize));
    all.extend(shadows.then_some((mem as usize, host as usize)));
    mem
}

extern "C" fn platforms(room: u32, to: *mut Raw, found: *mut u32) -> i32 {
    if setting("broken").is_none() {
        return next!(clGetPlatformIDs(room, to, found));
    }
    let mut real = 0;
    next!(clGetPlatformIDs(0, null_mut(), &raw mut real));
    put(found, real + 1);
    put(to, BROKEN_PLATFORM);
    if room > 1 { next!(clGetPlatformIDs(room - 1, to.add(1), null_mut())) } else { 0 }
}

extern "C" fn devices(platform: Raw, kind: u64, room: u32, to: *mut Raw, found: *mut u32) -> i32 {
    if platform == BROKEN_PLATFORM {
        return CL_OUT_OF_HOST_MEMORY;
    }
    let code = next!(clGetDeviceIDs(platform, kind, room, to, found));
    (0..room as usize)
        .filter(|_| code == 0 && found.is_null())
        .for_each(|i| _ = index_of(unsafe { *to.add(i) }));
    code
}

extern "C" fn platform_info(
    platform: Raw,
    what: u32,
    room: usize,
    to: Raw,
    size: *mut usize,
) -> i32 {
    match platform_of(LAST_DEVICE.get()) {
        name if !name.is_empty() && what == CL_PLATFORM_NAME => {
            answer(format!("{name}\0").as_bytes(), room, to, size)
        }
        _ => next!(clGetPlatformInfo(platform, what, room, to, size)),
    }
}

extern "C" fn device_info(device: Raw, what: u32, room: usize, to: Raw, size: *mut usize) -> i32 {
    let index = index_of(device);
    let gpu = is_gpu(index);
    LAST_DEVICE.set(index);
    let value = match (what, number("most")) {
        (CL_DEVICE_MAX_MEM_ALLOC_SIZE, Some(most)) => most.to_ne_bytes().into(),
        (CL_DEVICE_TYPE, _) if gpu => CL_DEVICE_TYPE_GPU.to_ne_bytes().into(),
        (CL_DEVICE_NAME, _) if gpu && let Some(name) = setting("name") => {
            format!("{name}\0").into_bytes()
        }
        (CL_DEVICE_VENDOR_ID, _) if gpu && let Some(id) = number("vendor") => {
            (id as u32).to_ne_bytes().into()
        }
        (CL_DEVICE_HOST_UNIFIED_MEMORY, _) if gpu => {
            u32::from(setting("integrated").is_some()).to_ne_bytes().into()
        }
        (CL_DEVICE_EXTENSIONS, _) if gpu => {
            b"cl_khr_device_uuid cl_khr_pci_bus_info cl_amd_copy_buffer_p2p\0".into()
        }
        (0x4088, _) if gpu => (amd_peers(index).len() as u32).to_ne_bytes().into(),
        (0x4089, _) if gpu => {
            let devices = DEVICES.lock().unwrap();
            amd_peers(index).iter().flat_map(|&peer| devices[peer].to_ne_bytes()).collect()
        }
        (CL_DEVICE_UUID_KHR, _) if gpu => vec![0xa0 + index as u8; 16],
        (CL_DEVICE_PCI_BUS_INFO_KHR, _) if gpu => {
            bytemuck::bytes_of(&[0, 0x10 + index as u32, 0, 0]).into()
        }
        _ => return next!(clGetDeviceInfo(device, what, room, to, size)),
    };
    answer(&value, room, to, size)
}

extern "C" fn image_info(image: Raw, what: u32, room: usize, to: Raw, size: *mut usize) -> i32 {
    match what == CL_IMAGE_NUM_MIP_LEVELS && setting("mipmaps").is_some() {
        true => answer(&4u32.to_ne_bytes(), room, to, size),
        false => next!(clGetImageInfo(image, what, room, to, size)),
    }
}

extern "C" fn create_image(
    context: Raw,
    flags: u64,
    format: *const cl_image_format,
    shape: *const cl_image_desc,
    host: Raw,
    code: *mut i32,
) -> Raw {
    // Only a 2D image with a pitch is looked up, since its length is plain.
    let len =
        unsafe { shape.as_ref() }.map_or(0, |shape| shape.image_row_pitch * shape.image_height);
    let host = pins::look_up(Owners::of_context(context), host as usize, len).0;
    next!(clCreateImage(context, flags, format, shape, host as Raw, code))
}

pub fn install(table: &mut cl_icd_dispatch) {
    table.clCreateImage = Some(create_image);
    table.clGetImageInfo = Some(image_info);
    table.clGetPlatformIDs = Some(platforms);
    table.clGetDeviceIDs = Some(devices);
    table.clGetPlatformInfo = Some(platform_info);
    table.clGetDeviceInfo = Some(device_info);
}
