//! An app's images, and copies of their pixels.

use std::fmt;

use bytemuck::Pod;
use cl3::error_codes::{CL_IMAGE_FORMAT_MISMATCH, CL_INVALID_MEM_OBJECT};

use crate::api::buffer::Endpoint;
use crate::api::buffer::extent::Extent;
use crate::api::engine::Engine;
use crate::base::error::{About, DESTINATION, Error, Result, SOURCE};
use crate::base::units::mul;
use crate::core::Core;
use crate::core::moves::Move;
use crate::driver::opencl::ImageLayout;
use crate::memory::region::Region;
use crate::planner::rect::Grid;
use crate::schedule::Report;

/// An image of any type and format, from [`Queue::adopt_image`](crate::Queue::adopt_image).
///
/// Origins and regions count pixels, as in OpenCL: `x`, `y` and `z`, where the layers of an array come
/// on the axis after its images' last. Pixels are moved bit for bit, and never converted.
#[derive(Clone)]
pub struct Image {
    pub(crate) extent: Extent,
}

/// One end of [`Engine::copy_image`]: a place in an image, from [`Image::at`], or in a buffer.
#[derive(Clone, Copy)]
pub struct ImageEnd<'a> {
    extent: &'a Extent,
    position: Position,
}

#[derive(Clone, Copy)]
enum Position {
    Pixel([usize; 3]),
    /// The grid counts elements of this many bytes.
    Grid(Grid, usize),
}

/// Refuses a memory object that a call for images cannot take.
pub(crate) fn require_image(object: &Extent) -> Result<()> {
    let problem = "a memory object is a buffer, and no image; use clferry_copy_image_rect, or in Rust adopt_buffer";
    object
        .region
        .storage
        .image()
        .map(drop)
        .ok_or_else(|| Error::bad_handle(CL_INVALID_MEM_OBJECT, problem))
}

/// Refuses a memory object that a call for buffers cannot take.
pub(crate) fn refuse_image(object: &Region) -> Result<()> {
    let problem = "a memory object is an image, and no buffer; use clferry_copy_image, clferry_copy_image_rect or \
                   clferry_exchange_add_image, or in Rust adopt_image";
    object
        .storage
        .image()
        .map_or(Ok(()), |_| Err(Error::bad_handle(CL_INVALID_MEM_OBJECT, problem)))
}

/// The size of a region of pixels with its rows in bytes, if it suits the images among `ends`.
pub(crate) fn size_in_bytes<'a>(
    ends: impl Iterator<Item = &'a Extent>,
    region: [usize; 3],
) -> Result<[usize; 3]> {
    let mut images = ends.filter_map(|end| end.region.storage.image());
    let first = images
        .next()
        .ok_or_else(|| Error::bad_handle(CL_INVALID_MEM_OBJECT, "neither end is an image"))?;
    if images.any(|other| other.format != first.format) {
        return Err(Error::bad_handle(CL_IMAGE_FORMAT_MISMATCH, "the two images differ in format"));
    }
    if region.contains(&0) {
        return Err(Error::Invalid(format!(
            "the region {region:?} has a size of 0; an axis that is not used has size 1"
        )));
    }
    Ok([mul(region[0], first.pixel_size)?, region[1], region[2]])
}

impl Image {
    pub(crate) fn new(extent: Extent) -> Result<Self> {
        require_image(&extent).map(|()| Self { extent })
    }

    fn layout(&self) -> &ImageLayout {
        self.extent.region.storage.image().expect("`new` has checked it")
    }

    /// Its pixels along each axis. An axis that it does not have has size 1.
    pub fn size(&self) -> [usize; 3] {
        self.layout().size
    }

    /// The bytes of one pixel.
    pub fn pixel_size(&self) -> usize {
        self.layout().pixel_size
    }

    /// The end of a copy whose first pixel is at `origin`.
    pub fn at(&self, origin: [usize; 3]) -> ImageEnd<'_> {
        ImageEnd::in_image(&self.extent, origin)
    }

    /// Uploads the pixels that `grid` locates in `data`, and returns when they have arrived.
    #[allow(unsafe_code)]
    pub fn write<T: Pod>(
        &self,
        origin: [usize; 3],
        data: &[T],
        grid: Grid,
        region: [usize; 3],
    ) -> Result<Report> {
        let core = &self.extent.core;
        // SAFETY: the transfer only reads `data`, and has ended when `copy_and_wait` returns.
        let data = unsafe { Extent::borrowed(core, data) };
        let ends = [ImageEnd::in_buffer(&data, grid, size_of::<T>()), self.at(origin)];
        core.copy_and_wait("upload", ImageEnd::move_between(core, ends, region)?)
    }

    /// Downloads pixels to where `grid` locates them in `data`. The gaps between rows stay untouched.
    #[allow(unsafe_code)]
    pub fn read<T: Pod>(
        &self,
        origin: [usize; 3],
        data: &mut [T],
        grid: Grid,
        region: [usize; 3],
    ) -> Result<Report> {
        let core = &self.extent.core;
        // SAFETY: the borrow is exclusive, and the transfer has ended when `copy_and_wait` returns.
        let data = unsafe { Extent::borrowed(core, &raw mut *data) };
        let ends = [self.at(origin), ImageEnd::in_buffer(&data, grid, size_of::<T>())];
        core.copy_and_wait("download", ImageEnd::move_between(core, ends, region)?)
    }
}

