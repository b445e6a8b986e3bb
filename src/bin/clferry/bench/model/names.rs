//! The names of cases and methods that both a case and a report refer to.

pub const ALL_PAIRS: &str = "all-pairs";
pub const ONE_WAY: &str = "clferry";
pub const BOTH_WAYS: &str = "clferry-both-ways";
pub const IMPLICIT: &str = "single-context-implicit";
pub const MIGRATE: &str = "single-context-migrate";
