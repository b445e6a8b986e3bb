//! The arguments of our own kernels, which OpenCL and CUDA build from the same sources.

/// `M` is how the driver names memory.
#[derive(Clone, Copy)]
pub enum Argument<M> {
    Mem(M),
    /// A buffer that the kernel does not use. Each real buffer adds to the time of a launch.
    Null,
    U32(usize),
    U64(usize),
}
