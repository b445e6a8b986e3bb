//! Counts the references that the program holds, and lets the making and setting up of objects fail.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::rules::{count, fails};
use crate::{Raw, persona, put};

pub fn create(
    call: &'static str,
    kind: &'static str,
    code: *mut i32,
    make: impl FnOnce() -> Raw,
) -> Raw {
    if fails(call) {
        put(code, CL_OUT_OF_RESOURCES);
        return null_mut();
    }
    let made = make();
    count(kind, (!made.is_null()).into());
    made
}

macro_rules! constructors {
    ($table:ident: $($kind:literal $name:ident($($arg:ident: $type:ty),*);)*) => {$(
        extern "C" fn $name($($arg: $type,)* code: *mut i32) -> Raw {
            create(stringify!($name), $kind, code, || next!($name($($arg,)* code)))
        }
        $table.$name = Some($name);
    )*};
}

macro_rules! references {
    ($table:ident: $($kind:literal $name:ident $change:literal;)*) => {$(
        extern "C" fn $name(object: Raw) -> i32 {
            let code = next!($name(object));
            count($kind, if code == 0 { $change } else { 0 });
            code
        }
        $table.$name = Some($name);
    )*};
}

/// Rules know a buffer in host memory by the name `pinning`, and any other as `clCreateBuffer`.
extern "C" fn create_buffer(
    context: Raw,
    flags: u64,
    len: usize,
    host: Raw,
    code: *mut i32,
) -> Raw {
    let pins = flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_USE_HOST_PTR) != 0;
    let call = if pins { "pinning" } else { "clCreateBuffer" };
    create(call, "mems", code, || persona::create_buffer(context, flags, len, host, code))
}

type Notify = Option<unsafe extern "C" fn(*const c_char, *const c_void, usize, Raw)>;

extern "C" fn build_program(
    program: Raw,
    n: u32,
    devices: *const Raw,
    options: *const c_char,
    notify: Option<unsafe extern "C" fn(Raw, Raw)>,
    data: Raw,
) -> i32 {
    let _build = crate::compiler::Build::begin();
    if fails("clBuildProgram") {
        return CL_OUT_OF_RESOURCES;
    }
    if crate::rules::setting("no-compiler").is_some() {
        return CL_BUILD_PROGRAM_FAILURE;
    }
    // PoCL would refuse Intel's option.
    const PAST_4_GIB: &str = "-cl-intel-greater-than-4GB-buffer-required";
    let options = if options.is_null() { c"" } else { unsafe { CStr::from_ptr(options) } };
    let options = options.to_str().unwrap();
    count("builds past 4 GiB", options.contains(PAST_4_GIB).into());
    let options = CString::new(options.replace(PAST_4_GIB, "")).unwrap();
    next!(clBuildProgram(program, n, devices, options.as_ptr(), notify, data))
}

extern "C" fn set_argument(kernel: Raw, index: u32, len: usize, value: *const c_void) -> i32 {
    if fails("clSetKernelArg") {
        return CL_OUT_OF_RESOURCES;
    }
    next!(clSetKernelArg(kernel, index, len, value))
}

pub fn install(table: &mut cl_icd_dispatch) {
    table.clBuildProgram = Some(build_program);
    table.clSetKernelArg = Some(set_argument);
    table.clCreateBuffer = Some(create_buffer);
    constructors! { table:
        "contexts" clCreateContext(properties: *const isize, n: u32, devices: *const Raw, notify: Notify, data: Raw);
        "queues" clCreateCommandQueue(context: Raw, device: Raw, properties: u64);
        "mems" clCreateSubBuffer(mem: Raw, flags: u64, kind: u32, region: *const c_void);
        "events" clCreateUserEvent(context: Raw);
        "code" clCreateProgramWithSource(context: Raw, n: u32, texts: *mut *const c_char, lens: *const usize);
        "code" clCreateKernel(program: Raw, name: *const c_char);
    }
    references! { table:
        "contexts" clRetainContext 1;
        "contexts" clReleaseContext -1;
        "queues" clRetainCommandQueue 1;
        "queues" clReleaseCommandQueue -1;
        "mems" clRetainMemObject 1;
        "mems" clReleaseMemObject -1;
        "events" clRetainEvent 1;
        "events" clReleaseEvent -1;
        "code" clReleaseProgram -1;
        "code" clReleaseKernel -1;
    }
}
