//! Creation with `CL_MEM_COPY_HOST_PTR`. The driver creates the object without that flag, clferry
//! fills it, and the flag is put back when the program asks.

use std::collections::BTreeMap;
use std::ptr::null_mut;
use std::sync::Mutex;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::host_pointers::{self, pixel_size};
use crate::pins::HostRange;
use crate::threshold::Blocking;
use crate::transfer::Request;
use crate::{Raw, counters, engine, lock, objects, reads_and_writes, store, threshold};
use clferry::untyped::Direction;
use clferry::untyped::layer::summary::Reason;

/// The objects that we have filled, each with the flags that the driver would have reported.
static FILLED: Mutex<BTreeMap<usize, u64>> = Mutex::new(BTreeMap::new());

pub fn install(table: &mut cl_icd_dispatch) {
    table.clCreateBuffer = Some(clCreateBuffer);
    table.clCreateBufferWithProperties = Some(clCreateBufferWithProperties);
    table.clCreateImage = Some(clCreateImage);
    table.clGetMemObjectInfo = Some(clGetMemObjectInfo);
}

/// `create` calls the driver with flags, a host pointer and a place for the code. `size` is
/// the object's bytes, and `describe` gives the write that fills it.
unsafe fn create_and_fill(
    context: Raw,
    (flags, size, host, code): (u64, usize, Raw, *mut i32),
    create: impl Fn(u64, Raw, *mut i32) -> Raw,
    describe: impl Fn(Raw) -> Option<Request>,
) -> Raw {
    if flags & CL_MEM_COPY_HOST_PTR == 0 || engine::is_own_call() {
        return create(flags, host, code);
    }
    let take = || {
        if flags & (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR) != 0 {
            return Err(Reason::InHostMemory);
        }
        // With several devices, the query fails for lack of room. Only the driver knows where the
        // object should then go.
        let id = objects::holds_context(context)
            .then(|| info!(clGetContextInfo(context, CL_CONTEXT_DEVICES) -> usize))
            .flatten()
            .ok_or(Reason::Unusual)?;
        let whole = Request::linear(null_mut(), 0, size, host, Direction::Write);
        let device = whole.worthwhile_on(context, id as Raw, Blocking::Yes)?;
        let mem = create(flags & !CL_MEM_COPY_HOST_PTR, null_mut(), null_mut());
        if mem.is_null() {
            return Err(Reason::Unusual);
        }
        let transfer = describe(mem).and_then(|request| Some((request, request.adopt(&device)?)));
        let filled =
            transfer.ok_or(Reason::Unusual).and_then(|(request, transfer)| request.run(transfer));
        filled
            .and_then(|()| remember(mem, reported_flags(context, flags)))
            .inspect_err(|_| _ = next!(clReleaseMemObject(mem)))
    };
    match if threshold::is_too_short(size) {
        Err(Reason::Short)
    } else {
        engine::as_own_calls(take)
    } {
        Ok(mem) => {
            unsafe { store(code, CL_SUCCESS) };
            mem
        }
        Err(reason) => {
            counters::count_passed(reason, size);
            create(flags, host, code)
        }
    }
}

/// Some drivers add the default access to the flags that they were given, so a buffer of one byte is asked.
fn reported_flags(context: Raw, flags: u64) -> u64 {
    let byte = next!(clCreateBuffer(context, flags, 1, [0u8].as_mut_ptr().cast(), null_mut()));
    let reported = info!(clGetMemObjectInfo(byte, CL_MEM_FLAGS) -> u64);
    next!(clReleaseMemObject(byte));
    reported.unwrap_or(flags)
}

fn remember(mem: Raw, flags: u64) -> Result<Raw, Reason> {
    extern "C" fn forget(mem: Raw, _: Raw) {
        lock(&FILLED).remove(&(mem as usize));
    }
    if next!(clSetMemObjectDestructorCallback(mem, Some(forget), null_mut())) != CL_SUCCESS {
        return Err(Reason::Failed);
    }
    lock(&FILLED).insert(mem as usize, flags);
    Ok(mem)
}

