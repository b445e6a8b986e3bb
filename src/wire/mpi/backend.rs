//! The few things that we ask of an MPI library.
//!
//! MPI's binary interface differs between implementations, so this library links none. The table in
//! `libclferry_mpi` implements the interface for C, Fortran and Rust, and mpi4py does for Python. The structs
//! are laid out as in `libclferry_mpi/backend.h`.
#![allow(unsafe_code)]

use std::ptr::{null, null_mut};

use crate::planner::arithmetic::Arithmetic;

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

impl CallKind {
    pub fn is_collective(self) -> bool {
        !matches!(self, Self::Send | Self::SynchronousSend | Self::Receive)
    }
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

    /// MPI has neither halves nor a mean.
    pub fn all_reduce(arithmetic: Arithmetic, count: usize) -> Self {
        let (data_type, operation) = (arithmetic.data_type as u32, arithmetic.reduction.number());
        Self { data_type, operation, ..Self::new(CallKind::AllReduce, count) }
    }
}

/// An MPI's values of `MPI_PROC_NULL`, `MPI_ANY_SOURCE` and `MPI_ANY_TAG`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MpiConstants {
    pub proc_null: i32,
    pub any_source: i32,
    pub any_tag: i32,
}

/// This process's place in a communicator.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Membership {
    pub rank: i32,
    pub size: i32,
    pub node_size: i32,
    /// Whether MPI runs at `MPI_THREAD_MULTIPLE`.
    pub allows_any_thread: i32,
    /// Of a Cartesian communicator, and otherwise 0.
    pub dimensions: i32,
    /// The first three dimensions, from `MPI_Cart_get`.
    pub counts: [i32; 3],
    pub periodic: [i32; 3],
}

/// Calls go to the app's communicator until `duplicate`, and then to the duplicate, whose errors are
/// fatal. They come from the thread that made the communicator, unless MPI allows any thread.
pub trait Backend: Send + Sync {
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
