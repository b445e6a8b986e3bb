//! Host memory: the engine's own, or the caller's.

use std::sync::Arc;

use super::Memory;
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::driver::info::DeviceInfo;
use crate::memory::pool::block::Block;
use crate::memory::pool::pinner::PinTarget;
use crate::memory::storage::Storage;
use crate::planner::route::End;

pub struct HostMemory {
    pub block: Block,
    /// The bytes are the caller's, and may be freed when its call or scope ends.
    pub is_borrowed: bool,
}

impl HostMemory {
    pub fn owned(block: Block) -> Self {
        Self { block, is_borrowed: false }
    }

    pub fn borrowed(block: Block) -> Self {
        Self { block, is_borrowed: true }
    }

    pub fn address(&self) -> usize {
        self.block.span().start().addr()
    }
}

impl Memory for HostMemory {
    fn device(&self) -> Option<&'static DeviceInfo> {
        None
    }

    fn context_id(&self) -> u64 {
        0
    }

    fn as_end(&self, _: Direction, _: bool) -> End {
        End { host: true, on_host: true, mappable: false }
    }

    fn temporary(&self, bytes: usize) -> Result<Arc<Storage>> {
        Ok(Storage::new(Self::owned(Block::on_heap(bytes)?)))
    }

    fn pin_target(&self) -> Option<PinTarget> {
        None
    }

    fn host_block(&self) -> Option<&Block> {
        Some(&self.block)
    }

    fn host(&self) -> Option<&Self> {
        Some(self)
    }
}
