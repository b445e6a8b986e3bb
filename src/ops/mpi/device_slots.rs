//! Slots in an NVIDIA GPU's memory that another process maps, and the probe that the receiver runs
//! before it trusts them.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::message::Messenger;
use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::MIB;
use crate::base::worker::Worker;
use crate::core::{Core, link};
use crate::driver::cuda::{Context, Memory, Shared};
use crate::driver::info::DeviceInfo;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::choice::RouteChoice;
use crate::planner::route::Route;
use crate::probe::support::{self, Sample};
use crate::probe::trial::Trial;
use crate::route::remote::cargo::Cargo;
use crate::route::remote::codec::Segment;
use crate::route::remote::handshake;
use crate::route::remote::send::Sender;
use crate::route::task::Task;
use crate::wire::endpoint::lane::Lane;
use crate::wire::frame::{ProbeSample, SharedSlots};
use crate::wire::path::Path;
use crate::wire::shm::{Descriptor, SharedWire};
use crate::wire::slots::{SlotSet, WireSlot};
use crate::wire::unexpected_packet;

/// For shorter messages the shared ring is as fast.
const MIN_MESSAGE_LEN: usize = 4 * MIB;

/// The slots are few and long, because two processes on one GPU are time-sliced and each context
/// switch is slow.
const SLOT_COUNT: usize = 2;
const MAX_SLOT_LEN: usize = 128 * MIB;

/// A chunk on the heap is far slower than a device's slot, so a message waits long for one.
const PATIENCE: Duration = Duration::from_secs(1);

/// What is known of the device slots between this rank and another.
#[derive(Default)]
pub struct DeviceLink {
    has_mapped_ours: OnceLock<bool>,
    /// The other rank's slots. They are mapped only for the GPU that first received through them.
    pub slots: OnceLock<SharedWire>,
}

impl DeviceLink {
    pub fn can_receive(&self, core: &Core, cargo: &Cargo) -> bool {
        usable_gpu(core, cargo)
            .is_some_and(|gpu| self.slots.get().is_none_or(|wire| lie_on(&wire.0, gpu)))
    }
}

/// The cargo's GPU, if this end of a message can use device slots.
fn usable_gpu(core: &Core, cargo: &Cargo) -> Option<&'static DeviceInfo> {
    let is_allowed =
        core.peers.timeout().is_some() && core.forced.is_none_or(|route| route == Route::CudaPeer);
    let storage = cargo.contiguous(0..cargo.len)?.storage;
    let suits =
        cargo.len >= MIN_MESSAGE_LEN && storage.has_context_to_itself() && storage.suits_cuda();
    storage.device().filter(|device| is_allowed && suits && device.cuda_ordinal.is_some())
}

fn lie_on(slots: &SlotSet, gpu: &DeviceInfo) -> bool {
    slots.storage().device().is_some_and(|device| device.index == gpu.index)
}

fn slots_in(shared: Shared, count: usize, len: usize) -> SlotSet {
    let shared = Arc::new(shared);
    let storages = (0..count).map(|index| Storage::new(Memory::within(&shared, index * len, len)));
    SlotSet::new(Path::SharedDevice, len, storages.collect())
}

fn allocate(core: &Core, gpu: &'static DeviceInfo) -> Result<SlotSet> {
    let cuda = core.scheduler.resources.cuda.on(gpu)?;
    let len = (gpu.memory as usize / 256)
        .clamp(Sample::LEN, MAX_SLOT_LEN)
        .next_multiple_of(Shared::granule(gpu)?);
    let (shared, descriptor) = Shared::allocate(&cuda, SLOT_COUNT * len)?;
    Ok(slots_in(shared, SLOT_COUNT, len).with_descriptor(descriptor).with_patience(PATIENCE))
}

/// The route between a cargo that has no gaps and device slots.
pub fn route(core: &Core, cargo: &Cargo, slots: &SlotSet) -> Result<RouteChoice> {
    let region = cargo.contiguous(0..cargo.len).expect("only such a cargo uses device slots");
    core.route_between(
        cargo.direction.source_first(&region.storage, slots.storage()),
        cargo.len.min(slots.len),
    )
}

impl Messenger {
    /// A sender through device slots, if both ends can use them. Communicators that send from the same
    /// GPU share one set.
    pub(super) async fn device_sender(
        &self,
        task: &Task,
        lane: &Lane,
        cargo: &Cargo,
        link: &DeviceLink,
    ) -> Result<Option<Sender>> {
        let Some(gpu) = usable_gpu(&self.core, cargo) else { return Ok(None) };
        let slots = self.device_slots.get_or_init(|| {
            let slots = lane
                .endpoint
                .staging
                .device_slots
                .get_or_make(gpu.index, || allocate(&self.core, gpu));
            slots
                .inspect_err(|error| {
                    log::warn!("messages do not go by {}: {error}", Path::SharedDevice)
                })
                .ok()
        });
        let Some(slots) = slots.as_ref().filter(|slots| lie_on(slots, gpu)) else {
            return Ok(None);
        };
        if link.has_mapped_ours.get().is_none() {
            let Some(slot) = slots.take(Sample::LEN) else { return Ok(None) };
            let answer = offer_with_sample(task, lane, slots, &slot).await?;
            link.has_mapped_ours.get_or_init(|| answer);
        }
        if link.has_mapped_ours.get() != Some(&true) {
            return Ok(None);
        }
        Ok(Some(Sender {
            wire: Box::new(SharedWire(slots.clone())),
            chunk: slots.len,
            // A message that stays in the GPUs' memory is faster than the codec's kernels.
            segments: vec![Segment { range: 0..cargo.len, compressor: None }],
            device_route: Some(route(&self.core, cargo, slots)?),
        }))
    }
}

