//! Host copies, shared among the engine's own threads.
#![allow(unsafe_code)]

use std::future::poll_fn;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::Poll;

use crate::base::sync::poll_again;
use crate::base::units::KIB;

/// What one thread copies at a time: about as long as it takes to wake another.
pub const PART: usize = 256 * KIB;

/// With fewer helpers than this, the polling thread's core is needed for copying too.
const PLENTY: usize = 4;

pub struct Threads {
    helpers: usize,
    pool: OnceLock<Option<rayon::ThreadPool>>,
}

impl Threads {
    /// `count` includes the thread that polls. The others start on first use.
    pub fn new(count: usize) -> Self {
        Self { helpers: count.saturating_sub(1), pool: OnceLock::new() }
    }

    fn pool(&self) -> Option<&rayon::ThreadPool> {
        let start = || {
            let builder = rayon::ThreadPoolBuilder::new().num_threads(self.helpers);
            let pool = builder.thread_name(|i| format!("clferry-copy-{i}")).build();
            pool.inspect_err(|error| log::warn!("copying on one thread: {error}")).ok()
        };
        self.pool.get_or_init(|| (self.helpers > 0).then(start).flatten()).as_ref()
    }

    /// Calls `part` with each number below `parts`, and `progressed` after each call on this thread.
    pub async fn for_each(
        &self,
        parts: usize,
        part: &(dyn Fn(usize) + Sync),
        progressed: impl Fn(),
    ) {
        if parts <= 1 {
            return (0..parts).for_each(part);
        }
        // SAFETY: only the lifetime changes. `part` is called only for a claimed number, and
        // `Joined` lets neither this call nor an unwinding end before each such call has. The
        // future is leaked only whole, with everything that `part` borrows.
        let part = unsafe { std::mem::transmute::<&(dyn Fn(usize) + Sync), Part>(part) };
        let (next, done, helped) = Default::default();
        let work = Joined(Arc::new(Work { part, parts, next, done, helped }));
        if let Some(pool) = self.pool() {
            for _ in 0..self.helpers.min(parts - 1) {
                let work = work.0.clone();
                pool.spawn(move || {
                    work.helped.store(true, Relaxed);
                    while work.do_part() {}
                });
            }
        }
        poll_fn(|context| {
            // Copying here delays the commands of other chunks, so it is left to the helpers once
            // one of them has woken up.
            let needed = self.helpers < PLENTY || !work.0.helped.load(Relaxed);
            if needed && work.0.do_part() {
                progressed();
            }
            if work.0.done.load(Acquire) == parts { Poll::Ready(()) } else { poll_again(context) }
        })
        .await;
    }
}

type Part = *const (dyn Fn(usize) + Sync);

struct Work {
    part: Part,
    parts: usize,
    next: AtomicUsize,
    done: AtomicUsize,
    helped: AtomicBool,
}

// SAFETY: `part` points at a closure that is `Sync`.
unsafe impl Send for Work {}
// SAFETY: as above.
unsafe impl Sync for Work {}

impl Work {
    fn do_part(&self) -> bool {
        struct Done<'a>(&'a AtomicUsize);
        impl Drop for Done<'_> {
            fn drop(&mut self) {
                self.0.fetch_add(1, Release);
            }
        }

        let index = self.next.fetch_add(1, Relaxed);
        if index < self.parts {
            let _done = Done(&self.done);
            // SAFETY: a claimed part that is not yet done keeps `Joined`, and so the closure.
            unsafe { (*self.part)(index) };
        }
        index < self.parts
    }
}

/// On drop, withdraws the parts that nobody has claimed and waits for the rest.
struct Joined(Arc<Work>);

impl Drop for Joined {
    fn drop(&mut self) {
        let claimed = self.0.next.fetch_add(self.0.parts, Relaxed).min(self.0.parts);
        while self.0.done.load(Acquire) < claimed {
            std::thread::yield_now();
        }
    }
}
