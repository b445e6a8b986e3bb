//! Slots in an NVIDIA GPU's memory that another process maps, and the probe that the receiver runs
//! before it trusts them.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use super::path::Path;
use super::region::{Region, TransferGroup};
use super::slots::{Slot, SlotSet};
use super::staging::Staging;
use crate::base::error::{Error, Result};
use crate::base::units::MIB;
use crate::base::worker::Worker;
use crate::core::moves::Move;
use crate::core::{Core, link};
use crate::driver::cuda::{Context, Memory, Shared};
use crate::driver::info::DeviceInfo;
use crate::memory::region::Region as MemoryRegion;
use crate::planner::route::Route;
use crate::probe::support;
use crate::probe::support::Sample;
use crate::probe::trial::Trial;

/// For shorter messages the shared ring is as fast.
const MIN_MESSAGE_LEN: usize = 4 * MIB;

/// The slots are few and long, because two processes on one GPU are time-sliced and each context
/// switch is slow.
const SLOT_COUNT: usize = 2;
const MAX_SLOT_LEN: usize = 128 * MIB;

fn gpu_of(region: &Region) -> Option<&'static DeviceInfo> {
    region.storage.device().filter(|info| info.cuda_ordinal.is_some())
}

/// Whether this end of a message can use device slots.
pub fn can_carry(region: &Region) -> bool {
    let core = &region.core;
    let allowed =
        core.peers.timeout().is_some() && core.forced.is_none_or(|route| route == Route::CudaPeer);
    let alone = region.storage.opencl().is_none_or(|device| device.context.single_device);
    allowed
        && alone
        && gpu_of(region).is_some()
        && region.is_contiguous()
        && region.len() >= MIN_MESSAGE_LEN
        && region.storage.suits_cuda()
}

fn slots_in(shared: Shared, count: usize, len: usize) -> SlotSet {
    let shared = Arc::new(shared);
    SlotSet::new(
        Path::SharedDevice,
        len,
        (0..count).map(|index| Memory::within(&shared, index * len, len)),
    )
}

/// The device slots that one communicator sends through, on the first GPU that needs them. The
/// inner `None` records that they could not be allocated.
#[derive(Default)]
pub struct DeviceSlots(Option<Option<Arc<SlotSet>>>);

impl DeviceSlots {
    /// Gets the slots on first use, and returns whether they are on the region's GPU. Communicators
    /// that send from the same GPU share one set.
    pub fn open(&mut self, staging: &Staging, region: &Region) -> bool {
        let Some(gpu) = gpu_of(region) else { return false };
        let make = || -> Result<SlotSet> {
            let cuda = region.core.scheduler.resources.cuda.on(gpu)?;
            let len = (cuda.gpu.memory as usize / 256)
                .clamp(Sample::LEN, MAX_SLOT_LEN)
                .next_multiple_of(Shared::granule(cuda.gpu)?);
            let (shared, descriptor) = Shared::allocate(&cuda, SLOT_COUNT * len)?;
            let mut slots = slots_in(shared, SLOT_COUNT, len);
            slots.descriptor = Some(descriptor);
            Ok(slots)
        };
        let warn =
            |error: &Error| log::warn!("messages do not go by {}: {error}", Path::SharedDevice);
        let slots = self.0.get_or_insert_with(|| {
            staging.device_slots.get_or_make(gpu.index, make).inspect_err(warn).ok()
        });
        slots.as_ref().is_some_and(|slots| slots.are_on_device_of(&region.storage))
    }

    pub fn slots(&self) -> Option<&SlotSet> {
        self.0.as_ref()?.as_deref()
    }