unsafe extern "C" fn clCreateBuffer(
    context: Raw,
    flags: u64,
    size: usize,
    host: Raw,
    code: *mut i32,
) -> Raw {
    let create = |flags, host: Raw, code| {
        host_pointers::create(flags, HostRange::linear(host as usize, size), |host| {
            next!(clCreateBuffer(context, flags, size, host, code))
        })
    };
    let describe = |mem| Some(Request::linear(mem, 0, size, host, Direction::Write));
    unsafe { create_and_fill(context, (flags, size, host, code), create, describe) }
}

unsafe extern "C" fn clCreateBufferWithProperties(
    context: Raw,
    properties: *const u64,
    flags: u64,
    size: usize,
    host: Raw,
    code: *mut i32,
) -> Raw {
    let create = |flags, host: Raw, code| {
        host_pointers::create(flags, HostRange::linear(host as usize, size), |host| {
            next!(clCreateBufferWithProperties(context, properties, flags, size, host, code))
        })
    };
    if unsafe { properties.as_ref() }.is_some_and(|&first| first != 0) {
        return create(flags, host, code);
    }
    let describe = |mem| Some(Request::linear(mem, 0, size, host, Direction::Write));
    unsafe { create_and_fill(context, (flags, size, host, code), create, describe) }
}

unsafe extern "C" fn clCreateImage(
    context: Raw,
    flags: u64,
    format: *const cl_image_format,
    description: *const cl_image_desc,
    host: Raw,
    code: *mut i32,
) -> Raw {
    let create = |flags, host, code| {
        let range = host_pointers::described_image_range(host, format, description);
        host_pointers::create(flags, range, |host| {
            next!(clCreateImage(context, flags, format, description, host, code))
        })
    };
    // An image's pitches can be asked for later, and must be 0 without a host pointer.
    let plain = unsafe { description.as_ref().zip(format.as_ref()) }.filter(|(own, _)| {
        own.image_row_pitch | own.image_slice_pitch == 0
            && own.buffer.is_null()
            && own.num_mip_levels == 0
    });
    let Some((region, pixel_size)) =
        plain.and_then(|(own, format)| region_of(own).zip(pixel_size(format)))
    else {
        return create(flags, host, code);
    };
    let size = region.into_iter().fold(pixel_size, usize::saturating_mul);
    let describe =
        |mem| reads_and_writes::pixels(mem, [0; 3], region, [0; 2], host, Direction::Write);
    unsafe { create_and_fill(context, (flags, size, host, code), create, describe) }
}

fn region_of(image: &cl_image_desc) -> Option<[usize; 3]> {
    let depth = match image.image_type {
        CL_MEM_OBJECT_IMAGE2D => 1,
        CL_MEM_OBJECT_IMAGE2D_ARRAY => image.image_array_size,
        CL_MEM_OBJECT_IMAGE3D => image.image_depth,
        _ => return None,
    };
    Some([image.image_width, image.image_height, depth])
}

unsafe extern "C" fn clGetMemObjectInfo(
    mem: Raw,
    what: u32,
    room: usize,
    to: Raw,
    size: *mut usize,
) -> i32 {
    let code = next!(clGetMemObjectInfo(mem, what, room, to, size));
    if (code, what) == (CL_SUCCESS, CL_MEM_FLAGS) && !to.is_null() && !lock(&FILLED).is_empty() {
        let given = |mem: usize| lock(&FILLED).get(&mem).copied();
        // A sub-buffer inherits the flag.
        let inherited = || {
            given(info!(clGetMemObjectInfo(mem, CL_MEM_ASSOCIATED_MEMOBJECT) -> usize)?)?;
            Some(unsafe { to.cast::<u64>().read_unaligned() } | CL_MEM_COPY_HOST_PTR)
        };
        if let Some(flags) = given(mem as usize).or_else(inherited) {
            unsafe { store(to.cast(), flags) };
        }
    }
    code
}
