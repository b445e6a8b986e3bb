//! The case `copy`: from one device to another, beside a read followed by a write.

use std::cell::RefCell;
use std::ops::DerefMut;

use anyhow::Result;
use clferry::{Buffer, Placement, Route};

use super::ceiling::Ceiling;
use super::measure::measure;
use super::results::Work;
use super::{Bench, Method, Site};
use crate::raw::{Mem, Pinned};

/// A source and a destination, as plain OpenCL sees them.
pub struct Pair<'a> {
    pub from: &'a Site,
    pub to: &'a Site,
    pub src: Mem,
    pub dst: Mem,
    pub len: usize,
}

impl<'a> Pair<'a> {
    pub fn plain(from: &'a Site, to: &'a Site, len: usize) -> Result<Self> {
        Ok(Self { from, to, src: from.queue.alloc(len)?, dst: to.queue.alloc(len)?, len })
    }

    /// A method that should make the destination equal to the source.
    pub fn method<'m>(
        &'m self,
        name: &'static str,
        run: impl Fn() -> Result<Option<Route>> + 'm,
    ) -> Method<'m> {
        Method {
            name,
            prepare: Box::new(|pattern| self.from.fill(&self.src, self.len, pattern)),
            run: Box::new(run),
            verify: Box::new(|pattern| self.to.holds(&self.dst, self.len, pattern)),
        }
    }

    /// One blocking read into `host`, then one blocking write out of it.
    pub fn serial<'m>(
        &'m self,
        name: &'static str,
        host: impl DerefMut<Target = [u8]> + 'm,
    ) -> Method<'m> {
        let host = RefCell::new(host);
        self.method(name, move || {
            let mut host = host.borrow_mut();
            self.from.queue.read(&self.src, 0, &mut host)?;
            self.to.queue.write(&self.dst, 0, &host).map(|()| None)
        })
    }

    /// Pinned by the end that gains from it, which is the best that the baselines can do.
    pub fn pinned(&self, len: usize) -> Result<Pinned> {
        let site = if self.from.device.info().shares_host_memory { self.to } else { self.from };
        site.queue.alloc_pinned(len)
    }
}

/// Short copies are slices of buffers this long, which are large enough to be shared with CUDA.
const ROOM: usize = 4 * crate::size::MIB;

/// Two of the engine's buffers.
pub struct Ours<'a> {
    pub pair: Pair<'a>,
    pub x: Buffer<u8>,
    pub y: Buffer<u8>,
}

impl<'a> Ours<'a> {
    pub fn new(
        bench: &Bench<'a>,
        len: usize,
        [at_src, at_dst]: [Placement<'_>; 2],
    ) -> Result<Self> {
        let (from, to) = (bench.from, bench.to);
        let room = len.max(ROOM);
        let (x, y) = (from.device.alloc_with(room, at_src)?, to.device.alloc_with(room, at_dst)?);
        let (x, y) = (x.slice(..len)?, y.slice(..len)?);
        Ok(Self { pair: Pair { from, to, src: Mem::of(&x)?, dst: Mem::of(&y)?, len }, x, y })
    }

    pub fn copy<'m>(&'m self, name: &'static str, engine: &'m clferry::Engine) -> Method<'m> {
        self.pair.method(name, || Ok(Some(engine.copy(&self.x, &self.y)?.wait()?.route)))
    }
}

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    let (engine, from, to) = (bench.engine, bench.from, bench.to);
    let ours = Ours::new(bench, len, Default::default())?;
    let mixed = from.device.info().shares_host_memory != to.device.info().shares_host_memory;
    let for_each_other = [&to.device, &from.device].map(Placement::PinnedFor);
    let pinned = mixed.then(|| Ours::new(bench, len, for_each_other)).transpose()?;
    #[cfg(feature = "cuda")]
    let pointers = [super::cuda::Pointer::on(from, len)?, super::cuda::Pointer::on(to, len)?];
    let plain = Pair::plain(from, to, len)?;
    let ceiling = Ceiling::find(&plain)?;

    let mut methods = vec![ours.copy("clferry", engine)];
    methods.extend(pinned.as_ref().map(|pinned| pinned.copy("clferry-pinned", engine)));
    methods.push(bench.c_engine.method("clferry-app", &plain));
    let chosen = engine.explain(&ours.x, &ours.y)?.into_iter().find(|candidate| candidate.chosen);
    let by_peer =
        chosen.is_some_and(|chosen| matches!(chosen.route, Route::CudaPeer | Route::AmdPeer));
    methods.extend(by_peer.then(|| bench.staging_engine.method("clferry-staged", &plain)));
    #[cfg(feature = "cuda")]
    if by_peer || pointers.iter().any(Option::is_none) {
        methods.extend(super::cuda::method(engine, &ours, &pointers)?);
    }
    methods.push(plain.serial("pageable-serial", vec![1; len]));
    methods.push(plain.serial("pinned-serial", plain.pinned(len)?));
    methods.push(ceiling.method());
    let timings = measure(&methods)?;
    drop(methods);
    let estimate = engine.estimate(&from.device, &to.device, len)?;
    let estimate =
        (Some(estimate.route) == timings[0].route).then_some(estimate.time.as_secs_f64());
    bench
        .results
        .add(&Work { estimate, ..Work::between("copy", from, to, len, "pinned-serial") }, &timings);
    Ok(())
}
