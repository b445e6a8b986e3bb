//! Sends buffers between processes, over any MPI. It needs the feature `mpi`.
//!
//! ```
//! # #[cfg(feature = "mpi")] {
//! let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).unwrap();
//! let engine = clferry::Engine::new()?;
//! let comm = clferry::mpi::Communicator::new(&engine, &universe.world())?;
//! let device = comm.open_device()?;
//!
//! // Each rank passes its number to the next.
//! let (next, last) = ((comm.rank() + 1) % comm.size(), (comm.rank() + comm.size() - 1) % comm.size());
//! let (own, received) = (device.upload(&[comm.rank()])?, device.alloc::<i32>(1)?);
//! comm.send_recv(&own, next, &received, last, 0)?;
//! assert_eq!(received.to_vec()?, [last]);
//! # }
//! # Ok::<(), clferry::Error>(())
//! ```

mod blocks;
pub(crate) mod collective;
pub(crate) mod comm;
#[cfg(feature = "mpi")]
mod communicator;
mod device_choice;
mod exchange;
mod grid;
mod message;
mod node;
mod region;
pub(crate) mod request;
#[cfg(feature = "mpi")]
mod typed;
mod vote;

#[cfg(feature = "mpi")]
pub use self::communicator::Communicator;
pub use self::region::Region;
#[cfg(feature = "mpi")]
pub use self::request::Request;
pub use self::request::{Probed, Status};
#[cfg(feature = "mpi")]
pub use crate::wire::path::Path;
