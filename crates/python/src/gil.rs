//! Releases the GIL around slow calls, for as long as it is safe to take it back.
//!
//! Once the interpreter is shutting down, it ends a daemon thread that asks for the GIL by unwinding
//! its stack. With our frames on that stack, the process would abort.

use std::ops::Deref;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use pyo3::prelude::*;

static IS_EXITING: AtomicBool = AtomicBool::new(false);
/// The threads that are inside `released` or `attached`.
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

/// Takes the GIL on any thread, or gives `None` once Python is exiting.
pub fn attached<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    INSIDE.fetch_add(1, SeqCst);
    let result = (!is_exiting()).then(|| Python::attach(work));
    INSIDE.fetch_sub(1, SeqCst);
    result
}

/// A value whose drop may wait for work in flight, which may itself be waiting for another Python thread.
pub struct DroppedWithoutGil<T: Send>(Option<T>);

impl<T: Send> DroppedWithoutGil<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> Deref for DroppedWithoutGil<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only the drop takes the value")
    }
}

impl<T: Send> Drop for DroppedWithoutGil<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        if clferry::untyped::is_forked() {
            // A forked child must leave its parent's work alone.
            std::mem::forget(value);
        } else if !is_exiting() {
            Python::attach(|py| released(py, || drop(value)));
        }
    }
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
