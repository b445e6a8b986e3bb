//! Watches the calls that enter each of the program's queues, from whichever thread.
//!
//! A taken call is made of several steps, and no other command may come between them. No lock is held
//! for that, since a call may wait for a user event that another thread sets only after an enqueue of
//! its own. A call checks instead that it was alone in its queue, and goes to the driver if not.

use std::ffi::{CStr, c_char};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::{CL_COMPLETE, CL_SUCCESS};

use crate::events::Event;
use crate::objects::Owners;
use crate::pins::{self, Target};
use crate::threshold::Blocking;
use crate::{Raw, engine, objects};

/// Set once the program holds an extension's enqueue function, whose calls no layer sees.
static HAS_UNSEEN_CALLS: AtomicBool = AtomicBool::new(false);

/// The enqueue calls of one queue.
#[derive(Default)]
pub struct Traffic {
    /// How many have begun.
    entered: u64,
    /// The host memory of each of those that has not returned.
    inside: Vec<Range<usize>>,
    /// Set while a blocking call moves its bytes.
    gate: Option<Arc<Gate>>,
    /// Whether two have ever been inside at once.
    has_overlapped: bool,
    /// The least range that holds the host memory of all those that did not block, since it was last finished.
    pub host_memory: Option<Range<usize>>,
}

impl Traffic {
    /// How many calls that have not returned use any of these bytes.
    pub fn calls_on(&self, bytes: &Range<usize>) -> usize {
        self.inside.iter().filter(|memory| pins::overlap(memory, bytes)).count()
    }

    /// Whether a command in the queue may still use any of these bytes.
    pub fn may_use(&self, bytes: &Range<usize>) -> bool {
        self.host_memory.as_ref().is_some_and(|used| pins::overlap(used, bytes))
    }
}

/// Keeps other threads' commands behind a blocking call.
struct Gate {
    /// The user event for their barriers, if the driver allows those.
    event: Option<Event>,
    opened: OnceLock<()>,
}

impl Gate {
    /// Returns whether it could. A program with one thread never comes here, and pays for no barrier.
    fn enqueue_barrier(&self, queue: Raw) -> bool {
        self.event.as_ref().is_some_and(|event| {
            next!(clEnqueueBarrierWithWaitList(queue, 1, &event.raw(), null_mut())) == CL_SUCCESS
        })
    }

    fn stay_behind(&self, queue: Raw) {
        if !self.enqueue_barrier(queue) {
            self.opened.wait();
        }
    }
}

/// One of the program's enqueue calls, from its start until it returns.
pub struct Call {
    queue: Raw,
    /// It is `None` for a queue that the program does not hold.
    owners: Option<Owners>,
    /// It is empty if the call has no host pointer.
    host_memory: Range<usize>,
}

impl Call {
    pub fn enter(queue: Raw) -> Self {
        Self::enter_with(queue, 0..0, Blocking::Yes)
    }

    /// Enters a call that gives the driver host memory.
    pub fn enter_with(queue: Raw, host_memory: Range<usize>, blocking: Blocking) -> Self {
        pins::end_stale();
        let (gate, owners) = objects::with_queue(queue, |known| {
            let traffic = &mut known.traffic;
            traffic.has_overlapped |= !traffic.inside.is_empty();
            traffic.entered += 1;
            traffic.inside.push(host_memory.clone());
            if blocking == Blocking::No {
                let used = traffic.host_memory.get_or_insert_with(|| host_memory.clone());
                *used = used.start.min(host_memory.start)..used.end.max(host_memory.end);
            }
            (traffic.gate.clone(), known.owners)
        })
        .unzip();
        if let Some(gate) = gate.flatten() {
            gate.stay_behind(queue);
        }
        Self { queue, owners, host_memory }
    }

    pub fn programs_queue_and_context(&self) -> Option<(usize, usize)> {
        self.owners.map(|owners| (self.queue as usize, owners.context))
    }

    pub fn target(&self) -> Option<&Target> {
        self.owners.as_ref()?.target.as_ref()
    }

    /// It is `None` if another call is inside the queue, or could be without our knowing.
    pub fn alone(&self) -> Option<Alone> {
        let entered = objects::with_traffic(self.queue, |traffic| {
            (traffic.inside.len() == 1).then_some(traffic.entered)
        });
        Some(Alone { queue: self.queue, entered: entered?? }).filter(Alone::is_still_alone)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        objects::with_traffic(self.queue, |traffic| {
            if let Some(at) = traffic.inside.iter().position(|memory| *memory == self.host_memory) {
                traffic.inside.swap_remove(at);
            }
        });
    }
}

/// A moment at which a call was the only one in its queue.
pub struct Alone {
    queue: Raw,
    entered: u64,
}

impl Alone {
    /// Whether no other call has entered since.
    pub fn is_still_alone(&self) -> bool {
        objects::with_traffic(self.queue, |traffic| self.is_latest(traffic)) == Some(true)
    }

    /// Keeps all later commands back until the hold is dropped, unless a call has entered already. With
    /// a user event they wait in the queue, and without one their threads wait. So a queue that threads
    /// have used at once is held only with an event.
    pub fn hold(&self, event: Option<Event>) -> Option<Hold> {
        let hold =
            Hold { queue: self.queue, gate: Arc::new(Gate { event, opened: OnceLock::new() }) };
        let close = |traffic: &mut Traffic| {
            let may_hold = hold.gate.event.is_some() || !traffic.has_overlapped;
            (may_hold && self.is_latest(traffic)).then(|| traffic.gate = Some(hold.gate.clone()))
        };
        objects::with_traffic(self.queue, close)??;
        Some(hold)
    }

    fn is_latest(&self, traffic: &Traffic) -> bool {
        traffic.entered == self.entered && !HAS_UNSEEN_CALLS.load(SeqCst)
    }
}

