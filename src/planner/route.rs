//! The ways of moving bytes, which of them can serve a copy, and which one wins.

use std::ffi::CStr;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::cost::Tuning;
use crate::base::error::{Error, Result};

/// A way of moving bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Route {
    /// Through slots of the pinned pool, with reads and writes overlapped. Serves any pair.
    Staged,
    /// The driver's own copy, within one context on one device.
    Local,
    /// An end whose memory is the host's is mapped, and the bytes go straight there.
    Mapped,
    /// CUDA copies between two NVIDIA ends. It needs the feature `cuda`.
    CudaPeer,
    /// AMD's copy between two of its GPUs that list each other as peers.
    AmdPeer,
    /// One end is host memory that needs no staging. It cannot be forced.
    Direct,
    /// No copy: the caller's own commands, or a computation. It cannot be forced.
    Kernel,
    /// To another process, in MPI's messages. It cannot be forced, and neither can the next two.
    Network,
    /// To another process on this node, through pinned memory that both have mapped.
    SharedRing,
    /// To another process on this node, through memory of an NVIDIA GPU that both have mapped.
    SharedDevice,
}

impl Route {
    /// The routes between two devices, which are those that can be forced.
    pub const BETWEEN_DEVICES: &[Self] =
        &[Self::Staged, Self::Local, Self::Mapped, Self::CudaPeer, Self::AmdPeer];

    /// The name by which flags, reports and `CLFERRY_ROUTE` know it.
    pub fn name(self) -> &'static str {
        self.c_name().to_str().unwrap_or_default()
    }

    /// Whether it goes from one GPU to another, and not through the host.
    pub(crate) fn is_peer(self) -> bool {
        matches!(self, Self::CudaPeer | Self::AmdPeer)
    }

    pub(crate) fn c_name(self) -> &'static CStr {
        match self {
            Self::Staged => c"staged",
            Self::Local => c"local",
            Self::Mapped => c"mapped",
            Self::CudaPeer => c"cuda-peer",
            Self::AmdPeer => c"amd-peer",
            Self::Direct => c"direct",
            Self::Kernel => c"kernel",
            Self::Network => c"network",
            Self::SharedRing => c"shared-ring",
            Self::SharedDevice => c"shared-device",
        }
    }

    /// Why this route cannot serve these ends, if it cannot.
    fn obstacle(self, ends: &Ends) -> Option<&'static str> {
        match self {
            Self::Staged => None,
            Self::Local => (!ends.local).then_some("the ends are not in one context on one device"),
            Self::Mapped => (!ends.src.mappable && !ends.dst.mappable)
                .then_some("neither end is in host memory that can be mapped"),
            Self::CudaPeer | Self::AmdPeer => match ends.peer {
                Some(peer) if peer.route == self => peer.refusal,
                _ if ends.local => Some("the ends are in one context on one device"),
                _ if self == Self::AmdPeer => {
                    Some("the ends are not AMD GPUs that list each other as peers")
                }
                _ if cfg!(feature = "cuda") => {
                    Some("the ends are not two NVIDIA GPUs that CUDA knows")
                }
                _ => Some("this build lacks the feature `cuda`"),
            },
            _ => Some("it is no route between two devices"),
        }
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Route {
    type Err = Error;

    /// Reads the name of one of [`Route::BETWEEN_DEVICES`], in any letter case.
    fn from_str(text: &str) -> Result<Self> {
        let named = |route: &&Self| route.name().eq_ignore_ascii_case(text.trim());
        Self::BETWEEN_DEVICES.iter().find(named).copied().ok_or_else(|| {
            let names: Vec<_> = Self::BETWEEN_DEVICES.iter().map(|route| route.name()).collect();
            Error::Invalid(format!("'{text}' is no route. The routes are {}", names.join(", ")))
        })
    }
}

/// What the planner needs to know of one end of a copy.
#[derive(Debug, Clone, Copy, Default)]
pub struct End {
    /// It is host memory that belongs to no device.
    pub host: bool,
    /// It is such memory, or a device's buffer that is known to lie in host memory.
    pub on_host: bool,
    /// Its device shares the host's memory, and this copy may map it.
    pub mappable: bool,
}

