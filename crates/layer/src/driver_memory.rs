//! Knows which memory a driver has mapped, allocated, or been given for a buffer. The driver reaches that at
//! full speed already, the CPU may not be able to reach it at all, and a pin of ours must not lie over it.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::traffic::Call;
use crate::{Raw, device, engine, lock, pins};

/// For each start, the length of each mapping or SVM allocation there.
static RANGES: Mutex<BTreeMap<usize, Vec<usize>>> = Mutex::new(BTreeMap::new());

/// For each start and end, how many [`Listing`]s have them.
type List = Mutex<BTreeMap<[usize; 2], usize>>;

/// The memory of objects with `CL_MEM_USE_HOST_PTR`.
static WRAPPED: List = Mutex::new(BTreeMap::new());
/// The host memory of commands in queues that the program has released.
static IN_RELEASED_QUEUES: List = Mutex::new(BTreeMap::new());

pub fn install(table: &mut cl_icd_dispatch) {
    table.clEnqueueMapBuffer = Some(clEnqueueMapBuffer);
    table.clEnqueueMapImage = Some(clEnqueueMapImage);
    table.clEnqueueUnmapMemObject = Some(clEnqueueUnmapMemObject);
    table.clSVMAlloc = Some(clSVMAlloc);
    table.clSVMFree = Some(clSVMFree);
}

pub fn contains(context: Raw, device: Raw, address: usize) -> bool {
    is_mapped_or_svm(address) || is_intel_usm(context, device, address)
}

pub fn overlaps(bytes: &Range<usize>) -> bool {
    let reaches = |(start, lengths): (&usize, &Vec<usize>)| {
        lengths.iter().any(|len| start + len > bytes.start)
    };
    lock(&RANGES).range(..bytes.end).any(reaches)
        || is_wrapped(bytes)
        || is_listed(&IN_RELEASED_QUEUES, bytes)
}

pub fn is_wrapped(bytes: &Range<usize>) -> bool {
    is_listed(&WRAPPED, bytes)
}

fn is_listed(list: &List, bytes: &Range<usize>) -> bool {
    lock(list).range(..[bytes.end, 0]).any(|([_, end], _)| *end > bytes.start)
}

/// Keeps new pins off some bytes, until it drops.
pub struct Listing {
    list: &'static List,
    key: [usize; 2],
}

impl Listing {
    pub fn wrapped(bytes: Range<usize>) -> Self {
        Self::new(&WRAPPED, bytes)
    }

    pub fn in_released_queue(bytes: Range<usize>) -> Self {
        Self::new(&IN_RELEASED_QUEUES, bytes)
    }

    fn new(list: &'static List, bytes: Range<usize>) -> Self {
        let key = [bytes.start, bytes.end];
        *lock(list).entry(key).or_default() += 1;
        Self { list, key }
    }

    pub fn last_as_long_as(self, mem: Raw) {
        unsafe extern "C" fn unlist(_: Raw, listing: Raw) {
            // SAFETY: it is the box from below, and a destructor is called once.
            drop(unsafe { Box::from_raw(listing.cast::<Listing>()) });
        }
        let listing = Box::into_raw(Box::new(self)).cast();
        next!(clSetMemObjectDestructorCallback(mem, Some(unlist), listing));
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if let Entry::Occupied(mut count) = lock(self.list).entry(self.key) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }
}

/// Intel's reads and writes take its unified shared memory for a host pointer, a device's own included.
fn is_intel_usm(context: Raw, device: Raw, address: usize) -> bool {
    type GetInfo = unsafe extern "C" fn(Raw, usize, u32, usize, *mut u32, *mut usize) -> i32;
    let platform = device::platform(device).unwrap_or(null_mut());
    let name = c"clGetMemAllocInfoINTEL".as_ptr();
    let function = next!(clGetExtensionFunctionAddressForPlatform(platform, name));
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

unsafe extern "C" fn clEnqueueMapImage(
    queue: Raw,
    image: Raw,
    blocking: u32,
    flags: u64,
    origin: *const usize,
    region: *const usize,
    row_pitch: *mut usize,
    slice_pitch: *mut usize,
    count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
    code: *mut i32,
) -> Raw {
    let _call = Call::enter(queue);
    let start = next!(clEnqueueMapImage(
        queue,
        image,
        blocking,
        flags,
        origin,
        region,
        row_pitch,
        slice_pitch,
        count,
        wait_list,
        event,
        code
    ));
    if start.is_null() {
        return start;
    }
    let [_, height, depth] = unsafe { *region.cast::<[usize; 3]>() };
    let [row, slice] =
        [row_pitch, slice_pitch].map(|pitch| unsafe { pitch.as_ref() }.map_or(0, |pitch| *pitch));
    add(start, (row * height).max(slice * depth))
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
    pins::end_stale();
    add(next!(clSVMAlloc(context, flags, size, alignment)), size)
}

unsafe extern "C" fn clSVMFree(context: Raw, start: Raw) {
    remove(start);
    next!(clSVMFree(context, start));
}
