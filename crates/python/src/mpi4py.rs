//! The MPI calls that clferry needs, made through mpi4py, and so through the user's own MPI.
//!
//! `src/ops/mpi/backend.rs` says what each must do. They call only mpi4py's compiled methods, so no
//! Python code runs in them, and a Ctrl-C cannot interrupt one.

use std::ffi::{CStr, c_char, c_void};

use pyo3::prelude::*;

#[repr(C)]
struct Call {
    kind: u32,
    peer: i32,
    tag: i32,
    count: i32,
    data_type: u32,
    operation: u32,
    src: usize,
    dst: usize,
}

/// No topology is reported, since Python's `Grid` numbers its blocks as Cartesian ranks are.
#[repr(C)]
struct Membership {
    rank: i32,
    size: i32,
    node_size: i32,
}

struct Context {
    mpi: Py<PyAny>,
    comm: Py<PyAny>,
    node: Py<PyAny>,
}

/// `clferry_backend`.
#[repr(C)]
pub struct Backend {
    version: u32,
    constants: [i32; 3],
    refusal: *const c_char,
    context: *mut c_void,
    functions: [*const (); 6],
}

// SAFETY: the context is used by one thread at a time, which holds the GIL.
unsafe impl Sync for Backend {}

impl Backend {
    /// `refusal` must outlive the result.
    pub fn new(
        mpi: &Bound<'_, PyAny>,
        comm: &Bound<'_, PyAny>,
        refusal: Option<&CStr>,
    ) -> PyResult<Self> {
        let constant = |name| mpi.getattr(name)?.extract();
        let [mpi, comm, node] = [mpi, comm, comm].map(|object| object.clone().unbind());
        Ok(Self {
            version: 1,
            constants: [constant("PROC_NULL")?, constant("ANY_SOURCE")?, constant("ANY_TAG")?],
            refusal: refusal.map_or(std::ptr::null(), CStr::as_ptr),
            context: Box::into_raw(Box::new(Context { mpi, comm, node })).cast(),
            functions: [
                is_running as _,
                duplicate as _,
                start as _,
                test as _,
                probe as _,
                free as _,
            ],
        })
    }
}

/// MPI's errors are fatal here, as they are by default in C.
fn or_abort<T>(call: impl FnOnce(Python<'_>) -> PyResult<T>) -> T {
    Python::attach(|py| {
        call(py).unwrap_or_else(|error| {
            error.print(py);
            std::process::abort()
        })
    })
}

extern "C" fn is_running(own: &Context) -> i32 {
    let ask = |py: Python<'_>| own.mpi.call_method0(py, "Is_finalized")?.is_truthy(py);
    (!crate::gil::is_exiting() && !or_abort(ask)).into()
}

extern "C" fn duplicate(own: &mut Context, found: &mut Membership) {
    or_abort(|py| {
        let (mpi, comm) = (own.mpi.bind(py), own.comm.bind(py).call_method0("Dup")?);
        (found.rank, found.size) =
            (comm.getattr("rank")?.extract()?, comm.getattr("size")?.extract()?);
        let node =
            comm.call_method1("Split_type", (mpi.getattr("COMM_TYPE_SHARED")?, found.rank))?;
        found.node_size = node.getattr("size")?.extract()?;
        (own.comm, own.node) = (comm.unbind(), node.unbind());
        Ok(())
    });
}

extern "C" fn start(own: &Context, call: &Call) -> u64 {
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
        let (mpi, &Call { kind, peer, tag, count, .. }) = (own.mpi.bind(py), call);
        let comm = if kind == 6 { &own.node } else { &own.comm }.bind(py);
        let (name, element) = TYPES[call.data_type as usize];
        let buffer = |address: usize, parts: usize| {
            let bytes = count as usize * element * parts;
            PyResult::Ok((
                mpi.getattr("memory")?.call_method1("fromaddress", (address, bytes))?,
                mpi.getattr(name)?,
            ))
        };
        let ranks = || comm.getattr("size")?.extract::<usize>();
        let request = match kind {
            0 => comm.call_method1("Isend", (buffer(call.src, 1)?, peer, tag)),
            1 => comm.call_method1("Issend", (buffer(call.src, 1)?, peer, tag)),
            2 => comm.call_method1("Irecv", (buffer(call.dst, 1)?, peer, tag)),
            3 => comm.call_method0("Ibarrier"),
            4 => comm.call_method1("Ibcast", (buffer(call.dst, 1)?, peer)),
            5 | 6 => {
                comm.call_method1("Iallgather", (buffer(call.src, 1)?, buffer(call.dst, ranks()?)?))
            }
            7 => comm.call_method1(
                "Ialltoall",
                (buffer(call.src, ranks()?)?, buffer(call.dst, ranks()?)?),
            ),
            _ => {
                let operation =
                    mpi.getattr(["SUM", "PROD", "MIN", "MAX"][call.operation as usize - 11])?;
                comm.call_method1(
                    "Iallreduce",
                    (buffer(call.src, 1)?, buffer(call.dst, 1)?, operation),
                )
            }
        };
        Ok(request?.into_ptr().expose_provenance() as u64)
    })
}

extern "C" fn test(_: &Context, request: u64) -> i32 {
    or_abort(|py| {
        // SAFETY: `start` gave us this reference. It is given back below unless the request has ended.
        let request = unsafe { Bound::from_owned_ptr(py, request as usize as *mut _) };
        let has_ended = request.call_method0("Test")?.is_truthy()?;
        if !has_ended {
            std::mem::forget(request);
        }
        Ok(has_ended.into())
    })
}

extern "C" fn probe(own: &Context, tag: i32, from: &mut i32, len: &mut i32) -> i32 {
    or_abort(|py| {
        let mpi = own.mpi.bind(py);
        let status = mpi.call_method0("Status")?;
        let found = own
            .comm
            .bind(py)
            .call_method1("Iprobe", (mpi.getattr("ANY_SOURCE")?, tag, &status))?
            .is_truthy()?;
        if found {
            (*from, *len) =
                (status.getattr("source")?.extract()?, status.getattr("count")?.extract()?);
        }
        Ok(found.into())
    })
}

extern "C" fn free(own: Box<Context>) {
    or_abort(move |py| {
        own.node.call_method0(py, "Free").and(own.comm.call_method0(py, "Free")).map(drop)
    });
}
