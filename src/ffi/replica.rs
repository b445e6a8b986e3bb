//! Replicas, whose copies an app uses in its own queues.

use std::sync::{Mutex, MutexGuard};

use super::boundary::{self, guard, reference, result};
use crate::api::engine::Engine;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::lock;
use crate::base::units::add;
use crate::ffi::engine::clferry_engine;
use crate::interop::Queue;
use crate::ops::replica::Replica;
use crate::untyped::header::*;

pub struct clferry_replica(Mutex<State>);

struct State {
    replica: Replica<u8>,
    /// The queues in which the app may have commands on a copy.
    queues: Vec<Queue>,
    engine: Engine,
}

impl State {
    unsafe fn at<'a>(replica: *mut clferry_replica) -> Result<MutexGuard<'a, Self>> {
        process::refuse_if_forked()?;
        Ok(lock(&unsafe { reference(replica, "replica") }?.0))
    }

    /// Waits for the app's commands on the copies, so that bytes may be moved between them.
    fn finish_queues(&mut self) -> Result<()> {
        self.queues.iter().try_for_each(Queue::finish).map(|()| self.queues.clear())
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_replica_create(
    engine: *mut clferry_engine,
    size: usize,
    replica: *mut *mut clferry_replica,
) -> cl_int {
    guard(|| unsafe {
        let (made, engine) =
            (result(replica, "replica")?, clferry_engine::at(engine)?.untyped.typed.clone());
        let state = State { replica: engine.replica(size)?, queues: Vec::new(), engine };
        *made = Box::into_raw(Box::new(clferry_replica(state.into())));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_replica_use(
    replica: *mut clferry_replica,
    queue: cl_command_queue,
    offset: usize,
    size: usize,
    access: cl_uint,
    mem: *mut cl_mem,
) -> cl_int {
    guard(|| unsafe {
        let (found, mut state) = (result(mem, "mem")?, State::at(replica)?);
        let declare = match access {
            CLFERRY_ACCESS_READ => Replica::read,
            CLFERRY_ACCESS_MODIFY => Replica::modify,
            CLFERRY_ACCESS_OVERWRITE => Replica::overwrite,
            _ => {
                return Err(Error::Invalid(format!(
                    "the argument 'access' is {access}, which is no kind of access"
                )));
            }
        };
        let (queue, range) = (state.engine.adopt_queue(queue)?, offset..add(offset, size)?);
        if access != CLFERRY_ACCESS_OVERWRITE && state.replica.is_stale(queue.device(), &range) {
            state.finish_queues()?;
        }
        let buffer = declare(&mut state.replica, queue.device(), range.clone())?;
        state.replica.wait_for(queue.device(), &range)?;
        if state.queues.iter().all(|known| known.queue.raw() != queue.queue.raw()) {
            state.queues.push(queue);
        }
        *found = buffer.raw();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_replica_evict(
    replica: *mut clferry_replica,
    queue: cl_command_queue,
) -> cl_int {
    guard(|| unsafe {
        let mut state = State::at(replica)?;
        let queue = state.engine.adopt_queue(queue)?;
        state.finish_queues()?;
        state.replica.evict(queue.device())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_replica_destroy(replica: *mut clferry_replica) {
    unsafe { boundary::destroy(replica) }
}

impl Drop for State {
    fn drop(&mut self) {
        self.finish_queues().unwrap_or_else(|error| error.log_cleanup("destroying a replica"));
    }
}
