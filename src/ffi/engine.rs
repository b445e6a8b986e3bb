//! Making, setting up and ending an engine, and allocating through it.

use std::ptr::null;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::boundary::{guard, result};
use super::{boundary, cl_command_queue, cl_context, cl_int, cl_mem, cl_ulong};
use crate::api::device::Placement;
use crate::api::engine::{Engine, EngineBuilder};
use crate::base::error::{About, DESTINATION, Error, Result, SOURCE};
use crate::base::exit::Stage;
use crate::base::process;
use crate::base::sync::lock;
use crate::core::moves::Move;
use crate::core::plan::Plan;
use crate::interop::Queue;
use crate::memory::registry;
use crate::planner::compression::Compression;
use crate::planner::route::Route;
use crate::schedule::Report;
use crate::schedule::transfer::Transfer;
use crate::untyped::header::*;
use crate::untyped::{self, BlockingCall, log_to_stderr, print};

pub struct clferry_engine {
    pub untyped: untyped::Engine,
    enqueued: Mutex<Vec<Transfer>>,
    /// The first failure of an enqueued copy that no call has returned yet.
    failure: Arc<Mutex<Option<Error>>>,
}

impl clferry_engine {
    pub unsafe fn at<'a>(engine: *mut Self) -> Result<&'a Self> {
        process::refuse_if_forked()?;
        unsafe { engine.as_ref() }.ok_or_else(|| boundary::null("engine"))
    }

    pub fn prepare_copy(&self, one: Move) -> Result<Plan> {
        self.untyped.typed.0.prepare_one("copy", one, self.untyped.typed.0.forced)
    }

    /// Runs a blocking call's plan after the earlier work in its queues.
    pub fn run(&self, BlockingCall { plan, queues }: BlockingCall) -> Result<()> {
        self.after(&queues, || self.untyped.typed.0.run(plan)?.wait())
    }

    /// If an enqueued copy has failed, that is reported in place of `transfer`, which may have been
    /// about to read its destination.
    pub fn after(&self, queues: &[Queue], transfer: impl FnOnce() -> Result<Report>) -> Result<()> {
        queues.iter().try_for_each(Queue::finish)?;
        self.take_failure()?;
        transfer().map(|report| boundary::note_transfer(report.route, report.link_bytes))
    }

    pub fn remember(&self, transfer: Transfer) {
        let mut enqueued = lock(&self.enqueued);
        if enqueued.len() == enqueued.capacity() {
            enqueued.retain(|transfer| !transfer.job.has_ended());
            let room = enqueued.len();
            enqueued.reserve(room);
        }
        enqueued.push(transfer);
    }

    pub fn on_failure(&self) -> impl FnOnce(&Error) + Send + 'static {
        let failure = self.failure.clone();
        move |error| {
            // The exit handler prints one line for all the copies that it cancels.
            if !(matches!(error, Error::Cancelled) && Stage::Cancelling.is_reached()) {
                print(error);
            }
            lock(&failure).get_or_insert_with(|| error.clone());
        }
    }

    pub fn take_failure(&self) -> Result<()> {
        lock(&self.failure).take().map_or(Ok(()), Err)
    }

    fn finish(&self) {
        // A copy, since another thread's `clferry_finish` must wait for these too.
        let enqueued = lock(&self.enqueued).clone();
        enqueued.iter().for_each(|transfer| drop(transfer.wait()));
        lock(&self.enqueued).retain(|transfer| !transfer.job.has_ended());
        registry::free_orphans();
    }
}

