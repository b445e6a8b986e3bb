//! What happens when a driver fails, stalls or misbehaves. Each test runs in its own process, on
//! PoCL under the layer in `tests/drivers/layer`, and asserts that its fault fired.
#![allow(unsafe_code, clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod apps;
mod cancels;
mod collectives;
mod drivers;
mod exit;
mod failures;
mod lifetime;
mod stalls;
