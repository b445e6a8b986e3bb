//! One read or write as the program has described it: whether clferry can make it, and making it.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::time::Instant;

use clferry::untyped::Direction;
use clferry::untyped::layer::{DeviceEnd, HostTransfer};
use clferry::{Device, Grid};
use opencl_sys::*;

use crate::events::Event;
use crate::pins::{self, HostRange};
use crate::threshold::{self, Blocking};
use crate::{Raw, counters, device, driver_memory};
use clferry::untyped::layer::summary::Reason;

/// Where a box of bytes lies, as in `clEnqueueReadBufferRect`. A pitch of 0 means tight.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub origin: [usize; 3],
    pub row_pitch: usize,
    pub slice_pitch: usize,
}

impl Layout {
    /// The pitches of rows and of slices.
    fn pitches(self, [width, height, _]: [usize; 3]) -> Option<[usize; 2]> {
        let row = if self.row_pitch == 0 { width } else { self.row_pitch };
        let slice = if self.slice_pitch == 0 { row.checked_mul(height)? } else { self.slice_pitch };
        Some([row, slice])
    }

    /// The bytes up to the end of the box.
    fn end(self, region @ [width, height, depth]: [usize; 3]) -> Option<usize> {
        let ([row, slice], [x, y, z]) = (self.pitches(region)?, self.origin);
        let last = |first: usize, count: usize, pitch| {
            first.checked_add(count.checked_sub(1)?)?.checked_mul(pitch)
        };
        let end = last(z, depth, slice)?.checked_add(last(y, height, row)?)?;
        end.checked_add(x)?.checked_add(width).filter(|&end| end <= isize::MAX as usize)
    }

    /// The layout for clferry, and the bytes up to the end of the box. It is `None` for pitches that
    /// some driver refuses.
    fn locate(self, region @ [width, height, _]: [usize; 3]) -> Option<(Grid, usize)> {
        let [row, slice] = self.pitches(region)?;
        if row < width || slice < row.checked_mul(height)? || !slice.is_multiple_of(row) {
            return None;
        }
        Some((Grid::slices(row, slice).at(self.origin), self.end(region)?))
    }
}

/// A program's read or write.
#[derive(Clone, Copy)]
pub struct Request {
    pub mem: usize,
    pub host: usize,
    /// What happens to the memory object.
    pub direction: Direction,
    /// In bytes, rows and slices. It has no zero.
    pub region: [usize; 3],
    /// For an image, the first axis counts pixels, and the pitches are 0.
    pub in_mem: Layout,
    pub in_host: Layout,
    /// An image's bytes per pixel.
    pub pixel_size: Option<usize>,
    /// The call is neither for a rectangle nor for an image.
    pub is_linear: bool,
}

impl Request {
    /// `size` bytes at `offset` of a buffer.
    pub fn linear(mem: Raw, offset: usize, size: usize, host: Raw, direction: Direction) -> Self {
        Self {
            mem: mem as usize,
            host: host as usize,
            direction,
            region: [size, 1, 1],
            in_mem: Layout { origin: [offset, 0, 0], ..Layout::default() },
            in_host: Layout::default(),
            pixel_size: None,
            is_linear: true,
        }
    }

    pub fn bytes(&self) -> usize {
        self.region.into_iter().fold(1, usize::saturating_mul)
    }

    /// If not, the driver refuses the call without touching its memory.
    pub fn may_fit(&self) -> bool {
        info!(clGetMemObjectInfo(self.mem as Raw, CL_MEM_SIZE) -> usize)
            .is_some_and(|size| self.bytes() <= size)
    }

    pub fn host_range(&self) -> HostRange {
        if self.is_linear {
            return HostRange::linear(self.host, self.region[0]);
        }
        let (layout, [width, height, depth]) = (self.in_host, self.region);
        let Some((len, [row, slice])) = layout.end(self.region).zip(layout.pitches(self.region))
        else {
            // The driver refuses an empty box, and one past the end of all memory.
            return HostRange::at_most(self.host, 0);
        };
        let [x, y, z] = layout.origin;
        let between_rows = if height > 1 { row.saturating_sub(width) } else { 0 };
        let between_slices =
            if depth > 1 { slice.saturating_sub((height - 1) * row + width) } else { 0 };
        let (skipped, widest_gap) = (z * slice + y * row + x, between_rows.max(between_slices));
        HostRange::rows(self.host, len, self.bytes(), skipped, widest_gap)
    }

    /// The offsets of each row from the host pointer, and the end of the last.
    pub fn host_rows(&self) -> Option<(impl Iterator<Item = Range<usize>> + use<>, usize)> {
        let ([width, height, depth], [x, y, z]) = (self.region, self.in_host.origin);
        let (end, [row, slice]) =
            (self.in_host.end(self.region)?, self.in_host.pitches(self.region)?);
        let starts =
            (z..z + depth).flat_map(move |z| (y..y + height).map(move |y| z * slice + y * row + x));
        Some((starts.map(move |start| start..start + width), end))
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
        if driver_memory::contains(context, device, self.host) {
            return Err(Reason::Pinned);
        }
        threshold::device_if_quicker(context, device, self.bytes(), self.direction, blocking)
    }

