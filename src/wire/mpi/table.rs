//! The [`Backend`] of C, Fortran and Rust: the table of functions that `libclferry_mpi/backend.c` fills in.
#![allow(unsafe_code)]
// Each unsafe block calls the table on live handles, and on memory that `Backend`'s callers vouch for.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use super::backend::{Backend, Call, Membership, MpiConstants};
use crate::base::error::{Error, Result};

/// It changes whenever the table or the structs that its functions take do.
const VERSION: u32 = 2;

/// The handles of a communicator, and of its ranks on this node.
type Communicators = [u64; 2];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Table {
    version: u32,
    constants: MpiConstants,
    /// Why no communicator can be made, or null.
    refusal: *const c_char,
    app: Communicators,
    functions: Functions,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    is_running: unsafe extern "C" fn() -> c_int,
    duplicate: unsafe extern "C" fn(&mut Communicators, &mut Membership),
    start: unsafe extern "C" fn(&Communicators, &Call) -> u64,
    test: unsafe extern "C" fn(u64) -> c_int,
    probe: unsafe extern "C" fn(&Communicators, c_int, &mut c_int, &mut c_int) -> c_int,
    free: unsafe extern "C" fn(&mut Communicators),
}

struct TableBackend {
    functions: Functions,
    app: Communicators,
    duplicates: OnceLock<Communicators>,
}

impl Table {
    /// # Safety
    /// `table` is from `backend.c`, of any release.
    pub unsafe fn backend(table: *const Self) -> Result<(Box<dyn Backend>, MpiConstants)> {
        if unsafe { table.cast::<u32>().read() } != VERSION {
            let problem =
                "libclferry_mpi is of another release than libclferry; install both again";
            return Err(Error::Invalid(problem.into()));
        }
        let Self { constants, refusal, app, functions, .. } = unsafe { *table };
        if !refusal.is_null() {
            return Err(Error::Invalid(
                unsafe { CStr::from_ptr(refusal) }.to_string_lossy().into(),
            ));
        }
        Ok((Box::new(TableBackend { functions, app, duplicates: OnceLock::new() }), constants))
    }

    /// The backend over a communicator of the crate `mpi`, which is duplicated before `app` is dropped.
    #[cfg(feature = "mpi")]
    pub fn backend_over(app: &impl mpi::traits::Communicator) -> Result<Box<dyn Backend>> {
        unsafe extern "C" {
            fn clferry_backend_over(mpi: mpi::ffi::MPI_Comm) -> Table;
        }
        let table = unsafe { clferry_backend_over(app.as_raw()) };
        unsafe { Self::backend(&raw const table) }.map(|(backend, _)| backend)
    }
}

impl TableBackend {
    fn current(&self) -> &Communicators {
        self.duplicates.get().unwrap_or(&self.app)
    }
}

impl Backend for TableBackend {
    fn is_running(&self) -> bool {
        unsafe { (self.functions.is_running)() != 0 }
    }

    fn duplicate(&self) -> Membership {
        let (mut duplicates, mut membership) = (self.app, Membership::default());
        unsafe { (self.functions.duplicate)(&mut duplicates, &mut membership) };
        self.duplicates.get_or_init(|| duplicates);
        membership
    }

    unsafe fn start(&self, call: &Call) -> u64 {
        unsafe { (self.functions.start)(self.current(), call) }
    }

    unsafe fn test(&self, request: u64) -> bool {
        unsafe { (self.functions.test)(request) != 0 }
    }

    fn probe(&self, tag: i32) -> Option<(i32, usize)> {
        let (mut from, mut len) = (0, 0);
        let is_found =
            unsafe { (self.functions.probe)(self.current(), tag, &mut from, &mut len) } != 0;
        is_found.then_some((from, len as usize))
    }

    fn free(&self) {
        if let Some(mut duplicates) = self.duplicates.get().copied() {
            unsafe { (self.functions.free)(&mut duplicates) }
        }
    }
}
