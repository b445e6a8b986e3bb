//! What the library that a program has loaded says of itself.

use std::ffi::c_char;

use crate::base::FEATURES;

#[unsafe(no_mangle)]
pub extern "C" fn clferry_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
pub extern "C" fn clferry_features() -> *const c_char {
    FEATURES.as_ptr()
}
