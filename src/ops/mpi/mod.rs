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

pub(crate) mod backend;
mod channel;
mod channels;
mod closing;
pub(crate) mod collective;
mod communicator;
mod compression;
#[cfg(feature = "mpi")]
mod crate_backend;
mod device_choice;
#[cfg(feature = "cuda")]
mod device_slots;
pub(crate) mod exchange;
mod fd_channel;
pub(crate) mod halos;
mod matching;
mod operation;
mod path;
mod progress;
mod protocol;
mod recv_queue;
mod region;
mod rendezvous_recv;
mod rendezvous_send;
mod request;
mod resources;
mod send_queue;
mod slots;
mod staging;
pub(crate) mod thread_bound;
mod transport;
#[cfg(feature = "mpi")]
mod typed;
mod vote;

pub use self::communicator::Communicator;
pub use self::operation::Status;
#[cfg(feature = "mpi")]
pub use self::path::Path;
pub use self::region::Region;
pub use self::request::Request;
