//! Collects what the planner needs to know of a move, and has it choose the route.

use std::ptr;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::core::Core;
use crate::core::link::PendingProbe;
use crate::core::moves::{Move, Operation};
use crate::core::peers::Peers;
use crate::memory::storage::Storage;
use crate::planner::choice;
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::compression::Speeds;
use crate::planner::contest::Contest;
use crate::planner::cost::Tuning;
use crate::planner::route::{Ends, Peer, Route, choose};
use crate::route::chunk_end::ChunkEnd;
use crate::route::codec::{self, staged::Compressor};
use crate::route::graph::staging::Staging;
use crate::route::task::Task;

/// What calibration has measured, for each ordered pair of devices.
#[derive(Default)]
pub struct Tunings {
    /// By the addresses of the two devices' descriptions.
    measured: Mutex<FxHashMap<[usize; 2], Arc<Tuning>>>,
    built_in: Arc<Tuning>,
    /// What compressed copies have measured as they ran.
    speeds: Mutex<FxHashMap<[usize; 2], Arc<Mutex<Speeds>>>>,
    /// What blocking reads and writes of pageable memory have measured.
    contests: Mutex<FxHashMap<ContestKey, SharedContest>>,
}

/// A device as in `Tunings::key`, a direction, and a class of size.
type ContestKey = (usize, usize, u32);

/// A contest, and when its last call ended.
type SharedContest = Arc<Mutex<(Contest, Option<Instant>)>>;

impl Tunings {
    fn key(ends: [&Storage; 2]) -> [usize; 2] {
        ends.map(|end| end.device().map_or(0, |info| ptr::from_ref(info).addr()))
    }

    pub fn get(&self, ends: [&Storage; 2]) -> Arc<Tuning> {
        lock(&self.measured).get(&Self::key(ends)).unwrap_or(&self.built_in).clone()
    }

    fn speeds(&self, ends: [&Storage; 2]) -> Arc<Mutex<Speeds>> {
        lock(&self.speeds).entry(Self::key(ends)).or_default().clone()
    }

    pub fn contest(&self, gpu: &Storage, direction: Direction, class: u32) -> SharedContest {
        let key = (Self::key([gpu; 2])[0], direction.index(), class);
        lock(&self.contests).entry(key).or_default().clone()
    }

    pub fn set(&self, ends: [&Storage; 2], tuning: Tuning) {
        lock(&self.measured).insert(Self::key(ends), Arc::new(tuning));
    }
}

impl Core {
    /// Also gives the probe that the move is waiting for. Until that has ended, the peer route is
    /// taken only if it is `forced`. `direct` is as for [`Peers::between`].
    fn ends(
        &self,
        storages: [&Storage; 2],
        direct: [bool; 2],
        bytes: usize,
        forced: Option<Route>,
    ) -> (Ends, Option<PendingProbe>) {
        let ends = storages[0].towards(storages[1]);
        let Some((peer, probe)) = self.peers.between(storages, direct, bytes) else {
            return (ends, None);
        };
        let wanted = forced.is_none_or(|forced| forced == peer.route);
        (Ends { peer: Some(peer), ..ends }, probe.filter(|_| wanted))
    }

    /// The facts of a move, after waiting for any probe that could change them.
    pub fn probed_ends(&self, storages: [&Storage; 2], direct: [bool; 2], bytes: usize) -> Ends {
        let probe = |forced| self.ends(storages, direct, bytes, forced).1;
        if let Some(pending) = probe(self.forced).or_else(|| probe(None)) {
            pending.wait();
        }
        self.ends(storages, direct, bytes, self.forced).0
    }

    /// The route for contiguous bytes that are a part of some larger work. Any probe that could improve
    /// it starts now.
    pub fn route_between(&self, storages: [&Arc<Storage>; 2], bytes: usize) -> Result<RouteChoice> {
        let mut router = Router::new(self, None);
        router.linear(storages, bytes, bytes).inspect(|_| router.probes.start())
    }

    /// What a copy would cost as things stand. One that would be refused costs infinity.
    pub fn seconds(&self, storages: [&Storage; 2], bytes: usize) -> f64 {
        let ends = self
            .ends(storages, storages.map(|end| end.is_reachable_by_peers()), bytes, self.forced)
            .0;
        let tuning = self.tunings.get(storages);
        choose(&ends, bytes, &tuning, self.forced)
            .map_or(f64::INFINITY, |route| tuning.seconds(route, &ends, bytes))
    }
}

/// Chooses routes for the moves of one plan, and collects the probes that they wait for.
pub(super) struct Router<'a> {
    pub core: &'a Core,
    pub forced: Option<Route>,
    pub operation: Operation,
    /// The staging memory of the plan that the new plan replaces.
    pub staging: Option<Arc<Staging>>,
    pub probes: Probes,
}

impl<'a> Router<'a> {
    pub fn new(core: &'a Core, forced: Option<Route>) -> Self {
        Self { core, forced, operation: Operation::Batch, staging: None, probes: Probes::default() }
    }

