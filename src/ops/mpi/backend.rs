//! The few things that we ask of an MPI library.
//!
//! MPI's binary interface differs between implementations, so this library links none. The crate `mpi`
//! fills the interface in for Rust, `libclferry_mpi` for C and Fortran, and mpi4py for Python. The
//! structs are laid out as in `libclferry_mpi/comm.c`.
#![allow(unsafe_code)]

use std::ptr::{null, null_mut};
use std::rc::Rc;

/// Each is the non-blocking MPI call of that name, on bytes unless it says otherwise.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum CallKind {
    Send,
    SynchronousSend,
    Receive,
    Barrier,
    /// In `dst`, from the rank `peer`.
    Broadcast,
    AllGather,
    /// Among the ranks of this node.
    AllGatherOnNode,
    AllToAll,
    /// `count` is in elements.
    AllReduce,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    pub kind: CallKind,
    pub peer: i32,
    pub tag: i32,
    /// For a collective, that of one rank's part.
    pub count: i32,
    /// A reduction's, as `clferry.h` numbers them.
    pub data_type: u32,
    pub operation: u32,
    pub src: *const u8,
    pub dst: *mut u8,
}

impl Call {
    pub fn new(kind: CallKind, count: usize) -> Self {
        let count = count.try_into().expect("messages are cut to fit MPI's counts");
        Self {
            kind,
            peer: 0,
            tag: 0,
            count,
            data_type: 0,
            operation: 0,
            src: null(),
            dst: null_mut(),
        }
    }
}

/// This process's place in a communicator.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Membership {
    pub rank: i32,
    pub size: i32,
    pub node_size: i32,
    /// Of a Cartesian communicator, and otherwise 0.
    pub dimensions: i32,
    /// The first three dimensions, from `MPI_Cart_get`.
    pub counts: [i32; 3],
    pub periodic: [i32; 3],
}

/// Calls go to the app's communicator until `duplicate`, and then to the duplicate, whose errors are
/// fatal.
pub trait Backend {
    /// Whether MPI has been initialised, and not finalised.
    fn is_running(&self) -> bool;

    /// This is collective.
    fn duplicate(&self) -> Membership;

    /// Returns the request.
    ///
    /// # Safety
    /// The call's memory stays in place, and is left to MPI, until `test` has seen the request end.
    unsafe fn start(&self, call: &Call) -> u64;

    /// # Safety
    /// The request is from `start`, and has not been seen to end.
    unsafe fn test(&self, request: u64) -> bool;

    /// The sender and the length of a message with this tag that has not been received.
    fn probe(&self, tag: i32) -> Option<(i32, usize)>;

    /// Frees the duplicate. No other call follows.
    fn free(&self);
}

/// A non-blocking MPI operation and the memory that it uses. If this is dropped before the
/// operation completes, the memory is leaked, because MPI may still access it.
pub struct InFlight<T> {
    backend: Rc<dyn Backend>,
    request: u64,
    memory: Option<T>,
}

impl<T> InFlight<T> {
    /// # Safety
    /// The call uses only bytes that `memory` keeps in place, and that nothing else uses meanwhile.
    pub unsafe fn start(backend: &Rc<dyn Backend>, call: Call, memory: T) -> Self {
        // SAFETY: the caller's promise, and the memory is kept until the request has ended.
        let request = unsafe { backend.start(&call) };
        Self { backend: backend.clone(), request, memory: Some(memory) }
    }

    /// Returns the memory the first time that the operation is found complete.
    pub fn test(&mut self) -> Option<T> {
        // SAFETY: while the memory is here, the request has not been seen to end.
        self.memory.take_if(|_| unsafe { self.backend.test(self.request) })
    }
}

impl<T> Drop for InFlight<T> {
    fn drop(&mut self) {
        std::mem::forget(self.memory.take());
    }
}
