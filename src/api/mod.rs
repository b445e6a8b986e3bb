//! The public handles. They check their arguments, and leave the work to `core`.

pub mod batch;
pub mod block;
pub mod buffer;
pub mod device;
pub mod engine;
pub mod exchange;
pub mod image;
pub mod kernel;
pub mod scope;
