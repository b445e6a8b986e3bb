//! Decides what becomes of a read or a write: the driver gets it, on pinned memory or not, or clferry takes it.

use std::ptr::null_mut;

use clferry::untyped::layer::summary::Reason;
use opencl_sys::*;

use crate::events::Event;
use crate::pins::{self, Admission, HostRange};
use crate::threshold::{self, Blocking};
use crate::traffic::Call;
use crate::transfer::Request;
use crate::{Raw, counters, detour, engine, relays};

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

/// Makes the call in the driver, with these arguments and this host pointer.
pub trait PassOn: Fn(Command, Raw) -> i32 + Copy {}
impl<T: Fn(Command, Raw) -> i32 + Copy> PassOn for T {}

impl Command {
    /// Makes the call, or passes it on. If the arguments make no request, they still bound its host memory.
    pub fn run(self, request: Result<Request, HostRange>, pass_on: impl PassOn) -> i32 {
        let (request, range) = match request {
            Ok(request) => (Some(request), request.host_range()),
            Err(bound) => (None, bound),
        };
        let call = Call::enter_with(self.queue, range.bytes.clone(), self.blocks());
        let (is_programs, bytes) = (!engine::is_own_call(), request.map_or(0, |it| it.bytes()));
        if is_programs
            && let Some(((_, context), request)) = call.programs_queue_and_context().zip(request)
        {
            relays::note(context, &request);
        }

        let mut admission = pins::try_admit(&range, call.target(), self.blocks());
        let mut reason = Reason::Unpinning;
        if is_programs && let Some(admitted) = &mut admission {
            if call.target().is_some_and(|to| admitted.count_use(&range, to, self.blocks())) {
                let code = self.pass_on(admission, &call, request, &range, pass_on);
                match code {
                    CL_SUCCESS => counters::count_pinned(bytes),
                    _ => counters::count_passed(Reason::Unusual, bytes),
                }
                return code;
            }
            reason = match self.candidate(request) {
                Err(reason) => reason,
                Ok(request) => {
                    // The engine's own calls are admitted one by one, and must not wait for this one.
                    admission = None;
                    match engine::as_own_calls(|| self.take(&call, request)) {
                        Ok(code) => return code,
                        Err(reason) => reason,
                    }
                }
            };
        }
        if is_programs {
            counters::count_passed(reason, bytes);
        }
        self.pass_on(admission, &call, request, &range, pass_on)
    }

    pub fn blocks(self) -> Blocking {
        if self.blocking == CL_FALSE { Blocking::No } else { Blocking::Yes }
    }

    /// The request, unless it is plain without asking the driver that clferry will not take it.
    fn candidate(self, request: Option<Request>) -> Result<Request, Reason> {
        let request = request.ok_or(Reason::Unusual)?;
        if threshold::is_too_short(request.bytes()) {
            return Err(Reason::Short);
        }
        if self.blocks() == Blocking::No && !threshold::is_worth_a_barrier(request.bytes()) {
            return Err(Reason::NotBlocking);
        }
        Ok(request)
    }

    /// Gives the driver the program's own call, unless a pin in its way forces a detour.
    fn pass_on(
        self,
        admission: Option<Admission>,
        call: &Call,
        request: Option<Request>,
        range: &HostRange,
        pass_on: impl PassOn,
    ) -> i32 {
        let host = range.bytes.start as Raw;
        let admission =
            match admission.or_else(|| pins::try_admit(range, call.target(), self.blocks())) {
                Some(admission) => admission,
                None => match request.and_then(|request| detour::run(self, request, pass_on)) {
                    Some(code) => return code,
                    None if request.is_some_and(|request| !request.may_fit()) => {
                        return pass_on(self, host);
                    }
                    None => pins::admit(range, call.target()),
                },
            };
        match self.blocks() {
            Blocking::Yes => admission.call(|| pass_on(self, host)),
            Blocking::No => admission.enqueue(Some(call), range, self.event, |event| {
                pass_on(Self { event, ..self }, host)
            }),
        }
    }

    pub fn properties(self) -> Option<u64> {
        info!(clGetCommandQueueInfo(self.queue, CL_QUEUE_PROPERTIES) -> u64)
    }

    /// Enqueues a command that does nothing, and waits for what the program's own would wait for with
    /// this list. The driver checks the list.
    pub fn mark(self, context: Raw, count: u32, wait_list: *const Raw) -> Option<Event> {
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

pub fn is_out_of_order(properties: u64) -> bool {
    properties & CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0
}
