//! The six functions that read and write buffers, rectangles and images. Each describes its arguments
//! as a `Request`.

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::Raw;
use crate::command::Command;
use crate::transfer::{Layout, Request};

pub fn install(table: &mut cl_icd_dispatch) {
    table.clEnqueueReadBuffer = Some(buffer::<Raw>);
    table.clEnqueueWriteBuffer = Some(buffer::<Source>);
    table.clEnqueueReadBufferRect = Some(rect::<Raw>);
    table.clEnqueueWriteBufferRect = Some(rect::<Source>);
    table.clEnqueueReadImage = Some(image::<Raw>);
    table.clEnqueueWriteImage = Some(image::<Source>);
}

type Source = *const std::ffi::c_void;

/// A read and its write differ only in the type of their host pointer.
trait HostPointer {
    const IS_WRITE: bool;
    fn raw(self) -> Raw;
}

impl HostPointer for Raw {
    const IS_WRITE: bool = false;
    fn raw(self) -> Raw {
        self
    }
}

impl HostPointer for Source {
    const IS_WRITE: bool = true;
    fn raw(self) -> Raw {
        self.cast_mut()
    }
}

/// Calls the read or the write of a pair, with the arguments that are particular to it.
macro_rules! by_driver {
    ($read:ident | $write:ident, $mem:expr, $host:expr, $($arg:expr),*) => {{
        let (mem, host) = ($mem as usize, $host as usize);
        move |Command { queue, blocking, wait_count, wait_list, event }| match P::IS_WRITE {
            false => next!($read(queue, mem as Raw, blocking, $($arg,)* host as Raw, wait_count, wait_list, event)),
            true => next!($write(queue, mem as Raw, blocking, $($arg,)* host as Raw, wait_count, wait_list, event)),
        }
    }};
}

/// A copy of an origin or a region, since the driver may be given the call after it has returned.
#[derive(Clone, Copy)]
struct Triple(Option<[usize; 3]>);

impl Triple {
    unsafe fn at(start: *const usize) -> Self {
        Self(unsafe { start.cast::<[usize; 3]>().as_ref() }.copied())
    }

    fn as_ptr(&self) -> *const usize {
        self.0.as_ref().map_or(std::ptr::null(), |values| values.as_ptr())
    }
}

unsafe extern "C" fn buffer<P: HostPointer + 'static>(
    queue: Raw,
    mem: Raw,
    blocking: u32,
    offset: usize,
    size: usize,
    host: P,
    wait_count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
) -> i32 {
    let host = host.raw();
    Command { queue, blocking, wait_count, wait_list, event }.run(
        if P::IS_WRITE { CL_COMMAND_WRITE_BUFFER } else { CL_COMMAND_READ_BUFFER },
        Some(Request::linear(mem, offset, size, host, P::IS_WRITE)),
        by_driver!(clEnqueueReadBuffer | clEnqueueWriteBuffer, mem, host, offset, size),
    )
}

unsafe extern "C" fn rect<P: HostPointer + 'static>(
    queue: Raw,
    mem: Raw,
    blocking: u32,
    origin: *const usize,
    host_origin: *const usize,
    region: *const usize,
    row_pitch: usize,
    slice_pitch: usize,
    host_row: usize,
    host_slice: usize,
    host: P,
    wait_count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
) -> i32 {
    let [origin, host_origin, region] =
        [origin, host_origin, region].map(|at| unsafe { Triple::at(at) });
    let host = host.raw();
    let describe = || {
        Some(Request {
            region: region.0?,
            in_mem: Layout { origin: origin.0?, row_pitch, slice_pitch },
            in_host: Layout {
                origin: host_origin.0?,
                row_pitch: host_row,
                slice_pitch: host_slice,
            },
            ..Request::linear(mem, 0, 0, host, P::IS_WRITE)
        })
    };
    Command { queue, blocking, wait_count, wait_list, event }.run(
        if P::IS_WRITE { CL_COMMAND_WRITE_BUFFER_RECT } else { CL_COMMAND_READ_BUFFER_RECT },
        describe(),
        by_driver!(
            clEnqueueReadBufferRect | clEnqueueWriteBufferRect,
            mem,
            host,
            origin.as_ptr(),
            host_origin.as_ptr(),
            region.as_ptr(),
            row_pitch,
            slice_pitch,
            host_row,
            host_slice
        ),
    )
}

unsafe extern "C" fn image<P: HostPointer + 'static>(
    queue: Raw,
    mem: Raw,
    blocking: u32,
    origin: *const usize,
    region: *const usize,
    row_pitch: usize,
    slice_pitch: usize,
    host: P,
    wait_count: u32,
    wait_list: *const Raw,
    event: *mut Raw,
) -> i32 {
    let ([origin, region], host) =
        ([origin, region].map(|at| unsafe { Triple::at(at) }), host.raw());
    let pitches = [row_pitch, slice_pitch];
    Command { queue, blocking, wait_count, wait_list, event }.run(
        if P::IS_WRITE { CL_COMMAND_WRITE_IMAGE } else { CL_COMMAND_READ_IMAGE },
        origin
            .0
            .zip(region.0)
            .and_then(|(origin, region)| pixels(mem, origin, region, pitches, host, P::IS_WRITE)),
        by_driver!(
            clEnqueueReadImage | clEnqueueWriteImage,
            mem,
            host,
            origin.as_ptr(),
            region.as_ptr(),
            row_pitch,
            slice_pitch
        ),
    )
}

/// Describes the read or write of an image, unless drivers differ on what its pitches mean.
pub fn pixels(
    mem: Raw,
    origin: [usize; 3],
    region: [usize; 3],
    [row_pitch, slice_pitch]: [usize; 2],
    host: Raw,
    is_write: bool,
) -> Option<Request> {
    let pitches_are_plain = match info!(clGetMemObjectInfo(mem, CL_MEM_TYPE) -> u32)? {
        CL_MEM_OBJECT_IMAGE3D | CL_MEM_OBJECT_IMAGE2D_ARRAY => true,
        CL_MEM_OBJECT_IMAGE1D | CL_MEM_OBJECT_IMAGE1D_BUFFER | CL_MEM_OBJECT_IMAGE2D => {
            slice_pitch == 0
        }
        CL_MEM_OBJECT_IMAGE1D_ARRAY => row_pitch == 0 && slice_pitch == 0,
        _ => false,
    };
    pitches_are_plain.then_some(())?;
    let pixel_size = info!(clGetImageInfo(mem, CL_IMAGE_ELEMENT_SIZE) -> usize)?;
    row_pitch.is_multiple_of(pixel_size).then_some(Request {
        region: [region[0].checked_mul(pixel_size)?, region[1], region[2]],
        in_mem: Layout { origin, ..Layout::default() },
        in_host: Layout { origin: [0; 3], row_pitch, slice_pitch },
        pixel_size: Some(pixel_size),
        ..Request::linear(mem, 0, 0, host, is_write)
    })
}
