//! Makes a transfer act as one command in the program's queue.
//!
//! A first marker tells us when the command may begin. A blocking call then holds the queue, and makes
//! the transfer on the program's thread. Any other hands it to the library's fence, while a second
//! marker, which waits for a user event, holds the program's later commands back. A call goes to the
//! driver after all if another thread's command has come in between.

use std::time::{Duration, Instant};

use clferry::untyped::layer::summary::Reason;
use clferry::untyped::layer::{self, HostTransfer, QueueFence};
use clferry::{Device, Error};
use opencl_sys::*;

use crate::command::{Command, is_out_of_order};
use crate::events::{self, Event};
use crate::threshold::Blocking;
use crate::traffic::{Alone, Call};
use crate::transfer::Request;
use crate::{Raw, counters, engine, objects, store};

impl Command {
    /// Returns the call's code, or the reason why it has done nothing.
    pub fn take(self, call: &Call, request: Request) -> Result<i32, Reason> {
        let (context, id) = objects::owners_of(self.queue).ok_or(Reason::Unusual)?;
        let blocking = self.blocks();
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
