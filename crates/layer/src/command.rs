//! Makes a transfer act as one command in the program's queue.
//!
//! A first marker tells us when the command may begin. A blocking call then holds the queue, and makes
//! the transfer on the program's thread. Any other hands it to the library's fence, while a second
//! marker, which waits for a user event, holds the program's later commands back. A call goes to the
//! driver after all if another thread's command has come in between.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use clferry::untyped::layer::{self, HostTransfer, QueueFence};
use clferry::{Device, Error};
use opencl_sys::*;

use crate::events::{self, Event};
use crate::threshold::{self, Blocking};
use crate::traffic::{Alone, Call};
use crate::transfer::Request;
use crate::{Raw, counters, engine, objects, store};
use clferry::untyped::layer::summary::Reason;

/// The arguments that all reads and writes have in common.
#[derive(Clone, Copy)]
pub struct Command {
    pub command_type: u32,
    pub queue: Raw,
    pub blocking: u32,
    pub wait_count: u32,
    pub wait_list: *const Raw,
    pub event: *mut Raw,
}

impl Command {
    /// Makes the call, or passes it on. `request` is `None` if its arguments make no sense.
    pub fn run(self, request: Option<Request>, pass_on: impl FnOnce() -> i32) -> i32 {
        let call = Call::enter(self.queue);
        if engine::is_own_call() {
            return pass_on();
        }
        request.inspect(|request| counters::look_for_relay(self.queue, request));
        let taken = match request {
            None => Err(Reason::Unusual),
            Some(request) if threshold::is_too_short(request.bytes()) => Err(Reason::Short),
            Some(request) => engine::as_own_calls(|| self.take(&call, request)),
        };
        taken.unwrap_or_else(|reason| {
            counters::count_passed(reason, request.map_or(0, |request| request.bytes()));
            pass_on()
        })
    }

    /// Returns the call's code, or the reason why it has done nothing.
    fn take(self, call: &Call, request: Request) -> Result<i32, Reason> {
        let (context, id) = objects::owners_of(self.queue).ok_or(Reason::Unusual)?;
        let blocking = if self.blocking == CL_FALSE { Blocking::No } else { Blocking::Yes };
        if blocking == Blocking::No && !threshold::is_worth_a_barrier(request.bytes()) {
            return Err(Reason::NotBlocking);
        }
        request.check_flags(id)?;
        let device = request.worthwhile_on(context, id, blocking)?;
        let transfer = request.adopt(&device).ok_or(Reason::Unusual)?;
        let alone = call.alone().ok_or(Reason::SharedQueue)?;
        match blocking {
            Blocking::Yes => self.move_now(&alone, &device, request, transfer),
            Blocking::No => {
                self.move_later(&alone, &device, request, transfer).map(|()| CL_SUCCESS)
            }
        }
    }

    fn move_now(
        self,
        alone: &Alone,
        device: &Device,
        request: Request,
        transfer: HostTransfer,
    ) -> Result<i32, Reason> {
        let (context, allows_barriers) = (device.raw_context(), layer::allows_barriers(device));
        let start = self.mark(context, self.wait_count, self.wait_list).ok_or(Reason::Unusual)?;
        // The call keeps its place while it waits for earlier work, if later commands can wait in the
        // queue and would have had to anyway. Otherwise they might be what it is waiting for.
        if !allows_barriers || self.properties().is_none_or(is_out_of_order) {
            start.wait();
        }
        let gate = allows_barriers.then(|| Event::user(context).ok_or(Reason::Failed));
        let _hold = alone.hold(gate.transpose()?).ok_or(Reason::SharedQueue)?;
        // Without barriers, a callback that enqueues would have to wait for the transfer, on the very
        // thread by which the driver may report the transfer's progress.
        if !allows_barriers && events::program_uses_callbacks() {
            return Err(Reason::SharedQueue);
        }
        start.wait().then_some(()).ok_or(Reason::Unusual)?;
        let began = Instant::now();
        let code = match request.run(transfer) {
            Ok(()) => CL_SUCCESS,
            Err(reason) => {
                counters::count_passed(reason, request.bytes());
                let command = request.enqueue_in_driver(context, device.raw_device(), &start);
                command
                    .map_or_else(|code| code, |command| next!(clWaitForEvents(1, &command.raw())))
            }
        };
        if code == CL_SUCCESS && !self.event.is_null() {
            let event = events::hand_out_start(start, began.elapsed(), self.command_type);
            unsafe { store(self.event, event) };
        }
        Ok(code)
    }

