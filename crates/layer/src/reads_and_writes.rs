//! The six functions that read and write buffers, rectangles and images. Each describes its arguments
//! as a `Request`.

use clferry::untyped::Direction;
use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;

use crate::Raw;
use crate::command::Command;
use crate::host_pointers::image_len;
use crate::pins::HostRange;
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
    const DIRECTION: Direction;
    fn raw(self) -> Raw;
}

impl HostPointer for Raw {
    const DIRECTION: Direction = Direction::Read;
    fn raw(self) -> Raw {
        self
    }
}

impl HostPointer for Source {
    const DIRECTION: Direction = Direction::Write;
    fn raw(self) -> Raw {
        self.cast_mut()
    }
}

/// A `PassOn` for the read or the write of a pair. The arguments are those between `blocking` and the host pointer.
macro_rules! pass_on {
    ($read:ident | $write:ident, $mem:ident, $($arg:expr),*) => {
        |Command { queue, blocking, wait_count, wait_list, event, .. }, host: Raw| match P::DIRECTION {
            Direction::Read => next!($read(queue, $mem, blocking, $($arg,)* host, wait_count, wait_list, event)),
            Direction::Write => next!($write(queue, $mem, blocking, $($arg,)* host, wait_count, wait_list, event)),
        }
    };
}

/// The first three words of an origin or a region. Only the driver may read further.
unsafe fn triple(start: *const usize) -> Option<[usize; 3]> {
    unsafe { start.cast::<[usize; 3]>().as_ref() }.copied()
}

unsafe extern "C" fn buffer<P: HostPointer>(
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
    let command_type =
        if P::DIRECTION.is_write() { CL_COMMAND_WRITE_BUFFER } else { CL_COMMAND_READ_BUFFER };
    Command { command_type, queue, blocking, wait_count, wait_list, event }.run(
        Ok(Request::linear(mem, offset, size, host, P::DIRECTION)),
        pass_on!(clEnqueueReadBuffer | clEnqueueWriteBuffer, mem, offset, size),
    )
}

unsafe extern "C" fn rect<P: HostPointer>(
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
    let host = host.raw();
    let describe = || {
        let [origin, host_origin, region] =
            [origin, host_origin, region].map(|start| unsafe { triple(start) });
        Some(Request {
            region: region?,
            in_mem: Layout { origin: origin?, row_pitch, slice_pitch },
            in_host: Layout { origin: host_origin?, row_pitch: host_row, slice_pitch: host_slice },
            is_linear: false,
            ..Request::linear(mem, 0, 0, host, P::DIRECTION)
        })
    };
    let command_type = if P::DIRECTION.is_write() {
        CL_COMMAND_WRITE_BUFFER_RECT
    } else {
        CL_COMMAND_READ_BUFFER_RECT
    };
    Command { command_type, queue, blocking, wait_count, wait_list, event }.run(
        describe().ok_or(HostRange::at_most(host as usize, 0)),
        pass_on! {
            clEnqueueReadBufferRect | clEnqueueWriteBufferRect,
            mem, origin, host_origin, region, row_pitch, slice_pitch, host_row, host_slice
        },
    )
}

unsafe extern "C" fn image<P: HostPointer>(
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
    let host = host.raw();
    let describe = || {
        let [origin, region] = [origin, region].map(|start| unsafe { triple(start) });
        pixels(mem, origin?, region?, [row_pitch, slice_pitch], host, P::DIRECTION)
    };
    let bound = || {
        let pixel_size = info!(clGetImageInfo(mem, CL_IMAGE_ELEMENT_SIZE) -> usize);
        let len = match unsafe { triple(region) }.filter(|_| pixel_size.is_some()) {
            // The driver refuses the call.
            None => 0,
            // The layers of an array of 1D images may be a slice pitch apart.
            Some([width, height, 1]) => {
                image_len(pixel_size, [width, 1, height], [row_pitch, slice_pitch])
            }
            Some(size) => image_len(pixel_size, size, [row_pitch, slice_pitch]),
        };
        HostRange::at_most(host as usize, len)
    };
    let command_type =
        if P::DIRECTION.is_write() { CL_COMMAND_WRITE_IMAGE } else { CL_COMMAND_READ_IMAGE };
    Command { command_type, queue, blocking, wait_count, wait_list, event }.run(
        describe().ok_or_else(bound),
        pass_on!(
            clEnqueueReadImage | clEnqueueWriteImage,
            mem,
            origin,
            region,
            row_pitch,
            slice_pitch
        ),
    )
}

/// Describes the read or write of an image, unless drivers differ on what its pitches mean, or its
/// origin names a mipmap level too.
pub fn pixels(
    mem: Raw,
    origin: [usize; 3],
    region: [usize; 3],
    [row_pitch, slice_pitch]: [usize; 2],
    host: Raw,
    direction: Direction,
) -> Option<Request> {
    let pitches_are_plain = match info!(clGetMemObjectInfo(mem, CL_MEM_TYPE) -> u32)? {
        CL_MEM_OBJECT_IMAGE3D | CL_MEM_OBJECT_IMAGE2D_ARRAY => true,
        CL_MEM_OBJECT_IMAGE1D | CL_MEM_OBJECT_IMAGE1D_BUFFER | CL_MEM_OBJECT_IMAGE2D => {
            slice_pitch == 0
        }
        CL_MEM_OBJECT_IMAGE1D_ARRAY => row_pitch == 0 && slice_pitch == 0,
        _ => false,
    };
    let levels = info!(clGetImageInfo(mem, CL_IMAGE_NUM_MIP_LEVELS) -> u32).unwrap_or(0);
    (pitches_are_plain && levels <= 1).then_some(())?;
    let pixel_size = info!(clGetImageInfo(mem, CL_IMAGE_ELEMENT_SIZE) -> usize)?;
    row_pitch.is_multiple_of(pixel_size).then_some(Request {
        region: [region[0].checked_mul(pixel_size)?, region[1], region[2]],
        in_mem: Layout { origin, ..Layout::default() },
        in_host: Layout { origin: [0; 3], row_pitch, slice_pitch },
        pixel_size: Some(pixel_size),
        is_linear: false,
        ..Request::linear(mem, 0, 0, host, direction)
    })
}
