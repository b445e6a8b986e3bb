//! What every other module needs: errors, sizes, locks, timeouts, and the life of the process.

pub mod backoff;
pub mod direction;
pub mod error;
pub mod exit;
pub mod mappings;
pub mod process;
pub mod sync;
pub mod timeout;
pub mod units;
pub mod worker;

/// The features of this build that add ways of moving data.
pub const FEATURES: &std::ffi::CStr = match (cfg!(feature = "cuda"), cfg!(feature = "mpi")) {
    (true, true) => c"cuda,mpi",
    (true, false) => c"cuda",
    (false, true) => c"mpi",
    (false, false) => c"",
};
