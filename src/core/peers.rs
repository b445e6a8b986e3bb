//! Which pairs of ends have a peer route, and whether a copy may take it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustc_hash::FxHashSet;

use crate::base::error::Error;
use crate::base::sync::lock;
use crate::core::Settings;
use crate::core::link::{Link, PendingProbe, Probe, Side};
use crate::driver::cuda::{Imported, Shared};
use crate::driver::info::DeviceInfo;
use crate::driver::opencl::Context;
use crate::memory::storage::Storage;
use crate::planner::route::{Peer, Route};
use crate::route::task::Resources;

#[derive(Debug, Clone, Copy)]
pub enum PeerPolicy {
    Never,
    AfterProbe(Probe),
    /// Only for the core that runs a probe.
    Unprobed,
}

/// A probe waits for one command as long as the engine would, within these bounds.
const TIMEOUT: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(10)];

/// A shared buffer takes NVIDIA's driver over a millisecond, and leaves 256 bytes behind when it is
/// freed. So a program that has freed this many gets plain ones, which go through bounce buffers.
const MAX_FREED_SHARED: usize = 4096;

pub struct Peers {
    policy: PeerPolicy,
    timeout: Duration,
    resources: Arc<Resources>,
    /// The GPUs, or ordered pairs of them, that have had their one warning.
    warned: Mutex<FxHashSet<[usize; 2]>>,
}

impl Peers {
    pub fn new(settings: &Settings, resources: Arc<Resources>) -> Self {
        let timeout = settings.timeout.unwrap_or(Duration::MAX).clamp(TIMEOUT[0], TIMEOUT[1]);
        Self { policy: settings.peer_policy, timeout, resources, warned: Mutex::default() }
    }

    /// How long a probe waits for a command, or `None` if peer routes are off.
    pub fn timeout(&self) -> Option<Duration> {
        (!matches!(self.policy, PeerPolicy::Never)).then_some(self.timeout)
    }

    /// How the peer route stands for a copy of `bytes`, and the probe that it still lacks. `direct`
    /// says of each end whether the route would use it where it lies.
    pub fn between(
        &self,
        ends: [&Storage; 2],
        direct: [bool; 2],
        bytes: usize,
    ) -> Option<(Peer, Option<PendingProbe>)> {
        let (route, bounce) = (route_in_hardware(ends)?, direct != [true; 2]);
        let mut peer = Peer {
            route,
            bounce,
            refusal: self.obstacle(route, ends, direct),
            measured: None,
            is_being_probed: false,
        };
        if peer.refusal.is_some() {
            return Some((peer, None));
        }
        if let PeerPolicy::AfterProbe(probe) = self.policy {
            let link = Link::between(route, [Side::of(ends[0])?, Side::of(ends[1])?]);
            match link.verdict() {
                None => {
                    peer.is_being_probed = true;
                    return Some((peer, Some(PendingProbe { link, probe, timeout: self.timeout })));
                }
                Some(Err(reason)) => peer.refusal = Some(reason),
                Some(Ok(times)) => {
                    let own = if bounce { &times.bounced } else { &times.direct };
                    peer.measured = Some([own.seconds(bytes), times.staged.seconds(bytes)]);
                }
            }
        }
        if route == Route::CudaPeer {
            peer.refusal = peer.refusal.or_else(|| self.enable_cuda_access(ends).err());
        }
        Some((peer, None))
    }

    /// Why the route cannot serve these ends, whatever a probe finds.
    fn obstacle(
        &self,
        route: Route,
        ends: [&Storage; 2],
        direct: [bool; 2],
    ) -> Option<&'static str> {
        let pooled = |end: &&Storage| end.cuda().is_some_and(|memory| memory.pooled);
        let gpus = ends.map(|end| end.device().map(|gpu| gpu.index));
        if self.timeout().is_none() {
            Some("peer routes are turned off")
        } else if route == Route::AmdPeer {
            (0..2)
                .filter(|&end| direct[end])
                .find_map(|end| ends[end].opencl()?.mem.amd_peer_obstacle())
        } else if !ends.iter().all(|end| end.suits_cuda()) {
            Some("an end's OpenCL driver is not known to share memory with CUDA")
        } else if gpus[0] == gpus[1] && ends.iter().all(|end| end.cuda().is_some()) {
            Some(
                "the ends are CUDA pointers in two contexts of one GPU, which no probe has covered",
            )
        } else {
            (gpus[0] != gpus[1] && ends.iter().any(pooled))
                .then_some("an end is from a CUDA memory pool, which no probe has covered")
        }
    }

    /// The probe's own contexts had access, but the real ones can still meet the limit on peers.
    fn enable_cuda_access(&self, [src, dst]: [&Storage; 2]) -> Result<(), &'static str> {
        // The source's GPU does the copy. Our own buffers are opened to it one by one, which leaves
        // the primary contexts, and so the app's own allocations, as they were.
        if dst.opencl().is_some() {
            return Ok(());
        }
        let contexts = &self.resources.cuda;
        let enabled = src
            .cuda_context(contexts)
            .and_then(|from| from.enable_peer(&*dst.cuda_context(contexts)?));
        enabled.map_err(|error| {
            let reason = match error {
                Error::Driver { code: 711, .. } => "a GPU is at CUDA's peer limit of eight",
                _ => "CUDA refused peer access, as it may with an IOMMU or ACS on",
            };
            if let Some((from, to)) = src.device().zip(dst.device())
                && self.should_warn(from, to)
            {
                log::warn!("copies from {from} to {to} go staged: {reason}");
            }
            reason
        })
    }

    /// A buffer that CUDA can reach too, if that is wanted, worth it and possible.
    pub fn alloc_shared(&self, context: &Context, bytes: usize) -> Option<Imported> {
        let gpu = context.info();
        self.timeout().and(gpu.cuda_ordinal)?;
        let is_probe = matches!(self.policy, PeerPolicy::Unprobed);
        if !context.single_device
            || Imported::freed() >= MAX_FREED_SHARED && !is_probe
            || !gpu.quirks.imports_stay_acquired
            || bytes < Shared::granule(gpu).ok()?
        {
            return None;
        }
        let made =
            self.resources.cuda.on(gpu).and_then(|cuda| Imported::allocate(&cuda, context, bytes));
        if let Err(error) = &made
            && self.should_warn(gpu, gpu)
        {
            log::warn!(
                "buffers on {gpu} are not shared with CUDA: {}",
                error.clone().during("sharing")
            );
        }
        made.ok()
    }

    fn should_warn(&self, from: &DeviceInfo, to: &DeviceInfo) -> bool {
        matches!(self.policy, PeerPolicy::AfterProbe(_))
            && lock(&self.warned).insert([from.index, to.index])
    }
}

fn route_in_hardware([src, dst]: [&Storage; 2]) -> Option<Route> {
    let (from, to) = (src.device()?, dst.device()?);
    let are_alone = src.has_context_to_itself() && dst.has_context_to_itself();
    let one_buffer = src.allocation.id == dst.allocation.id && src.opencl().is_some();
    if src.context_id() == dst.context_id() || one_buffer || !are_alone {
        None
    } else if from.cuda_ordinal.is_some() && to.cuda_ordinal.is_some() {
        Some(Route::CudaPeer)
    } else {
        let listed = from.amd_peers.contains(&to.handle) && to.amd_peers.contains(&from.handle);
        listed.then_some(Route::AmdPeer)
    }
}
