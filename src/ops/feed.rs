//! Prepares and uploads batches ahead of the code that consumes them.

use std::collections::VecDeque;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::sync_channel;
use std::thread::JoinHandle;

use bytemuck::Pod;

use crate::api::buffer::{Buffer, HostBuffer};
use crate::api::device::Device;
use crate::base::direction::Direction;
use crate::base::error::{BoxError, Error, Result};
use crate::base::process;
use crate::core::moves::Move;
use crate::schedule::transfer::Transfer;

const MAX_AHEAD: usize = 1024;

type Sent<T> = Result<(Buffer<T>, Transfer)>;

/// An iterator over batches that have arrived on a device, from [`Device::feed`].
///
/// It ends after its first error. Dropping it stops the feed, and waits for a call of the closure
/// that is under way.
pub struct Feed<T> {
    batches: Option<Box<dyn Iterator<Item = Sent<T>> + Send>>,
    thread: Option<JoinHandle<()>>,
}

impl Device {
    /// Calls `fill` over and over on a thread of its own, and uploads what it writes.
    ///
    /// `fill` is given `len` elements of pinned memory, which may hold an earlier batch. It returns
    /// how many it has filled, or 0 to end the feed. At most `ahead` batches are prepared before
    /// they are asked for. A batch's device memory is reused once all handles to it have dropped.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let mut rows = 1..=3;
    /// let feed = device.feed(4, 2, move |batch: &mut [u32]| {
    ///     Ok(rows.next().map_or(0, |row| {
    ///         batch.fill(row);
    ///         batch.len()
    ///     }))
    /// })?;
    /// for (row, batch) in (1..).zip(feed) {
    ///     assert_eq!(batch?.to_vec()?, [row; 4]);
    /// }
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] unless `ahead` is from 1 to 1024. An error or panic in `fill` comes out of
    /// the iterator, after the batches before it, as [`Error::Closure`] or [`Error::Panic`].
    pub fn feed<T: Pod>(
        &self,
        len: usize,
        ahead: usize,
        fill: impl FnMut(&mut [T]) -> Result<usize, BoxError> + Send + 'static,
    ) -> Result<Feed<T>> {
        self.start_feed(len, ahead, fill, true)
    }

    /// Unless `in_background`, each batch is filled and uploaded when it is asked for.
    pub(crate) fn start_feed<T: Pod>(
        &self,
        len: usize,
        ahead: usize,
        mut fill: impl FnMut(&mut [T]) -> Result<usize, BoxError> + Send + 'static,
        in_background: bool,
    ) -> Result<Feed<T>> {
        if !(1..=MAX_AHEAD).contains(&ahead) {
            return Err(Error::Invalid(format!(
                "{ahead} batches ahead is not from 1 to {MAX_AHEAD}"
            )));
        }
        let buffers = [self.alloc(len)?].into();
        // One is filled while the other is on the link.
        let hosts = [self.alloc_host(len)?, self.alloc_host(len)?];
        let mut producer =
            Producer { device: self.clone(), hosts, buffers, max_buffers: ahead + 2 };
        let batches = std::iter::from_fn(move || {
            let sent = catch_unwind(AssertUnwindSafe(|| producer.next(&mut fill)));
            sent.unwrap_or_else(|panic| Err(Error::from_panic(&*panic))).transpose()
        });
        if !in_background {
            return Ok(Feed { batches: Some(Box::new(batches)), thread: None });
        }
        // The batch that waits to be sent is ahead too.
        let (sender, receiver) = sync_channel(ahead - 1);
        let thread = std::thread::Builder::new().name("clferry-feed".into()).spawn(move || {
            for sent in batches {
                let has_failed = sent.is_err();
                if sender.send(sent).is_err() || has_failed {
                    break;
                }
            }
        });
        let thread = thread
            .map_err(|error| Error::Invalid(format!("cannot start a feed's thread: {error}")))?;
        Ok(Feed { batches: Some(Box::new(receiver.into_iter())), thread: Some(thread) })
    }
}

struct Producer<T> {
    device: Device,
    hosts: [HostBuffer<T>; 2],
    /// From the one that was used longest ago.
    buffers: VecDeque<Buffer<T>>,
    max_buffers: usize,
}

impl<T: Pod> Producer<T> {
    /// Fills a batch, and starts its upload. `None` is the end of the feed.
    fn next(
        &mut self,
        fill: impl FnOnce(&mut [T]) -> Result<usize, BoxError>,
    ) -> Result<Option<(Buffer<T>, Transfer)>> {
        self.hosts.swap(0, 1);
        let filled =
            self.hosts[0].write_with(fill)?.map_err(|error| Error::Closure(error.into()))?;
        if filled == 0 {
            return Ok(None);
        }
        let (host, batch) = (self.hosts[0].slice(..filled)?, self.free_buffer()?.slice(..filled)?);
        let upload = self
            .device
            .core
            .copy("copy", Move::linear(&host.extent.region, &batch.extent.region))?;
        Ok(Some((batch, upload)))
    }

    fn free_buffer(&mut self) -> Result<Buffer<T>> {
        let is_free = |buffer: &Buffer<T>| Arc::strong_count(&buffer.extent.region.storage) == 1;
        let mut found =
            self.buffers.iter().position(is_free).and_then(|at| self.buffers.remove(at));
        if found.is_none() && self.buffers.len() == self.max_buffers {
            // A consumer that only submits kernels would run ahead without bound, so wait for them.
            // If the buffer is still not free, the consumer is keeping it.
            let oldest = self.buffers.pop_front();
            oldest.iter().for_each(|old| {
                self.device.core.scheduler.drain(old.extent.region.access(Direction::Write), || ())
            });
            found = oldest.filter(is_free);
        }
        let buffer = found.map_or_else(|| self.device.alloc(self.hosts[0].len()), Ok)?;
        self.buffers.push_back(buffer.clone());
        Ok(buffer)
    }
}

impl<T> Iterator for Feed<T> {
    type Item = Result<Buffer<T>>;

    fn next(&mut self) -> Option<Self::Item> {
        let batches = self.batches.as_mut()?;
        let Some(sent) =
            process::refuse_if_forked().map_or_else(|error| Some(Err(error)), |()| batches.next())
        else {
            self.batches = None;
            return None;
        };
        let arrived = sent.and_then(|(batch, upload)| upload.wait().map(|_| batch));
        Some(arrived.inspect_err(|_| self.batches = None))
    }
}

impl<T> Drop for Feed<T> {
    fn drop(&mut self) {
        self.batches = None;
        match self.thread.take() {
            // The thread does not exist in a forked child.
            Some(thread) if !process::is_forked() => drop(thread.join()),
            other => std::mem::forget(other),
        }
    }
}

impl<T> fmt::Debug for Feed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Feed").finish_non_exhaustive()
    }
}
