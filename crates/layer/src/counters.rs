//! Counts the calls that are taken, pinned and passed on.
//!
//! Under `clferry run`, the counters lie in a file that all of the program's processes map, and the
//! command prints them. Each `clferry run` around that one has a file too. Without the command, each
//! process prints its own counters at exit.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{LazyLock, Once};
use std::time::Duration;
use std::{env, process};

use memmap2::MmapRaw;

use clferry::untyped::layer::summary::{self, Counters, Reason, Refusal};

static COUNTERS: LazyLock<Vec<&Counters<AtomicU64>>> = LazyLock::new(|| {
    let files = env::var_os(summary::FILES).unwrap_or_default();
    let files = files.as_bytes().split(|&byte| byte == b'\n').map(OsStr::from_bytes);
    let shared: Vec<_> = files.filter_map(shared).collect();
    if shared.is_empty() { vec![own()] } else { shared }
});

fn shared(path: &OsStr) -> Option<&'static Counters<AtomicU64>> {
    let file = File::options().read(true).write(true).open(path).ok()?;
    let mapping =
        MmapRaw::map_raw(&file).ok().filter(|all| all.len() == size_of::<Counters<u64>>())?;
    // SAFETY: the mapping is aligned, has the size of the counters, and is never unmapped. Any bits
    // are valid atomics, and other processes use them only as such.
    Some(unsafe { &*Box::leak(Box::new(mapping)).as_ptr().cast() })
}

fn own() -> &'static Counters<AtomicU64> {
    static OWNER: AtomicU32 = AtomicU32::new(0);
    extern "C" fn print() {
        // A forked child would repeat its parent's counts.
        if OWNER.load(Relaxed) == process::id() {
            let _ = writeln!(io::stderr(), "{}", COUNTERS[0].map(|counter| counter.load(Relaxed)));
        }
    }
    if !summary::is_set(summary::QUIET) {
        OWNER.store(process::id(), Relaxed);
        unsafe { libc::atexit(print) };
    }
    Box::leak(Box::default())
}

/// Adds to the same counter of each set.
fn add(counter: impl Fn(&Counters<AtomicU64>) -> &AtomicU64, amount: u64) {
    for counters in COUNTERS.iter() {
        counter(counters).fetch_add(amount, Relaxed);
    }
}

fn add_call(pair: impl Fn(&Counters<AtomicU64>) -> &[AtomicU64; 2], bytes: usize) {
    add(|counters| &pair(counters)[0], 1);
    add(|counters| &pair(counters)[1], bytes as u64);
}

pub fn start() {
    add(|counters| &counters.processes, 1);
}

pub fn count_taken(bytes: usize, time: Duration) {
    add_call(|counters| &counters.taken, bytes);
    add(|counters| &counters.nanoseconds, time.as_nanos() as u64);
}

pub fn count_pinned(bytes: usize) {
    add_call(|counters| &counters.pinned, bytes);
}

pub fn count_refusal(refusal: Refusal) {
    add(|counters| &counters.refusals[refusal as usize], 1);
}

pub fn count_passed(reason: Reason, bytes: usize) {
    // The size of a call that the driver will refuse may be any number.
    let bytes = if reason == Reason::Unusual { 0 } else { bytes };
    add_call(|counters| &counters.passed[reason as usize], bytes);
}

/// Prints the first error, since the summary only counts them.
pub fn explain_failure(error: &clferry::Error) {
    static PRINTED: Once = Once::new();
    if !summary::is_set(summary::QUIET) {
        PRINTED.call_once(|| {
            _ = writeln!(io::stderr(), "clferry: leaving a call to the driver: {error}")
        });
    }
}

pub fn count_relayed(bytes: usize) {
    add_call(|counters| &counters.relayed, bytes);
}

pub fn count_halo() {
    add(|counters| &counters.halos, 1);
}