    /// Refuses the request if the driver has to, because the buffer is closed to the host that way,
    /// or if the buffer lies in host memory.
    pub fn check_flags(&self, device: Raw) -> Result<(), Reason> {
        let lies_in_host_memory = |flags| {
            flags & CL_MEM_USE_HOST_PTR != 0
                || flags & CL_MEM_ALLOC_HOST_PTR != 0
                    && !device::quirks(device).is_some_and(|quirks| quirks.ignores_alloc_host_ptr)
        };
        let other_way =
            if self.direction.is_write() { CL_MEM_HOST_READ_ONLY } else { CL_MEM_HOST_WRITE_ONLY };
        let is_open = |mem: usize| {
            let flags = info!(clGetMemObjectInfo(mem as Raw, CL_MEM_FLAGS) -> u64);
            flags.filter(|flags| flags & (CL_MEM_HOST_NO_ACCESS | other_way) == 0)
        };
        let parent =
            info!(clGetMemObjectInfo(self.mem as Raw, CL_MEM_ASSOCIATED_MEMOBJECT) -> usize);
        let inherited = parent.filter(|&parent| parent != 0).map_or(Some(0), is_open);
        match is_open(self.mem).zip(inherited).map(|(own, inherited)| own | inherited) {
            None => Err(Reason::Unusual),
            Some(flags) if lies_in_host_memory(flags) => Err(Reason::InHostMemory),
            Some(_) => Ok(()),
        }
    }

    /// Checks all other arguments, since a call that does not block cannot report them later. Must be
    /// called within `as_own_calls`.
    pub fn adopt(self, device: &Device) -> Option<HostTransfer> {
        let (host_grid, host_len) = self.in_host.locate(self.region)?;
        let mem = self.mem as Raw;
        let end = if self.pixel_size.is_some() {
            // SAFETY: the handle is the program's, and the transfer stands for one of its commands.
            DeviceEnd::Pixels(unsafe { device.adopt_image(mem) }.ok()?, self.in_mem.origin)
        } else {
            // SAFETY: as above.
            let buffer = unsafe { device.adopt_buffer::<u8>(mem) }.ok()?;
            let bits =
                info!(clGetDeviceInfo(device.raw_device(), CL_DEVICE_MEM_BASE_ADDR_ALIGN) -> u32)?;
            let offset = info!(clGetMemObjectInfo(mem, CL_MEM_OFFSET) -> usize)?;
            offset.is_multiple_of(bits as usize / 8).then_some(())?;
            DeviceEnd::Rows(buffer, self.in_mem.locate(self.region)?.0)
        };
        let host = ptr::slice_from_raw_parts(self.host as *const u8, host_len);
        // SAFETY: OpenCL has the program leave this memory alone until its command has ended. The engine
        // works from the address, and touches no byte between rows.
        unsafe {
            HostTransfer::new(&end, (host, host_grid), self.programs_region(), self.direction)
        }
        .ok()
    }

    /// The region as the program has given it: in pixels for an image.
    fn programs_region(&self) -> [usize; 3] {
        let [width, height, depth] = self.region;
        [width / self.pixel_size.unwrap_or(1), height, depth]
    }

    /// Moves the bytes, and counts the call as taken. After a failure the source is unchanged, so the
    /// driver can still make the whole call. Must be called within `as_own_calls`.
    pub fn run(&self, transfer: HostTransfer) -> Result<(), Reason> {
        let began = Instant::now();
        match catch_unwind(AssertUnwindSafe(|| transfer.run())) {
            Ok(Ok(_)) => {
                counters::count_taken(self.bytes(), began.elapsed());
                return Ok(());
            }
            Ok(Err(error)) => counters::explain_failure(&error),
            Err(_) => {}
        }
        Err(Reason::Failed)
    }

    /// Gives the call to the driver after all, behind `start`, and returns its event or its error code. The
    /// program's queue is held, so the driver gets another.
    pub fn enqueue_in_driver(
        &self,
        context: Raw,
        device: Raw,
        start: &Event,
    ) -> Result<Event, i32> {
        let mut code = CL_SUCCESS;
        let queue = next!(clCreateCommandQueue(context, device, 0, &raw mut code));
        if code != CL_SUCCESS {
            return Err(code);
        }
        let range = self.host_range();
        let command = Event::new(|event| {
            let enqueue = |event| self.enqueue(queue, start.raw(), event);
            code = pins::admit(&range, None).enqueue(None, &range, event, enqueue);
            code
        });
        next!(clFlush(queue));
        next!(clReleaseCommandQueue(queue));
        command.ok_or(code)
    }

    /// The program's own arguments may be gone by now, so the call is made anew from the request.
    fn enqueue(&self, queue: Raw, start: Raw, event: *mut Raw) -> i32 {
        let &Self { mem, host, direction, region, in_mem, in_host, .. } = self;
        macro_rules! call {
            ($read:ident | $write:ident, $($arg:expr),*) => {
                match direction {
                    Direction::Read => next!($read(queue, mem as Raw, CL_FALSE, $($arg as _,)* 1, &start, event)),
                    Direction::Write => next!($write(queue, mem as Raw, CL_FALSE, $($arg as _,)* 1, &start, event)),
                }
            };
        }
        let first_byte = |layout: Layout| {
            layout.locate(region).expect("it was located when it was adopted").1 - region[0]
        };
        match (self.pixel_size, region) {
            (None, [len, 1, 1]) => call!(
                clEnqueueReadBuffer | clEnqueueWriteBuffer,
                first_byte(in_mem),
                len,
                host + first_byte(in_host)
            ),
            (None, _) => call!(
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
            (Some(_), _) => call!(
                clEnqueueReadImage | clEnqueueWriteImage,
                in_mem.origin.as_ptr(),
                self.programs_region().as_ptr(),
                in_host.row_pitch,
                in_host.slice_pitch,
                host
            ),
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
