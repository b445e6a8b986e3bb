//! A point in the app's own work, which a job waits for before it begins.

use std::sync::Arc;

use smallvec::SmallVec;

use super::cuda;
use super::opencl::{Event, Queue};
use crate::base::error::Result;

pub type Marks = SmallVec<[Mark; 2]>;

pub enum Mark {
    Event(Event),
    Stream(cuda::Mark),
    /// A queue of a driver that takes one thread at a time. Its flush may run the whole queue, so it is
    /// marked only once the app waits.
    Deferred(Arc<Queue>),
}

impl Mark {
    /// The end of the work that is in an app's queue.
    pub fn of_queue(queue: &Arc<Queue>) -> Result<Self> {
        if queue.info().quirks.single_threaded {
            return Ok(Self::Deferred(queue.clone()));
        }
        queue.marker().map(Self::Event)
    }

    /// Whether the work must keep away from the driver unless the app is in one of our calls.
    pub fn is_deferred(&self) -> bool {
        matches!(self, Self::Deferred(_))
    }

    /// It is an error if the app's work has failed.
    pub fn has_passed(&mut self) -> Result<bool> {
        match self {
            Self::Event(event) => event.is_complete(),
            Self::Stream(mark) => mark.has_passed(),
            Self::Deferred(queue) => {
                *self = Self::Event(queue.marker()?);
                self.has_passed()
            }
        }
    }
}
