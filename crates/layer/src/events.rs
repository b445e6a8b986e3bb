//! Makes a marker of a taken call pass for the event of a read or a write.
//!
//! The marker is the driver's own, so its status, callbacks and use in wait lists are right as they
//! are. Only its command type and its profiling times have to be replaced.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;
use rustc_hash::FxHashMap;

use crate::{Raw, engine, lock, pins, store};

type Notify = unsafe extern "C" fn(Raw, i32, Raw);

/// One reference to an event, which is released on drop.
pub struct Event(usize);

impl Event {
    /// `make` stores a new event and returns a code, as the `clEnqueue…` functions do.
    pub fn new(make: impl FnOnce(*mut Raw) -> i32) -> Option<Self> {
        let mut event = null_mut();
        (make(&raw mut event) == CL_SUCCESS).then(|| Self(event as usize))
    }

    /// Enqueues one of the program's commands, and gives `keep` its event, whether or not the program has asked
    /// for that too. Returns the call's code.
    pub fn alongside(
        programs: *mut Raw,
        enqueue: impl FnOnce(*mut Raw) -> i32,
        keep: impl FnOnce(Self),
    ) -> i32 {
        let mut own = null_mut();
        let place = if programs.is_null() { &raw mut own } else { programs };
        let code = enqueue(place);
        if code == CL_SUCCESS {
            let event = unsafe { place.read_unaligned() };
            if !programs.is_null() {
                next!(clRetainEvent(event));
            }
            keep(Self(event as usize));
        }
        code
    }

    pub fn user(context: Raw) -> Option<Self> {
        let event = next!(clCreateUserEvent(context, null_mut()));
        (!event.is_null()).then(|| Self(event as usize))
    }

    pub fn raw(&self) -> Raw {
        self.0 as Raw
    }

    pub fn share(&self) -> Self {
        next!(clRetainEvent(self.raw()));
        Self(self.0)
    }

    pub fn set_status(&self, status: i32) {
        next!(clSetUserEventStatus(self.raw(), status));
    }

    pub fn has_failed(&self) -> bool {
        self.status().is_none_or(|status| status < CL_COMPLETE)
    }

    pub fn has_ended(&self) -> bool {
        self.status().is_none_or(|status| status <= CL_COMPLETE)
    }

    fn status(&self) -> Option<i32> {
        info!(clGetEventInfo(self.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS) -> i32)
    }

    /// Has the driver call `on_end` with the command's status. If the driver refuses, this waits instead.
    pub fn when_ended(self, on_end: impl FnOnce(i32) + Send + 'static) {
        type OnEnd = Box<dyn FnOnce(i32) + Send>;
        unsafe extern "C" fn call(_: Raw, status: i32, on_end: Raw) {
            // SAFETY: it is the box from below, and a callback is called once.
            unsafe { Box::from_raw(on_end.cast::<OnEnd>())(status) }
        }
        let on_end = Box::into_raw(Box::<OnEnd>::new(Box::new(on_end))).cast();
        if next!(clSetEventCallback(self.raw(), CL_COMPLETE, Some(call), on_end)) != CL_SUCCESS {
            let status = next!(clWaitForEvents(1, &self.raw()));
            // SAFETY: the driver has not taken the box.
            unsafe { call(self.raw(), status, on_end) };
        }
    }

    /// Returns whether its command succeeded.
    pub fn wait(&self) -> bool {
        next!(clWaitForEvents(1, &self.raw())) == CL_SUCCESS
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        next!(clReleaseEvent(self.raw()));
    }
}

/// What is reported for a marker in place of its own command type and times.
struct Replacement {
    command_type: u32,
    /// The marker after which the transfer began.
    start: Event,
    /// How long the transfer took, if the program's event is `start` itself.
    duration: Option<Duration>,
    /// The program's references, with one for each callback that is still to come.
    references: usize,
}

static REPLACEMENTS: LazyLock<Mutex<FxHashMap<usize, Replacement>>> = LazyLock::new(Mutex::default);
/// Their number, which spares other programs the lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

static USES_CALLBACKS: AtomicBool = AtomicBool::new(false);

pub fn program_uses_callbacks() -> bool {
    USES_CALLBACKS.load(Relaxed)
}

pub fn install(table: &mut cl_icd_dispatch) {
    table.clCreateUserEvent = Some(clCreateUserEvent);
    table.clRetainEvent = Some(clRetainEvent);
    table.clReleaseEvent = Some(clReleaseEvent);
    table.clGetEventInfo = Some(clGetEventInfo);
    table.clGetEventProfilingInfo = Some(clGetEventProfilingInfo);
    table.clSetEventCallback = Some(clSetEventCallback);
}

