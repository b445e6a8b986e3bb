//! Which pairs of ends have a peer route, and whether it can be trusted.

#[cfg(feature = "cuda")]
mod cuda;
pub mod kit;
mod link;
mod probe;

use std::time::Duration;

pub use self::link::Link;
use self::link::{Side, Verdict};
use crate::plan::route::{Peer, Route};
use crate::storage::Storage;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trust {
    Never,
    AfterProbe,
    /// Only for the engine that runs a probe.
    Blindly,
}

/// A probe waits for one command as long as the engine would, within these bounds.
const PATIENCE: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];

pub struct Peers {
    trust: Trust,
    patience: Duration,
    #[cfg(feature = "cuda")]
    cuda: cuda::Access,
}

impl Peers {
    pub fn new(
        trust: Trust,
        timeout: Option<Duration>,
        #[allow(unused)] means: &std::sync::Arc<crate::route::Means>,
    ) -> Self {
        Self {
            trust,
            patience: timeout.unwrap_or(Duration::MAX).clamp(PATIENCE[0], PATIENCE[1]),
            #[cfg(feature = "cuda")]
            cuda: cuda::Access::new(means.clone()),
        }
    }

    /// How long a probe waits for a command; `None` if peer routes are off.
    #[cfg(all(feature = "cuda", feature = "mpi"))]
    pub fn patience(&self) -> Option<Duration> {
        (self.trust != Trust::Never).then_some(self.patience)
    }

    /// How the peer route stands for a copy of `bytes`, and its link if the copy needs that probed.
    /// `plain` is whether an end is a `cl_mem` that CUDA cannot address.
    pub fn between(
        &self,
        src: &Storage,
        dst: &Storage,
        bytes: usize,
        plain: bool,
    ) -> Option<(Peer, Option<Link>)> {
        let route = hardware(src, dst)?;
        let windows = route == Route::CudaPeer && plain;
        let mut peer = Peer { route, windows, refusal: None, measured: None, spent: false };
        let sides = [Side::of(src)?, Side::of(dst)?];
        match self.trust {
            Trust::Never => peer.refusal = Some("peer routes are turned off"),
            Trust::Blindly => {}
            Trust::AfterProbe => match Link::find(route, sides, self.patience) {
                Err(unsettled) => {
                    // A probe leaks too.
                    peer.spent = self.is_spent(route, [src, dst], bytes);
                    return Some((peer, (!peer.spent).then_some(unsettled)));
                }
                Ok(Verdict::Refused(reason)) => peer.refusal = Some(reason),
                Ok(Verdict::Trusted(times)) => peer.measured = Some(times.seconds(windows, bytes)),
            },
        }
        #[cfg(feature = "cuda")]
        if route == Route::CudaPeer && peer.refusal.is_none() {
            peer.refusal = self.cuda.enable(src, dst, self.trust == Trust::AfterProbe).err();
            peer.spent = self.is_spent(route, [src, dst], bytes);
        }
        Some((peer, None))
    }

    #[cfg_attr(not(feature = "cuda"), expect(unused, reason = "only CUDA's route leaks"))]
    fn is_spent(&self, route: Route, ends: [&Storage; 2], bytes: usize) -> bool {
        #[cfg(feature = "cuda")]
        if route == Route::CudaPeer {
            return !self.cuda.leak_limit().allows_at(&ends, bytes);
        }
        false
    }

    /// A buffer that CUDA can reach too, if that is wanted, worth it and possible.
    #[cfg(feature = "cuda")]
    pub fn share(
        &self,
        context: &crate::backend::opencl::Context,
        bytes: usize,
    ) -> Option<crate::backend::cuda::Imported> {
        let warn = self.trust == Trust::AfterProbe;
        (self.trust != Trust::Never).then(|| self.cuda.share(context, bytes, warn))?
    }
}

fn hardware(src: &Storage, dst: &Storage) -> Option<Route> {
    let (from, to) = (src.info()?, dst.info()?);
    // Both peer copies want a context for each device.
    let alone = |end: &Storage| end.on_device().is_none_or(|device| device.context.single_device);
    let one_buffer = src.root.id == dst.root.id && src.on_device().is_some();
    if src.site() == dst.site() || one_buffer || !alone(src) || !alone(dst) {
        None
    } else if from.cuda_ordinal.is_some() && to.cuda_ordinal.is_some() {
        Some(Route::CudaPeer)
    } else {
        let listed = from.amd_peers.contains(&to.handle) && to.amd_peers.contains(&from.handle);
        listed.then_some(Route::AmdPeer)
    }
}
