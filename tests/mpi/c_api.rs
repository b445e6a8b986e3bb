//! The calls of `clferry_mpi.h`, on the MPI that the tests link.

use std::ptr::null_mut;

use mpi::ffi::MPI_Comm;
use mpi::traits::Communicator;

use crate::support::app::{Ferry, Raw, last_error};
use crate::support::blocks::{CBlock, Cells};
use crate::support::places::{CExchange, Place, Rect};

/// Room for the table of MPI's functions.
#[repr(C)]
struct Backend([usize; 32]);

unsafe extern "C" {
    fn clferry_backend_over(mpi: MPI_Comm) -> Backend;
    fn clferry_comm_create_over(engine: Raw, backend: &Backend, comm: *mut Raw) -> i32;
    fn clferry_comm_destroy(comm: Raw);
    pub fn clferry_isend(
        comm: Raw,
        src: &Place,
        size: usize,
        to: i32,
        tag: i32,
        request: *mut Raw,
    ) -> i32;
    pub fn clferry_irecv(
        comm: Raw,
        dst: &Place,
        size: usize,
        from: i32,
        tag: i32,
        request: *mut Raw,
    ) -> i32;
    pub fn clferry_request_wait(request: Raw, status: Raw) -> i32;
    pub fn clferry_exchange_add_send(
        exchange: Raw,
        comm: Raw,
        src: &Rect,
        region: &[usize; 3],
        to: i32,
        tag: i32,
    ) -> i32;
    pub fn clferry_exchange_add_recv(
        exchange: Raw,
        comm: Raw,
        dst: &Rect,
        region: &[usize; 3],
        from: i32,
        tag: i32,
    ) -> i32;
    fn clferry_exchange_add_rank_blocks(
        exchange: Raw,
        comm: Raw,
        blocks: *const CBlock,
        count: usize,
        cell_size: usize,
        period: &[usize; 3],
        corners: u32,
        tag: i32,
    ) -> i32;
    pub fn clferry_comm_all_reduce(
        comm: Raw,
        src: &Place,
        dst: &Place,
        length: usize,
        data_type: u32,
        operation: u32,
    ) -> i32;
}

/// A communicator of the C API, and the other rank of this rank's pair.
pub struct CComm {
    pub raw: Raw,
    pub peer: i32,
}

impl CComm {
    pub fn new(ferry: &Ferry, app: &impl Communicator) -> Self {
        let (backend, mut raw) = (unsafe { clferry_backend_over(app.as_raw()) }, null_mut());
        let code = unsafe { clferry_comm_create_over(ferry.0, &backend, &raw mut raw) };
        assert_eq!(code, 0, "{}", last_error());
        Self { raw, peer: app.rank() ^ 1 }
    }

    pub fn add_blocks(
        &self,
        exchange: &CExchange,
        blocks: &[CBlock],
        cells: &Cells,
        tag: i32,
    ) -> i32 {
        let (start, count, corners) = (blocks.as_ptr(), blocks.len(), cells.corners.into());
        unsafe {
            clferry_exchange_add_rank_blocks(
                exchange.0,
                self.raw,
                start,
                count,
                cells.size,
                &cells.period,
                corners,
                tag,
            )
        }
    }
}

impl Drop for CComm {
    fn drop(&mut self) {
        unsafe { clferry_comm_destroy(self.raw) };
    }
}
