//! Chooses a move's route, and works out the details: which ends are mapped, and in what chunks.

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::base::units::{KIB, MIB};
use crate::planner::chunks::Chunking;
use crate::planner::cost::Tuning;
use crate::planner::route::{Ends, Route, choose};

#[derive(Debug, Clone, Copy)]
pub struct RouteChoice {
    pub route: Route,
    /// Whether each chunk passes through a slot of the pool.
    pub uses_pool: bool,
    /// Whether the source, and whether the destination, is mapped.
    pub map: [bool; 2],
    pub memcpy: Memcpy,
    pub chunking: Chunking,
    /// A peer route that was forced fails where it would otherwise fall back to staging.
    pub forced: bool,
}

/// How the host copies the bytes that it moves itself.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub enum Memcpy {
    /// On the polling thread alone, so that a caller which waits finds them in its own core's cache.
    OneThread,
    #[default]
    Threads,
    /// On all threads and past the cache, which a long move would only flood.
    Streaming,
}

impl RouteChoice {
    /// A choice that maps neither end.
    pub fn unmapped(route: Route, chunking: Chunking, forced: bool) -> Self {
        let uses_pool = route == Route::Staged;
        Self { route, uses_pool, map: [false; 2], memcpy: Memcpy::Threads, chunking, forced }
    }
}

/// Below this, a CPU driver's own copy ends before a map, our threads and an unmap would.
pub const WORTH_MAPPING: usize = 4 * MIB;

const WORTH_STREAMING: usize = 8 * MIB;

/// An app reads a download of up to this length so much sooner from its own cache that threads gain nothing.
pub const FITS_CACHE: usize = MIB;

/// Whether a GPU's driver moves pageable bytes sooner by itself than we do through a slot.
/// `direction` is what happens to the GPU's end.
pub fn is_short(bytes: usize, direction: Direction) -> bool {
    bytes <= if direction.is_write() { 768 * KIB } else { 32 * KIB }
}

/// For a contiguous move of `bytes`, among `total` bytes that go between the same two ends. `slot`
/// is the longest slot that the pool gives. Only moves between devices can be forced.
pub fn linear(
    ends: &Ends,
    bytes: usize,
    total: usize,
    tuning: &Tuning,
    forced: Option<Route>,
    slot: usize,
) -> Result<RouteChoice> {
    let (src, dst) = (ends.src, ends.dst);
    let any_in_place = src.maps_in_place() || dst.maps_in_place();
    let faces_pageable = !(ends.pinned || src.on_host && dst.on_host);
    let on_device = if src.host { Direction::Write } else { Direction::Read };
    let route = if !src.host && !dst.host {
        choose(ends, bytes, tuning, forced)?
    } else if faces_pageable && !is_short(bytes, on_device) {
        Route::Staged
    } else if any_in_place && bytes >= WORTH_MAPPING {
        Route::Mapped
    } else {
        Route::Direct
    };
    // A map that may copy the buffer is used only if the other end cannot be mapped in place.
    let map = [src, dst]
        .map(|end| route == Route::Mapped && end.mappable && (end.on_host || !any_in_place));
    // A GPU's driver moves pageable memory on one thread. Ours are faster even with one more copy.
    let uses_pool =
        route == Route::Staged || route == Route::Mapped && faces_pageable && map != [true; 2];
    let chunking = match route {
        Route::Staged if !src.host && !dst.host => {
            tuning.staged_chunking.unwrap_or(Chunking::STAGED).overlapped(total, slot)
        }
        _ if uses_pool => Chunking::THREADED.overlapped(total, slot),
        Route::CudaPeer if ends.peer.is_some_and(|peer| peer.bounce) => Chunking::BOUNCED,
        Route::CudaPeer | Route::Local if !src.on_host => Chunking::ON_DEVICE,
        _ => Chunking::ONE_LEG,
    };
    let memcpy = match bytes {
        WORTH_STREAMING.. => Memcpy::Streaming,
        _ if route == Route::Staged && dst.host && total <= FITS_CACHE => Memcpy::OneThread,
        _ => Memcpy::Threads,
    };
    Ok(RouteChoice { route, uses_pool, map, memcpy, chunking, forced: forced.is_some() })
}

/// For a rectangle or short pieces, which are packed at the source and so are never mapped.
pub fn packed(
    mut ends: Ends,
    bytes: usize,
    tuning: &Tuning,
    forced: Option<Route>,
    chunking: Chunking,
) -> Result<RouteChoice> {
    (ends.src.mappable, ends.dst.mappable) = (false, false);
    let route = match forced {
        _ if ends.src.host || ends.dst.host => Route::Staged,
        Some(Route::Mapped) => {
            let reason = "rectangles and short pieces are packed on their devices, and not mapped";
            return Err(Error::RouteUnavailable { route: Route::Mapped.name(), reason });
        }
        _ => choose(&ends, bytes, tuning, forced)?,
    };
    Ok(RouteChoice::unmapped(route, chunking, forced.is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::planner::route::End;

    #[test]
    fn only_memory_that_a_gpu_would_reach_slowly_goes_through_slots() {
        let (gpu, cpu, host) = (End::DISCRETE, End::SHARED, End::HOST);
        let table = [
            (host, gpu, false, 64, Route::Direct, false, [false, false]),
            (host, gpu, false, MIB, Route::Staged, true, [false, false]),
            (gpu, host, false, 64, Route::Direct, false, [false, false]),
            (gpu, host, false, 64 * KIB, Route::Staged, true, [false, false]),
            (gpu, host, true, 64 * MIB, Route::Direct, false, [false, false]),
            (host, cpu, true, 64, Route::Direct, false, [false, false]),
            (host, cpu, true, 64 * MIB, Route::Mapped, false, [false, true]),
            (host, host, false, 64 * MIB, Route::Direct, false, [false, false]),
            (cpu, gpu, false, 64 * MIB, Route::Mapped, true, [true, false]),
            (cpu, gpu, true, 64 * MIB, Route::Mapped, false, [true, false]),
            (host, End::INTEGRATED, false, 64 * MIB, Route::Staged, true, [false, false]),
            (cpu, End::INTEGRATED, false, 64 * MIB, Route::Mapped, true, [true, false]),
            (cpu, cpu, true, 64 * MIB, Route::Mapped, false, [true, true]),
        ];
        for (src, dst, pinned, bytes, route, uses_pool, map) in table {
            let ends = Ends { src, dst, pinned, ..Ends::default() };
            let choice = linear(&ends, bytes, bytes, &Tuning::default(), None, 8 * MIB).unwrap();
            assert_eq!(
                (choice.route, choice.uses_pool, choice.map),
                (route, uses_pool, map),
                "{ends:?}"
            );
        }
    }
}
