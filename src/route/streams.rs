//! The CUDA streams that one job holds.

use std::sync::{Arc, Mutex};

use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::driver::cuda::{Context, Mark, Stream};

/// The job's commands of one role in one context share a stream, so they end in the order enqueued.
#[derive(Clone, Copy, PartialEq)]
pub enum StreamRole {
    /// Commands that read the context's memory into a slot.
    Read,
    /// Commands that write the memory of the context with this ID.
    Write(u64),
}

impl StreamRole {
    /// For commands that treat the context's own memory in this way.
    pub fn within(context: &Context, direction: Direction) -> Self {
        if direction.is_write() { Self::Write(context.id) } else { Self::Read }
    }
}

#[derive(Default)]
pub struct Streams(Mutex<Vec<(StreamRole, Arc<Stream>)>>);

impl Streams {
    /// Also says whether the job has not used the stream before.
    pub fn get(&self, context: &Arc<Context>, role: StreamRole) -> Result<(Arc<Stream>, bool)> {
        let mut streams = lock(&self.0);
        let known =
            streams.iter().find(|known| (known.0, known.1.context.id) == (role, context.id));
        if let Some((_, stream)) = known {
            return Ok((stream.clone(), false));
        }
        let (_, stream) = streams.push_mut((role, Arc::new(Stream::take(context)?)));
        Ok((stream.clone(), true))
    }

    /// Makes the next `get` take a stream anew.
    pub fn forget(&self, stream: &Arc<Stream>) {
        lock(&self.0).retain(|known| !Arc::ptr_eq(&known.1, stream));
    }

    /// The ends of all the writes that the job has enqueued so far.
    pub fn mark_writes(&self) -> Result<Vec<Mark>> {
        let streams = lock(&self.0);
        let writing = streams.iter().filter(|(role, _)| *role != StreamRole::Read);
        writing.map(|(_, stream)| stream.mark()).collect()
    }

    pub fn release(&self) {
        lock(&self.0).clear();
    }
}
