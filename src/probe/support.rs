//! What the probes of peer routes and of other processes' device slots have in common.

use std::sync::Arc;
use std::time::Duration;

use crate::base::error::{Error, Result};
use crate::base::exit::Stage;
use crate::core::peers::PeerPolicy;
use crate::core::{Core, Settings};
use crate::planner::route::Route;

pub const WRONG_BYTES: &str =
    "its probe got wrong bytes, most likely because of an IOMMU or of ACS on a PCIe switch";

pub(super) fn refusal(route: Route, reason: &'static str) -> Error {
    Error::RouteUnavailable { route: route.name(), reason }
}

/// A probe runs in the background, so it must not hold up the end of the process.
pub(super) fn stop_if_exiting() -> Result<()> {
    if Stage::Announced.is_reached() { Err(Error::Cancelled) } else { Ok(()) }
}

/// A core that takes `route` without a probe, in contexts that no app shares.
pub fn private_core(route: Route, timeout: Option<Duration>) -> Result<Arc<Core>> {
    Core::start(&Settings {
        forced: Some(route),
        timeout,
        copy_threads: 1,
        ..Settings::new(PeerPolicy::Unprobed)
    })
}
