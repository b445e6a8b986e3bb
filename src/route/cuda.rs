//! CUDA copies between two NVIDIA ends.
//!
//! CUDA reaches its own pointers as they are, and our shared buffers while OpenCL has released
//! them. Any other `cl_mem` goes through a window: a small shared buffer on the same device.

use std::ops::Range;
use std::sync::{Arc, Once};

use super::pipeline::pipeline;
use super::{Port, Task, staged};
use crate::backend::cuda::{self, Imported, Shared};
use crate::backend::opencl::{Context, Lane, Ownership, Queue};
use crate::backend::spares::Lent;
use crate::error::Result;
use crate::plan::chunks::Pace;
use crate::plan::method::Method;
use crate::plan::route::Route;
use crate::storage::{Mode, Place, Root, View};

struct End<'a> {
    task: &'a Task,
    view: &'a View,
    context: Arc<cuda::Context>,
    /// For the copies into or out of windows, if this end needs them.
    queue: Option<Arc<Queue>>,
    written: bool,
}

pub async fn copy(task: &Task, src: &View, dst: &View, method: Method) -> Result<()> {
    let pace = method.pace;
    let (src, dst) = (&End::open(task, src, false)?, &End::open(task, dst, true)?);
    let stream = &*src.context.stream()?;
    let chunks = pace.cut(src.view.len).map(|chunk| async move {
        let (len, copier) = (chunk.len(), &*src.context);
        let staged =
            || Box::pin(stage(task, [src, dst].map(|end| end.view.part(chunk.start, len))));
        // A prepared batch, or a backlog, was planned before the limit was reached.
        let ends = [&*src.view.storage, &*dst.view.storage];
        if !method.forced && !task.means.leak_limit.allows_at(&ends, src.view.len) {
            return staged().await;
        }
        let windows =
            src.prepare(len, copier).and_then(|outward| Ok((outward, dst.prepare(len, copier)?)));
        let (outward, inward) = match windows {
            Ok(windows) => windows,
            Err(error) if method.forced => return Err(error),
            // A GPU too full for a window must not fail a copy that would work without the feature.
            Err(error) => {
                static WARNED: Once = Once::new();
                let why = error.during("preparing a peer copy");
                WARNED.call_once(|| log::warn!("a copy goes staged: {why}"));
                return staged().await;
            }
        };
        let _turn = task.turn([src.claim(), dst.claim()]).await?;
        let moved = async {
            src.pass_window(outward.as_deref(), &chunk).await?;
            let _writing = task.writing()?;
            let from = src.lend(outward.as_deref(), &chunk)?;
            let to = dst.lend(inward.as_deref(), &chunk)?;
            let copying = src.context.push(stream, from.range, to.range)?;
            [&from, &to]
                .into_iter()
                .flat_map(|loan| &loan.owner)
                .for_each(|owner| owner.queue.tidy());
            let copied = task.complete(copying).await;
            copied.and(from.take_back()).and(to.take_back())?;
            dst.pass_window(inward.as_deref(), &chunk).await
        };
        let outcome = moved.await;
        if outcome.is_err() {
            [outward, inward].into_iter().flatten().for_each(Lent::discard);
        }
        outcome.map(|()| task.arrived(chunk.len()))
    });
    pipeline(task, pace.depth, chunks).await
}

async fn stage(task: &Task, [src, dst]: [View; 2]) -> Result<()> {
    task.takes(Route::Staged, Route::CudaPeer);
    let (from, to) =
        (Port::open(task, &src, Lane::Read, false)?, Port::open(task, &dst, Lane::Write, false)?);
    staged::copy(&from, &to, Pace::STAGED.overlapped(src.len, task.means.pool.longest_slot())).await
}

impl<'a> End<'a> {
    fn open(task: &'a Task, view: &'a View, written: bool) -> Result<Self> {
        let context = task.means.cuda.of(&view.storage)?;
        let plain = view.storage.on_device().filter(|device| device.shared().is_none());
        let lane = if written { Lane::Write } else { Lane::Read };
        let queue = plain.map(|device| device.context.queue(lane)).transpose()?;
        Ok(Self { task, view, context, queue, written })
    }

