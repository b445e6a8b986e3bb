//! Memory objects: buffers, and an app's images.

use std::ptr::null_mut;

use cl3::memory::*;

use super::call::{Handle, Kind};
use super::{Context, Raw};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::info::DeviceInfo;
use crate::driver::opencl::ImageLayout;
use crate::driver::rect::Rect;
use crate::driver::span::Span;

/// Where an app's buffer lies.
pub struct Origin {
    pub context: Raw,
    /// The object itself or, of a sub-buffer or an image made from a buffer, the outermost parent.
    pub allocation: Raw,
    pub offset: usize,
}

/// A `cl_mem`.
#[derive(Debug)]
pub struct Mem {
    handle: Handle,
    len: usize,
    flags: u64,
    mappable: bool,
    pub is_sub_buffer: bool,
    /// Set for an image. Only rectangle commands may then be used on it.
    pub image: Option<ImageLayout>,
    /// The buffer of a 1D image that was made from one. Its pixels are moved by that buffer's commands,
    /// since PoCL 3.1 and rusticl get such an image's own commands wrong.
    pub(super) pixels: Option<Box<Mem>>,
}

impl Mem {
    pub fn create(context: &Context, len: usize) -> Result<Self> {
        Self::with_flags(context, 0, len, null_mut())
    }

    /// A buffer that starts as a copy of `bytes`.
    pub fn holding(context: &Context, bytes: &[u8]) -> Result<Self> {
        assert!(!bytes.is_empty());
        Self::with_flags(context, CL_MEM_COPY_HOST_PTR, bytes.len(), bytes.as_ptr().cast_mut())
    }

    /// A buffer whose storage is `host`.
    ///
    /// # Safety
    /// `host` outlives the buffer.
    pub unsafe fn over_host(context: &Context, host: Span<'_>) -> Result<Self> {
        Self::with_flags(context, CL_MEM_USE_HOST_PTR, host.len(), host.start())
    }

    /// As `over_host`, for a buffer that exists only to pin `host`.
    ///
    /// # Safety
    /// `host` outlives the buffer.
    pub(super) unsafe fn pinning(context: &Context, host: Span<'_>) -> Result<Self> {
        let flags = CL_MEM_USE_HOST_PTR | context.info().quirks.pin_flags;
        Self::with_flags(context, flags, host.len(), host.start())
    }

    /// A buffer that the driver allocates where the host can reach it.
    pub(super) fn in_host_memory(context: &Context, len: usize) -> Result<Self> {
        Self::with_flags(
            context,
            CL_MEM_ALLOC_HOST_PTR | context.info().quirks.pin_flags,
            len,
            null_mut(),
        )
    }

    /// # Safety
    /// `raw` is null or a live memory object.
    pub unsafe fn adopt(raw: Raw, info: &'static DeviceInfo) -> Result<(Self, Origin)> {
        let size = |mem, what| -> Result<usize> { cl_value!(info, clGetMemObjectInfo(mem, what)) };
        let flags_of =
            |mem| -> Result<u64> { cl_value!(info, clGetMemObjectInfo(mem, CL_MEM_FLAGS)) };
        let (mut flags, parent) = (flags_of(raw)?, size(raw, CL_MEM_ASSOCIATED_MEMOBJECT)? as Raw);
        let (mut allocation, mut offset, mut next) = (raw, 0, parent);
        while !next.is_null() {
            offset += size(allocation, CL_MEM_OFFSET)?;
            allocation = next;
            // Not every driver reports the limits that a sub-buffer inherits. Intel's answers nothing
            // about a parent that the app has released.
            flags |= flags_of(allocation).unwrap_or(0);
            next = size(allocation, CL_MEM_ASSOCIATED_MEMOBJECT).unwrap_or(0) as Raw;
        }
        let (context, is_sub_buffer) = (size(raw, CL_MEM_CONTEXT)? as Raw, allocation != raw);
        let kind = cl_value!(info, clGetMemObjectInfo(raw, CL_MEM_TYPE))?;
        let image = match kind {
            CL_MEM_OBJECT_BUFFER => None,
            kind => Some(ImageLayout::of(raw, kind, is_sub_buffer, info)?),
        };
        let len = image.map_or_else(|| size(raw, CL_MEM_SIZE), |image| Ok(image.len()))?;
        // SAFETY: the driver has just answered for it.
        let handle = unsafe { Handle::retain(raw, Kind::Mem, info) }?;
        // SAFETY: the image keeps its buffer alive.
        let adopt_parent =
            || unsafe { Self::adopt(parent, info) }.ok().map(|(buffer, _)| Box::new(buffer));
        let pixels = (kind == CL_MEM_OBJECT_IMAGE1D_BUFFER && !parent.is_null())
            .then(adopt_parent)
            .flatten();
        let mem =
            Self { handle, len, flags, mappable: image.is_none(), is_sub_buffer, image, pixels };
        Ok((mem, Origin { context, allocation, offset }))
    }

