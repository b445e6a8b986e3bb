//! Knows which memory a driver has mapped or allocated. The driver reaches that at full speed already,
//! and the CPU may not be able to reach it at all.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::traffic::Call;
use crate::{Raw, engine, lock};

/// For each start, the length of each mapping or SVM allocation there.
static RANGES: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

pub fn install(table: &mut cl_icd_dispatch) {
    table.clEnqueueMapBuffer = Some(clEnqueueMapBuffer);
    table.clEnqueueUnmapMemObject = Some(clEnqueueUnmapMemObject);
    table.clSVMAlloc = Some(clSVMAlloc);
    table.clSVMFree = Some(clSVMFree);
}

pub fn contains(context: Raw, device: Raw, address: usize) -> bool {
    is_mapped_or_svm(address) || is_intel_usm(context, device, address)
}

/// Intel's reads and writes take its unified shared memory for a host pointer, a device's own included.
fn is_intel_usm(context: Raw, device: Raw, address: usize) -> bool {
    type GetInfo = unsafe extern "C" fn(Raw, usize, u32, usize, *mut u32, *mut usize) -> i32;
    let platform = info!(clGetDeviceInfo(device, CL_DEVICE_PLATFORM) -> usize).unwrap_or(0);
    let name = c"clGetMemAllocInfoINTEL".as_ptr();
    let function = next!(clGetExtensionFunctionAddressForPlatform(platform as Raw, name));
    // SAFETY: the extension gives the function this type, and null becomes `None`.
    let Some(get_info) = (unsafe { std::mem::transmute::<Raw, Option<GetInfo>>(function) }) else {
        return false;
    };
    let (mut kind, size) = (CL_MEM_TYPE_UNKNOWN_INTEL, size_of::<u32>());
    unsafe { get_info(context, address, CL_MEM_ALLOC_TYPE_INTEL, size, &raw mut kind, null_mut()) };
    kind != CL_MEM_TYPE_UNKNOWN_INTEL
}

fn is_mapped_or_svm(address: usize) -> bool {
    let ranges = lock(&RANGES);
    let nearest = ranges.range(..=address).next_back();
    nearest.is_some_and(|(start, lengths)| lengths.iter().any(|&len| address - start < len))
}

fn add(start: Raw, len: usize) -> Raw {
    if !start.is_null() && !engine::is_own_call() {
        lock(&RANGES).entry(start as usize).or_default().push(len);
    }
    start
}

fn remove(start: Raw) {
    if !engine::is_own_call() {
        let mut ranges = lock(&RANGES);
        if ranges
            .get_mut(&(start as usize))
            .is_some_and(|all| all.pop().is_some() && all.is_empty())
        {
            ranges.remove(&(start as usize));
        }
    }
}

unsafe extern "C" fn clEnqueueMapBuffer(
    queue: Raw,
    buffer: Raw,
    blocking: u32,
    flags: u64,
    offset: usize,
    size: usize,
    count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
    code: *mut i32,
) -> Raw {
    let _call = Call::enter(queue);
    let start = next!(clEnqueueMapBuffer(
        queue, buffer, blocking, flags, offset, size, count, wait_list, event, code
    ));
    add(start, size)
}

unsafe extern "C" fn clEnqueueUnmapMemObject(
    queue: Raw,
    mem: Raw,
    start: Raw,
    count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
) -> i32 {
    let _call = Call::enter(queue);
    remove(start);
    next!(clEnqueueUnmapMemObject(queue, mem, start, count, wait_list, event))
}

unsafe extern "C" fn clSVMAlloc(context: Raw, flags: u64, size: usize, alignment: u32) -> Raw {
    add(next!(clSVMAlloc(context, flags, size, alignment)), size)
}

unsafe extern "C" fn clSVMFree(context: Raw, start: Raw) {
    remove(start);
    next!(clSVMFree(context, start));
}
