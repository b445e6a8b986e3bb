//! Graphs of one copy. One may be changed or launched only while the allocations that it was made
//! for are there.

use std::collections::BTreeMap;

use cudarc::driver::sys::CUDA_MEMCPY3D;

use crate::State;

#[derive(Clone, Copy)]
struct Node {
    handle: usize,
    ends: [usize; 2],
    len: usize,
    /// The serial numbers of the allocations that the ends lie in.
    allocations: [usize; 2],
}

#[derive(Default)]
pub struct Graphs {
    graphs: BTreeMap<usize, Option<Node>>,
    /// Each with the graph that it was made from.
    executables: BTreeMap<usize, (usize, Node)>,
}

impl Graphs {
    pub fn live(&self) -> usize {
        self.graphs.len() + self.executables.len()
    }
}

impl State {
    fn allocations(&self, ends: [usize; 2]) -> [usize; 2] {
        ends.map(|end| {
            let found = self.memory.find(end).expect("the memory is allocated").1;
            assert_eq!(found.context, self.contexts.current());
            found.serial
        })
    }

    fn node(&self, handle: usize, copy: &CUDA_MEMCPY3D, context: usize) -> Node {
        assert!([copy.Height, copy.Depth] == [1; 2] && copy.WidthInBytes > 0, "it is one row");
        assert_eq!(context, self.contexts.current());
        let ends = [copy.srcDevice as usize, copy.dstDevice as usize];
        Node { handle, ends, len: copy.WidthInBytes, allocations: self.allocations(ends) }
    }
}

driver! {
    fn cuGraphCreate(state, graph: *mut usize, _flags: u32) {
        *graph = state.handle();
        state.graphs.graphs.insert(*graph, None);
    }
    fn cuGraphAddMemcpyNode(state, node: *mut usize, graph: usize, _after: usize, _count: usize, copy: *const CUDA_MEMCPY3D, context: usize) {
        *node = state.handle();
        let made = state.node(*node, &*copy, context);
        assert!(state.graphs.graphs.get_mut(&graph).expect("the graph is alive").replace(made).is_none());
    }
    fn cuGraphInstantiateWithFlags(state, executable: *mut usize, graph: usize, _flags: u64) {
        *executable = state.handle();
        state.graphs.executables.insert(*executable, (graph, state.graphs.graphs[&graph].unwrap()));
    }
    fn cuGraphExecMemcpyNodeSetParams(state, executable: usize, node: usize, copy: *const CUDA_MEMCPY3D, context: usize) {
        let ((graph, old), new) = (state.graphs.executables[&executable], state.node(node, &*copy, context));
        assert!(state.graphs.graphs.contains_key(&graph) && old.handle == node, "the node is still in its graph");
        assert_eq!(old.allocations, new.allocations, "the mappings have not changed");
        state.graphs.executables.insert(executable, (graph, new));
    }
    fn cuGraphLaunch(state, executable: usize, stream: usize) {
        let node = state.graphs.executables[&executable].1;
        assert_eq!(state.allocations(node.ends), node.allocations, "the mappings have not changed");
        state.enqueue(stream, node.ends.map(|end| (end, true)), node.len, None);
    }
    fn cuGraphExecDestroy(state, executable: usize) { state.graphs.executables.remove(&executable).expect("it is alive"); }
    fn cuGraphDestroy(state, graph: usize) { state.graphs.graphs.remove(&graph).expect("it is alive"); }
}
