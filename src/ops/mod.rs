//! Work that is built on the public handles: collectives, replicas, the feed, and MPI messages.

pub mod collective;
pub mod feed;
#[cfg(target_os = "linux")]
pub mod mpi;
pub mod replica;
