//! What a benchmark measures and finds. The cases fill it in, and the reports show it.

pub mod measure;
pub mod names;
pub mod results;
pub mod shape;
