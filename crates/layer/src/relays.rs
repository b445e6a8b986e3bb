//! Finds memory that the program reads from one context only to write it to another.

use std::sync::{LazyLock, Mutex};

use rustc_hash::FxHashMap;

use crate::transfer::Request;
use crate::{counters, lock};

const LEAST_BYTES: usize = 64 << 10;

/// Past this many ranges, all are forgotten.
const MAX_RANGES: usize = 1024;

/// A range that has been relayed this often belongs to a time loop.
const HALO_RELAYS: u64 = 8;

#[derive(Default)]
struct Relay {
    /// The context from which the range has been read since it was last written.
    read_from: Option<usize>,
    count: u64,
}

/// For each address and length.
static RELAYS: LazyLock<Mutex<FxHashMap<[usize; 2], Relay>>> = LazyLock::new(Mutex::default);

pub fn note(context: usize, request: &Request) {
    let bytes = request.bytes();
    if bytes < LEAST_BYTES {
        return;
    }
    let mut relays = lock(&RELAYS);
    if !request.direction.is_write() {
        if relays.len() > MAX_RANGES {
            relays.clear();
        }
        relays.entry([request.host, bytes]).or_default().read_from = Some(context);
    } else if let Some(relay) = relays.get_mut(&[request.host, bytes])
        && relay.read_from.take().is_some_and(|source| source != context)
    {
        relay.count += 1;
        counters::count_relayed(bytes);
        if relay.count == HALO_RELAYS {
            counters::count_halo();
        }
    }
}
