//! Makes a transfer act like a command in the program's queue.
//!
//! A first marker tells us when the command may begin. A blocking call then makes the transfer on the
//! program's thread. Any other makes it on a thread of its own, while a second marker, which waits for
//! a user event, holds the program's later commands back.

use std::ptr::{null, null_mut};
use std::sync::Once;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::time::{Duration, Instant};
use std::{process, thread};

use opencl_sys::*;

use crate::events::{self, Event};
use crate::summary::Reason;
use crate::transfer::{Request, Transfer};
use crate::{Raw, counters, engine, objects, store, threshold};

/// NVIDIA's driver slows down with each command that a barrier holds. Only long calls get here, so
/// this many cost little beside their bytes.
const MAX_PENDING: usize = 64;

/// How long an exit waits for the pending commands.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

static PENDING: AtomicUsize = AtomicUsize::new(0);
static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// The arguments that all reads and writes have in common.
#[derive(Clone, Copy)]
pub struct Command {
    pub queue: Raw,
    pub blocking: u32,
    pub wait_count: u32,
    pub wait_list: *const Raw,
    pub event: *mut Raw,
}

/// Gives the program's call to the driver, with these common arguments.
pub trait DriverCall: Fn(Command) -> i32 + Send + 'static {}

impl<F: Fn(Command) -> i32 + Send + 'static> DriverCall for F {}

impl Command {
    /// Makes the call, or leaves it to the driver. `request` is `None` if its arguments make no sense.
    pub fn run(
        self,
        command_type: u32,
        request: Option<Request>,
        by_driver: impl DriverCall + Copy,
    ) -> i32 {
        if engine::is_own_call() {
            return by_driver(self);
        }
        request.inspect(|request| counters::look_for_relay(self.queue, request));
        let taken = match request {
            None => Err(Reason::Unusual),
            Some(request) if threshold::is_too_short(request.bytes()) => Err(Reason::Short),
            Some(request) => engine::as_own_calls(|| self.take(command_type, request, by_driver)),
        };
        let Err(reason) = taken else { return CL_SUCCESS };
        counters::count_passed(reason, request.map_or(0, |request| request.bytes()));
        by_driver(self)
    }

    fn take(
        self,
        command_type: u32,
        request: Request,
        by_driver: impl DriverCall,
    ) -> Result<(), Reason> {
        let (context, id) = objects::owners_of(self.queue).ok_or(Reason::Unusual)?;
        let blocks = self.blocking != CL_FALSE;
        if !blocks && !threshold::is_worth_a_barrier(request.bytes()) {
            return Err(Reason::NotBlocking);
        }
        request.check_flags(id)?;
        let device = request.worthwhile_on(context, id)?;
        let transfer = request.adopt(&device).ok_or(Reason::Unusual)?;
        let (start, end) = if blocks {
            let start = self
                .mark(context, self.wait_count, self.wait_list)
                .filter(Event::wait)
                .ok_or(Reason::Unusual)?;
            transfer.run()?;
            if self.event.is_null() {
                return Ok(());
            }
            let end = self.mark(context, 1, &start.raw()).filter(Event::wait);
            (start, end)
        } else {
            let permit = Permit::new().filter(|_| device.info().allows_barriers());
            let permit = permit.ok_or(Reason::NotBlocking)?;
            let start =
                self.mark(context, self.wait_count, self.wait_list).ok_or(Reason::Unusual)?;
            let gate = Event::user(context).ok_or(Reason::Failed)?;
            let end = self.mark(context, 2, [start.raw(), gate.raw()].as_ptr());
            let pending =
                Pending { start: start.share(), gate: gate.share(), device, _permit: permit };
            let builder = thread::Builder::new().name("clferry-layer".into());
            let run = move || pending.run(transfer, request.bytes(), by_driver);
            if end.is_none() || builder.spawn(run).is_err() {
                gate.set_status(CL_COMPLETE);
                return Err(Reason::Failed);
            }
            (start, end)
        };
        let end = end.ok_or(Reason::Failed)?;
        if !self.event.is_null() {
            unsafe { store(self.event, events::hand_out(end, start, command_type)) };
        }
        Ok(())
    }

