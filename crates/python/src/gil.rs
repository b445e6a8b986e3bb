//! Releases the GIL around slow calls, for as long as it is safe to take it back.
//!
//! Once the interpreter is shutting down, it ends a daemon thread that asks for the GIL by unwinding
//! its stack. With our frames on that stack, the process would abort.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The threads that are inside `released`.
static INSIDE: AtomicUsize = AtomicUsize::new(0);

pub fn is_exiting() -> bool {
    IS_EXITING.load(SeqCst)
}

pub fn released<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> T {
    if IS_EXITING.load(SeqCst) {
        return work();
    }
    INSIDE.fetch_add(1, SeqCst);
    let result = py.detach(work);
    INSIDE.fetch_sub(1, SeqCst);
    result
}

/// For `atexit`. Later calls keep the GIL, and those under way get two seconds to take it back.
#[pyfunction]
pub fn prepare_for_exit(py: Python<'_>) {
    IS_EXITING.store(true, SeqCst);
    let began = Instant::now();
    while INSIDE.load(SeqCst) > 0 && began.elapsed() < Duration::from_secs(2) {
        py.detach(|| thread::sleep(Duration::from_millis(1)));
    }
}

/// For a forked child, which has none of the other threads.
#[pyfunction]
pub fn forget_threads() {
    INSIDE.store(0, SeqCst);
}
