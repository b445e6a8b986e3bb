//! Keeps the app's contexts that were used last, so that the next call finds our queues, kernels and
//! scratch buffers there.
//!
//! OpenCL does not tell us when an app is done with a context, and keeping one keeps its device
//! memory. So only a few are kept.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use crate::base::sync::lock;
use crate::core::reducer::Scratch;
use crate::driver::list::devices;
use crate::driver::opencl::Context;

/// For each device that has been used in one of the app's contexts, our `Context` and the scratch
/// memory of C's reductions there.
type Entries = Vec<Arc<Scratch>>;

/// The context that was used last comes first.
#[derive(Default)]
pub struct RecentContexts(Mutex<VecDeque<Entries>>);

/// An app with a context or two for each device never loses one.
fn max_kept() -> usize {
    (2 * devices().map_or(0, <[_]>::len)).max(8)
}

fn take(kept: &mut VecDeque<Entries>, context: *mut c_void) -> Option<Entries> {
    let position = kept.iter().position(|entries| entries[0].context.raw() == context)?;
    kept.remove(position)
}

impl RecentContexts {
    /// Marks the context as the last one used, and returns its scratch memory.
    pub fn touch(&self, context: &Arc<Context>) -> Arc<Scratch> {
        let mut kept = lock(&self.0);
        let mut entries = take(&mut kept, context.raw()).unwrap_or_default();
        let scratch = match entries.iter().find(|known| known.context.id == context.id) {
            Some(known) => known.clone(),
            None => entries.push_mut(Scratch::new(context).into()).clone(),
        };
        kept.push_front(entries);
        let oldest = if kept.len() > max_kept() { kept.pop_back() } else { None };
        // Releasing a context calls its driver, which must not happen under the lock.
        drop(kept);
        drop(oldest);
        scratch
    }

    pub fn forget(&self, context: *mut c_void) {
        let forgotten = take(&mut lock(&self.0), context);
        drop(forgotten);
    }
}
