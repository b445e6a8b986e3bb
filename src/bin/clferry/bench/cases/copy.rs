//! The case `copy`: from one device to another, beside a read followed by a write.

use anyhow::Result;
use clferry::{Placement, Route};

use crate::bench::app::ceiling::Ceiling;
use crate::bench::app::pair::Pair;
use crate::bench::cases::Bench;
use crate::bench::cases::buffers::EngineBuffers;
use crate::bench::model::measure::measure;
use crate::bench::model::results::Work;

pub fn run(bench: &mut Bench<'_>, len: usize) -> Result<()> {
    let (engine, from, to) = (bench.engine, bench.from, bench.to);
    let ours = EngineBuffers::new(bench, len, Default::default())?;
    let mixed = from.device.info().shares_host_memory != to.device.info().shares_host_memory;
    let for_each_other = [&to.device, &from.device].map(Placement::PinnedFor);
    let pinned = mixed.then(|| EngineBuffers::new(bench, len, for_each_other)).transpose()?;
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