impl End {
    /// Whether a map of it is known to copy nothing.
    pub fn maps_in_place(self) -> bool {
        self.mappable && self.on_host
    }
}

#[cfg(test)]
impl End {
    pub const INTEGRATED: Self = Self { host: false, on_host: false, mappable: true };
    pub const DISCRETE: Self = Self { host: false, on_host: false, mappable: false };
    pub const SHARED: Self = Self { host: false, on_host: true, mappable: true };
    pub const HOST: Self = Self { host: true, on_host: true, mappable: false };
}

/// What the planner needs to know of both ends.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ends {
    pub src: End,
    pub dst: End,
    /// They are in one context, on one device.
    pub local: bool,
    /// One is in host memory that the other reaches at full speed.
    pub pinned: bool,
    pub peer: Option<Peer>,
}

/// The peer route that two ends' hardware has.
#[derive(Debug, Clone, Copy)]
pub struct Peer {
    pub route: Route,
    /// The route cannot address one of the ends, whose bytes go through a bounce buffer.
    pub bounce: bool,
    pub refusal: Option<&'static str>,
    /// What its probe suggests for this copy: its own seconds, and those of `staged`.
    pub measured: Option<[f64; 2]>,
    /// Its probe has not ended, so it is taken only if it is forced.
    pub is_being_probed: bool,
}

impl Ends {
    /// Why a route that applies is taken only when it is forced.
    fn objection(&self, route: Route, tuning: &Tuning) -> Option<&'static str> {
        let timed = tuning.curves.iter().any(|curve| curve.0 == route);
        if route == Route::Mapped
            && !timed
            && !self.src.maps_in_place()
            && !self.dst.maps_in_place()
        {
            return Some(
                "an integrated GPU may copy a buffer to map it, and no calibration has timed that",
            );
        }
        let peer = self.peer.filter(|peer| peer.route == route)?;
        if peer.measured.is_some_and(|[own, staged]| own > staged) {
            return Some("its probe measured slower than staged");
        }
        peer.is_being_probed.then_some("its probe has not ended yet")
    }
}

/// One route's standing for a copy, from [`Engine::explain`](crate::Engine::explain).
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Candidate {
    /// The route.
    pub route: Route,
    /// How long the copy would take by it, if it applies.
    pub estimate: Option<Duration>,
    /// Whether the copy would take it.
    pub chosen: bool,
    /// Why it wins, loses or cannot apply.
    pub reason: &'static str,
}

pub fn choose(ends: &Ends, bytes: usize, tuning: &Tuning, forced: Option<Route>) -> Result<Route> {
    if let Some(route) = forced {
        return match route.obstacle(ends) {
            None => Ok(route),
            Some(reason) => Err(Error::RouteUnavailable { route: route.name(), reason }),
        };
    }
    let usable = Route::BETWEEN_DEVICES.iter().filter(|&&route| {
        route.obstacle(ends).is_none() && ends.objection(route, tuning).is_none()
    });
    let costs = usable.map(|&route| (route, tuning.seconds(route, ends, bytes)));
    Ok(costs.min_by(|a, b| a.1.total_cmp(&b.1)).map_or(Route::Staged, |(route, _)| route))
}

