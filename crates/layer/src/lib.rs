//! An OpenCL loader layer that speeds up a program's reads and writes of pageable memory. It pins the
//! ranges that recur, and hands other long calls to clferry.
//!
//! The loader calls the functions in our table in place of the driver's. Each either takes its call,
//! or passes it on unchanged. Anything doubtful is passed on, so error codes are the driver's own.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]
// Unless it says otherwise, an unsafe block passes the program's arguments on to the driver, or reads
// them as the OpenCL specification defines.
#![allow(clippy::undocumented_unsafe_blocks)]

/// Calls the next layer, or the driver.
macro_rules! next {
    ($name:ident($($arg:expr),* $(,)?)) => {{
        let function = $crate::next_table().$name.expect("a loader fills the whole table");
        unsafe { function($($arg),*) }
    }};
}

/// Asks a `clGet…Info` function for a value of fixed size. It gives `None` if that fails.
macro_rules! info {
    ($name:ident($object:expr, $what:expr) -> $type:ty) => {{
        let mut value = <$type>::default();
        let (size, to) = (size_of::<$type>(), (&raw mut value).cast());
        (next!($name($object, $what, size, to, std::ptr::null_mut())) == 0).then_some(value)
    }};
}

mod command;
mod counters;
mod creation;
mod detour;
mod device;
mod driver_memory;
mod engine;
mod events;
mod host_pointers;
mod objects;
mod pins;
mod reads_and_writes;
mod relays;
mod take;
mod threshold;
mod traffic;
mod transfer;

use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::cl_layer::{CL_LAYER_API_VERSION, CL_LAYER_API_VERSION_100, CL_LAYER_NAME};
use opencl_sys::{CL_INVALID_VALUE, CL_SUCCESS};

/// Any OpenCL handle, or a host pointer.
type Raw = *mut c_void;

const TABLE_ENTRIES: usize = size_of::<cl_icd_dispatch>() / size_of::<usize>();

/// The next layer's table and ours. A process may hold two loaders, as one with PyOpenCL's wheel does,
/// and each initialises us. Either's table leads to the same drivers, so the first is kept.
static TABLES: OnceLock<[cl_icd_dispatch; 2]> = OnceLock::new();

fn next_table() -> &'static cl_icd_dispatch {
    &TABLES.get().expect("the loader initialises a layer before it calls it")[0]
}

fn our_table() -> cl_icd_dispatch {
    // SAFETY: a table holds only optional function pointers.
    let mut table: cl_icd_dispatch = unsafe { std::mem::zeroed() };
    creation::install(&mut table);
    driver_memory::install(&mut table);
    events::install(&mut table);
    host_pointers::install(&mut table);
    objects::install(&mut table);
    reads_and_writes::install(&mut table);
    traffic::install(&mut table);
    table
}

/// Keeps the library that holds this function loaded for good. A program may close its loader and open
/// it again, while our tables, threads and exit handlers stay.
fn keep_loaded(function: usize) {
    // SAFETY: `dladdr` takes any address, and `RTLD_NOLOAD` loads nothing new.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(function as Raw, &raw mut found) != 0 {
            libc::dlopen(
                found.dli_fname,
                libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE,
            );
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Writes a result that the caller may not have asked for.
unsafe fn store<T>(to: *mut T, value: T) {
    if !to.is_null() {
        unsafe { to.write_unaligned(value) };
    }
}

/// The loader's first question.
///
/// # Safety
/// The arguments are as for any `clGet…Info` function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clGetLayerInfo(what: u32, room: usize, to: Raw, size: *mut usize) -> i32 {
    let value: &[u8] = match what {
        CL_LAYER_API_VERSION => &CL_LAYER_API_VERSION_100.to_ne_bytes(),
        CL_LAYER_NAME => b"clferry\0",
        _ => return CL_INVALID_VALUE,
    };
    if !to.is_null() {
        if room < value.len() {
            return CL_INVALID_VALUE;
        }
        unsafe { to.cast::<u8>().copy_from(value.as_ptr(), value.len()) };
    }
    unsafe { store(size, value.len()) };
    CL_SUCCESS
}

/// Takes the next layer's table, and gives ours. The loader skips us for the entries that are null.
///
/// # Safety
/// `next` has `entries` function pointers, and the results can be written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayer(
    entries: u32,
    next: *const usize,
    our_entries: *mut u32,
    ours: *mut *const cl_icd_dispatch,
) -> i32 {
    let entries = TABLE_ENTRIES.min(entries as usize);
    let next = unsafe { std::slice::from_raw_parts(next, entries) };
    let tables = TABLES.get_or_init(|| {
        next.iter().copied().chain([our_table as *const () as usize]).for_each(keep_loaded);
        // SAFETY: a table holds only optional function pointers.
        let mut theirs: cl_icd_dispatch = unsafe { std::mem::zeroed() };
        unsafe { (&raw mut theirs).cast::<usize>().copy_from(next.as_ptr(), entries) };
        counters::start();
        [theirs, our_table()]
    });
    unsafe {
        store(our_entries, entries as u32);
        store(ours, &tables[1]);
    }
    CL_SUCCESS
}

/// Newer loaders reject a layer that lacks this function.
///
/// # Safety
/// As for [`clInitLayer`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clInitLayerWithProperties(
    entries: u32,
    next: *const usize,
    our_entries: *mut u32,
    ours: *mut *const cl_icd_dispatch,
    _properties: *const c_void,
) -> i32 {
    unsafe { clInitLayer(entries, next, our_entries, ours) }
}

/// Our exit handlers do the cleaning up, since older loaders never call this.
#[unsafe(no_mangle)]
pub extern "C" fn clDeinitLayer() -> i32 {
    CL_SUCCESS
}
