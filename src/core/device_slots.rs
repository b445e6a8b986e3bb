//! Slots in an NVIDIA GPU's memory that another process maps, for messages and for exchanges. The receiver
//! probes each pair of GPUs once before it trusts them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::base::units::MIB;
use crate::base::worker::Worker;
use crate::core::sample::Sample;
use crate::core::{Core, link};
use crate::driver::cuda::{Memory, Shared};
use crate::driver::info::DeviceInfo;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::choice::RouteChoice;
use crate::planner::route::Route;
use crate::route::remote::cargo::Cargo;
use crate::route::remote::handshake;
use crate::route::task::Task;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::{ProbeSample, SharedSlots};
use crate::wire::path::Path;
use crate::wire::shm::Descriptor;
use crate::wire::slots::{SlotSet, WireSlot};
use crate::wire::unexpected_packet;

/// For a shorter cargo the shared ring is as fast.
const MIN_LEN: usize = 4 * MIB;

/// The slots are few and long, because two processes on one GPU are time-sliced and each context
/// switch is slow.
const SLOT_COUNT: usize = 2;
const MAX_SLOT_LEN: usize = 128 * MIB;

/// What one communicator knows of the path `shared-device`.
pub struct DevicePath {
    core: Arc<Core>,
    probe: fn(&SlotTrial) -> Result<()>,
    /// What the probes have found, by the index of this rank's GPU and the UUID of the sender's.
    verdicts: Mutex<FxHashMap<(usize, String), Result<()>>>,
}

/// Another rank's slots, and the sample that a probe must find in one of them.
pub struct SlotTrial {
    pub gpu: &'static DeviceInfo,
    pub sample: Sample,
    pub is_same_gpu: bool,
    pub timeout: Option<Duration>,
    descriptor: Descriptor,
    index: usize,
    count: usize,
    len: usize,
}

impl SlotTrial {
    fn map(&self, core: &Core) -> Result<SlotSet> {
        let cuda = core.scheduler.resources.cuda.on(self.gpu)?;
        let shared = Shared::import(&cuda, &self.descriptor, self.count * self.len)?;
        Ok(slots_in(shared, self.count, self.len))
    }

    /// The bytes that should hold the sample, as `core` sees them.
    pub fn map_sample(&self, core: &Core) -> Result<Region> {
        let slot = self.map(core)?.named(self.index, self.len.min(Sample::LEN));
        Ok(slot.expect("the offer has been checked").region)
    }
}

fn slots_in(shared: Shared, count: usize, len: usize) -> SlotSet {
    let shared = Arc::new(shared);
    let storages = (0..count).map(|index| Storage::new(Memory::within(&shared, index * len, len)));
    SlotSet::new(Path::SharedDevice, len, storages.collect())
}

impl DevicePath {
    pub fn new(core: &Arc<Core>, probe: fn(&SlotTrial) -> Result<()>) -> Self {
        Self { core: core.clone(), probe, verdicts: Mutex::default() }
    }