    /// For a contiguous move of `bytes`, among `total` bytes that go between the same two ends.
    pub fn linear(
        &mut self,
        storages: [&Arc<Storage>; 2],
        bytes: usize,
        total: usize,
    ) -> Result<RouteChoice> {
        let (ends, tuning, forced) =
            self.facts(storages, storages.map(|end| end.is_reachable_by_peers()), bytes);
        choice::linear(&ends, bytes, total, &tuning, forced, self.core.pool().max_slot_len())
    }

    /// The route alone, for `bytes` that are one whole contiguous move, or that have to be packed.
    pub fn route(
        &mut self,
        storages: [&Arc<Storage>; 2],
        is_whole: bool,
        bytes: usize,
    ) -> Result<Route> {
        if is_whole {
            return self.linear(storages, bytes, bytes).map(|choice| choice.route);
        }
        let (ends, tuning, forced) = self.facts(storages, [false; 2], bytes);
        choice::packed(ends, bytes, &tuning, forced, Chunking::STAGED).map(|choice| choice.route)
    }

    /// How a move that has this choice is compressed, if it is. This builds the kernels.
    pub fn compressor(&self, mv: &Move, choice: &RouteChoice) -> Option<Compressor> {
        let (mode, [src, dst]) = (self.core.compression, mv.storages.each_ref().map(|end| &**end));
        let element = src.element();
        let applies = mode.applies_to(mv.len())
            && choice.route == Route::Staged
            && mv.is_linear()
            && codec::can_use(src, Direction::Read, element)
            && codec::can_use(dst, Direction::Write, element);
        applies.then(|| Compressor::new(mode, src, mv.len(), self.core.tunings.speeds([src, dst])))
    }

    /// For `bytes` of rows or short pieces. `first` is their first chunk, whose kernels are built now
    /// so that the slow build holds up no thread that drives other transfers.
    pub fn packed(
        &mut self,
        storages: [&Arc<Storage>; 2],
        first: [ChunkEnd<'_>; 2],
        bytes: usize,
        chunking: Chunking,
    ) -> Result<RouteChoice> {
        first[0].build_kernel(Direction::Read).and(first[1].build_kernel(Direction::Write))?;
        let direct = first.map(|end| end.reachable_by_peers().is_some());
        let (mut ends, tuning, forced) = self.facts(storages, direct, bytes);
        if storages.iter().any(|end| end.image().is_some_and(|image| !image.can_be_packed)) {
            (ends.local, ends.peer) = (false, None);
        }
        choice::packed(ends, bytes, &tuning, forced, chunking)
    }

    fn facts(
        &mut self,
        storages: [&Arc<Storage>; 2],
        direct: [bool; 2],
        bytes: usize,
    ) -> (Ends, Arc<Tuning>, Option<Route>) {
        let [src, dst] = storages.map(|storage| &**storage);
        let is_within_context = src.context_id() == dst.context_id();
        let forced = self.forced.filter(|&route| match self.operation {
            Operation::Batch => true,
            // A grid that wraps around has moves within a context, whichever route joins its blocks.
            Operation::Exchange(_) => !is_within_context || !route.is_peer(),
            Operation::Collective(_) => !is_within_context,
        });
        let (ends, probe) = self.core.ends([src, dst], direct, bytes, forced);
        if let Some(probe) = probe
            && self.probes.pending.iter().all(|known| !ptr::eq(known.0.link, probe.link))
        {
            self.probes.pending.push((probe, storages.map(Arc::clone)));
            self.probes.forced = forced.map(|_| self.core.peers.clone());
        }
        (ends, self.core.tunings.get([src, dst]), forced)
    }
}

/// The probes that had not ended when a plan was prepared.
#[derive(Default)]
pub struct Probes {
    /// Each with the ends of a move that goes over its link.
    pending: Vec<(PendingProbe, [Arc<Storage>; 2])>,
    /// Set if the plan was forced onto the peer route. Otherwise it stages those moves.
    forced: Option<Arc<Peers>>,
}

impl Probes {
    /// Whether the plan might take a better route if it were prepared again after the probes.
    pub fn may_improve(&self) -> bool {
        self.forced.is_none() && !self.pending.is_empty()
    }

    pub fn have_ended(&self) -> bool {
        self.pending.iter().all(|(probe, _)| probe.link.verdict().is_some())
    }

    /// Starts the next probe in the background.
    pub fn start(&self) {
        let _ = self.pending.iter().all(|(probe, _)| probe.poll());
    }

    /// Waits for the probes of a forced route, and fails if one of them refuses it.
    pub async fn check_forced(&self, task: &Task) -> Result<()> {
        let Some(peers) = &self.forced else { return Ok(()) };
        for (probe, [src, dst]) in &self.pending {
            task.poll_until(|| Ok(probe.poll().then_some(()))).await?;
            let direct = [src, dst].map(|end| end.opencl().is_none());
            if let Some((Peer { route, refusal: Some(reason), .. }, _)) =
                peers.between([src, dst], direct, 0)
            {
                return Err(Error::RouteUnavailable { route: route.name(), reason });
            }
        }
        Ok(())
    }
}
