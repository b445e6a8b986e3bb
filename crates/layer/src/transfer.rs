//! One read or write as the program has described it: whether clferry can make it, and making it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::slice;
use std::time::Instant;

use clferry::{Buffer, Device, Grid, Image};
use opencl_sys::*;

use crate::summary::Reason;
use crate::threshold::{self, Blocking};
use crate::{Raw, counters, pinned};

/// Where a box of bytes lies, as in `clEnqueueReadBufferRect`. A pitch of 0 means tight.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub origin: [usize; 3],
    pub row_pitch: usize,
    pub slice_pitch: usize,
}

impl Layout {
    /// The layout for clferry, and the bytes up to the end of the box. It is `None` for pitches that
    /// some driver refuses.
    fn locate(self, [width, height, depth]: [usize; 3]) -> Option<(Grid, usize)> {
        let row = if self.row_pitch == 0 { width } else { self.row_pitch };
        let tight = row.checked_mul(height)?;
        let slice = if self.slice_pitch == 0 { tight } else { self.slice_pitch };
        (row >= width && slice >= tight && slice.is_multiple_of(row)).then_some(())?;
        let [x, y, z] = self.origin;
        let last =
            |first: usize, count: usize, pitch| first.checked_add(count - 1)?.checked_mul(pitch);
        let end = last(z, depth, slice)?.checked_add(last(y, height, row)?)?;
        let end =
            end.checked_add(x)?.checked_add(width).filter(|&end| end <= isize::MAX as usize)?;
        Some((Grid::slices(row, slice).at(self.origin), end))
    }
}

/// A program's read or write.
#[derive(Clone, Copy)]
pub struct Request {
    pub mem: usize,
    pub host: usize,
    pub is_write: bool,
    /// In bytes, rows and slices. It has no zero.
    pub region: [usize; 3],
    /// For an image, the first axis counts pixels, and the pitches are 0.
    pub in_mem: Layout,
    pub in_host: Layout,
    /// An image's bytes per pixel.
    pub pixel_size: Option<usize>,
}

/// A request that has been checked, and whose memory object is retained.
pub struct Transfer {
    request: Request,
    end: DeviceEnd,
    host_grid: Grid,
    host_len: usize,
}

enum DeviceEnd {
    Bytes(Buffer<u8>),
    Rows(Buffer<u8>, Grid),
    Pixels(Image, [usize; 3]),
}

impl Request {
    /// `size` bytes at `offset` of a buffer.
    pub fn linear(mem: Raw, offset: usize, size: usize, host: Raw, is_write: bool) -> Self {
        Self {
            mem: mem as usize,
            host: host as usize,
            is_write,
            region: [size, 1, 1],
            in_mem: Layout { origin: [offset, 0, 0], ..Layout::default() },
            in_host: Layout::default(),
            pixel_size: None,
        }
    }

    pub fn bytes(&self) -> usize {
        self.region.into_iter().fold(1, usize::saturating_mul)
    }

    /// The device as the engine has it, if the request is one that clferry would make quicker.
    pub fn worthwhile_on(
        &self,
        context: Raw,
        device: Raw,
        blocking: Blocking,
    ) -> Result<Device, Reason> {
        if self.host == 0 || self.bytes() == 0 {
            return Err(Reason::Unusual);
        }
        if pinned::contains(context, device, self.host) {
            return Err(Reason::Pinned);
        }
        threshold::device_if_quicker(context, device, self.bytes(), self.is_write, blocking)
    }

    /// Refuses the request if the driver has to, because the buffer is closed to the host that way,
    /// or if the buffer lies in host memory.
    pub fn check_flags(&self, device: Raw) -> Result<(), Reason> {
        const NVIDIA: u32 = 0x10de;
        // NVIDIA's driver keeps a buffer on the device even if it is to allocate host memory for it.
        let in_host_memory = match info!(clGetDeviceInfo(device, CL_DEVICE_VENDOR_ID) -> u32) {
            Some(NVIDIA) => CL_MEM_USE_HOST_PTR,
            _ => CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR,
        };
        let other_way = if self.is_write { CL_MEM_HOST_READ_ONLY } else { CL_MEM_HOST_WRITE_ONLY };
        let is_open = |mem: usize| {
            let flags = info!(clGetMemObjectInfo(mem as Raw, CL_MEM_FLAGS) -> u64);
            flags.filter(|flags| flags & (CL_MEM_HOST_NO_ACCESS | other_way) == 0)
        };
        let parent =
            info!(clGetMemObjectInfo(self.mem as Raw, CL_MEM_ASSOCIATED_MEMOBJECT) -> usize);
        let inherited = parent.filter(|&parent| parent != 0).map_or(Some(0), is_open);
        match is_open(self.mem).zip(inherited).map(|(own, inherited)| own | inherited) {
            None => Err(Reason::Unusual),
            Some(flags) if flags & in_host_memory != 0 => Err(Reason::InHostMemory),
            Some(_) => Ok(()),
        }
    }

