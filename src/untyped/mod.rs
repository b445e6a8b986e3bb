//! Rust calls on an app's raw handles and pointers, counted in bytes. The C API, the Python module and
//! the loader layer are thin faces of these. They are not part of the Rust API, and change with any release.
//!
//! The safety rules of every call are those of the C call of the same name in `include/`. Each unsafe
//! block rests on them.
#![allow(unsafe_code, clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]

mod blocks;
mod collectives;
#[cfg(target_os = "linux")]
mod comm;
mod engine;
mod errors;
mod exchange;
pub mod header;
pub mod layer;
pub(crate) mod places;

pub use self::blocks::{Block, BlockMemory, Cell, grid_block};
pub use self::collectives::{Collective, Lengths, arithmetic};
#[cfg(target_os = "linux")]
pub use self::comm::{Comm, Request};
pub use self::engine::{BlockingCall, Engine};
pub use self::errors::{describe_error, log_to_stderr, panics_as_errors, print};
pub use self::exchange::Exchange;
pub use crate::base::direction::Direction;
pub use crate::base::process::is_forked;
pub use crate::core::moves::Lifespan;
#[cfg(target_os = "linux")]
pub use crate::ops::mpi::{Status, collective::Collective as RankCollective};
pub use crate::planner::arithmetic::Arithmetic;
pub use crate::planner::blocks::Field;
pub use crate::schedule::Caller;
pub use crate::wire::mpi::backend::{Backend, Call, CallKind, Membership, MpiConstants};
