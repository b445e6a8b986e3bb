//! What an app has without clferry, and the C calls that it would add. `doctor` uses these too.

pub mod c_api;
pub mod ceiling;
pub mod device;
pub mod faces;
pub mod pair;
