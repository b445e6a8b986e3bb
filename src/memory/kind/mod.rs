//! The kinds of memory that can be an end of a move. Each has one file, which implements [`Memory`].
//!
//! The routes reach an end in one of three ways. They copy host memory themselves, and give commands and
//! kernels to an OpenCL queue or to a CUDA stream.

mod cuda;
pub mod host;
pub mod opencl;

use std::sync::Arc;

use self::host::HostMemory;
use self::opencl::OpenClMemory;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver;
use crate::driver::info::DeviceInfo;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::PinTarget;
use crate::memory::storage::Storage;
use crate::planner::route::End;

pub trait Memory: Send + Sync {
    /// The device that holds the memory. Host memory has none.
    fn device(&self) -> Option<&'static DeviceInfo>;

    /// The ID of the memory's context, or 0 for host memory.
    fn context_id(&self) -> u64;

    /// A number that is equal for memory which one command can use together.
    fn location(&self) -> u64 {
        self.context_id()
    }

    /// What the planner needs to know of this end. `shares_allocation` says that the other end lies in
    /// the same allocation.
    fn as_end(&self, direction: Direction, shares_allocation: bool) -> End;

    /// Temporary memory that this memory can be copied to without leaving its device.
    fn temporary(&self, bytes: usize) -> Result<Arc<Storage>>;

    /// The context for which host memory should be pinned, if it is to be copied from or to here.
    fn pin_target(&self) -> Option<PinTarget>;

    /// The block of host memory in which the bytes lie, if they lie in one.
    fn host_block(&self) -> Option<&Block> {
        None
    }

    /// Whether a peer copy can use the memory where it lies.
    fn is_reachable_by_peers(&self) -> bool {
        true
    }

    /// Whether the memory's context has only one device, as both peer copies demand.
    fn has_context_to_itself(&self) -> bool {
        true
    }

    /// Whether CUDA can copy an NVIDIA end, where it lies or through a bounce buffer.
    fn suits_cuda(&self) -> bool {
        true
    }

    /// The CUDA context that owns the memory, if CUDA allocated it.
    fn cuda_owner(&self) -> Option<&Arc<driver::cuda::Context>> {
        None
    }

    fn host(&self) -> Option<&HostMemory> {
        None
    }

    fn opencl(&self) -> Option<&OpenClMemory> {
        None
    }

    /// As `opencl`, in a route that is only chosen for OpenCL memory.
    fn expect_opencl(&self) -> &OpenClMemory {
        self.opencl().expect("this route is only chosen for OpenCL memory")
    }

    fn cuda(&self) -> Option<&driver::cuda::Memory> {
        None
    }
}
