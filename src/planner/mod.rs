//! Every decision, as pure code that knows no driver.

pub mod arithmetic;
pub mod batch;
pub mod blocks;
pub mod choice;
pub mod chunks;
pub mod codec;
pub mod compression;
pub mod contest;
pub mod cost;
pub mod footprint;
pub mod graph;
pub mod halo;
pub mod hazards;
pub mod order;
pub mod rect;
pub mod route;
pub mod select;
