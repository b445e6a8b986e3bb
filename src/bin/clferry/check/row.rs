//! The result of one check: one method, between two ends, by one route.

use std::cmp::Reverse;

use clferry::Route;
use serde::{Serialize, Serializer};

use super::verify::Outcome;
use crate::location::Location;

/// What a check moves, and between which kinds of memory.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Method {
    Copy,
    CopyPinned,
    CopyPlain,
    Pageable,
    Pinned,
    Rect,
    Batch,
    SubBuffer,
    Compressed,
}

impl Method {
    pub fn name(self) -> &'static str {
        match self {
            Self::Copy => "copy",
            Self::CopyPinned => "copy-pinned",
            Self::CopyPlain => "copy-plain",
            Self::Pageable => "pageable",
            Self::Pinned => "pinned",
            Self::Rect => "rect",
            Self::Batch => "batch",
            Self::SubBuffer => "sub-buffer",
            Self::Compressed => "compressed",
        }
    }
}

impl Serialize for Method {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

#[derive(Serialize)]
pub struct Row {
    case: &'static str,
    pub method: Method,
    pub from: Location,
    pub to: Location,
    /// The route that the engine was forced to take. Checks with the host force none.
    #[serde(skip)]
    pub forced: Option<Route>,
    /// The route that most transfers took, as in `bench`.
    route: Option<&'static str>,
    pub routes: Vec<&'static str>,
    pub copies: usize,
    pub bytes: usize,
    pub verified: bool,
    pub error: Option<String>,
}

impl Row {
    pub fn new(
        method: Method,
        [from, to]: [Location; 2],
        forced: Option<Route>,
        outcome: Outcome,
    ) -> Self {
        let routes = by_frequency(&outcome.routes);
        Self {
            case: "check",
            method,
            from,
            to,
            forced,
            route: routes.first().copied(),
            routes,
            copies: outcome.routes.len(),
            bytes: outcome.bytes,
            verified: outcome.error.is_none(),
            error: outcome.error.map(|error| format!("{error:#}")),
        }
    }
}

/// Names each route once, the most frequent first. Ties are in alphabetical order.
fn by_frequency(taken: &[Route]) -> Vec<&'static str> {
    let count = |route: &Route| taken.iter().filter(|&other| other == route).count();
    let mut routes = taken.to_vec();
    routes.sort_by_key(|route| (Reverse(count(route)), route.name()));
    routes.dedup();
    routes.into_iter().map(Route::name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_are_named_once_each_from_the_one_taken_most() {
        use Route::{Direct, Mapped, Staged};
        assert_eq!(by_frequency(&[Mapped, Staged, Direct, Staged]), ["staged", "direct", "mapped"]);
    }
}
