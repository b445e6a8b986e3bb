//! Copies between two shared allocations of one GPU, each pair by a graph of one node.
//!
//! Launching a graph takes 2 to 4 µs less than enqueuing its copy, and aiming it at other bytes
//! takes less than that saves. A graph stays with the two allocations that it was made for, so the
//! driver is never asked about memory that has gone.

use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::{CUDA_MEMCPY3D, CUmemorytype, CUstream};

use super::context::Handle;
use super::{Range, warn};
use crate::error::Result;
use crate::sync::lock;

/// Further sources of one allocation get no graph: making one anew each time would lose 6 µs.
const MOST_SOURCES: usize = 8;

/// What an allocation keeps.
#[derive(Default)]
pub struct Graphs {
    /// Names it as a source. Its address may be another allocation's later.
    name: Arc<()>,
    /// Those that copy into it.
    inward: Mutex<Vec<Graph>>,
}

impl Graphs {
    /// Must come while the context is there.
    pub fn clear(&mut self) {
        lock(&self.inward).clear();
    }

    /// Launches the copy in the current context, unless it has to be enqueued the plain way.
    pub fn launch(src: Range<'_>, dst: Range<'_>, stream: CUstream) -> bool {
        let (Some(Self { name: source, .. }), Some(own)) = (src.graphs, dst.graphs) else {
            return false;
        };
        let mut graphs = lock(&own.inward);
        let aim = Aim { from: src.address, to: dst.address, len: src.len };
        let known = graphs.iter().position(|graph| graph.source.as_ptr() == Arc::as_ptr(source));
        let ready = match known.map(|at| graphs.swap_remove(at)) {
            Some(graph) => graph.aimed(aim),
            None => {
                graphs.retain(|graph| graph.source.strong_count() > 0);
                if graphs.len() == MOST_SOURCES {
                    return false;
                }
                Graph::new(dst.context.handle, source, aim)
            }
        };
        let launch = |graph: Graph| {
            cu!(dst.context.gpu, cuGraphLaunch(graph.executable as _, stream))
                .map(|()| graphs.push(graph))
        };
        ready
            .and_then(launch)
            .inspect_err(|error| log::debug!("a copy has no graph: {error}"))
            .is_ok()
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Aim {
    from: u64,
    to: u64,
    len: usize,
}

impl Aim {
    fn as_one_row(self) -> CUDA_MEMCPY3D {
        CUDA_MEMCPY3D {
            srcMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            dstMemoryType: CUmemorytype::CU_MEMORYTYPE_DEVICE,
            srcDevice: self.from,
            dstDevice: self.to,
            WidthInBytes: self.len,
            Height: 1,
            Depth: 1,
            srcXInBytes: 0,
            srcY: 0,
            srcZ: 0,
            srcLOD: 0,
            srcHost: null(),
            srcArray: null_mut(),
            srcPitch: 0,
            srcHeight: 0,
            dstXInBytes: 0,
            dstY: 0,
            dstZ: 0,
            dstLOD: 0,
            dstHost: null_mut(),
            dstArray: null_mut(),
            dstPitch: 0,
            dstHeight: 0,
            reserved0: null_mut(),
            reserved1: null_mut(),
        }
    }
}

struct Graph {
    source: Weak<()>,
    aim: Aim,
    context: Handle,
    graph: usize,
    node: usize,
    /// Zero until it is instantiated.
    executable: usize,
}

impl Graph {
    fn new(context: Handle, source: &Arc<()>, aim: Aim) -> Result<Self> {
        let (gpu, mut graph, mut node, mut executable) =
            (context.1, null_mut(), null_mut(), null_mut());
        cu!(gpu, cuGraphCreate(&raw mut graph, 0))?;
        let source = Arc::downgrade(source);
        let mut made = Self { source, aim, context, graph: graph as usize, node: 0, executable: 0 };
        let copy = aim.as_one_row();
        cu!(
            gpu,
            cuGraphAddMemcpyNode(&raw mut node, graph, null(), 0, &raw const copy, context.raw())
        )?;
        cu!(gpu, cuGraphInstantiateWithFlags(&raw mut executable, graph, 0))?;
        (made.node, made.executable) = (node as usize, executable as usize);
        Ok(made)
    }

    /// Launches that have been made are not affected.
    fn aimed(mut self, aim: Aim) -> Result<Self> {
        if std::mem::replace(&mut self.aim, aim) != aim {
            let (executable, node, copy) = (self.executable as _, self.node as _, aim.as_one_row());
            cu!(
                self.context.1,
                cuGraphExecMemcpyNodeSetParams(
                    executable,
                    node,
                    &raw const copy,
                    self.context.raw()
                )
            )?;
        }
        Ok(self)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let gpu = self.context.1;
        warn(self.context.within(|| {
            if self.executable != 0 {
                warn(cu!(gpu, cuGraphExecDestroy(self.executable as _)));
            }
            cu!(gpu, cuGraphDestroy(self.graph as _))
        }));
    }
}