/// Gives the program the marker that follows a transfer.
pub fn hand_out_end(end: Event, start: Event, command_type: u32) -> Raw {
    hand_out(end, Replacement { command_type, start, duration: None, references: 1 })
}

/// Gives the program the marker before a transfer that has ended. A new marker would also wait for
/// whatever other threads have enqueued since.
pub fn hand_out_start(start: Event, duration: Duration, command_type: u32) -> Raw {
    let event = start.share();
    hand_out(event, Replacement { command_type, start, duration: Some(duration), references: 1 })
}

fn hand_out(event: Event, replacement: Replacement) -> Raw {
    let event = std::mem::ManuallyDrop::new(event);
    COUNT.fetch_add(1, Relaxed);
    lock(&REPLACEMENTS).insert(event.0, replacement);
    event.raw()
}

/// `use_it` must not call the driver, whose callbacks may come back here.
fn with_replacement<T>(event: Raw, use_it: impl FnOnce(&mut Replacement) -> T) -> Option<T> {
    (COUNT.load(Relaxed) > 0).then_some(())?;
    lock(&REPLACEMENTS).get_mut(&(event as usize)).map(use_it)
}

fn drop_reference(event: Raw) {
    let was_last = with_replacement(event, |replacement| {
        replacement.references -= 1;
        replacement.references == 0
    });
    if was_last == Some(true) {
        COUNT.fetch_sub(1, Relaxed);
        let removed = lock(&REPLACEMENTS).remove(&(event as usize));
        drop(removed);
    }
}

unsafe extern "C" fn clCreateUserEvent(context: Raw, code: *mut i32) -> Raw {
    if !engine::is_own_call() {
        pins::note_user_event();
    }
    next!(clCreateUserEvent(context, code))
}

unsafe extern "C" fn clRetainEvent(event: Raw) -> i32 {
    with_replacement(event, |replacement| replacement.references += 1);
    next!(clRetainEvent(event))
}

unsafe extern "C" fn clReleaseEvent(event: Raw) -> i32 {
    drop_reference(event);
    next!(clReleaseEvent(event))
}

unsafe extern "C" fn clGetEventInfo(
    event: Raw,
    what: u32,
    room: usize,
    to: Raw,
    size: *mut usize,
) -> i32 {
    let code = next!(clGetEventInfo(event, what, room, to, size));
    if (code, what) == (CL_SUCCESS, CL_EVENT_COMMAND_TYPE)
        && let Some(command_type) = with_replacement(event, |replacement| replacement.command_type)
    {
        unsafe { store(to.cast(), command_type) };
    }
    code
}

unsafe extern "C" fn clGetEventProfilingInfo(
    event: Raw,
    what: u32,
    room: usize,
    to: Raw,
    size: *mut usize,
) -> i32 {
    let code = next!(clGetEventProfilingInfo(event, what, room, to, size));
    let times =
        with_replacement(event, |replacement| (replacement.start.raw(), replacement.duration));
    let Some((start, duration)) = times.filter(|_| code == CL_SUCCESS) else { return code };
    let (of_start, later) = match (what, duration) {
        (CL_PROFILING_COMMAND_QUEUED | CL_PROFILING_COMMAND_SUBMIT, _) => (what, Duration::ZERO),
        (CL_PROFILING_COMMAND_START, _) => (CL_PROFILING_COMMAND_END, Duration::ZERO),
        (_, Some(duration)) => (CL_PROFILING_COMMAND_END, duration),
        (_, None) => return code,
    };
    if let Some(time) = info!(clGetEventProfilingInfo(start, of_start) -> u64) {
        unsafe { store(to.cast(), time + later.as_nanos() as u64) };
    }
    code
}

/// A callback may ask about its event after the program has released it.
unsafe extern "C" fn clSetEventCallback(
    event: Raw,
    status: i32,
    notify: Option<Notify>,
    data: Raw,
) -> i32 {
    unsafe extern "C" fn call_and_let_go(event: Raw, status: i32, own: Raw) {
        // SAFETY: it is the box from below, and a callback is called once.
        let (notify, data) = *unsafe { Box::from_raw(own.cast::<(Notify, Raw)>()) };
        unsafe { notify(event, status, data) };
        drop_reference(event);
    }
    USES_CALLBACKS.fetch_or(!engine::is_own_call(), Relaxed);
    let keep =
        |_: &Notify| with_replacement(event, |replacement| replacement.references += 1).is_some();
    let Some(function) = notify.filter(keep) else {
        return next!(clSetEventCallback(event, status, notify, data));
    };
    let own = Box::into_raw(Box::new((function, data)));
    let code = next!(clSetEventCallback(event, status, Some(call_and_let_go), own.cast()));
    if code != CL_SUCCESS {
        // SAFETY: the driver has not taken it.
        drop(unsafe { Box::from_raw(own) });
        drop_reference(event);
    }
    code
}