    fn move_later(
        self,
        alone: &Alone,
        device: &Device,
        request: Request,
        transfer: HostTransfer,
    ) -> Result<(), Reason> {
        let fence = QueueFence::try_new(device, self.queue).ok_or(Reason::NotBlocking)?;
        let context = device.raw_context();
        let start = self.mark(context, self.wait_count, self.wait_list).ok_or(Reason::Unusual)?;
        let gate = Event::user(context).ok_or(Reason::Failed)?;
        let end = self
            .mark(context, 2, [start.raw(), gate.raw()].as_ptr())
            .ok_or(Reason::Failed)
            .and_then(|end| alone.is_still_alone().then_some(end).ok_or(Reason::SharedQueue))
            .inspect_err(|_| gate.set_status(CL_COMPLETE))?;
        next!(clRetainMemObject(request.mem as Raw));
        let owners = [context, device.raw_device()].map(|handle| handle as usize);
        let pending = Pending { request, owners, start: start.share(), gate };
        // SAFETY: `start` is live.
        unsafe { transfer.start_after(start.raw(), fence, |outcome| pending.end(outcome)) };
        if !self.event.is_null() {
            unsafe { store(self.event, events::hand_out_end(end, start, self.command_type)) };
        }
        Ok(())
    }

    fn properties(self) -> Option<u64> {
        info!(clGetCommandQueueInfo(self.queue, CL_QUEUE_PROPERTIES) -> u64)
    }

    /// Enqueues a command that does nothing, and waits for what the program's own would wait for with
    /// this list. The driver checks the list.
    fn mark(self, context: Raw, count: u32, wait_list: *const Raw) -> Option<Event> {
        let properties = self.properties()?;
        let is_timed = properties & CL_QUEUE_PROFILING_ENABLE != 0 && !self.event.is_null();
        let marker = Event::new(|event| {
            if !is_out_of_order(properties) && !is_timed {
                // Here a barrier is the same as OpenCL's marker, and NVIDIA's ends much sooner.
                return next!(clEnqueueBarrierWithWaitList(self.queue, count, wait_list, event));
            }
            // NVIDIA's barriers have no profiling times. OpenCL's marker would wait for all earlier
            // commands: always on PoCL, and on any driver if the list is empty. So we fill a byte of
            // our own.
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

fn is_out_of_order(properties: u64) -> bool {
    properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0
}

/// A call that has returned, and whose bytes have yet to move. It holds a reference to the memory object.
struct Pending {
    request: Request,
    /// The context and the device.
    owners: [usize; 2],
    start: Event,
    gate: Event,
}

impl Pending {
    /// Any thread that drives the engine may run this, so it must not wait.
    fn end(self, outcome: Result<Duration, &Error>) {
        let (bytes, [context, device]) = (self.request.bytes(), self.owners.map(|at| at as Raw));
        match outcome {
            Ok(time) => counters::count_taken(bytes, time),
            // The second marker waits for the first, and so fails with it.
            Err(_) if self.start.has_failed() => {}
            Err(error) => {
                if matches!(error, Error::Cancelled) {
                    // Only an exit cancels. The program's exit handlers may still wait for the command.
                    counters::count_taken(0, Duration::ZERO);
                } else {
                    counters::explain_failure(error);
                    counters::count_passed(Reason::Failed, bytes);
                }
                return match self.request.enqueue_in_driver(context, device, &self.start) {
                    Ok(command) => command.when_ended(|status| self.open(status)),
                    Err(code) => self.open(code),
                };
            }
        }
        self.open(CL_COMPLETE);
    }

    /// The program may release its context as soon as the gate opens, and expects it to go then. The memory
    /// object goes after the command, since its destructor may call the program back.
    fn open(self, status: i32) {
        drop(self.start);
        engine::as_programs_calls(|| {
            self.gate.set_status(status);
            next!(clReleaseMemObject(self.request.mem as Raw));
        });
    }
}
