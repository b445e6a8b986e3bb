//! Images, by plain OpenCL.

use std::ptr::{null, null_mut};

use anyhow::Result;
use cl3::memory::{CL_FLOAT, CL_MEM_OBJECT_IMAGE2D, CL_RGBA, cl_image_desc, cl_image_format};

use super::{Mem, Queue};

impl Queue {
    pub fn alloc_rgba_float(&self, image_width: usize, image_height: usize) -> Result<Mem> {
        let format =
            cl_image_format { image_channel_order: CL_RGBA, image_channel_data_type: CL_FLOAT };
        // SAFETY: the description is numbers and a pointer, for which zeros mean "none".
        let shape = cl_image_desc {
            image_type: CL_MEM_OBJECT_IMAGE2D,
            image_width,
            image_height,
            ..unsafe { std::mem::zeroed() }
        };
        create!(clCreateImage(self.context, 0, &raw const format, &raw const shape, null_mut()))
            .map(Mem)
    }

    /// A blocking read of a whole RGBA float image or, with `write`, a write of it.
    pub fn copy_image_host(
        &self,
        image: &Mem,
        size: [usize; 3],
        host: &mut [u8],
        write: bool,
    ) -> Result<()> {
        assert_eq!(size.iter().product::<usize>() * 16, host.len());
        let (queue, origin, host) = (self.handle, [0; 3], host.as_mut_ptr().cast());
        let (at, size) = (origin.as_ptr(), size.as_ptr());
        match write {
            true => cl!(clEnqueueWriteImage(
                queue,
                image.0,
                1,
                at,
                size,
                0,
                0,
                host,
                0,
                null(),
                null_mut()
            )),
            false => cl!(clEnqueueReadImage(
                queue,
                image.0,
                1,
                at,
                size,
                0,
                0,
                host,
                0,
                null(),
                null_mut()
            )),
        }
    }
}