    /// Imports memory of another API. OpenCL may use it only while it has acquired it.
    #[cfg(feature = "cuda")]
    pub fn import(context: &Context, memory: std::os::fd::OwnedFd, len: usize) -> Result<Self> {
        use std::os::fd::{AsRawFd, IntoRawFd};
        const CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR: u64 = 0x2060;

        let (info, flags) = (context.info(), CL_MEM_READ_WRITE);
        let properties = [CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR, memory.as_raw_fd() as u64, 0];
        let raw = cl_create!(
            info,
            clCreateBufferWithProperties(
                context.raw(),
                properties.as_ptr(),
                flags,
                len,
                null_mut()
            )
        )?;
        // A successful import takes the descriptor over, and closes it.
        let _ = memory.into_raw_fd();
        // SAFETY: the driver has just handed us this reference.
        let handle = unsafe { Handle::own(raw, Kind::Mem, info) };
        Ok(Self {
            handle,
            len,
            flags,
            mappable: false,
            is_sub_buffer: false,
            image: None,
            pixels: None,
        })
    }

    fn with_flags(context: &Context, flags: u64, len: usize, host: *mut u8) -> Result<Self> {
        let (info, flags) = (context.info(), flags | CL_MEM_READ_WRITE);
        // OpenCL has no empty buffer.
        let raw = cl_create!(info, clCreateBuffer(context.raw(), flags, len.max(1), host.cast()))?;
        // SAFETY: the driver has just handed us this reference.
        let handle = unsafe { Handle::own(raw, Kind::Mem, info) };
        Ok(Self {
            handle,
            len,
            flags,
            mappable: true,
            is_sub_buffer: false,
            image: None,
            pixels: None,
        })
    }

    /// A second reference to a buffer.
    pub fn retained(&self) -> Result<Self> {
        // SAFETY: our own reference keeps it alive.
        let handle = unsafe { Handle::retain(self.raw(), Kind::Mem, self.handle.device) }?;
        Ok(Self { handle, pixels: None, ..*self })
    }

    pub fn raw(&self) -> Raw {
        self.handle.raw()
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether the buffer's flags let the host use it in this way.
    pub fn is_open_to_host(&self, direction: Direction) -> bool {
        let other_way =
            if direction.is_write() { CL_MEM_HOST_READ_ONLY } else { CL_MEM_HOST_WRITE_ONLY };
        self.flags & (CL_MEM_HOST_NO_ACCESS | other_way) == 0
    }

    /// Whether the buffer's flags let a kernel use it in this way.
    pub fn is_open_to_kernels(&self, direction: Direction) -> bool {
        self.flags & if direction.is_write() { CL_MEM_READ_ONLY } else { CL_MEM_WRITE_ONLY } == 0
    }

    /// Whether it was made in or over host memory, as an adopted SVM pointer is too.
    pub fn is_in_host_memory(&self) -> bool {
        self.flags & (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR) != 0
    }

    pub fn is_mappable(&self, direction: Direction) -> bool {
        self.mappable && self.is_open_to_host(direction)
    }

    pub fn never_mapped(self) -> Self {
        Self { mappable: false, ..self }
    }

    /// A reference for the caller to release.
    pub fn give_reference(&self) -> Result<Raw> {
        cl!(self.handle.device, clRetainMemObject(self.raw())).map(|()| self.raw())
    }

    pub fn on_destruction(&self, notify: extern "C" fn(Raw, Raw)) -> Result<()> {
        cl!(
            self.handle.device,
            clSetMemObjectDestructorCallback(self.raw(), Some(notify), null_mut())
        )
    }

    /// The handle, origin and pitches, for a command on a rectangle that drivers take.
    pub(super) fn checked_rect(&self, rect: Rect) -> (Raw, [usize; 3], [usize; 2]) {
        let (origin, pitches) = rect.for_driver().expect("others go by kernel or row by row");
        (self.checked(rect.offset, rect.bounds().len()), origin, pitches)
    }

    /// The handle, for a command on these bytes. Some drivers check no bounds.
    pub(super) fn checked(&self, offset: usize, len: usize) -> Raw {
        assert!(offset <= self.len && len <= self.len - offset, "command outside its buffer");
        assert!(self.image.is_none(), "a buffer's command on an image");
        self.raw()
    }
}
