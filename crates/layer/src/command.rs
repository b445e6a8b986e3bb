//! Makes a transfer act as one command in the program's queue.
//!
//! A first marker tells us when the command may begin. A blocking call then holds the queue, and makes
//! the transfer on the program's thread. Any other makes it on a thread of its own, while a second
//! marker, which waits for a user event, holds the program's later commands back. A call goes to the
//! driver after all if another thread's command has come in between.

use std::ptr::null_mut;
use std::time::{Duration, Instant};

use clferry::Device;
use opencl_sys::*;

use crate::background::{self, Permit};
use crate::events::{self, Event};
use crate::summary::Reason;
use crate::threshold::{self, Blocking};
use crate::traffic::{Alone, Call};
use crate::transfer::{Request, Transfer};
use crate::{Raw, counters, engine, objects, store};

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
            Blocking::Yes => self.move_now(&alone, &device, &transfer),
            Blocking::No => self.move_later(&alone, device, transfer).map(|()| CL_SUCCESS),
        }
    }

    fn move_now(self, alone: &Alone, device: &Device, transfer: &Transfer) -> Result<i32, Reason> {
        let (context, allows_barriers) = (device.raw_context(), device.info().allows_barriers());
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
        let code = transfer.run_or_leave_to_driver(device);
        if code == CL_SUCCESS && !self.event.is_null() {
            let event = events::hand_out_start(start, began.elapsed(), self.command_type);
            unsafe { store(self.event, event) };
        }
        Ok(code)
    }

    fn move_later(self, alone: &Alone, device: Device, transfer: Transfer) -> Result<(), Reason> {
        let permit = device.info().allows_barriers().then(Permit::new);
        let (permit, context) =
            (permit.flatten().ok_or(Reason::NotBlocking)?, device.raw_context());
        let start = self.mark(context, self.wait_count, self.wait_list).ok_or(Reason::Unusual)?;
        let gate = Event::user(context).ok_or(Reason::Failed)?;
        let end = self.mark(context, 2, [start.raw(), gate.raw()].as_ptr());
        let pending = Pending { start: start.share(), gate: gate.share(), device, transfer };
        let started = end.ok_or(Reason::Failed).and_then(|end| {
            alone.is_still_alone().then_some(()).ok_or(Reason::SharedQueue)?;
            permit.spawn(|| pending.run()).or(Err(Reason::Failed))?;
            Ok(end)
        });
        let end = started.inspect_err(|_| gate.set_status(CL_COMPLETE))?;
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

/// A call that has returned, and whose bytes have yet to move.
struct Pending {
    start: Event,
    gate: Event,
    device: Device,
    transfer: Transfer,
}

impl Pending {
    fn run(self) {
        let Self { start, gate, device, transfer } = self;
        // A driver's own wait may spin, and could not be stopped at exit.
        let began = Instant::now();
        while !start.has_ended() {
            background::sleep((began.elapsed() / 32).min(Duration::from_millis(1)));
        }
        // If the wait list has failed, so does the second marker, which waits for the first.
        let code =
            if start.wait() { transfer.run_or_leave_to_driver(&device) } else { CL_COMPLETE };
        // The program may release its context as soon as the gate opens, and expects it to go then.
        // The memory object goes after the command, since its destructor may call the program back.
        let mem = transfer.mem();
        next!(clRetainMemObject(mem));
        drop((transfer, start, device));
        engine::as_programs_calls(|| {
            gate.set_status(code);
            next!(clReleaseMemObject(mem));
        });
    }
}
