//! Counts the program's references to its contexts and queues.
//!
//! The engine keeps queues and pinned memory in each context that it has served. OpenCL does not say
//! when a program is done with a context, so we count, and let go of it when the program does.

use std::ffi::{c_char, c_void};
use std::ptr::null;
use std::sync::{LazyLock, Mutex};

use opencl_sys::cl_icd::cl_icd_dispatch;
use rustc_hash::FxHashMap;

use crate::events::Event;
use crate::pins::{self, Target};
use crate::traffic::Traffic;
use crate::{Raw, driver_memory, engine, lock};

type Notify = Option<unsafe extern "C" fn(*const c_char, *const c_void, usize, Raw)>;

#[derive(Default)]
struct Objects {
    /// The references to each context, with one for each of its queues.
    contexts: FxHashMap<usize, usize>,
    queues: FxHashMap<usize, Queue>,
}

pub struct Queue {
    references: usize,
    pub owners: Owners,
    pub traffic: Traffic,
}

#[derive(Clone, Copy)]
pub struct Owners {
    pub context: usize,
    device: usize,
    /// It is `None` if nothing is pinned for the queue.
    pub target: Option<Target>,
}

static OBJECTS: LazyLock<Mutex<Objects>> = LazyLock::new(Mutex::default);

pub fn install(table: &mut cl_icd_dispatch) {
    table.clCreateContext = Some(clCreateContext);
    table.clCreateContextFromType = Some(clCreateContextFromType);
    table.clRetainContext = Some(clRetainContext);
    table.clReleaseContext = Some(clReleaseContext);
    table.clCreateCommandQueue = Some(clCreateCommandQueue);
    table.clCreateCommandQueueWithProperties = Some(clCreateCommandQueueWithProperties);
    table.clRetainCommandQueue = Some(clRetainCommandQueue);
    table.clReleaseCommandQueue = Some(clReleaseCommandQueue);
}

/// The context and the device of a queue that the program holds.
pub fn owners_of(queue: Raw) -> Option<(Raw, Raw)> {
    with_queue(queue, |queue| (queue.owners.context as Raw, queue.owners.device as Raw))
}

/// It is `None` for a queue that the program does not hold. `use_it` must not wait, or make a call in
/// which the driver could call the program back.
pub fn with_queue<T>(queue: Raw, use_it: impl FnOnce(&mut Queue) -> T) -> Option<T> {
    lock(&OBJECTS).queues.get_mut(&(queue as usize)).map(use_it)
}

pub fn with_traffic<T>(queue: Raw, use_it: impl FnOnce(&mut Traffic) -> T) -> Option<T> {
    with_queue(queue, |queue| use_it(&mut queue.traffic))
}

/// The same, for all queues. None of them can be released meanwhile.
pub fn map_traffic<T>(use_it: impl Fn(Raw, &Traffic) -> T) -> Vec<T> {
    lock(&OBJECTS).queues.iter().map(|(&raw, queue)| use_it(raw as Raw, &queue.traffic)).collect()
}

/// Puts a marker behind all commands of the queues that `is_meant` picks. It is `None` if one fails.
pub fn mark_queues(is_meant: impl Fn(Raw, &Traffic) -> bool) -> Option<Vec<Event>> {
    let retain = |queue, traffic: &Traffic| {
        (is_meant(queue, traffic) && next!(clRetainCommandQueue(queue)) == 0).then_some(queue)
    };
    let mark = |queue| {
        let marker = mark_the_end_of(queue);
        next!(clReleaseCommandQueue(queue));
        marker
    };
    let markers: Vec<_> = map_traffic(retain).into_iter().flatten().map(mark).collect();
    markers.into_iter().collect()
}

fn mark_the_end_of(queue: Raw) -> Option<Event> {
    let marker = Event::new(|event| next!(clEnqueueMarkerWithWaitList(queue, 0, null(), event)));
    next!(clFlush(queue));
    marker
}

/// Counts as one of the program's references to a context, for work that outlasts a call.
pub struct ContextReference(usize);

impl ContextReference {
    pub fn new(context: Raw) -> Self {
        next!(clRetainContext(context));
        engine::as_programs_calls(|| add_context_reference(context));
        Self(context as usize)
    }

    pub fn raw(&self) -> Raw {
        self.0 as Raw
    }
}

