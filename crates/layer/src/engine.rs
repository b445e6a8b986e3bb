//! The layer's engine, which is made for the first call that needs it, and tells its calls from the
//! program's.

use std::cell::Cell;
use std::sync::OnceLock;
use std::thread;

use clferry::Engine;

use crate::Raw;
use clferry::untyped::layer::summary::Reason;

static ENGINE: OnceLock<Option<Engine>> = OnceLock::new();

thread_local! {
    static IS_OWN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Whether the current OpenCL call is the engine's, which goes through the loader like any other.
///
/// The engine's threads are known by their names. Those of a clferry that the program links itself were
/// started by another copy of Rust's standard library, so they have no name here.
pub fn is_own_call() -> bool {
    IS_OWN.get().unwrap_or_else(|| {
        let is_own = thread::current().name().is_some_and(|name| name.starts_with("clferry"));
        IS_OWN.set(Some(is_own));
        is_own
    })
}

/// Runs code that uses the engine on one of the program's threads.
pub fn as_own_calls<T>(work: impl FnOnce() -> T) -> T {
    with_own(true, work)
}

/// Runs code that acts for the program, such as calls in which the driver may call it back.
pub fn as_programs_calls<T>(work: impl FnOnce() -> T) -> T {
    with_own(false, work)
}

fn with_own<T>(is_own: bool, work: impl FnOnce() -> T) -> T {
    let before = IS_OWN.replace(Some(is_own));
    let result = work();
    IS_OWN.set(before);
    result
}

/// Must be called within [`as_own_calls`].
pub fn get() -> Result<&'static Engine, Reason> {
    let build = || {
        // A driver's own call has no time limit. After a timeout our writes could also land late, on top
        // of whatever the program has written since.
        let built = Engine::builder().peer_routes(false).timeout(None).build();
        built.inspect_err(crate::counters::explain_failure).ok()
    };
    ENGINE.get_or_init(build).as_ref().ok_or(Reason::Failed)
}

/// Releases the queues, buffers and pinned memory that the engine holds in a context.
pub fn forget_context(context: Raw) {
    if let Some(Some(engine)) = ENGINE.get() {
        as_own_calls(|| engine.forget_context(context));
    }
}
