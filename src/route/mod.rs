//! The ways of moving bytes.
//!
//! Each is an `async fn`, which the compiler turns into a state machine; the scheduler polls it,
//! and no waker is involved. Once begun, a route is polled to its end, after an error or a cancel
//! too, so whatever it has lent to a driver outlives the commands that use it.

#[cfg(feature = "cuda")]
mod cuda;
#[cfg(feature = "cuda")]
mod cuda_contexts;
mod earlier;
mod fan_out;
mod gather;
mod launch;
#[cfg(feature = "cuda")]
mod leak;
mod local;
mod one_hop;
mod packed;
mod pipeline;
mod port;
mod scattered;
mod staged;
mod task;
mod threads;

#[cfg(feature = "cuda")]
pub use self::cuda_contexts::CudaContexts;
pub use self::earlier::EarlierWork;
pub use self::fan_out::fan_out;
pub use self::launch::launch;
#[cfg(feature = "cuda")]
pub use self::leak::LeakLimit;
pub use self::local::zero;
pub use self::packed::chunk as packed_chunk;
pub use self::pipeline::pipeline;
use self::port::Port;
pub use self::scattered::Scattered;
pub use self::task::{Means, Task};
pub use self::threads::Threads;
use crate::backend::opencl::Lane;
use crate::error::Result;
use crate::plan::method::{Method, Way};
use crate::plan::route::Route;
use crate::storage::View;

/// Copies `src` to `dst`, which are equally long and do not overlap.
pub async fn copy(task: &Task, src: &View, dst: &View, method: Method) -> Result<()> {
    #[cfg(feature = "cuda")]
    if method.way == Way::Cuda || method.way == Way::OnDevice && src.storage.on_device().is_none() {
        return cuda::copy(task, src, dst, method).await;
    }
    let dst = Port::open(task, dst, Lane::Write, method.map[1])?;
    if method.way == Way::OnDevice {
        return local::copy(src, &dst, method.pace, method.route == Route::AmdPeer).await;
    }
    let src = Port::open(task, src, Lane::Read, method.map[0])?;
    match method.way {
        Way::OneHop => one_hop::copy(&src, &dst, method.pace).await,
        _ => staged::copy(&src, &dst, method.pace).await,
    }
}
