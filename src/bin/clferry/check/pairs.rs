//! Plain `clferry check`: which methods run between which ends, and by which routes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::Result;
use clferry::{Device, DeviceInfo, Engine, Placement, Route};

use super::memory::Kind;
use super::row::{Method, Row};
use super::suite;
use super::verify::{Outcome, Verifier};
use crate::location::Location;
use crate::{output, selection};

/// Checks each pair by every route that applies, and then each of their devices against the host.
pub fn check_all(pairs: &[[&'static DeviceInfo; 2]]) -> Result<Vec<Row>> {
    let devices = selection::members(pairs);
    let progress =
        output::progress(pairs.len() * (Route::BETWEEN_DEVICES.len() + 1) + devices.len());
    let (mut verifier, mut rows) = (Verifier::default(), Vec::new());
    for &route in Route::BETWEEN_DEVICES {
        let mut contexts = Contexts::new(Engine::builder().route(route).build()?);
        for &pair in pairs {
            progress.set_message(format!("{route}, {} to {}", pair[0].index, pair[1].index));
            let checked = between_devices(&mut verifier, &mut contexts, route, pair);
            rows.extend(checked.unwrap_or_else(|error| {
                let ends = pair.map(Location::of);
                vec![Row::new(Method::Copy, ends, Some(route), Outcome::failed(error))]
            }));
            progress.inc(1);
        }
    }
    let mut contexts = Contexts::new(
        Engine::builder().route(Route::Staged).compression(clferry::Compression::Always).build()?,
    );
    for &pair in pairs {
        progress.set_message(format!("compressed, {} to {}", pair[0].index, pair[1].index));
        let outcome =
            compressed(&mut contexts, pair).unwrap_or_else(|error| Some(Outcome::failed(error)));
        rows.extend(outcome.map(|outcome| {
            Row::new(Method::Compressed, pair.map(Location::of), Some(Route::Staged), outcome)
        }));
        progress.inc(1);
    }
    let mut contexts = Contexts::new(Engine::new()?);
    for info in devices {
        progress.set_message(format!("host and {}", info.index));
        rows.extend(with_host(&mut verifier, &mut contexts, info).unwrap_or_else(|error| {
            let ends = [Location::Host, Location::of(info)];
            vec![Row::new(Method::Pageable, ends, None, Outcome::failed(error))]
        }));
        progress.inc(1);
    }
    Ok(rows)
}

/// Opens each device at most twice, since a context can cost a tenth of a second.
struct Contexts {
    engine: Engine,
    open: HashMap<(usize, bool), Device>,
}

impl Contexts {
    fn new(engine: Engine) -> Self {
        Self { engine, open: HashMap::new() }
    }

    /// The device's first context, or its second.
    fn get(&mut self, info: &DeviceInfo, second: bool) -> Result<Device> {
        Ok(match self.open.entry((info.index, second)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(self.engine.open(&info.index.to_string())?).clone(),
        })
    }
}

fn between_devices(
    verifier: &mut Verifier,
    contexts: &mut Contexts,
    route: Route,
    [from, to]: [&DeviceInfo; 2],
) -> Result<Vec<Row>> {
    let second = from.index == to.index && route != Route::Local;
    let (src, dst) = (&contexts.get(from, false)?, &contexts.get(to, second)?);
    let placed = |at_src, at_dst| [Kind::Device(src, at_src), Kind::Device(dst, at_dst)];
    let usual = placed(Placement::Default, Placement::Default);

    let mut checks = vec![(Method::Copy, usual, suite::copies())];
    if route == Route::Mapped && from.shares_host_memory != to.shares_host_memory {
        let ends = placed(Placement::PinnedFor(dst), Placement::PinnedFor(src));
        checks.push((Method::CopyPinned, ends, suite::copies()));
    }
    if route == Route::CudaPeer {
        let ends = placed(Placement::Plain, Placement::Plain);
        checks.push((Method::CopyPlain, ends, suite::copies()));
    }
    // The other routes take no rectangles or short pieces.
    let packed = matches!(route, Route::Staged | Route::Local);
    if packed {
        checks.push((Method::Rect, usual, suite::rectangles()));
        checks.push((Method::Batch, usual, suite::batches()));
    }
    let sub_buffers = [src, dst].map(Kind::SubBuffer);
    checks.push((Method::SubBuffer, sub_buffers, suite::on_sub_buffers(packed)));

    let rows = checks.into_iter().filter_map(|(method, ends, shapes)| {
        log::debug!("checking {} from {from} to {to}, by {route}", method.name());
        let outcome = verifier.run(&contexts.engine, ends, &shapes)?;
        Some(Row::new(method, [from, to].map(Location::of), Some(route), outcome))
    });
    Ok(rows.collect())
}

/// Gives `None` if a device cannot run the kernels, so that the copies went plain.
fn compressed(contexts: &mut Contexts, [from, to]: [&DeviceInfo; 2]) -> Result<Option<Outcome>> {
    let (src, dst) = (&contexts.get(from, false)?, &contexts.get(to, from.index == to.index)?);
    let ends = [src, dst].map(|device| Kind::Device(device, Placement::Default));
    let outcome = Verifier::compressible().run(&contexts.engine, ends, &suite::compressed());
    Ok(outcome.filter(|outcome| outcome.compressed || outcome.error.is_some()))
}

fn with_host(
    verifier: &mut Verifier,
    contexts: &mut Contexts,
    info: &DeviceInfo,
) -> Result<Vec<Row>> {
    let device = &contexts.get(info, false)?;
    let usual = Kind::Device(device, Placement::Default);
    let checks = [
        (Method::Pageable, Kind::Pageable, usual, suite::copies()),
        (Method::Pinned, Kind::Pinned(device), usual, suite::copies()),
        (Method::Rect, Kind::Pageable, usual, suite::rectangles()),
        (Method::Batch, Kind::Pageable, usual, suite::batches()),
        (Method::SubBuffer, Kind::Pageable, Kind::SubBuffer(device), suite::on_sub_buffers(true)),
    ];
    let mut rows = Vec::new();
    for (method, on_host, on_device, shapes) in checks {
        let (host, device) = ((Location::Host, on_host), (Location::of(info), on_device));
        for [(from, src), (to, dst)] in [[host, device], [device, host]] {
            log::debug!("checking {} from {from} to {to}", method.name());
            let outcome = verifier.run(&contexts.engine, [src, dst], &shapes);
            rows.extend(outcome.map(|outcome| Row::new(method, [from, to], None, outcome)));
        }
    }
    Ok(rows)
}
