//! The case `contexts`: one context over both devices, against a context for each.
#![allow(unsafe_code)]

use anyhow::{Result, ensure};

use super::contexts_verdict::verdict;
use crate::bench::app::device::AppDevice;
use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::cases::buffers::EngineBuffers;
use crate::bench::cases::contexts_verdict::Relation;
use crate::bench::model::measure::{Method, Timing, measure_each_afresh, median_seconds};
use crate::bench::model::names::{IMPLICIT, MIGRATE};
use crate::bench::model::results::Work;
use crate::pattern::Pattern;
use crate::raw::{Context, Kernel, Mem, Queue};
use crate::size;

const SINGLE: [&str; 4] =
    [IMPLICIT, MIGRATE, "single-context-copy-buffer", "single-context-pinned"];

const PAGE: usize = 4096;

/// Writes to every page. Run an even number of times, it leaves the bytes as they were, so the
/// result is right only if each device saw what the other wrote.
const SOURCE: &str =
    "kernel void flip(global uchar *all) { all[get_global_id(0) * 4096] ^= 0x5a; }";

/// Both devices in one context.
struct Together {
    sides: [AppDevice; 2],
    flip: Kernel,
    _context: Context,
}

impl Together {
    fn new(from: &AppDevice, to: &AppDevice) -> Result<Self> {
        let platforms = [from, to].map(|side| &side.device.info().platform);
        ensure!(platforms[0] == platforms[1], "one context cannot span two platforms");
        let context = Context::over(&[from, to].map(|end| end.device.raw_device()))?;
        let side = |side: &AppDevice| {
            Queue::within(context.0, side.device.raw_device())
                .map(|queue| AppDevice::new(queue, side.device.clone()))
        };
        Ok(Self {
            sides: [side(from)?, side(to)?],
            flip: Kernel::build_in(context.0, SOURCE, c"flip")?,
            _context: context,
        })
    }

    fn flip(&self, end: usize, mem: &Mem, len: usize) -> Result<()> {
        // SAFETY: the kernel touches the first byte of each page of the buffer.
        unsafe {
            self.flip.launch(self.sides[end].queue.handle, &[mem.0], &[], len.div_ceil(PAGE))
        }?;
        self.sides[end].wait()
    }

    /// Leaves the pattern on the source device, changed last by a kernel there.
    fn dirty(&self, pair: &Pair<'_>, pattern: Pattern) -> Result<()> {
        pair.from.fill(&pair.src, pair.len, pattern)?;
        (0..2).try_for_each(|_| self.flip(0, &pair.src, pair.len))
    }

    fn methods<'a>(&'a self, pair: &'a Pair<'a>) -> Result<[Method<'a>; 4]> {
        let Pair { to, src, dst, len, .. } = pair;
        let in_place =
            |method| Method { verify: Box::new(|pattern| to.holds(src, *len, pattern)), ..method };
        let implicit = || (0..2).try_for_each(|end| self.flip(end, src, *len)).map(|()| None);
        let methods =
            [
                in_place(pair.method(IMPLICIT, implicit)),
                in_place(pair.method(MIGRATE, || {
                    to.queue.enqueue_migration(src).and(to.wait()).map(|()| None)
                })),
                pair.method(SINGLE[2], || {
                    to.queue.enqueue_copy(src, dst, *len).and(to.wait()).map(|()| None)
                }),
                pair.serial(SINGLE[3], pair.pinned(*len)?),
            ];
        Ok(methods.map(|method| Method {
            prepare: Box::new(|pattern| self.dirty(pair, pattern)),
            ..method
        }))
    }

    /// Takes away what the two kernels need when the bytes are already on their devices. If only
    /// noise is left, it gives a note of what was measured.
    fn discount(&self, pair: &Pair<'_>, implicit: &mut Timing) -> Result<Option<String>> {
        let own = |end| median_seconds(|| self.flip(end, &pair.src, pair.len));
        let (whole, kernels) = (implicit.quantile(0.5), own(0)? + own(1)?);
        implicit.samples.iter_mut().for_each(|time| *time -= kernels);
        let [whole, kernels] = [whole, kernels].map(size::show_time);
        let len = size::show(pair.len);
        Ok(implicit.median().is_none().then(|| {
            format!("At {len}, {IMPLICIT} takes {whole} with its kernels, which alone take {kernels}: the move is too short to measure.")
        }))
    }
}

/// Each context copies to or from a buffer of its own that lies in the same pinned memory.
fn through_pinned_buffers<'a>(pair: &'a Pair<'a>) -> Result<Method<'a>> {
    let (Pair { from, to, src, dst, len }, mut host) = (pair, pair.pinned(pair.len)?);
    let bytes: *mut [u8] = &mut *host;
    // SAFETY: the closure keeps `host`, and drops it after the buffers.
    let kept = unsafe { (from.queue.wrap(bytes)?, to.queue.wrap(bytes)?, host) };
    Ok(pair.method("multi-context-copy-buffer", move || {
        let (outward, inward, _) = &kept;
        from.queue.enqueue_copy(src, outward, *len)?;
        from.queue.synchronise(outward, *len, false).and(from.wait())?;
        to.queue.synchronise(inward, *len, true)?;
        to.queue.enqueue_copy(inward, dst, *len).and(to.wait()).map(|()| None)
    }))
}

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    let (from, to) = (bench.from, bench.to);
    let together = Together::new(from, to);
    let shared = together
        .as_ref()
        .ok()
        .map(|Together { sides, .. }| Pair::plain(&sides[0], &sides[1], len))
        .transpose()?;
    let single = together.as_ref().ok().zip(shared.as_ref());
    let (ours, plain) =
        (EngineBuffers::new(bench, len, Default::default())?, Pair::plain(from, to, len)?);

    let mut methods = Vec::new();
    methods.extend(
        single.map(|(together, pair)| together.methods(pair)).transpose()?.into_iter().flatten(),
    );
    methods.extend([
        plain.serial("multi-context-pageable", vec![1; len]),
        plain.serial("multi-context-pinned", plain.pinned(len)?),
        through_pinned_buffers(&plain)?,
        ours.copy("clferry", bench.engine),
    ]);
    let mut timings = measure_each_afresh(&methods)?;
    if let Some((together, pair)) = single
        && let Some(note) = together.discount(pair, &mut timings[0])?
    {
        bench.results.note(note);
    }

    let [from_info, to_info] = [from, to].map(|side| side.device.info());
    let relation = match &together {
        Err(reason) => {
            SINGLE.into_iter().for_each(|method| bench.results.skip(method, reason.to_string()));
            Relation::NoCommonContext
        }
        Ok(_) if from_info.index == to_info.index => Relation::OneDevice,
        Ok(_) if from_info.shares_host_memory && to_info.shares_host_memory => {
            Relation::SharedMemory
        }
        Ok(_) => Relation::Apart,
    };
    let right = timings.iter().filter(|timing| timing.verified);
    let medians: Vec<_> = right.map(|timing| (timing.method, timing.median())).collect();
    bench.results.add(&Work::between("contexts", from, to, len, "multi-context-pinned"), &timings);
    for row in bench.results.results.iter_mut().rev().take(timings.len()) {
        row.moves_nothing = !relation.must_move(row.method);
    }
    bench.results.conclude(len, verdict(len, &medians, relation));
    Ok(())
}