    /// Starts to write random test data to a free slot. Also returns what the receiver's probe
    /// needs: the seed of the data, followed by this GPU's UUID.
    pub fn sample(&self, core: &Arc<Core>) -> Option<(Slot, TransferGroup, Vec<u8>)> {
        let (slot, sample) = (self.slots()?.take(Sample::LEN)?, Sample::fresh());
        let mut host = Slot::on_heap(Sample::LEN).ok()?;
        host.fill(bytemuck::cast_slice(&sample.words(Sample::LEN).collect::<Vec<_>>()));
        let transfers =
            TransferGroup::of([core.copy("a probe", Move::linear(&host.region, &slot.region))]);
        let uuid = slot.region.storage.device()?.uuid.as_deref().unwrap_or_default();
        let probe_info = [&sample.0.to_le_bytes(), uuid.as_bytes()].concat();
        Some((slot, transfers, probe_info))
    }
}

/// Checks that another rank's test data can be read. It uses a context and an engine of its own, on
/// a thread that is abandoned if the driver hangs.
pub struct Probe {
    worker: Result<Worker<OwnedFd>>,
    count: usize,
    len: usize,
}

fn refusal(reason: &'static str) -> Error {
    Error::Invalid(reason.into())
}

impl Probe {
    pub fn start(
        region: &Region,
        descriptor: std::io::Result<OwnedFd>,
        [count, len, sample]: [usize; 3],
        probe_info: &[u8],
    ) -> Self {
        let (gpu, timeout) = (gpu_of(region), region.core.peers.timeout());
        let (seed, uuid) = probe_info.split_at(size_of::<u64>());
        let sent = Sample(u64::from_le_bytes(bytemuck::pod_read_unaligned(seed)));
        let same_gpu =
            gpu.and_then(|gpu| gpu.uuid.as_deref()).is_some_and(|own| own.as_bytes() == uuid);
        let run = move || {
            let descriptor = descriptor.map_err(|error| Error::Invalid(error.to_string()))?;
            let gpu = gpu.expect("only a GPU accepts device slots");
            let import = |cuda: &_| {
                Ok(slots_in(Shared::import(cuda, &descriptor, count * len)?, count, len)
                    .at(sample, Sample::LEN)
                    .region)
            };
            run_probe(gpu, timeout, import, sent, same_gpu).map(|()| descriptor)
        };
        Self { worker: Worker::spawn("clferry-probe", link::PROBE_TIMEOUT, run), count, len }
    }

    /// Once the probe has ended, returns the other rank's slots mapped for the region's GPU, or the
    /// reason why they must not be used.
    pub fn poll(&mut self, region: &Region) -> Option<Result<SlotSet>> {
        let passed = match &mut self.worker {
            Ok(worker) => worker.poll(|| refusal(link::HUNG))?,
            Err(error) => Err(error.clone()),
        };
        Some(passed.and_then(|descriptor| {
            let cuda =
                region.core.scheduler.resources.cuda.on(gpu_of(region).expect("it was probed"))?;
            Ok(slots_in(
                Shared::import(&cuda, &descriptor, self.count * self.len)?,
                self.count,
                self.len,
            ))
        }))
    }
}

fn run_probe(
    gpu: &'static DeviceInfo,
    timeout: Option<Duration>,
    import: impl FnOnce(&Arc<Context>) -> Result<MemoryRegion>,
    sent: Sample,
    same_gpu: bool,
) -> Result<()> {
    let core = &support::private_core(Route::Local, timeout)?;
    let (remote, own) =
        (import(&core.scheduler.resources.cuda.on(gpu)?)?, core.alloc_cuda(gpu, Sample::LEN)?);
    let direct = Trial::between(core, remote, own.clone()).best_of(3, Route::Local, Sample::LEN)?;
    if !sent.is_in(core, &own)? {
        return Err(refusal(support::WRONG_BYTES));
    }
    // On a single GPU the time is mostly spent waiting for the other process's time slice, so
    // comparing speeds would mean nothing.
    if same_gpu {
        return Ok(());
    }
    let staging = Trial::between(core, own, core.alloc_cuda(gpu, Sample::LEN)?);
    (direct <= staging.best_of(3, Route::Staged, Sample::LEN)?)
        .then_some(())
        .ok_or_else(|| refusal("its probe measured slower than staging"))
}
