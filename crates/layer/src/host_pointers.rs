//! Keeps stale pins from the calls that take a host pointer and are neither reads nor writes.

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::pins::{self, HostRange};
use crate::threshold::Blocking;
use crate::traffic::Call;
use crate::{Raw, detour, driver_memory};

pub fn install(table: &mut cl_icd_dispatch) {
    table.clCreateImage2D = Some(clCreateImage2D);
    table.clCreateImage3D = Some(clCreateImage3D);
    table.clCreateImageWithProperties = Some(clCreateImageWithProperties);
    table.clEnqueueSVMMemcpy = Some(clEnqueueSVMMemcpy);
}

/// Has the driver make a buffer or an image. `create` takes the host pointer.
pub fn create(flags: u64, host: HostRange, create: impl FnOnce(Raw) -> Raw) -> Raw {
    pins::end_stale();
    let start = host.bytes.start as Raw;
    if start.is_null() {
        return create(start);
    }
    if flags & CL_MEM_USE_HOST_PTR != 0 {
        let listing = driver_memory::Listing::wrapped(host.bytes.clone());
        let _admission = pins::admit_for_wrapping(&host);
        let mem = create(start);
        if !mem.is_null() {
            listing.last_as_long_as(mem);
        }
        return mem;
    }
    if let Some(_admission) = pins::try_admit(&host, None, Blocking::No) {
        return create(start);
    }
    if flags & CL_MEM_COPY_HOST_PTR != 0
        && host.moved > 0
        && let Some(copy) = detour::copy_of(start, host.moved)
    {
        return create(copy.as_mut_ptr().cast());
    }
    let _admission = pins::admit(&host, None);
    create(start)
}

/// The most bytes that pixels can span. `size` is their width, height and depth or layers.
pub fn image_len(pixel_size: Option<usize>, size: [usize; 3], pitches: [usize; 2]) -> usize {
    const LONGEST_PIXEL: usize = 16;
    let [width, height, depth] = size.map(|count| count.max(1));
    let row = pitches[0].max(width.saturating_mul(pixel_size.unwrap_or(LONGEST_PIXEL)));
    pitches[1].max(row.saturating_mul(height)).saturating_mul(depth)
}

/// All the memory that a new image may be made of.
fn image_range(
    host: Raw,
    format: *const cl_image_format,
    size: [usize; 3],
    pitches: [usize; 2],
) -> HostRange {
    let pixel_size = unsafe { format.as_ref() }.and_then(pixel_size);
    HostRange {
        is_linear: true,
        ..HostRange::at_most(host as usize, image_len(pixel_size, size, pitches))
    }
}

pub fn described_image_range(
    host: Raw,
    format: *const cl_image_format,
    description: *const cl_image_desc,
) -> HostRange {
    let Some(image) = (unsafe { description.as_ref() }) else {
        return HostRange::at_most(host as usize, 0);
    };
    // The fields that an image's type does not use may hold anything.
    let (height, depth) = match image.image_type {
        CL_MEM_OBJECT_IMAGE3D => (image.image_height, image.image_depth),
        CL_MEM_OBJECT_IMAGE2D_ARRAY => (image.image_height, image.image_array_size),
        CL_MEM_OBJECT_IMAGE2D => (image.image_height, 1),
        CL_MEM_OBJECT_IMAGE1D_ARRAY => (1, image.image_array_size),
        _ => (1, 1),
    };
    let pitches = [image.image_row_pitch, image.image_slice_pitch];
    image_range(host, format, [image.image_width, height, depth], pitches)
}

/// For the usual formats. The driver can be asked only once the image exists.
pub fn pixel_size(format: &cl_image_format) -> Option<usize> {
    let channels = match format.image_channel_order {
        CL_R | CL_A | CL_INTENSITY | CL_LUMINANCE => 1,
        CL_RG | CL_RA => 2,
        CL_RGBA | CL_BGRA | CL_ARGB => 4,
        _ => return None,
    };
    match format.image_channel_data_type {
        CL_SNORM_INT8 | CL_UNORM_INT8 | CL_SIGNED_INT8 | CL_UNSIGNED_INT8 => Some(channels),
        CL_SNORM_INT16 | CL_UNORM_INT16 | CL_SIGNED_INT16 | CL_UNSIGNED_INT16 | CL_HALF_FLOAT => {
            Some(2 * channels)
        }
        CL_SIGNED_INT32 | CL_UNSIGNED_INT32 | CL_FLOAT => Some(4 * channels),
        _ => None,
    }
}

unsafe extern "C" fn clCreateImage2D(
    context: Raw,
    flags: u64,
    format: *const cl_image_format,
    width: usize,
    height: usize,
    row_pitch: usize,
    host: Raw,
    code: *mut i32,
) -> Raw {
    create(flags, image_range(host, format, [width, height, 1], [row_pitch, 0]), |host| {
        next!(clCreateImage2D(context, flags, format, width, height, row_pitch, host, code))
    })
}

unsafe extern "C" fn clCreateImage3D(
    context: Raw,
    flags: u64,
    format: *const cl_image_format,
    width: usize,
    height: usize,
    depth: usize,
    row: usize,
    slice: usize,
    host: Raw,
    code: *mut i32,
) -> Raw {
    create(flags, image_range(host, format, [width, height, depth], [row, slice]), |host| {
        next!(clCreateImage3D(context, flags, format, width, height, depth, row, slice, host, code))
    })
}

unsafe extern "C" fn clCreateImageWithProperties(
    context: Raw,
    properties: *const u64,
    flags: u64,
    format: *const cl_image_format,
    description: *const cl_image_desc,
    host: Raw,
    code: *mut i32,
) -> Raw {
    create(flags, described_image_range(host, format, description), |host| {
        next!(clCreateImageWithProperties(
            context,
            properties,
            flags,
            format,
            description,
            host,
            code
        ))
    })
}

/// Either end may be ordinary host memory.
unsafe extern "C" fn clEnqueueSVMMemcpy(
    queue: Raw,
    blocking: u32,
    to: Raw,
    from: *const std::ffi::c_void,
    len: usize,
    wait_count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
) -> i32 {
    let ends = [to as usize, from as usize].map(|start| HostRange::linear(start, len));
    let blocks = if blocking == CL_FALSE { Blocking::No } else { Blocking::Yes };
    let both =
        ends[0].bytes.start.min(ends[1].bytes.start)..ends[0].bytes.end.max(ends[1].bytes.end);
    let call = Call::enter_with(queue, both, blocks);
    // The second end must not wait for a pin that the first one holds.
    let [first, second] = loop {
        let first = pins::admit(&ends[0], call.target());
        if let Some(second) = pins::try_admit(&ends[1], call.target(), Blocking::Yes) {
            break [first, second];
        }
        drop(first);
        drop(pins::admit(&ends[1], call.target()));
    };
    let enqueue = |event| {
        next!(clEnqueueSVMMemcpy(queue, blocking, to, from, len, wait_count, wait_list, event))
    };
    match blocks {
        Blocking::Yes => enqueue(event),
        Blocking::No => first.enqueue(Some(&call), &ends[0], event, |event| {
            second.enqueue(Some(&call), &ends[1], event, enqueue)
        }),
    }
}
