//! The MPI calls that clferry needs, made through mpi4py, and so through the user's own MPI.
//!
//! They call only mpi4py's compiled methods, so no Python code runs in them, and a Ctrl-C cannot
//! interrupt one.

use std::sync::OnceLock;

use clferry::untyped::{Backend, Call, CallKind, Membership, MpiConstants};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::gil;

pub struct Mpi4py {
    module: Py<PyAny>,
    app: Py<PyAny>,
    /// The duplicate, and the communicator of its ranks on this node.
    duplicates: OnceLock<[Py<PyAny>; 2]>,
}

/// MPI's errors are fatal here, as they are by default in C. Once Python is exiting, no call is made.
fn or_abort<T: Default>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> T {
    let outcome = gil::attached(|py| {
        // Python 3.11 collects garbage within any call. That could drop a communicator or an exchange, whose
        // drop would wait for the very pump that makes this call.
        let restarts_collector = py.version_info() < (3, 12) && unsafe { ffi::PyGC_Disable() } == 1;
        let outcome = call(py);
        if restarts_collector {
            unsafe { ffi::PyGC_Enable() };
        }
        outcome.unwrap_or_else(|error| {
            error.print(py);
            std::process::abort()
        })
    });
    outcome.unwrap_or_default()
}

impl Mpi4py {
    pub fn new(module: &Bound<'_, PyAny>, comm: &Bound<'_, PyAny>) -> Self {
        Self {
            module: module.clone().unbind(),
            app: comm.clone().unbind(),
            duplicates: OnceLock::new(),
        }
    }

    pub fn constants(module: &Bound<'_, PyAny>) -> PyResult<MpiConstants> {
        let constant = |name| module.getattr(name)?.extract();
        Ok(MpiConstants {
            proc_null: constant("PROC_NULL")?,
            any_source: constant("ANY_SOURCE")?,
            any_tag: constant("ANY_TAG")?,
        })
    }

    fn comm_for(&self, kind: CallKind) -> &Py<PyAny> {
        match (self.duplicates.get(), kind) {
            (Some([_, node]), CallKind::AllGatherOnNode) => node,
            (Some([all, _]), _) => all,
            (None, _) => &self.app,
        }
    }
}

impl Backend for Mpi4py {
    fn is_running(&self) -> bool {
        or_abort(|py| Ok(!self.module.call_method0(py, "Is_finalized")?.is_truthy(py)?))
    }

    /// No topology is reported, since Python's `Grid` numbers its blocks as Cartesian ranks are.
    fn duplicate(&self) -> Membership {
        or_abort(|py| {
            let (mpi, comm) = (self.module.bind(py), self.app.bind(py).call_method0("Dup")?);
            let rank: i32 = comm.getattr("rank")?.extract()?;
            let node = comm.call_method1("Split_type", (mpi.getattr("COMM_TYPE_SHARED")?, rank))?;
            let membership = Membership {
                rank,
                size: comm.getattr("size")?.extract()?,
                node_size: node.getattr("size")?.extract()?,
                allows_any_thread: mpi
                    .call_method0("Query_thread")?
                    .eq(mpi.getattr("THREAD_MULTIPLE")?)?
                    .into(),
                ..Membership::default()
            };
            self.duplicates.get_or_init(|| [comm.unbind(), node.unbind()]);
            Ok(membership)
        })
    }

    unsafe fn start(&self, call: &Call) -> u64 {
        const TYPES: [(&str, usize); 7] = [
            ("UINT8_T", 1),
            ("INT32_T", 4),
            ("UINT32_T", 4),
            ("INT64_T", 8),
            ("UINT64_T", 8),
            ("FLOAT", 4),
            ("DOUBLE", 8),
        ];
        or_abort(|py| {
            let (mpi, &Call { kind, peer, tag, count, .. }) = (self.module.bind(py), call);
            let (comm, (src, dst)) = (
                self.comm_for(kind).bind(py),
                (call.src.expose_provenance(), call.dst.expose_provenance()),
            );
            let (type_name, element) = TYPES[call.data_type as usize];
            let buffer = |address: usize, parts: usize| {
                let memory = mpi
                    .getattr("memory")?
                    .call_method1("fromaddress", (address, count as usize * element * parts))?;
                PyResult::Ok((memory, mpi.getattr(type_name)?))
            };
            let ranks = || comm.getattr("size")?.extract::<usize>();
            let request = match kind {
                CallKind::Send => comm.call_method1("Isend", (buffer(src, 1)?, peer, tag)),
                CallKind::SynchronousSend => {
                    comm.call_method1("Issend", (buffer(src, 1)?, peer, tag))
                }
                CallKind::Receive => comm.call_method1("Irecv", (buffer(dst, 1)?, peer, tag)),
                CallKind::Barrier => comm.call_method0("Ibarrier"),
                CallKind::Broadcast => comm.call_method1("Ibcast", (buffer(dst, 1)?, peer)),
                CallKind::AllGather | CallKind::AllGatherOnNode => {
                    comm.call_method1("Iallgather", (buffer(src, 1)?, buffer(dst, ranks()?)?))
                }
                CallKind::AllToAll => {
                    comm.call_method1("Ialltoall", (buffer(src, ranks()?)?, buffer(dst, ranks()?)?))
                }
                CallKind::AllReduce => {
                    let operation =
                        mpi.getattr(["SUM", "PROD", "MIN", "MAX"][call.operation as usize - 11])?;
                    comm.call_method1("Iallreduce", (buffer(src, 1)?, buffer(dst, 1)?, operation))
                }
            };
            Ok(request?.into_ptr().expose_provenance() as u64)
        })
    }

    unsafe fn test(&self, request: u64) -> bool {
        or_abort(|py| {
            // SAFETY: `start` gave us this reference. It is given back below unless the request has ended.
            let request = unsafe { Bound::from_owned_ptr(py, request as usize as *mut _) };
            let has_ended = request.call_method0("Test")?.is_truthy()?;
            if !has_ended {
                std::mem::forget(request);
            }
            Ok(has_ended)
        })
    }

    fn probe(&self, tag: i32) -> Option<(i32, usize)> {
        or_abort(|py| {
            let (mpi, comm) = (self.module.bind(py), self.comm_for(CallKind::Receive).bind(py));
            let status = mpi.call_method0("Status")?;
            if !comm
                .call_method1("Iprobe", (mpi.getattr("ANY_SOURCE")?, tag, &status))?
                .is_truthy()?
            {
                return Ok(None);
            }
            Ok(Some((status.getattr("source")?.extract()?, status.getattr("count")?.extract()?)))
        })
    }

    fn free(&self) {
        let mut duplicates = self.duplicates.get().into_iter().flatten();
        or_abort(|py| duplicates.try_for_each(|comm| comm.call_method0(py, "Free").map(drop)));
    }
}