    /// The cargo's GPU, if this end can use device slots.
    pub fn gpu_for(&self, cargo: &Cargo) -> Option<&'static DeviceInfo> {
        let (core, storage) = (&self.core, cargo.home()?);
        let is_allowed = core.peers.timeout().is_some()
            && core.forced.is_none_or(|route| route == Route::CudaPeer);
        // The slots lie in the primary context, which memory in any other reaches only through the host.
        let suits = cargo.len >= MIN_LEN
            && storage.has_context_to_itself()
            && storage.suits_cuda()
            && !storage.cuda().is_some_and(|memory| memory.context.is_app_owned());
        storage.device().filter(|device| is_allowed && suits && device.cuda_ordinal.is_some())
    }

    /// Slots for a cargo of at most `len` bytes. A longer cargo goes in chunks.
    pub fn allocate(&self, gpu: &'static DeviceInfo, len: usize) -> Result<SlotSet> {
        let cuda = self.core.scheduler.resources.cuda.on(gpu)?;
        let longest = (gpu.memory as usize / 256).clamp(Sample::LEN, MAX_SLOT_LEN);
        let len = len.min(longest).next_multiple_of(Shared::granule(gpu)?);
        let (shared, descriptor) = Shared::allocate(&cuda, SLOT_COUNT * len)?;
        Ok(slots_in(shared, SLOT_COUNT, len).with_descriptor(descriptor))
    }

    /// The route between a cargo and device slots. It improves once the probe of a peer route has ended.
    pub fn route(&self, cargo: &Cargo, slots: &SlotSet) -> Result<RouteChoice> {
        let home = cargo.home().expect("only such a cargo uses device slots");
        let ends = cargo.direction.source_first(home, slots.storage());
        self.core.route_between(ends, cargo.len.min(slots.len))
    }

    /// Writes random bytes to a slot for the receiver's probe, and says whether the receiver trusts the
    /// slots. It is `None` if no slot is free.
    pub async fn offer(
        &self,
        task: &Task,
        lane: &Lane,
        slots: &Arc<SlotSet>,
    ) -> Result<Option<bool>> {
        let len = slots.len.min(Sample::LEN);
        let Some(slot) = slots.take(len) else { return Ok(None) };
        let (sample, host) = (Sample::fresh(), WireSlot::on_heap(len)?);
        host.span().copy_from_slice(bytemuck::cast_slice(&sample.words(len).collect::<Vec<_>>()));
        let target = Cargo::of_region(Direction::Write, &slot.region);
        if let Err(error) = task.isolated(target.copy(task, 0..len, host.span())).await {
            task.check_cancelled()?;
            log::warn!(
                "messages to rank {} do not go by {}: {error}",
                lane.peer(),
                Path::SharedDevice
            );
            return Ok(Some(false));
        }
        let sample = ProbeSample {
            index: slot.lease.as_ref().map_or(0, |lease| lease.index),
            seed: sample.0,
            gpu_uuid: slot.region.storage.device().and_then(|gpu| gpu.uuid.clone()),
        };
        handshake::share(task, lane, slots, Some(sample)).await.map(Some)
    }

    /// Maps another rank's slots for the cargo's GPU, if they pass the probe. It is `None` if they must not
    /// be used.
    pub async fn map(
        &self,
        task: &Task,
        lane: &Lane,
        cargo: &Cargo,
        offer: &SharedSlots,
    ) -> Result<Option<Arc<SlotSet>>> {
        let descriptor = lane.endpoint.take_descriptor(lane.peer(), offer.descriptor);
        let &SharedSlots { count, len, .. } = offer;
        let is_sound = |sample: &&ProbeSample| {
            sample.index < count
                && count <= SLOT_COUNT
                && (MIN_LEN..=2 * MAX_SLOT_LEN).contains(&len)
        };
        let (Some(gpu), Some(sample)) =
            (self.gpu_for(cargo), offer.sample.as_ref().filter(is_sound))
        else {
            return Err(unexpected_packet(lane.peer()));
        };
        let descriptor = match descriptor {
            Ok(descriptor) => descriptor,
            Err(error) => return Ok(handshake::usable(lane, Path::SharedDevice, Err(error))),
        };
        let trial = Arc::new(SlotTrial {
            gpu,
            sample: Sample(sample.seed),
            is_same_gpu: gpu.uuid.is_some() && gpu.uuid == sample.gpu_uuid,
            timeout: self.core.peers.timeout(),
            descriptor,
            index: sample.index,
            count,
            len,
        });
        let pair = sample.gpu_uuid.clone().map(|uuid| (gpu.index, uuid));
        let known = pair.as_ref().and_then(|pair| lock(&self.verdicts).get(pair).cloned());
        let verdict = match known {
            // That has had its warning.
            Some(Err(_)) => return Ok(None),
            Some(verdict) => verdict,
            None => self.run_probe(task, trial.clone()).await?,
        };
        lock(&self.verdicts).extend(pair.map(|pair| (pair, verdict.clone())));
        let mapped = verdict.and_then(|()| trial.map(&self.core)).map(Arc::new);
        Ok(handshake::usable(lane, Path::SharedDevice, mapped))
    }

    /// The probe runs on a thread that is abandoned if the driver hangs. The inner error is its verdict.
    async fn run_probe(&self, task: &Task, trial: Arc<SlotTrial>) -> Result<Result<()>> {
        let (probe, hung) = (self.probe, || Error::Invalid(link::HUNG.into()));
        match Worker::spawn("clferry-probe", link::PROBE_TIMEOUT, move || probe(&trial)) {
            Ok(mut worker) => task.poll_until(move || Ok(worker.poll(hung))).await,
            Err(error) => Ok(Err(error)),
        }
    }
}
