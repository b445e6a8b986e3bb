//! A communicator, over an MPI that the caller supplies.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::rc::Rc;

use crate::base::error::{Error, Result};
use crate::ffi::boundary::{self, guard, reference, result};
use crate::ffi::cl_int;
use crate::ffi::engine::clferry_engine;
use crate::ffi::places::Places;
use crate::ops::mpi::Communicator;
use crate::ops::mpi::backend::{Backend, Call, Membership};
use crate::ops::mpi::thread_bound::ThreadBound;

/// It changes whenever `clferry_backend` or the structs that its functions take do.
const BACKEND_VERSION: u32 = 1;

/// `Backend` as `libclferry_mpi/comm.c` and the Python package fill it in. It is private to those.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct clferry_backend {
    version: u32,
    /// This MPI's values of `MPI_PROC_NULL`, `MPI_ANY_SOURCE` and `MPI_ANY_TAG`.
    pub(super) proc_null: c_int,
    pub(super) any_source: c_int,
    pub(super) any_tag: c_int,
    /// Why no communicator can be made, or null.
    refusal: *const c_char,
    context: *mut c_void,
    is_running: unsafe extern "C" fn(*mut c_void) -> c_int,
    duplicate: unsafe extern "C" fn(*mut c_void, &mut Membership),
    start: unsafe extern "C" fn(*mut c_void, &Call) -> u64,
    test: unsafe extern "C" fn(*mut c_void, u64) -> c_int,
    probe: unsafe extern "C" fn(*mut c_void, c_int, &mut c_int, &mut c_int) -> c_int,
    /// It frees the context too. It is called only after `duplicate`, and not if MPI has ended first.
    free: unsafe extern "C" fn(*mut c_void),
}

impl Backend for clferry_backend {
    fn is_running(&self) -> bool {
        unsafe { (self.is_running)(self.context) != 0 }
    }

    fn duplicate(&self) -> Membership {
        let mut own = Membership::default();
        unsafe { (self.duplicate)(self.context, &mut own) };
        own
    }

    unsafe fn start(&self, call: &Call) -> u64 {
        unsafe { (self.start)(self.context, call) }
    }

    unsafe fn test(&self, request: u64) -> bool {
        unsafe { (self.test)(self.context, request) != 0 }
    }

    fn probe(&self, tag: i32) -> Option<(i32, usize)> {
        let (mut from, mut len) = (0, 0);
        (unsafe { (self.probe)(self.context, tag, &mut from, &mut len) } != 0)
            .then_some((from, len as usize))
    }

    fn free(&self) {
        unsafe { (self.free)(self.context) }
    }
}

pub struct clferry_comm(ThreadBound<Comm>);

pub struct Comm {
    pub inner: Communicator,
    pub mpi: clferry_backend,
    /// It holds no place, and only makes new ones.
    places: Places,
}

impl Comm {
    pub unsafe fn at<'a>(comm: *mut clferry_comm) -> Result<&'a Self> {
        unsafe { reference(comm, "comm") }?.0.get()
    }

    pub fn places(&self) -> Places {
        self.places.of_the_same_engine()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_create_over(
    engine: *mut clferry_engine,
    backend: *const clferry_backend,
    comm: *mut *mut clferry_comm,
) -> cl_int {
    guard(|| unsafe {
        let (made, ferry) = (result(comm, "comm")?, clferry_engine::at(engine)?);
        if *reference(backend.cast::<u32>(), "backend")? != BACKEND_VERSION {
            let problem =
                "libclferry_mpi is of another release than libclferry; install both again";
            return Err(Error::Invalid(problem.into()));
        }
        let mpi = *backend;
        if !mpi.refusal.is_null() {
            return Err(Error::Invalid(CStr::from_ptr(mpi.refusal).to_string_lossy().into()));
        }
        let inner = Communicator::over(&ferry.engine, Rc::new(mpi), None)?;
        let own = Comm { inner, mpi, places: Places::lasting(ferry) };
        *made = Box::into_raw(Box::new(clferry_comm(ThreadBound::new(own))));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clferry_comm_destroy(comm: *mut clferry_comm) {
    unsafe { boundary::destroy(comm) }
}
