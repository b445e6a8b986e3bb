//! The shape of an image.
//!
//! The layers above treat an image as an array of bytes with rows and slices, so that its moves are
//! ordered and cut into chunks as any other rectangle is. This turns such bytes back into pixels.

use cl3::memory::*;

use super::Raw;
use crate::base::error::Result;
use crate::driver::info::DeviceInfo;
use crate::driver::rect::Rect;

#[derive(Debug, Clone, Copy)]
pub struct ImageLayout {
    /// The channel order and the channel type.
    pub format: [u32; 2],
    /// The bytes of one pixel.
    pub pixel_size: usize,
    /// In pixels. The layers of an array come on the axis after its images' last, as in OpenCL's regions.
    pub size: [usize; 3],
    /// Whether its device can copy it to and from a buffer, and not only the host.
    pub can_be_packed: bool,
    pub row_pitch: usize,
    pub slice_pitch: usize,
}

impl ImageLayout {
    /// It fails for a memory object that is no image. An image that `is_in_buffer` gets its real
    /// pitch, so that its bytes can be compared with the buffer's.
    pub(super) fn of(raw: Raw, kind: u32, is_in_buffer: bool, info: &DeviceInfo) -> Result<Self> {
        let ask = |what| -> Result<usize> { cl_value!(info, clGetImageInfo(raw, what)) };
        let (pixel_size, width) = (ask(CL_IMAGE_ELEMENT_SIZE)?, ask(CL_IMAGE_WIDTH)?);
        let [height, depth] = match kind {
            CL_MEM_OBJECT_IMAGE1D_ARRAY => [ask(CL_IMAGE_ARRAY_SIZE)?, 1],
            CL_MEM_OBJECT_IMAGE2D => [ask(CL_IMAGE_HEIGHT)?, 1],
            CL_MEM_OBJECT_IMAGE2D_ARRAY => [ask(CL_IMAGE_HEIGHT)?, ask(CL_IMAGE_ARRAY_SIZE)?],
            CL_MEM_OBJECT_IMAGE3D => [ask(CL_IMAGE_HEIGHT)?, ask(CL_IMAGE_DEPTH)?],
            _ => [1, 1],
        };
        let real_pitch = if is_in_buffer { ask(CL_IMAGE_ROW_PITCH)? } else { 0 };
        let row_pitch = real_pitch.max(width * pixel_size);
        Ok(Self {
            format: cl_value!(info, clGetImageInfo(raw, CL_IMAGE_FORMAT))?,
            pixel_size,
            size: [width, height, depth],
            can_be_packed: kind != CL_MEM_OBJECT_IMAGE1D_ARRAY || info.quirks.packs_1d_arrays,
            row_pitch,
            slice_pitch: row_pitch * height,
        })
    }

    pub(super) fn len(&self) -> usize {
        self.slice_pitch * self.size[2]
    }

    /// The origin and the region of a rectangle of the image's bytes. A driver reads the level of a
    /// mipmapped 3D image or 2D array from the origin's fourth word.
    pub(super) fn pixels_of(&self, Rect { offset, size, .. }: Rect) -> ([usize; 4], [usize; 3]) {
        let (x, y) = (offset % self.row_pitch, offset % self.slice_pitch / self.row_pitch);
        assert!(x.is_multiple_of(self.pixel_size) && size[0].is_multiple_of(self.pixel_size));
        let origin = [x / self.pixel_size, y, offset / self.slice_pitch, 0];
        let region = [size[0] / self.pixel_size, size[1], size[2]];
        // Some drivers check no bounds.
        assert!(
            (0..3).all(|axis| origin[axis] + region[axis] <= self.size[axis]),
            "command outside its image"
        );
        (origin, region)
    }
}