    /// Checks all other arguments, since a call that does not block cannot report them later. Must be
    /// called within `as_own_calls`.
    pub fn adopt(self, device: &Device) -> Option<Transfer> {
        let (host_grid, host_len) = self.in_host.locate(self.region)?;
        let (mem, origin) = (self.mem as Raw, self.in_mem.origin);
        let end = if let Some(pixel_size) = self.pixel_size {
            // SAFETY: the handle is the program's, and the transfer stands for one of its commands.
            let image = unsafe { device.adopt_image(mem) }.ok()?;
            let region = [self.region[0] / pixel_size, self.region[1], self.region[2]];
            let fits =
                |axis: usize| origin[axis].saturating_add(region[axis]) <= image.size()[axis];
            (0..3).all(fits).then_some(DeviceEnd::Pixels(image, region))?
        } else {
            // SAFETY: as above.
            let buffer = unsafe { device.adopt_buffer::<u8>(mem) }.ok()?;
            let (grid, end) = self.in_mem.locate(self.region)?;
            let bits =
                info!(clGetDeviceInfo(device.raw_device(), CL_DEVICE_MEM_BASE_ADDR_ALIGN) -> u32)?;
            let offset = info!(clGetMemObjectInfo(mem, CL_MEM_OFFSET) -> usize)?;
            (end <= buffer.len() && offset.is_multiple_of(bits as usize / 8)).then_some(())?;
            match self.region {
                [len, 1, 1] => DeviceEnd::Bytes(buffer.slice(end - len..end).ok()?),
                _ => DeviceEnd::Rows(buffer, grid),
            }
        };
        Some(Transfer { request: self, end, host_grid, host_len })
    }
}

impl Transfer {
    pub fn mem(&self) -> Raw {
        self.request.mem as Raw
    }

    /// Moves the bytes, and counts the call as taken. After a failure the source is unchanged, so the
    /// driver can still make the whole call. Must be called within `as_own_calls`.
    pub fn run(&self) -> Result<(), Reason> {
        let (began, request) = (Instant::now(), self.request);
        match catch_unwind(AssertUnwindSafe(|| self.move_bytes())) {
            Ok(Ok(_)) => {
                counters::count_taken(request.bytes(), began.elapsed());
                return Ok(());
            }
            Ok(Err(error)) => counters::explain_failure(&error),
            Err(_) => {}
        }
        Err(Reason::Failed)
    }

    /// Returns the code for the program. The program's queue is held, so the driver gets another.
    pub fn run_or_leave_to_driver(&self, device: &Device) -> i32 {
        let Err(reason) = self.run() else { return CL_SUCCESS };
        counters::count_passed(reason, self.request.bytes());
        let (mut code, context, id) = (0, device.raw_context(), device.raw_device());
        let queue = next!(clCreateCommandQueue(context, id, 0, &raw mut code));
        if code == CL_SUCCESS {
            code = self.move_bytes_by_driver(queue).min(next!(clFinish(queue)));
            next!(clReleaseCommandQueue(queue));
        }
        code
    }

    /// The program's own arguments may be gone by now, so the call is made anew from the request.
    fn move_bytes_by_driver(&self, queue: Raw) -> i32 {
        let Request { mem, host, is_write, region, in_mem, in_host, .. } = self.request;
        macro_rules! call {
            ($read:ident | $write:ident, $($arg:expr),*) => {
                match is_write {
                    false => next!($read(queue, mem as Raw, CL_TRUE, $($arg as _,)* 0, null(), null_mut())),
                    true => next!($write(queue, mem as Raw, CL_TRUE, $($arg as _,)* 0, null(), null_mut())),
                }
            };
        }
        match &self.end {
            DeviceEnd::Bytes(_) => {
                let len = region[0];
                let end = in_mem.locate(region).expect("it was located when it was adopted").1;
                let start = host + self.host_len - len;
                call!(clEnqueueReadBuffer | clEnqueueWriteBuffer, end - len, len, start)
            }
            DeviceEnd::Rows(..) => call!(
                clEnqueueReadBufferRect | clEnqueueWriteBufferRect,
                in_mem.origin.as_ptr(),
                in_host.origin.as_ptr(),
                region.as_ptr(),
                in_mem.row_pitch,
                in_mem.slice_pitch,
                in_host.row_pitch,
                in_host.slice_pitch,
                host
            ),
            DeviceEnd::Pixels(_, pixels) => call!(
                clEnqueueReadImage | clEnqueueWriteImage,
                in_mem.origin.as_ptr(),
                pixels.as_ptr(),
                in_host.row_pitch,
                in_host.slice_pitch,
                host
            ),
        }
    }

    fn move_bytes(&self) -> clferry::Result<clferry::Report> {
        let &Self { request, ref end, host_grid: grid, host_len } = self;
        let (origin, size) = (request.in_mem.origin, request.region);
        if request.is_write {
            // SAFETY: OpenCL has the program leave this memory alone until its command has ended.
            let host = unsafe { slice::from_raw_parts(request.host as *const u8, host_len) };
            match end {
                DeviceEnd::Bytes(buffer) => buffer.write(&host[host_len - size[0]..]),
                DeviceEnd::Rows(buffer, own) => buffer.write_rect(*own, host, grid, size),
                DeviceEnd::Pixels(image, region) => image.write(origin, host, grid, *region),
            }
        } else {
            // SAFETY: as above. The engine works from the address, and touches no byte between rows.
            let host = unsafe { slice::from_raw_parts_mut(request.host as *mut u8, host_len) };
            match end {
                DeviceEnd::Bytes(buffer) => buffer.read(&mut host[host_len - size[0]..]),
                DeviceEnd::Rows(buffer, own) => buffer.read_rect(*own, host, grid, size),
                DeviceEnd::Pixels(image, region) => image.read(origin, host, grid, *region),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pitches_that_every_driver_takes_are_located() {
        let end = |origin, row_pitch, slice_pitch| {
            Layout { origin, row_pitch, slice_pitch }.locate([4, 3, 2]).map(|found| found.1)
        };
        assert_eq!(end([0; 3], 0, 0), Some(24));
        assert_eq!(end([1, 2, 1], 10, 50), Some(2 * 50 + 4 * 10 + 5));
        assert_eq!([end([0; 3], 3, 0), end([0; 3], 10, 20), end([0; 3], 10, 35)], [None; 3]);
        assert_eq!([end([usize::MAX, 0, 0], 0, 0), end([0; 3], usize::MAX, 0)], [None; 2]);
    }
}