/// Writes random bytes to a slot for the receiver's probe, and says whether the receiver trusts the slots.
async fn offer_with_sample(
    task: &Task,
    lane: &Lane,
    slots: &SlotSet,
    slot: &WireSlot,
) -> Result<bool> {
    let (sample, host) = (Sample::fresh(), WireSlot::on_heap(Sample::LEN)?);
    host.span()
        .copy_from_slice(bytemuck::cast_slice(&sample.words(Sample::LEN).collect::<Vec<_>>()));
    let target = Cargo::of_region(Direction::Write, &slot.region);
    if let Err(error) = task.isolated(target.copy(task, 0..Sample::LEN, host.span())).await {
        task.check_cancelled()?;
        log::warn!("messages to rank {} do not go by {}: {error}", lane.peer(), Path::SharedDevice);
        return Ok(false);
    }
    let sample = ProbeSample {
        index: slot.lease.as_ref().map_or(0, |lease| lease.index),
        seed: sample.0,
        gpu_uuid: slot.region.storage.device().and_then(|gpu| gpu.uuid.clone()),
    };
    handshake::share(task, lane, slots, Some(sample)).await
}

fn refusal(reason: &'static str) -> Error {
    Error::Invalid(reason.into())
}

/// Checks that another rank's sample can be read, and then maps its slots for the cargo's GPU. The inner
/// error says why the slots must not be used.
///
/// The probe has a context and an engine of its own, on a thread that is abandoned if the driver hangs.
pub async fn probe_and_map(
    core: &Core,
    task: &Task,
    lane: &Lane,
    cargo: &Cargo,
    offer: &SharedSlots,
) -> Result<Result<Arc<SlotSet>>> {
    let descriptor = lane.endpoint.take_descriptor(lane.peer(), offer.descriptor);
    let &SharedSlots { count, len, .. } = offer;
    let is_sound = |sample: &&ProbeSample| {
        sample.index < count
            && count <= SLOT_COUNT
            && (Sample::LEN..=2 * MAX_SLOT_LEN).contains(&len)
    };
    let (Some(gpu), Some(sample)) =
        (usable_gpu(core, cargo), offer.sample.as_ref().filter(is_sound))
    else {
        return Err(unexpected_packet(lane.peer()));
    };
    let import = move |cuda: &Arc<Context>, descriptor: &Descriptor| {
        Ok(slots_in(Shared::import(cuda, descriptor, count * len)?, count, len))
    };
    let is_same_gpu = gpu.uuid.is_some() && gpu.uuid == sample.gpu_uuid;
    let (index, sent, timeout) = (sample.index, Sample(sample.seed), core.peers.timeout());
    let probe = move || {
        let descriptor = descriptor.map_err(|error| Error::Invalid(error.to_string()))?;
        let core = &support::private_core(Route::Local, timeout)?;
        let slots: SlotSet = import(&core.scheduler.resources.cuda.on(gpu)?, &descriptor)?;
        let slot = slots.named(index, Sample::LEN).expect("the offer has been checked");
        run_probe(core, gpu, slot.region, sent, is_same_gpu).map(|()| descriptor)
    };
    let probed = match Worker::spawn("clferry-probe", link::PROBE_TIMEOUT, probe) {
        Ok(mut worker) => task.poll_until(move || Ok(worker.poll(|| refusal(link::HUNG)))).await?,
        Err(error) => Err(error),
    };
    Ok(probed
        .and_then(|descriptor| import(&core.scheduler.resources.cuda.on(gpu)?, &descriptor))
        .map(Arc::new))
}

fn run_probe(
    core: &Core,
    gpu: &'static DeviceInfo,
    remote: Region,
    sent: Sample,
    is_same_gpu: bool,
) -> Result<()> {
    let local = core.alloc_cuda(gpu, Sample::LEN)?;
    let direct =
        Trial::between(core, remote, local.clone()).best_of(3, Route::Local, Sample::LEN)?;
    if !sent.is_in(core, &local)? {
        return Err(refusal(support::WRONG_BYTES));
    }
    // On a single GPU the time is mostly spent waiting for the other process's time slice, so
    // comparing speeds would mean nothing.
    if is_same_gpu {
        return Ok(());
    }
    let staging = Trial::between(core, local, core.alloc_cuda(gpu, Sample::LEN)?);
    if direct > staging.best_of(3, Route::Staged, Sample::LEN)? {
        return Err(refusal("its probe measured slower than staging"));
    }
    Ok(())
}
