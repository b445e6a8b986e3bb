//! Slots in the memory of an NVIDIA GPU that another process maps, and the probe that it runs first.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::time::{Duration, Instant};

use super::region::Leg;
use super::slots::{Room, Slots};
use super::{Path, Region};
use crate::backend::cuda::{Context, Memory, Shared};
use crate::backend::info::DeviceInfo;
use crate::engine::{Engine, Trial};
use crate::error::{Error, Result};
use crate::exit::Inside;
use crate::peer::kit::{self, Sample};
use crate::plan::route::Route;
use crate::storage::{Place, View};
use crate::units::MIB;

/// Below this, the ring is as quick.
const WORTH_WINDOWS: usize = 4 * MIB;

/// Few and long, since two processes on one GPU take turns at it, and each change takes a while.
const COUNT: usize = 2;
const LONGEST: usize = 128 * MIB;

fn gpu_of(region: &Region) -> Option<&'static DeviceInfo> {
    region.storage.info().filter(|info| info.cuda_ordinal.is_some())
}

/// Whether this end of a message can go through windows.
pub fn serve(region: &Region) -> bool {
    let core = &region.engine.0;
    let allowed =
        core.peers.patience().is_some() && core.forced.is_none_or(|route| route == Route::CudaPeer);
    let alone = region.storage.on_device().is_none_or(|device| device.context.single_device);
    allowed
        && alone
        && gpu_of(region).is_some()
        && region.is_contiguous()
        && region.len() >= WORTH_WINDOWS
        && core.scheduler.means.leak_limit.allows_at(&[&region.storage], region.len())
}

fn slots_in(shared: Shared, count: usize, len: usize) -> Slots {
    let shared = Arc::new(shared);
    Slots::new(
        Path::SharedDevice,
        len,
        (0..count).map(|slot| Place::Cuda(Memory::within(&shared, slot * len, len))),
    )
}

/// This rank's own, on the GPU that first sends through them. The inner `None` is a refusal.
#[derive(Default)]
pub struct Windows(Option<Option<Slots>>);

impl Windows {
    /// Makes them if need be, and says whether they lie on the region's GPU.
    pub fn open(&mut self, region: &Region) -> bool {
        let make = || -> Result<Slots> {
            let cuda =
                region.engine.0.scheduler.means.cuda.on(gpu_of(region).expect("they serve it"))?;
            let len = (cuda.gpu.memory as usize / 256)
                .clamp(Sample::LEN, LONGEST)
                .next_multiple_of(Shared::granule(cuda.gpu)?);
            let (shared, descriptor) = Shared::allocate(&cuda, COUNT * len)?;
            let mut slots = slots_in(shared, COUNT, len);
            slots.descriptor = Some(descriptor);
            Ok(slots)
        };
        let complain =
            |error: &Error| log::warn!("messages do not go by {}: {error}", Path::SharedDevice);
        let slots = self.0.get_or_insert_with(|| make().inspect_err(complain).ok());
        slots.as_ref().is_some_and(|slots| slots.are_on_device_of(&region.storage))
    }

    pub fn slots(&self) -> Option<&Slots> {
        self.0.as_ref()?.as_ref()
    }

    /// Begins to put fresh bytes in a free window, and gives what the probe must know: the seed
    /// from which they follow, and then this GPU's UUID.
    pub fn sample(&self, engine: &Engine) -> Option<(Room, Leg, Vec<u8>)> {
        let (room, sample) = (self.slots()?.take(Sample::LEN)?, Sample::fresh());
        let mut host = Room::on_heap(Sample::LEN).ok()?;
        host.fill(bytemuck::cast_slice(&sample.words().collect::<Vec<_>>()));
        let leg = Leg::of([engine.copy_views("a probe", host.view, room.view.clone())]);
        let uuid = room.view.storage.info()?.uuid.as_deref().unwrap_or_default();
        let hint = [&sample.0.to_le_bytes(), uuid.as_bytes()].concat();
        Some((room, leg, hint))
    }
}

/// Reads another rank's sample in a context and an engine of its own, on a thread that can be left.
pub struct Probe {
    verdict: Receiver<Result<OwnedFd>>,
    deadline: Instant,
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
        hint: &[u8],
    ) -> Self {
        let (gpu, patience) = (gpu_of(region), region.engine.0.peers.patience());
        let (seed, uuid) = hint.split_at(size_of::<u64>());
        let sent = Sample(u64::from_le_bytes(bytemuck::pod_read_unaligned(seed)));
        let same_gpu =
            gpu.and_then(|gpu| gpu.uuid.as_deref()).is_some_and(|own| own.as_bytes() == uuid);
        let run = move || {
            let descriptor = descriptor.map_err(|error| Error::Invalid(error.to_string()))?;
            let gpu = gpu.expect("only a GPU accepts windows");
            let import = |cuda: &_| {
                Ok(slots_in(Shared::import(cuda, &descriptor, count * len)?, count, len)
                    .at(sample, Sample::LEN)
                    .view)
            };
            try_out(gpu, patience, import, sent, same_gpu).map(|()| descriptor)
        };
        let (sender, verdict) = channel();
        let _ = Inside::ask()
            .map(|inside| inside.spawn("clferry-probe", move || _ = sender.send(run())));
        Self { verdict, deadline: Instant::now() + kit::LONGEST_PROBE, count, len }
    }

    /// The other rank's windows, mapped for the region's GPU, once they have earned it.
    pub fn poll(&mut self, region: &Region) -> Option<Result<Slots>> {
        let passed = match self.verdict.try_recv() {
            Ok(verdict) => verdict,
            Err(TryRecvError::Empty) if Instant::now() < self.deadline => return None,
            Err(_) => Err(refusal(kit::HUNG)),
        };
        Some(passed.and_then(|descriptor| {
            let cuda =
                region.engine.0.scheduler.means.cuda.on(gpu_of(region).expect("it was probed"))?;
            Ok(slots_in(
                Shared::import(&cuda, &descriptor, self.count * self.len)?,
                self.count,
                self.len,
            ))
        }))
    }
}

fn try_out(
    gpu: &'static DeviceInfo,
    patience: Option<Duration>,
    import: impl FnOnce(&Arc<Context>) -> Result<View>,
    sent: Sample,
    same_gpu: bool,
) -> Result<()> {
    let engine = &kit::private_engine(Route::Local, patience)?;
    let (window, own) =
        (import(&engine.0.scheduler.means.cuda.on(gpu)?)?, kit::cuda_scratch(engine, gpu)?);
    let direct =
        Trial::between(engine, window, own.clone()).best_of(3, Route::Local, Sample::LEN)?;
    if !sent.is_in(engine, &own)? {
        return Err(refusal(kit::WRONG_BYTES));
    }
    // Within one GPU the time is mostly the wait for the other process's turn, whatever the length.
    if same_gpu {
        return Ok(());
    }
    let staging = Trial::between(engine, own, kit::cuda_scratch(engine, gpu)?);
    (direct <= staging.best_of(3, Route::Staged, Sample::LEN)?)
        .then_some(())
        .ok_or_else(|| refusal("its probe measured slower than staging"))
}
