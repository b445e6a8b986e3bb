//! The memory behind buffers: where it lies, who may use it now, and the pool of pinned host memory.

pub mod access;
pub mod allocation;
pub mod kind;
pub mod lock;
pub mod pool;
pub mod region;
pub mod registry;
pub mod storage;
