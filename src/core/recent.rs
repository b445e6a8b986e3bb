//! Keeps the app's contexts that were used last, so that the next call finds our queues, kernels and
//! scratch buffers there.
//!
//! OpenCL does not tell us when an app is done with a context, and keeping one keeps its device
//! memory. So few are kept at first. Each time the app comes back to one that was let go, one more is.
//! Each time the oldest turns out to have been released by the app, one fewer is, so that released
//! contexts never pile up.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use crate::base::sync::lock;
use crate::core::flow::Scratch;
use crate::driver::opencl::Context;

const KEPT_AT_FIRST: usize = 8;
const MAX_EXTRA: usize = 248;

#[derive(Default)]
pub struct RecentContexts(Mutex<State>);

#[derive(Default)]
struct State {
    /// The last used comes first. Each of the app's contexts has an entry for each device used in it,
    /// which holds our `Context` and the scratch memory of C's reductions there.
    kept: VecDeque<Vec<Arc<Scratch>>>,
    /// How many more than `KEPT_AT_FIRST` are kept.
    extra: usize,
    /// The handles that were let go while the app still held them.
    evicted: VecDeque<usize>,
}

impl State {
    fn take(&mut self, context: *mut c_void) -> Option<Vec<Arc<Scratch>>> {
        self.kept.remove(self.kept.iter().position(|known| known[0].context.raw() == context)?)
    }

    /// Takes the oldest context, if too many are kept.
    fn take_surplus(&mut self) -> Option<Vec<Arc<Scratch>>> {
        if self.kept.len() > KEPT_AT_FIRST + self.extra { self.kept.pop_back() } else { None }
    }
}

impl RecentContexts {
    /// Marks the context as the last one used, and returns its scratch memory.
    pub fn touch(&self, context: &Arc<Context>) -> Arc<Scratch> {
        let mut state = lock(&self.0);
        let mut entries = state.take(context.raw()).unwrap_or_default();
        if entries.is_empty()
            && let Some(at) = state.evicted.iter().position(|&old| old == context.raw() as usize)
        {
            state.evicted.remove(at);
            state.extra = (state.extra + 1).min(MAX_EXTRA);
        }
        let known = entries.iter().find(|known| known.context.id == context.id).cloned();
        let scratch =
            known.unwrap_or_else(|| entries.push_mut(Scratch::new(context).into()).clone());
        state.kept.push_front(entries);
        while let Some(oldest) = state.take_surplus() {
            drop(state);
            self.evict(oldest);
            state = lock(&self.0);
        }
        scratch
    }

    /// A context that goes with our last reference is not remembered, since the driver may give its
    /// handle to a new one. That can still happen to one that is remembered, and then looks as if the
    /// app had come back.
    fn evict(&self, entries: Vec<Arc<Scratch>>) {
        let (handle, watch) = (entries[0].context.raw() as usize, entries[0].context.watch());
        drop(entries);
        let is_still_held = watch.is_ok_and(|watch| watch.has_other_holders());
        let mut state = lock(&self.0);
        if is_still_held {
            state.evicted.push_front(handle);
            state.evicted.truncate(MAX_EXTRA);
        } else {
            state.extra = state.extra.saturating_sub(1);
        }
    }

    pub fn forget(&self, context: *mut c_void) {
        let mut state = lock(&self.0);
        state.evicted.retain(|&old| old != context as usize);
        let forgotten = state.take(context);
        drop(state);
        drop(forgotten);
    }
}
