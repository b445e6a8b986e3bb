//! How a job on CUDA memory stands behind the app's streams.
//!
//! Such a job does not wait for the app's earlier work. Its own streams do, so its reads run right behind
//! the app's kernels. If the caller *joins* it, the job detaches once its last write is enqueued, and the
//! app's streams then wait for the job's. What is left of the job is its *tail*.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use crate::base::error::Result;
use crate::base::sync::lock;
use crate::driver::cuda::{AppStream, Mark};

pub struct AppStreams {
    state: Mutex<State>,
    /// Each destination byte that no command has been enqueued for, and each message with another rank
    /// that still needs the host, counts one.
    outstanding: AtomicUsize,
    is_joining: AtomicBool,
}

#[derive(Default)]
struct State {
    streams: Vec<AppStream>,
    /// The app's earlier work, and the tails of earlier jobs on the same bytes.
    marks: Arc<Vec<Mark>>,
}

impl AppStreams {
    /// Follows the work that the streams hold now.
    pub fn new(streams: &[AppStream], outstanding: usize) -> Result<Self> {
        let marks = Arc::new(streams.iter().map(AppStream::mark).collect::<Result<_>>()?);
        let state = Mutex::new(State { streams: streams.to_vec(), marks });
        Ok(Self { state, outstanding: outstanding.into(), is_joining: false.into() })
    }

    /// What each of the job's streams must wait for.
    pub fn marks(&self) -> Arc<Vec<Mark>> {
        lock(&self.state).marks.clone()
    }

    /// For a job that has not begun.
    pub fn add_marks(&self, marks: Vec<Mark>) {
        Arc::get_mut(&mut lock(&self.state).marks).expect("the job has not begun").extend(marks);
    }

    pub fn note_enqueued(&self, count: usize) {
        self.outstanding.fetch_sub(count, SeqCst);
    }

    pub fn begin_joining(&self) {
        self.is_joining.store(true, SeqCst);
    }

    /// Whether the caller joins the job, and the devices can do the rest of it by themselves.
    pub fn may_detach(&self) -> bool {
        self.is_joining.load(SeqCst) && self.outstanding.load(SeqCst) == 0
    }

    /// Makes the later work in the app's streams wait for the marks.
    pub fn hold_streams(&self, marks: &[Mark]) -> Result<()> {
        lock(&self.state).streams.iter().try_for_each(|stream| stream.follow(marks))
    }

    /// The app may destroy its context once the job has ended, and a caller's handle keeps the task longer.
    pub fn release(&self) {
        *lock(&self.state) = State::default();
    }
}
