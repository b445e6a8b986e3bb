//! Device or managed memory behind a CUDA pointer.

use std::sync::Arc;

use super::Memory;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::cuda;
use crate::driver::info::DeviceInfo;
use crate::memory::pool::pinner::PinTarget;
use crate::memory::storage::Storage;
use crate::planner::route::End;

impl Memory for cuda::Memory {
    fn device(&self) -> Option<&'static DeviceInfo> {
        Some(self.context.gpu)
    }

    fn context_id(&self) -> u64 {
        self.context.id
    }

    fn as_end(&self, _: Direction, _: bool) -> End {
        End::default()
    }

    fn temporary(&self, bytes: usize) -> Result<Arc<Storage>> {
        Ok(Storage::new(Self::allocate(self.context.clone(), bytes)?))
    }

    fn pin_target(&self) -> Option<PinTarget> {
        Some(PinTarget::of_cuda(&self.context))
    }

    fn cuda_owner(&self) -> Option<&Arc<cuda::Context>> {
        Some(&self.context)
    }

    fn cuda(&self) -> Option<&Self> {
        Some(self)
    }
}
