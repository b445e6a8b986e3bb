//! A stand-in for `libcuda`, for machines with no NVIDIA GPU. It is loaded as the real one is, and
//! ends the process when a documented rule is broken: the current context, access per direction,
//! the order of teardown.
//!
//! `TEST_CUDA` holds settings, separated by spaces. `A>B` is the direction from GPU A to GPU B.
//!
//! | Setting | Effect |
//! |---|---|
//! | `gpus=N` | N GPUs, in the reverse of the test layer's order |
//! | `old` | the driver is for CUDA 11.2 |
//! | `exclusive:A`, `prohibited:A` | GPU A reports that compute mode |
//! | `closed:A>B` | no peer access |
//! | `drops:A>B` | peer copies report success and write nothing |
//! | `blind:A>B` | memory that B imports from A's process shows only zeros |
//! | `slow-link` | copies to and from the host take 5 ms per MiB |
//! | `slow-copies` | long copies between device memory take 150 ms |
//! | `hangs:A>B` | peer copies never end |
//! | `slow:A>B` | peer copies take 1 ms and 20 ms per MiB |
//!
//! Device addresses cannot be touched by the host, and work runs only once it is asked after.
#![allow(unsafe_code, non_snake_case, missing_docs, clippy::missing_safety_doc)]
// Every unsafe block reads or writes a caller's pointers as the CUDA API defines.
#![allow(clippy::undocumented_unsafe_blocks, clippy::unwrap_used, clippy::not_unsafe_ptr_arg_deref)]

/// Defines driver functions. Each has the state, is counted, and succeeds unless it returns a code.
macro_rules! driver {
    ($(fn $name:ident($state:ident $(, $arg:ident: $type:ty)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name($($arg: $type),*) -> u32 {
            let $state = &mut *$crate::STATE.lock().unwrap();
            assert!($state.started || $crate::NEED_NO_START.contains(&stringify!($name)), "cuInit comes first");
            if $state.refused == stringify!($name) || $state.fails(stringify!($name)) {
                $state.count("fired");
                return $crate::OUT_OF_MEMORY;
            }
            *$state.counts.entry(stringify!($name)).or_default() += 1;
            $state.capture.note_call(stringify!($name));
            #[allow(unused_unsafe)]
            let () = unsafe { $body };
            0
        }
    )*};
}

mod capture;
mod contexts;
mod kernels;
mod memory;
mod streams;

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, Mutex};

const NEED_NO_START: [&str; 2] = ["cuInit", "cuDriverGetVersion"];

const OUT_OF_MEMORY: u32 = 2;

/// Parts of the names of calls that `fail` passes over, since nothing can undo their failure.
const UNFAILING: [&str; 7] =
    ["Current", "Destroy", "Free", "Release", "Unload", "Unmap", "Unregister"];

#[derive(Default)]
pub struct State {
    started: bool,
    /// The function that fails, and does nothing.
    refused: String,
    /// An order from `cuda_tell`, and how many more calls it takes to fire.
    order: Option<(String, usize)>,
    last_handle: usize,
    counts: BTreeMap<&'static str, i64>,
    capture: capture::Capture,
    contexts: contexts::Contexts,
    kernels: kernels::Kernels,
    memory: memory::Memory,
    streams: streams::Streams,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

impl State {
    fn handle(&mut self) -> usize {
        self.last_handle += 16;
        self.last_handle
    }

    /// Counts a call against the order, if that is of this kind, and says whether it fires.
    fn is_due(&mut self, kind: &str) -> bool {
        let Some((_, left)) = self.order.as_mut().filter(|order| order.0 == kind) else {
            return false;
        };
        *left -= 1;
        self.order.take_if(|order| order.1 == 0).is_some()
    }

    fn fails(&mut self, call: &str) -> bool {
        !UNFAILING.iter().any(|part| call.contains(part)) && self.is_due("fail")
    }

    fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }
}

fn gpus() -> i32 {
    let settings = std::env::var("TEST_CUDA").unwrap_or_default();
    settings
        .split(' ')
        .find_map(|word| word.strip_prefix("gpus="))
        .map_or(0, |count| count.parse().unwrap())
}

/// The test layer's number for a GPU.
fn layer_index(ordinal: i32) -> i32 {
    gpus() - 1 - ordinal
}

fn direction_is(fault: &str, from: i32, to: i32) -> bool {
    is_set(&format!("{fault}:{}>{}", layer_index(from), layer_index(to)))
}

fn is_set(wanted: &str) -> bool {
    std::env::var("TEST_CUDA").unwrap_or_default().split(' ').any(|word| word == wanted)
}

unsafe fn put_text(to: *mut c_char, text: &str) {
    unsafe { to.cast::<u8>().copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
}

driver! {
    fn cuInit(state, _flags: u32) {
        if gpus() == 0 {
            return 100;
        }
        state.started = true;
    }
    fn cuDriverGetVersion(_state, version: *mut i32) { *version = if is_set("old") { 11020 } else { 12000 } }
    fn cuDeviceGetCount(_state, count: *mut i32) { *count = gpus() }
    fn cuDeviceGetName(_state, name: *mut c_char, _room: i32, _gpu: i32) { put_text(name, "Stand-in GPU") }
    fn cuDeviceTotalMem_v2(_state, bytes: *mut usize, _gpu: i32) { *bytes = 1 << 32 }
    fn cuDeviceGetUuid_v2(_state, uuid: *mut [u8; 16], gpu: i32) { *uuid = [0xa0 + layer_index(gpu) as u8; 16] }
    fn cuDeviceGetAttribute(_state, value: *mut i32, attribute: u32, gpu: i32) {
        assert_eq!(attribute, 20, "only CU_DEVICE_ATTRIBUTE_COMPUTE_MODE is known");
        let is = |mode| is_set(&format!("{mode}:{}", layer_index(gpu)));
        *value = if is("exclusive") { 3 } else if is("prohibited") { 2 } else { 0 };
    }
    fn cuDeviceGetPCIBusId(_state, address: *mut c_char, _room: i32, gpu: i32) {
        put_text(address, &format!("0000:{:02X}:00.0", 0x10 + layer_index(gpu)));
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(_code: u32, name: *mut *const c_char) -> u32 {
    unsafe { *name = c"CUDA_ERROR_FROM_THE_STAND_IN".as_ptr() };
    0
}

/// Reads a count: of calls by a function's name, of `fired` faults, of `direct` or `probing` peer
/// copies, of copies with `unpinned` host memory, or of `live` objects.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_count(name: *const c_char) -> i64 {
    let state = STATE.lock().unwrap();
    match unsafe { CStr::from_ptr(name) }.to_str().unwrap() {
        "live" => {
            (state.contexts.live()
                + state.kernels.live()
                + state.memory.live()
                + state.streams.live()) as i64
        }
        name => state.counts.get(name).copied().unwrap_or(0),
    }
}

/// Makes the function of this name fail from now on, and no other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_refuse(name: *const c_char) -> i64 {
    STATE.lock().unwrap().refused = unsafe { CStr::from_ptr(name) }.to_str().unwrap().into();
    0
}

/// `fail nth=N` fails the Nth call from now. The Nth copy or kernel from now does nothing and fails its
/// stream after `late nth=N`, and waits after `hold nth=N`. `clear` ends all three.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuda_tell(order: *const c_char) -> i64 {
    let state = &mut *STATE.lock().unwrap();
    match unsafe { CStr::from_ptr(order) }.to_str().unwrap().split_once(" nth=") {
        Some((kind, nth)) => state.order = Some((kind.into(), nth.parse().unwrap())),
        None => {
            state.order = None;
            state.streams.mend();
        }
    }
    0
}