impl Drop for ContextReference {
    fn drop(&mut self) {
        drop_context_reference(self.0);
        next!(clReleaseContext(self.raw()));
    }
}

pub fn holds_context(context: Raw) -> bool {
    lock(&OBJECTS).contexts.contains_key(&(context as usize))
}

fn add_context_reference(context: Raw) -> Raw {
    if !context.is_null() && !engine::is_own_call() {
        *lock(&OBJECTS).contexts.entry(context as usize).or_default() += 1;
    }
    context
}

fn drop_context_reference(context: usize) {
    let mut objects = lock(&OBJECTS);
    match objects.contexts.get_mut(&context) {
        None => {}
        Some(references @ 2..) => *references -= 1,
        Some(_) => {
            objects.contexts.remove(&context);
            drop(objects);
            engine::forget_context(context as Raw);
            pins::forget_context(context as Raw);
        }
    }
}

fn add_queue(queue: Raw, context: Raw, device: Raw) -> Raw {
    if !queue.is_null() && !engine::is_own_call() {
        let target = Target::of(context, device);
        let owners = Owners {
            context: add_context_reference(context) as usize,
            device: device as usize,
            target,
        };
        let entry = Queue { references: 1, owners, traffic: Traffic::default() };
        lock(&OBJECTS).queues.insert(queue as usize, entry);
    }
    queue
}

unsafe extern "C" fn clCreateContext(
    properties: *const isize,
    count: u32,
    devices: *const Raw,
    notify: Notify,
    data: Raw,
    code: *mut i32,
) -> Raw {
    add_context_reference(next!(clCreateContext(properties, count, devices, notify, data, code)))
}

unsafe extern "C" fn clCreateContextFromType(
    properties: *const isize,
    kind: u64,
    notify: Notify,
    data: Raw,
    code: *mut i32,
) -> Raw {
    add_context_reference(next!(clCreateContextFromType(properties, kind, notify, data, code)))
}

unsafe extern "C" fn clRetainContext(context: Raw) -> i32 {
    let code = next!(clRetainContext(context));
    if code == 0 {
        add_context_reference(context);
    }
    code
}

unsafe extern "C" fn clReleaseContext(context: Raw) -> i32 {
    if !engine::is_own_call() {
        drop_context_reference(context as usize);
    }
    next!(clReleaseContext(context))
}

unsafe extern "C" fn clCreateCommandQueue(
    context: Raw,
    device: Raw,
    properties: u64,
    code: *mut i32,
) -> Raw {
    add_queue(next!(clCreateCommandQueue(context, device, properties, code)), context, device)
}

unsafe extern "C" fn clCreateCommandQueueWithProperties(
    context: Raw,
    device: Raw,
    properties: *const u64,
    code: *mut i32,
) -> Raw {
    let queue = next!(clCreateCommandQueueWithProperties(context, device, properties, code));
    add_queue(queue, context, device)
}

unsafe extern "C" fn clRetainCommandQueue(queue: Raw) -> i32 {
    if !engine::is_own_call()
        && let Some(known) = lock(&OBJECTS).queues.get_mut(&(queue as usize))
    {
        known.references += 1;
    }
    next!(clRetainCommandQueue(queue))
}

unsafe extern "C" fn clReleaseCommandQueue(queue: Raw) -> i32 {
    if !engine::is_own_call() {
        let mut objects = lock(&OBJECTS);
        match objects.queues.get_mut(&(queue as usize)) {
            None => {}
            Some(Queue { references: references @ 2.., .. }) => *references -= 1,
            Some(&mut Queue { owners, ref mut traffic, .. }) => {
                let host_memory = traffic.host_memory.take().filter(|_| owners.target.is_some());
                // No marker can follow the queue's commands later, so their memory is not pinned until they end.
                let listing = host_memory.map(driver_memory::Listing::in_released_queue);
                objects.queues.remove(&(queue as usize));
                drop(objects);
                let marker = listing.as_ref().and_then(|_| mark_the_end_of(queue));
                pins::forget_queue(queue, marker.as_ref());
                if let Some(marker) = marker {
                    marker.when_ended(|_| drop(listing));
                }
                drop_context_reference(owners.context);
            }
        }
    }
    next!(clReleaseCommandQueue(queue))
}
