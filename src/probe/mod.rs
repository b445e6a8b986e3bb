//! Measurements that make copies of their own: the probes of peer routes, and calibration.

pub mod calibrate;
mod kernels;
pub mod peer;
pub mod support;
pub mod trial;