impl<'a> ImageEnd<'a> {
    /// Pixels that lie in a buffer, row after row. The grid counts the buffer's elements.
    pub fn buffer<T>(buffer: &'a (impl Endpoint<T> + ?Sized), grid: Grid) -> Self {
        Self::in_buffer(buffer.extent(), grid, size_of::<T>())
    }

    pub(crate) fn in_buffer(extent: &'a Extent, grid: Grid, element: usize) -> Self {
        Self { extent, position: Position::Grid(grid, element) }
    }

    pub(crate) fn in_image(extent: &'a Extent, origin: [usize; 3]) -> Self {
        Self { extent, position: Position::Pixel(origin) }
    }

    /// The grid that locates `region` among the end's bytes.
    fn grid(self, region: [usize; 3]) -> Result<Grid> {
        let origin = match self.position {
            Position::Grid(grid, element) => return grid.in_bytes(element),
            Position::Pixel(origin) => origin,
        };
        let image = self.extent.region.storage.image().expect("only an image has pixels");
        if (0..3).any(|axis| origin[axis].saturating_add(region[axis]) > image.size[axis]) {
            let size = image.size;
            return Err(Error::Invalid(format!(
                "the region {region:?} at the origin {origin:?} does not lie within an image of {size:?} pixels"
            )));
        }
        Ok(Grid::slices(image.row_pitch, image.slice_pitch).at([
            origin[0] * image.pixel_size,
            origin[1],
            origin[2],
        ]))
    }

    pub(crate) fn move_between(
        core: &Core,
        [src, dst]: [Self; 2],
        region: [usize; 3],
    ) -> Result<Move> {
        let size = size_in_bytes([src.extent, dst.extent].into_iter(), region)?;
        let ends = [
            (src.extent, src.grid(region).about(SOURCE)?),
            (dst.extent, dst.grid(region).about(DESTINATION)?),
        ];
        Extent::rect_move(core, ends, size, 1).in_bytes()
    }
}

impl Engine {
    /// Copies a region of pixels between two images of the same format, or between an image and a
    /// buffer. The ends may be in any contexts.
    ///
    /// ```
    /// use clferry::{Grid, ImageEnd};
    /// # use opencl3::memory::*;
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (context, none) = (device.raw_context(), std::ptr::null_mut());
    /// # let raw_queue = unsafe { cl_sys::clCreateCommandQueue(context, device.raw_device(), 0, &mut 0) };
    /// # let format = cl_image_format { image_channel_order: CL_RGBA, image_channel_data_type: CL_UNSIGNED_INT8 };
    /// # let desc = cl_image_desc { image_type: CL_MEM_OBJECT_IMAGE2D, image_width: 2, image_height: 2, ..unsafe { std::mem::zeroed() } };
    /// # let mem = unsafe { cl3::memory::create_image(context, 0, &format, &desc, none) }.unwrap();
    /// // SAFETY: the handles are live. The image has 2 × 2 pixels of four bytes.
    /// let image = unsafe { engine.adopt_queue(raw_queue)?.adopt_image(mem) }?;
    /// assert_eq!((image.size(), image.pixel_size()), ([2, 2, 1], 4));
    /// image.write([0; 3], &[1u32, 2, 3, 4], Grid::PACKED, image.size())?;
    /// let column = device.alloc::<u32>(2)?;
    /// engine.copy_image(image.at([1, 0, 0]), ImageEnd::buffer(&column, Grid::PACKED), [1, 2, 1])?;
    /// assert_eq!(column.to_vec()?, [2, 4]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::BadHandle`] if the formats differ or neither end is an image; [`Error::Invalid`] for
    /// a region that is empty or reaches outside an image; and those of [`copy_rect`](Self::copy_rect).
    pub fn copy_image(
        &self,
        src: ImageEnd<'_>,
        dst: ImageEnd<'_>,
        region: [usize; 3],
    ) -> Result<Report> {
        self.0.copy_and_wait("copy", ImageEnd::move_between(&self.0, [src, dst], region)?)
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image")
            .field("size", &self.size())
            .field("pixel_size", &self.pixel_size())
            .finish()
    }
}

impl fmt::Debug for ImageEnd<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ImageEnd").finish_non_exhaustive()
    }
}
