//! MPI through the crate `mpi`.
#![allow(unsafe_code)]
// Each unsafe block calls MPI on live handles, and on memory that `Backend`'s callers vouch for.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::rc::Rc;

use mpi::ffi::*;
use mpi::traits::Communicator;

use super::backend::{Backend, Call, CallKind, Membership};
use super::transport;
use crate::base::error::{Error, Result};

pub struct CrateBackend {
    comm: Cell<MPI_Comm>,
    node: Cell<MPI_Comm>,
}

/// A request is a pointer in some implementations, and an integer in others.
union RequestBits {
    bits: u64,
    request: MPI_Request,
}

impl CrateBackend {
    /// The caller duplicates the communicator before `app` is dropped.
    pub fn over(app: &impl Communicator) -> Result<Rc<dyn Backend>> {
        let backend = Self { comm: app.as_raw().into(), node: app.as_raw().into() };
        transport::check_running(&backend)?;
        let mut main = 0;
        unsafe { MPI_Is_thread_main(&raw mut main) };
        if main == 0 && mpi::environment::threading_support() < mpi::Threading::Serialized {
            let problem =
                "at this level of threading, only the thread that initialised MPI may use it";
            return Err(Error::Invalid(problem.into()));
        }
        if app.test_inter() {
            return Err(Error::Invalid(
                "an intercommunicator cannot be wrapped; merge it first".into(),
            ));
        }
        Ok(Rc::new(backend))
    }
}

impl Backend for CrateBackend {
    fn is_running(&self) -> bool {
        mpi::environment::is_initialized() && !mpi::environment::is_finalized()
    }

    fn duplicate(&self) -> Membership {
        let (mut own, mut topology, mut coordinates) = (Membership::default(), 0, [0; 3]);
        unsafe {
            MPI_Comm_dup(self.comm.get(), self.comm.as_ptr());
            let comm = self.comm.get();
            MPI_Comm_set_errhandler(comm, RSMPI_ERRORS_ARE_FATAL);
            MPI_Comm_rank(comm, &raw mut own.rank);
            MPI_Comm_size(comm, &raw mut own.size);
            MPI_Comm_split_type(
                comm,
                RSMPI_COMM_TYPE_SHARED,
                own.rank,
                RSMPI_INFO_NULL,
                self.node.as_ptr(),
            );
            MPI_Comm_size(self.node.get(), &raw mut own.node_size);
            MPI_Topo_test(comm, &raw mut topology);
            if topology == RSMPI_CART {
                MPI_Cartdim_get(comm, &raw mut own.dimensions);
            }
            if (1..=3).contains(&own.dimensions) {
                let (counts, periodic) = (own.counts.as_mut_ptr(), own.periodic.as_mut_ptr());
                MPI_Cart_get(comm, own.dimensions, counts, periodic, coordinates.as_mut_ptr());
            }
        }
        own
    }

    unsafe fn start(&self, call: &Call) -> u64 {
        let Call { kind, peer, tag, count, data_type, operation, src, dst } = *call;
        let (src, dst, comm) = (src.cast(), dst.cast(), self.comm.get());
        let mut made = RequestBits { bits: 0 };
        unsafe {
            let (byte, request) = (RSMPI_UINT8_T, &raw mut made.request);
            match kind {
                CallKind::Send => MPI_Isend(src, count, byte, peer, tag, comm, request),
                CallKind::SynchronousSend => MPI_Issend(src, count, byte, peer, tag, comm, request),
                CallKind::Receive => MPI_Irecv(dst, count, byte, peer, tag, comm, request),
                CallKind::Barrier => MPI_Ibarrier(comm, request),
                CallKind::Broadcast => MPI_Ibcast(dst, count, byte, peer, comm, request),
                CallKind::AllGather => {
                    MPI_Iallgather(src, count, byte, dst, count, byte, comm, request)
                }
                CallKind::AllGatherOnNode => {
                    MPI_Iallgather(src, count, byte, dst, count, byte, self.node.get(), request)
                }
                CallKind::AllToAll => {
                    MPI_Ialltoall(src, count, byte, dst, count, byte, comm, request)
                }
                CallKind::AllReduce => {
                    let types = [
                        RSMPI_INT32_T,
                        RSMPI_UINT32_T,
                        RSMPI_INT64_T,
                        RSMPI_UINT64_T,
                        RSMPI_FLOAT,
                        RSMPI_DOUBLE,
                    ];
                    let operation =
                        [RSMPI_SUM, RSMPI_PROD, RSMPI_MIN, RSMPI_MAX][operation as usize - 11];
                    MPI_Iallreduce(
                        src,
                        dst,
                        count,
                        types[data_type as usize - 1],
                        operation,
                        comm,
                        request,
                    )
                }
            };
            made.bits
        }
    }

    unsafe fn test(&self, bits: u64) -> bool {
        let (mut own, mut done) = (RequestBits { bits }, 0);
        unsafe { MPI_Test(&raw mut own.request, &raw mut done, RSMPI_STATUS_IGNORE) };
        done != 0
    }

    fn probe(&self, tag: i32) -> Option<(i32, usize)> {
        let (mut found, mut len, mut status) = (0, 0, MaybeUninit::zeroed());
        unsafe {
            MPI_Iprobe(RSMPI_ANY_SOURCE, tag, self.comm.get(), &raw mut found, status.as_mut_ptr());
            (found != 0).then(|| {
                MPI_Get_count(status.as_ptr(), RSMPI_UINT8_T, &raw mut len);
                (status.assume_init().MPI_SOURCE, len as usize)
            })
        }
    }

    fn free(&self) {
        unsafe {
            MPI_Comm_free(self.node.as_ptr());
            MPI_Comm_free(self.comm.as_ptr());
        }
    }
}
