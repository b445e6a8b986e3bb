//! The paths that a message can take between two processes.

use std::fmt;
use std::str::FromStr;

use crate::base::error::{Error, Result};
use crate::planner::route::Route;

/// A way from one process to another, from the least direct to the most. A message takes the most
/// direct that both ends allow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Path {
    /// In MPI's own messages, between nodes.
    Network,
    /// Through host memory that two processes of one node share.
    SharedRing,
    /// Through GPU memory that both have mapped: from 4 MiB on, between NVIDIA GPUs,
    /// with the feature `cuda`.
    SharedDevice,
}

impl Path {
    /// The same as a route, for reports that cover both.
    pub(crate) fn route(self) -> Route {
        [Route::Network, Route::SharedRing, Route::SharedDevice][self as usize]
    }

    pub(crate) fn of(route: Route) -> Self {
        Self::ALL.into_iter().find(|path| path.route() == route).unwrap_or(Self::Network)
    }

    const ALL: [Self; 3] = [Self::Network, Self::SharedRing, Self::SharedDevice];

    /// The name by which `CLFERRY_MPI_PATH` knows it.
    pub fn name(self) -> &'static str {
        self.route().name()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Path {
    type Err = Error;

    /// Reads a [`name`](Self::name), in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        let found =
            Self::ALL.into_iter().find(|path| path.name().eq_ignore_ascii_case(text.trim()));
        let names = Self::ALL.map(Self::name).join(", ");
        found.ok_or_else(|| Error::Invalid(format!("'{text}' is no path. The paths are {names}")))
    }
}
