//! Contexts, each thread's stack of them, and peer access.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use crate::{State, direction_is};

const MOST_PEERS: usize = 8;

thread_local!(static STACK: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

#[derive(Default)]
pub struct Contexts {
    gpus: BTreeMap<usize, i32>,
    /// Each GPU's primary context, and how often it is retained.
    primaries: BTreeMap<i32, (usize, usize)>,
    /// Pairs of contexts: the first may write the second's memory.
    pub access: BTreeSet<(usize, usize)>,
}

impl Contexts {
    pub fn live(&self) -> usize {
        self.gpus.len()
    }

    pub fn gpu(&self, context: usize) -> i32 {
        *self.gpus.get(&context).expect("the context is alive")
    }

    pub fn current(&self) -> usize {
        let context = STACK.with_borrow(|stack| *stack.last().expect("a context is current"));
        self.gpu(context);
        context
    }

    pub fn is_primary(&self, context: usize) -> bool {
        self.primaries.values().any(|primary| primary.0 == context)
    }

    fn peers_of(&self, gpu: i32) -> BTreeSet<i32> {
        let pairs = self.access.iter().map(|&(a, b)| (self.gpu(a), self.gpu(b)));
        pairs
            .flat_map(|(a, b)| [(a, b), (b, a)])
            .filter(|pair| pair.0 == gpu)
            .map(|pair| pair.1)
            .collect()
    }
}

impl State {
    fn create(&mut self, gpu: i32) -> usize {
        let context = self.handle();
        self.contexts.gpus.insert(context, gpu);
        context
    }

    fn destroy(&mut self, context: usize) {
        assert!(
            !self.streams.any_in(context)
                && !self.memory.any_in(context)
                && !self.kernels.any_in(context),
            "a context goes last"
        );
        self.contexts.gpus.remove(&context).expect("the context is alive");
        self.contexts.access.retain(|pair| pair.0 != context && pair.1 != context);
        STACK.with_borrow_mut(|stack| stack.retain(|&other| other != context));
    }
}

driver! {
    fn cuCtxCreate_v2(state, context: *mut usize, _flags: u32, gpu: i32) {
        *context = state.create(gpu);
        STACK.with_borrow_mut(|stack| stack.push(*context));
    }
    fn cuCtxDestroy_v2(state, context: usize) {
        assert!(!state.contexts.is_primary(context));
        state.destroy(context);
    }
    fn cuDevicePrimaryCtxRetain(state, context: *mut usize, gpu: i32) {
        let (known, uses) = state.contexts.primaries.remove(&gpu).unwrap_or_else(|| (state.create(gpu), 0));
        state.contexts.primaries.insert(gpu, (known, uses + 1));
        *context = known;
    }
    fn cuDevicePrimaryCtxRelease_v2(state, gpu: i32) {
        match state.contexts.primaries.remove(&gpu).expect("it was retained") {
            (context, 1) => state.destroy(context),
            (context, uses) => drop(state.contexts.primaries.insert(gpu, (context, uses - 1))),
        }
    }
    fn cuDevicePrimaryCtxGetState(state, gpu: i32, _flags: *mut u32, active: *mut i32) {
        *active = state.contexts.primaries.contains_key(&gpu).into();
    }
    fn cuCtxPushCurrent_v2(state, context: usize) {
        state.contexts.gpu(context);
        STACK.with_borrow_mut(|stack| stack.push(context));
    }
    fn cuCtxPopCurrent_v2(_state, context: *mut usize) {
        *context = STACK.with_borrow_mut(Vec::pop).expect("a context was pushed");
    }
    fn cuCtxSetCurrent(_state, context: usize) {
        STACK.with_borrow_mut(|stack| {
            stack.pop();
            stack.extend((context != 0).then_some(context));
        });
    }
    fn cuCtxGetCurrent(_state, context: *mut usize) {
        *context = STACK.with_borrow(|stack| stack.last().copied().unwrap_or(0));
    }
    fn cuCtxGetDevice(state, gpu: *mut i32) { *gpu = state.contexts.gpu(state.contexts.current()) }
    fn cuDeviceCanAccessPeer(state, can: *mut i32, from: i32, to: i32) {
        if direction_is("closed", from, to) {
            state.count("fired");
        }
        *can = (from != to && !direction_is("closed", from, to)).into();
    }
    fn cuCtxEnablePeerAccess(state, peer: usize, _flags: u32) {
        let (own, contexts) = (state.contexts.current(), &state.contexts);
        let (from, to) = (contexts.gpu(own), contexts.gpu(peer));
        let full = |gpu, other| contexts.peers_of(gpu).iter().filter(|&&peer| peer != other).count() >= MOST_PEERS;
        if from == to || direction_is("closed", from, to) {
            return 217;
        } else if full(from, to) || full(to, from) {
            state.count("fired");
            return 711;
        } else if !state.contexts.access.insert((own, peer)) {
            return 704;
        }
    }
}
