//! The library's behaviour on real drivers. `CLFERRY_TEST_FROM` and `CLFERRY_TEST_TO` choose the
//! devices, so the same binary tests any pair.
#![allow(unsafe_code, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod collectives;
mod compression;
mod copies;
mod exchanges;
mod feeds;
mod handles;
mod host;
mod input;
mod kernels;
mod layers;
mod ordering;
mod shapes;
