//! The calls of `include/clferry_mpi.h`. They need no MPI themselves: `libclferry_mpi` makes the
//! communicator, and hands us the user's MPI as a table of functions.

mod collectives;
mod comm;
mod exchange;
mod messages;
mod prototypes;

// `prototypes` needs these names.
use self::{collectives::*, comm::*, exchange::*, messages::*};
use super::exchange::clferry_exchange;
use crate::untyped::header::*;