/// See [`Alone::hold`].
pub struct Hold {
    queue: Raw,
    gate: Arc<Gate>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        // No other call can have set a gate, since ours is still inside the queue.
        objects::with_traffic(self.queue, |traffic| traffic.gate = None);
        self.gate.opened.get_or_init(|| ());
        if let Some(event) = &self.gate.event {
            event.set_status(CL_COMPLETE);
        }
    }
}

/// Installs functions that only count as a [`Call`]. Each is listed with a letter for every parameter
/// after the queue, and the table supplies the types.
macro_rules! watch {
    ($table:ident; $($name:ident($($arg:ident)*))*) => {$({
        unsafe extern "C" fn watched<$($arg,)* R>(queue: Raw, $($arg: $arg),*) -> R {
            let _call = Call::enter(queue);
            let entry = crate::next_table().$name.expect("a loader fills the whole table");
            // SAFETY: this function is stored in the same entry of our table, so it has that type.
            let next: unsafe extern "C" fn(Raw, $($arg),*) -> R =
                unsafe { std::mem::transmute_copy(&entry) };
            unsafe { next(queue, $($arg),*) }
        }
        $table.$name = Some(watched);
    })*};
}

/// The calls that take or give a host pointer enter their queues in the files that are about them.
pub fn install(table: &mut cl_icd_dispatch) {
    watch! { table;
        clEnqueueAcquireEGLObjectsKHR(A B C D E)
        clEnqueueAcquireGLObjects(A B C D E)
        clEnqueueBarrier()
        clEnqueueBarrierWithWaitList(A B C)
        clEnqueueCopyBuffer(A B C D E F G H)
        clEnqueueCopyBufferRect(A B C D E F G H I J K L)
        clEnqueueCopyBufferToImage(A B C D E F G H)
        clEnqueueCopyImage(A B C D E F G H)
        clEnqueueCopyImageToBuffer(A B C D E F G H)
        clEnqueueFillBuffer(A B C D E F G H)
        clEnqueueFillImage(A B C D E F G)
        clEnqueueMarker(A)
        clEnqueueMarkerWithWaitList(A B C)
        clEnqueueMigrateMemObjects(A B C D E F)
        clEnqueueNDRangeKernel(A B C D E F G H)
        clEnqueueNativeKernel(A B C D E F G H I)
        clEnqueueReleaseEGLObjectsKHR(A B C D E)
        clEnqueueReleaseGLObjects(A B C D E)
        clEnqueueSVMFree(A B C D E F G)
        clEnqueueSVMMap(A B C D E F G)
        clEnqueueSVMMemFill(A B C D E F G)
        clEnqueueSVMMigrateMem(A B C D E F G)
        clEnqueueSVMUnmap(A B C D)
        clEnqueueTask(A B C D)
        clEnqueueWaitForEvents(A B)
    }
    table.clFinish = Some(clFinish);
    table.clGetExtensionFunctionAddress = Some(clGetExtensionFunctionAddress);
    table.clGetExtensionFunctionAddressForPlatform = Some(clGetExtensionFunctionAddressForPlatform);
}

/// It adds no command, so it need not keep a call from being alone.
unsafe extern "C" fn clFinish(queue: Raw) -> i32 {
    let look = |traffic: &mut Traffic| {
        (traffic.gate.clone(), traffic.inside.is_empty().then_some(traffic.entered))
    };
    let (gate, entered) = objects::with_traffic(queue, look).unwrap_or_default();
    if let Some(gate) = gate {
        gate.opened.wait();
    }
    let code = pins::finish(queue, || next!(clFinish(queue)));
    objects::with_traffic(queue, |traffic| {
        if code == CL_SUCCESS && entered == Some(traffic.entered) {
            traffic.host_memory = None;
        }
    });
    code
}

unsafe fn note_lookup(name: *const c_char, function: Raw) -> Raw {
    if function.is_null() || engine::is_own_call() {
        return function;
    }
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let takes_host_pointers = ["Memcpy", "clCreateBuffer", "clCreateImage", "clImportMemory"];
    if takes_host_pointers.iter().any(|part| name.contains(part)) {
        pins::close();
    }
    if name.starts_with("clEnqueue") {
        HAS_UNSEEN_CALLS.store(true, SeqCst);
        // A blocking call that holds its queue would not see that function's commands come.
        let without_barrier = |queue, traffic: &Traffic| {
            traffic.gate.clone().filter(|gate| !gate.enqueue_barrier(queue))
        };
        for gate in objects::map_traffic(without_barrier).into_iter().flatten() {
            gate.opened.wait();
        }
    }
    function
}

unsafe extern "C" fn clGetExtensionFunctionAddress(name: *const c_char) -> Raw {
    let function = next!(clGetExtensionFunctionAddress(name));
    unsafe { note_lookup(name, function) }
}

unsafe extern "C" fn clGetExtensionFunctionAddressForPlatform(
    platform: Raw,
    name: *const c_char,
) -> Raw {
    let function = next!(clGetExtensionFunctionAddressForPlatform(platform, name));
    unsafe { note_lookup(name, function) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_enqueue_function_of_the_table_is_watched() {
        let listing = format!("{:#?}", crate::our_table());
        // Linux has no Direct3D.
        let is_due = |line: &&str| {
            line.contains("clEnqueue") && !line.contains("D3D") && !line.contains("DX9")
        };
        let enqueues: Vec<_> = listing.lines().filter(is_due).collect();
        let unwatched: Vec<_> = enqueues.iter().filter(|line| !line.contains("Some")).collect();
        assert!(enqueues.len() > 30 && unwatched.is_empty(), "{unwatched:?}");
    }
}
