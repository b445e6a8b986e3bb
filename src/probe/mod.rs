//! Measurements that make copies of their own: the probes of peer routes and of device slots, and calibration.

pub mod calibrate;
pub mod device_slots;
mod kernels;
pub mod peer;
pub mod support;
pub mod trial;
