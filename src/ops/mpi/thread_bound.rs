//! Lets an object that may call MPI lie in a handle that any thread can hold.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::thread::{self, ThreadId};

use cl3::error_codes::CL_INVALID_OPERATION;

use crate::base::error::{Error, Result};
use crate::base::process;

/// Only the thread that made it can reach the value. A drop on another thread leaks it.
pub struct ThreadBound<T> {
    value: ManuallyDrop<T>,
    owner: ThreadId,
}

// SAFETY: every way to the value, the drop included, first checks that this is the owner's thread.
unsafe impl<T> Send for ThreadBound<T> {}

impl<T> ThreadBound<T> {
    pub fn new(value: T) -> Self {
        Self { value: ManuallyDrop::new(value), owner: thread::current().id() }
    }

    pub fn get(&self) -> Result<&T> {
        process::refuse_if_forked()?;
        let problem =
            "only the thread that made a communicator may use it, its requests and its exchanges";
        let is_owner = thread::current().id() == self.owner;
        is_owner
            .then_some(&*self.value)
            .ok_or_else(|| Error::bad_handle(CL_INVALID_OPERATION, problem))
    }

    pub fn get_mut(&mut self) -> Result<&mut T> {
        self.get()?;
        Ok(&mut self.value)
    }
}

impl<T> Drop for ThreadBound<T> {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: this is the owner's thread, and the value is not used again.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}