    /// Enqueues a command that does nothing, and waits for what the program's own would wait for with
    /// this list. The driver checks the list.
    fn mark(self, context: Raw, count: u32, wait_list: *const Raw) -> Option<Event> {
        let properties = info!(clGetCommandQueueInfo(self.queue, CL_QUEUE_PROPERTIES) -> u64)?;
        let marker = Event::new(|event| {
            if properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE == 0 {
                // Here a barrier is the same as OpenCL's marker, and NVIDIA's ends much sooner.
                return next!(clEnqueueBarrierWithWaitList(self.queue, count, wait_list, event));
            }
            // OpenCL's marker would wait for all earlier commands: always on PoCL, and on any driver if
            // the list is empty. So we fill a byte of our own.
            let (byte, zero) =
                (next!(clCreateBuffer(context, 0, 1, null_mut(), null_mut())), [0u8]);
            let pattern = zero.as_ptr().cast();
            let code = next!(clEnqueueFillBuffer(
                self.queue, byte, pattern, 1, 0, 1, count, wait_list, event
            ));
            next!(clReleaseMemObject(byte));
            code
        });
        marker.inspect(|_| _ = next!(clFlush(self.queue)))
    }
}

/// A call that has returned, and whose bytes have yet to move.
struct Pending {
    start: Event,
    gate: Event,
    device: clferry::Device,
    _permit: Permit,
}

impl Pending {
    fn run(self, transfer: Transfer, bytes: usize, by_driver: impl DriverCall) {
        // A driver's own wait may spin, and could not be stopped at exit.
        let began = Instant::now();
        while !self.start.has_ended() {
            thread::sleep((began.elapsed() / 32).min(Duration::from_millis(1)));
            while IS_EXITING.load(SeqCst) {
                thread::park();
            }
        }
        // If the wait list has failed, so does the second marker, which waits for the first.
        let moved = if self.start.wait() { transfer.run() } else { Ok(()) };
        let mut code = CL_COMPLETE;
        if let Err(reason) = moved {
            counters::count_passed(reason, bytes);
            code = self.leave_to(by_driver);
        }
        drop(transfer);
        // The program may release its context as soon as the gate opens, and expects it to go then.
        let Self { start, gate, device, _permit } = self;
        drop((start, device));
        gate.set_status(code);
        drop(gate);
    }

    /// The program's queue is held by our own marker, so the driver gets another.
    fn leave_to(&self, by_driver: impl DriverCall) -> i32 {
        let (mut code, context, id) = (0, self.device.raw_context(), self.device.raw_device());
        let queue = next!(clCreateCommandQueue(context, id, 0, &raw mut code));
        if code == CL_SUCCESS {
            let (wait_list, event) = (null(), null_mut());
            code = by_driver(Command { queue, blocking: CL_TRUE, wait_count: 0, wait_list, event });
            code = code.min(next!(clFinish(queue)));
            next!(clReleaseCommandQueue(queue));
        }
        code
    }
}

/// Counts as one pending command.
struct Permit(());

impl Permit {
    fn new() -> Option<Self> {
        static OWNER: AtomicU32 = AtomicU32::new(0);
        extern "C" fn wait_at_exit() {
            let (began, is_owner) = (Instant::now(), OWNER.load(SeqCst) == process::id());
            while is_owner && PENDING.load(SeqCst) > 0 && began.elapsed() < EXIT_TIMEOUT {
                thread::sleep(Duration::from_millis(1));
            }
            IS_EXITING.store(true, SeqCst);
        }
        // The drivers and the engine have registered their handlers by now, so this one runs first.
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            OWNER.store(process::id(), SeqCst);
            unsafe { libc::atexit(wait_at_exit) };
        });
        let (others, permit) = (PENDING.fetch_add(1, SeqCst), Self(()));
        (others < MAX_PENDING && !IS_EXITING.load(SeqCst)).then_some(permit)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        PENDING.fetch_sub(1, SeqCst);
    }
}
