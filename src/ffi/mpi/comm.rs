//! A communicator, over the MPI that `libclferry_mpi` supplies.

use cl3::error_codes::CL_SUCCESS;

use crate::base::error::Result;
use crate::ffi::boundary::{self, guard, reference, result};
use crate::ffi::engine::clferry_engine;
use crate::untyped::Comm;
use crate::untyped::header::*;
use crate::wire::mpi::table::Table;

pub type clferry_comm = Comm;

/// The communicator, if this thread may use it now.
pub unsafe fn usable<'a>(comm: *mut clferry_comm) -> Result<&'a Comm> {
    let comm = unsafe { reference(comm, "comm") }?;
    comm.check_usable().map(|()| comm)
}

/// It is private to `libclferry_mpi`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_create_over(
    engine: *mut clferry_engine,
    backend: *const Table,
    comm: *mut *mut clferry_comm,
) -> cl_int {
    guard(|| unsafe {
        let (made, ferry) = (result(comm, "comm")?, clferry_engine::at(engine)?);
        let (backend, constants) = Table::backend(backend)?;
        *made = Box::into_raw(Box::new(Comm::new(&ferry.untyped, backend, constants)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn clferry_comm_destroy(comm: *mut clferry_comm) {
    let Some(open) = (unsafe { comm.as_ref() }) else { return };
    // Another thread's call leaves the communicator as it is.
    if guard(|| open.check_thread().map(|()| open.close())) == CL_SUCCESS {
        unsafe { boundary::destroy(comm) }
    }
}