pub fn explain(
    ends: &Ends,
    bytes: usize,
    tuning: &Tuning,
    forced: Option<Route>,
) -> Vec<Candidate> {
    let winner = choose(ends, bytes, tuning, forced).ok();
    let judge = |&route: &Route| {
        let (obstacle, chosen) = (route.obstacle(ends), winner == Some(route));
        let seconds = || Duration::from_secs_f64(tuning.seconds(route, ends, bytes));
        let reason = obstacle.unwrap_or(match (chosen, forced.is_some()) {
            (true, true) => "it was forced",
            (true, false) => "it is the cheapest that applies",
            (false, true) => "another route was forced",
            (false, false) => {
                ends.objection(route, tuning).unwrap_or("another route is cheaper at this size")
            }
        });
        Candidate { route, estimate: obstacle.is_none().then(seconds), chosen, reason }
    };
    Route::BETWEEN_DEVICES.iter().map(judge).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::units::{KIB, MIB};
    use crate::planner::cost::Curve;

    const GPU: End = End::DISCRETE;
    const CPU: End = End::SHARED;
    const CLOSED_CPU: End = End { mappable: false, ..CPU };

    fn apart(src: End, dst: End) -> Ends {
        Ends { src, dst, ..Ends::default() }
    }

    #[test]
    fn the_cheapest_route_that_applies_wins() {
        let table = [
            (apart(GPU, GPU), 256 * MIB, Route::Staged),
            (Ends { local: true, ..apart(GPU, GPU) }, 64, Route::Local),
            (apart(GPU, CPU), 4 * KIB, Route::Staged),
            (apart(GPU, CPU), 256 * MIB, Route::Mapped),
            (apart(CPU, CPU), 64 * MIB, Route::Mapped),
            (apart(GPU, CLOSED_CPU), 256 * MIB, Route::Staged),
        ];
        for (ends, bytes, route) in table {
            assert_eq!(choose(&ends, bytes, &Tuning::default(), None).unwrap(), route, "{ends:?}");
        }
    }

    #[test]
    fn a_measurement_overrides_the_built_in_cost() {
        let slow = vec![(Route::Mapped, Curve::line(100.0, 0.1))];
        let tuning = Tuning { curves: slow, ..Tuning::default() };
        assert_eq!(choose(&apart(GPU, CPU), 256 * MIB, &tuning, None).unwrap(), Route::Staged);
    }

    #[test]
    fn a_peer_route_wins_unless_it_is_refused_or_measured_slower_or_being_probed() {
        let untried = Peer {
            route: Route::CudaPeer,
            bounce: false,
            refusal: None,
            measured: None,
            is_being_probed: false,
        };
        let table = [
            (untried, 4 * KIB, Route::CudaPeer),
            (Peer { bounce: true, ..untried }, 4 * KIB, Route::Staged),
            (Peer { bounce: true, ..untried }, 256 * MIB, Route::CudaPeer),
            (Peer { refusal: Some("no"), ..untried }, MIB, Route::Staged),
            (Peer { measured: Some([2.0, 1.0]), ..untried }, MIB, Route::Staged),
            (Peer { measured: Some([1.0, 2.0]), ..untried }, MIB, Route::CudaPeer),
            (Peer { is_being_probed: true, ..untried }, MIB, Route::Staged),
        ];
        for (peer, bytes, route) in table {
            let ends = Ends { peer: Some(peer), ..apart(GPU, GPU) };
            assert_eq!(choose(&ends, bytes, &Tuning::default(), None).unwrap(), route, "{peer:?}");
        }
    }

    #[test]
    fn an_integrated_gpu_is_mapped_only_if_a_timing_says_so() {
        let ends = apart(End::INTEGRATED, GPU);
        for (gb_per_s, route) in
            [(None, Route::Staged), (Some(1.0), Route::Staged), (Some(90.0), Route::Mapped)]
        {
            let curves =
                gb_per_s.map(|rate| (Route::Mapped, Curve::line(50.0, rate))).into_iter().collect();
            let tuning = Tuning { curves, ..Tuning::default() };
            assert_eq!(choose(&ends, 256 * MIB, &tuning, None).unwrap(), route);
        }
    }

    #[test]
    fn a_forced_route_never_falls_back() {
        let (ends, tuning) = (apart(GPU, GPU), Tuning::default());
        let error = choose(&ends, MIB, &tuning, Some(Route::Mapped)).unwrap_err();
        assert!(matches!(error, Error::RouteUnavailable { route: "mapped", .. }));
        assert!(explain(&ends, MIB, &tuning, Some(Route::Mapped)).iter().all(|c| !c.chosen));
    }
}
