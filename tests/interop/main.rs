//! An app's own handles, through the C API and from Rust, on the devices that `tests/core` uses.
#![allow(unsafe_code, clippy::unwrap_used)]
#![allow(clippy::undocumented_unsafe_blocks, reason = "calls on handles that each test owns")]

#[path = "../support/mod.rs"]
mod support;

mod adopting;
mod arguments;
mod blocks;
mod collectives;
mod exchanges;
mod header;
mod images;
mod joined_exchanges;
mod queues;
mod replicas_and_feeds;
mod shapes;
mod sub_buffers;