fn set(builder: EngineBuilder, key: cl_ulong, value: cl_ulong) -> Result<EngineBuilder> {
    let count = usize::try_from(value).unwrap_or(usize::MAX);
    Ok(match (key, value) {
        (CLFERRY_PINNED_BUDGET, _) => builder.pinned_budget(count),
        (CLFERRY_TIMEOUT_MS, _) => {
            builder.timeout((value > 0).then(|| Duration::from_millis(value)))
        }
        (CLFERRY_COPY_THREADS, _) => builder.copy_threads(count),
        (CLFERRY_ROUTE, CLFERRY_ROUTE_STAGED) => builder.route(Route::Staged),
        (CLFERRY_ROUTE, CLFERRY_ROUTE_LOCAL) => builder.route(Route::Local),
        (CLFERRY_ROUTE, CLFERRY_ROUTE_MAPPED) => builder.route(Route::Mapped),
        (CLFERRY_ROUTE, CLFERRY_ROUTE_CUDA_PEER) => builder.route(Route::CudaPeer),
        (CLFERRY_ROUTE, CLFERRY_ROUTE_AMD_PEER) => builder.route(Route::AmdPeer),
        (CLFERRY_COMPRESS, CLFERRY_COMPRESS_OFF) => builder.compression(Compression::Off),
        (CLFERRY_COMPRESS, CLFERRY_COMPRESS_AUTO) => builder.compression(Compression::Auto),
        (CLFERRY_COMPRESS, CLFERRY_COMPRESS_ALWAYS) => builder.compression(Compression::Always),
        (CLFERRY_PEER_ROUTES, 0 | 1) => builder.peer_routes(value == 1),
        _ => return Err(Error::Invalid(format!("option {key} with value {value} is unknown"))),
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_create(engine: *mut *mut clferry_engine) -> cl_int {
    unsafe { clferry_create_with(engine, null()) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_create_with(
    engine: *mut *mut clferry_engine,
    options: *const cl_ulong,
) -> cl_int {
    guard(|| unsafe {
        let made = result(engine, "engine")?;
        log_to_stderr();
        let (mut builder, mut option) = (Engine::builder(), options);
        while !option.is_null() && *option != 0 {
            builder = set(builder, *option, *option.add(1))?;
            option = option.add(2);
        }
        let (engine, enqueued, failure) = (builder.build()?, Mutex::default(), Arc::default());
        *made = Box::into_raw(Box::new(clferry_engine {
            untyped: untyped::Engine::new(engine),
            enqueued,
            failure,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_destroy(engine: *mut clferry_engine) {
    // A forked child has none of the engine's threads, and must leave its parent's work alone.
    if !engine.is_null() && !process::is_forked() {
        guard(|| {
            unsafe { Box::from_raw(engine) }.finish();
            Ok(())
        });
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_finish(engine: *mut clferry_engine) -> cl_int {
    guard(|| {
        let engine = unsafe { clferry_engine::at(engine) }?;
        engine.finish();
        engine.take_failure()
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_forget_context(
    engine: *mut clferry_engine,
    context: cl_context,
) -> cl_int {
    guard(|| {
        let engine = &unsafe { clferry_engine::at(engine) }?.untyped.typed;
        if context.is_null() {
            let code = cl3::error_codes::CL_INVALID_CONTEXT;
            return Err(Error::bad_handle(code, "the context is null"));
        }
        engine.forget_context(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_calibrate(
    engine: *mut clferry_engine,
    src_queue: cl_command_queue,
    dst_queue: cl_command_queue,
) -> cl_int {
    guard(|| unsafe {
        let engine = &clferry_engine::at(engine)?.untyped.typed;
        let (from, to) = (
            engine.adopt_queue(src_queue).about(SOURCE)?,
            engine.adopt_queue(dst_queue).about(DESTINATION)?,
        );
        engine.calibrate(from.device(), to.device()).map(drop)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_alloc(
    engine: *mut clferry_engine,
    queue: cl_command_queue,
    size: usize,
    peer_queue: cl_command_queue,
    mem: *mut cl_mem,
) -> cl_int {
    guard(|| unsafe {
        let (made, engine) = (result(mem, "mem")?, &clferry_engine::at(engine)?.untyped.typed);
        let queue = engine.adopt_queue(queue)?;
        let peer = (!peer_queue.is_null())
            .then(|| engine.adopt_queue(peer_queue))
            .transpose()
            .about("peer_queue")?;
        if size == 0 {
            let code = cl3::error_codes::CL_INVALID_BUFFER_SIZE;
            return Err(Error::bad_handle(code, "OpenCL has no buffer of size 0"));
        }
        let placement =
            peer.as_ref().map_or(Placement::Default, |peer| Placement::PinnedFor(peer.device()));
        *made = queue.device().alloc_for_app(size, placement)?;
        Ok(())
    })
}