    fn claim(&self) -> Option<(&'a Root, Mode)> {
        let storage = &self.view.storage;
        match &self.queue {
            Some(queue) => {
                storage.claim(if self.written { Mode::Write(queue.id) } else { Mode::Read })
            }
            None => storage.on_device().map(|_| (&*storage.root, Mode::Alone)),
        }
    }

    /// Lets `copier` reach this end, and gives the window for `len` bytes if it needs one.
    fn prepare(&self, len: usize, copier: &cuda::Context) -> Result<Option<Lent<'a, Imported>>> {
        let Some(device) = self.view.storage.on_device() else { return Ok(None) };
        if let Some(shared) = device.shared() {
            return shared.grant(copier.gpu).map(|()| None);
        }
        let (context, len) = (&device.context, len.max(Shared::granule(self.context.gpu)?));
        let window =
            context.windows.take(len, |len| Imported::allocate(&self.context, context, len))?;
        window.shared.grant(copier.gpu).map(|()| Some(window))
    }

    /// Fills the source's window, or empties the destination's.
    async fn pass_window(&self, window: Option<&Imported>, chunk: &Range<usize>) -> Result<()> {
        let (Some(window), Some(queue), Some(device)) =
            (window, &self.queue, self.view.storage.on_device())
        else {
            return Ok(());
        };
        let (own, window) = ((&device.mem, self.view.offset + chunk.start), (&window.mem, 0));
        let (from, to) = if self.written { (window, own) } else { (own, window) };
        self.task.go_on()?;
        self.task.run(queue, |commands| commands.copy(from, to, chunk.len())).await
    }

    /// Hands the chunk's memory to CUDA.
    fn lend<'b>(&'b self, window: Option<&'b Imported>, chunk: &Range<usize>) -> Result<Loan<'b>> {
        let (storage, at) = (&self.view.storage, self.view.offset + chunk.start);
        let (device, shared, at) = match (&storage.place, window) {
            (Place::Cuda(memory), _) => {
                return Ok(Loan { range: memory.part(at, chunk.len()), owner: None });
            }
            (Place::Device(device), Some(window)) => (device, &window.shared, 0),
            (Place::Device(device), None) => {
                (device, device.shared().expect("or it has a window"), storage.base + at)
            }
            (Place::Host(_), _) => unreachable!("CUDA copies are planned between GPUs"),
        };
        let (context, ownership) = (&*device.context, shared.ownership());
        let owner = Owner { context, ownership, queue: context.queue(Lane::HandOver)? };
        // The loan exists first, so that a release which half worked is undone too.
        let loan = Loan { range: shared.part(at, chunk.len()), owner: Some(owner) };
        loan.pass(false).map(|()| loan)
    }
}

/// Memory while CUDA has it. OpenCL gets it back on every path.
struct Loan<'a> {
    range: cuda::Range<'a>,
    owner: Option<Owner<'a>>,
}

struct Owner<'a> {
    context: &'a Context,
    ownership: &'a Ownership,
    queue: Arc<Queue>,
}

impl Loan<'_> {
    fn take_back(mut self) -> Result<()> {
        self.pass(true).map(|()| self.owner = None)
    }

    fn pass(&self, acquire: bool) -> Result<()> {
        self.owner.as_ref().map_or(Ok(()), |owner| owner.ownership.pass(&owner.queue, acquire))
    }
}

impl Drop for Loan<'_> {
    /// After a failure, which may have ruined the queue.
    fn drop(&mut self) {
        if let Some(Owner { context, ownership, .. }) = &self.owner
            && let Err(error) =
                context.queue(Lane::HandOver).and_then(|queue| ownership.pass(&queue, true))
        {
            log::warn!("{}", error.during("taking a buffer back from CUDA"));
        }
    }
}
