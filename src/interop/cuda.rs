//! A CUDA or OpenACC app's pointers, as ends of copies.

use std::ffi::c_void;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use bytemuck::Pod;

use crate::api::buffer::extent::Extent;
use crate::api::buffer::{Endpoint, Sealed};
use crate::api::engine::Engine;
use crate::base::error::{About, Error, Result};
use crate::base::units::{add, bytes_of};
use crate::driver::cuda;
use crate::driver::cuda::PointerKind;
use crate::driver::opencl::PinScope;
use crate::driver::span::Span;
use crate::memory::pool::block::Block;
use crate::memory::region::Region;
use crate::memory::registry;
use crate::memory::storage::Storage;

/// Elements of `T` at an app's CUDA pointer, from [`Engine::adopt_cuda`].
#[derive(Clone)]
pub struct CudaBuffer<T> {
    pub(crate) extent: Extent,
    kind: PointerKind,
    element: PhantomData<fn() -> T>,
}

impl Engine {
    /// `len` elements at a `CUdeviceptr`, or at any pointer that CUDA would accept in a copy.
    ///
    /// Each copy from or to the buffer starts after the work that is in `stream` when the copy is
    /// submitted; null is the default stream, of the current context and of the memory's. Wait for
    /// the copy before launching work that depends on it. Commands on the memory never time out. NVIDIA's
    /// OpenCL driver is not needed.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let y = engine.open("0")?.alloc::<f32>(3)?;
    /// # let values = [1.0f32, 2.0, 3.0];
    /// # let (address, stream) = (values.as_ptr() as u64, std::ptr::null_mut());
    /// if clferry::devices()?.iter().any(|device| device.cuda_ordinal.is_some()) {
    ///     // SAFETY: three elements are there, and the app leaves them alone meanwhile.
    ///     let x = unsafe { engine.adopt_cuda::<f32>(address, 3, stream) }?;
    ///     engine.copy(&x, &y)?.wait()?;
    /// }
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] past the end of the allocation; [`Error::Invalid`] for null, or if
    /// CUDA finds no GPU.
    ///
    /// # Safety
    /// - `stream` is null or a live `CUstream`.
    /// - The memory, the stream and their contexts outlive the buffer, its slices and its transfers.
    /// - While a transfer runs, the app leaves its range alone.
    pub unsafe fn adopt_cuda<T: Pod>(
        &self,
        address: u64,
        len: usize,
        stream: *mut c_void,
    ) -> Result<CudaBuffer<T>> {
        if address == 0 {
            return Err(Error::Invalid("a CUDA pointer is null".into()));
        }
        // SAFETY: the caller's promise.
        let found = unsafe { cuda::describe(address, stream) }?;
        // Memory that CUDA did not allocate counts as one allocation, the address space.
        let (first, room) = found.allocation.unwrap_or((0, usize::MAX));
        let (bytes, start) = (bytes_of::<T>(len)?, address.saturating_sub(first) as usize);
        let end = add(start, bytes)?;
        if end > room {
            return Err(Error::out_of_bounds(start..end, room).in_bytes());
        }
        // The engine keeps a primary context, so that the next adoption finds our streams in it.
        if let Some(context) = found.context.as_ref().filter(|context| !context.is_app_owned()) {
            self.0.scheduler.resources.cuda.on(context.gpu)?;
        }
        let storage: Arc<Storage> = match (found.kind, found.context) {
            (PointerKind::Device | PointerKind::Managed, Some(context)) => {
                let managed = found.kind == PointerKind::Managed;
                // SAFETY: the caller keeps the memory, and CUDA has said what it is.
                let memory =
                    unsafe { cuda::Memory::borrow(context, address, bytes, managed, found.pooled) };
                let allocation = registry::pointer_allocation(first as usize);
                Arc::new(Storage::within(memory, allocation, start).after_streams(found.streams))
            }
            (kind, _) => {
                // SAFETY: the caller keeps the memory, and CUDA has said that it is the host's.
                let block = unsafe { Block::over(Span::new(address as *mut u8, bytes), ()) };
                block.note(PinScope::Cuda, kind == PointerKind::Pinned, None);
                Arc::new(Storage::of_app(block).after_streams(found.streams))
            }
        };
        let extent = Extent { region: Region::whole(storage, bytes), len, core: self.0.clone() };
        Ok(CudaBuffer { extent, kind: found.kind, element: PhantomData })
    }
}

impl<T: Pod> CudaBuffer<T> {
    /// What the pointer turned out to be.
    pub fn kind(&self) -> PointerKind {
        self.kind
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.extent.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Some of the elements; see [`Buffer::slice`](crate::Buffer::slice).
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { extent: self.extent.slice::<T>(range)?, ..*self })
    }
}

impl<T> Sealed for CudaBuffer<T> {
    fn extent(&self) -> &Extent {
        &self.extent
    }
}

impl<T> crate::api::buffer::Holds<T> for CudaBuffer<T> {}
impl<T> Endpoint<T> for CudaBuffer<T> {}

impl<T> fmt::Debug for CudaBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CudaBuffer")
            .field("len", &self.extent.len)
            .field("kind", &self.kind)
            .finish()
    }
}
