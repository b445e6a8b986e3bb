//! What happens when a driver fails, stalls or misbehaves. Each test runs in its own process, on
//! PoCL under the layer in `tests/drivers/layer`, and asserts that its fault fired.
#![allow(unsafe_code, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod apps;
mod cancels;
mod cards;
mod collectives;
mod compression;
mod drivers;
mod exchanges;
mod exit;
mod failures;
mod lifetime;
mod pageable;
mod process;
mod stalls;
mod steps;
