//! Measurements that make copies of their own: the probes of peer routes, and calibration.

pub mod calibrate;
pub mod peer;
pub mod support;
pub mod trial;
