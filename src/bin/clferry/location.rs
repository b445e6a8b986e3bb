//! One end of a transfer, as reports name it.

use std::fmt;

use clferry::DeviceInfo;
use serde::{Serialize, Serializer};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Location {
    Host,
    /// By its index in `clferry devices`.
    Device(usize),
}

impl Location {
    pub fn of(info: &DeviceInfo) -> Self {
        Self::Device(info.index)
    }

    /// For use in a sentence.
    pub fn in_words(self) -> String {
        match self {
            Self::Host => "the host".into(),
            Self::Device(index) => format!("device {index}"),
        }
    }
}

/// The short form, for tables, JSON and CSV.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("host"),
            Self::Device(index) => index.fmt(f),
        }
    }
}

impl Serialize for Location {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
