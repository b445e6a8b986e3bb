//! Messages between processes. Each test launches this program again under `mpiexec`.
#![allow(unsafe_code, clippy::unwrap_used)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "calls on handles that each test owns")]

#[path = "../support/mod.rs"]
mod support;

/// Defines a test whose body runs on every rank of each of the jobs.
macro_rules! mpi_test {
    ($jobs:expr, fn $name:ident() $body:block) => {
        #[test]
        fn $name() {
            if $crate::launch::is_rank() {
                return $body;
            }
            let name = concat!(module_path!(), "::", stringify!($name)).split_once("::").unwrap().1;
            $jobs.iter().for_each(|job: &$crate::launch::Job| job.run(name));
        }
    };
}

mod blocks;
mod c_api;
mod collectives;
mod compression;
mod exchanges;
mod failures;
#[cfg(feature = "cuda")]
mod gpus;
mod launch;
mod messages;
mod model;
mod order;
mod probes;
mod progress;
