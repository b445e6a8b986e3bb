//! One logical array, with a copy on each device that uses it.

use std::fmt;
use std::ops::{Range, RangeBounds};

use bytemuck::Pod;
use rangemap::{RangeMap, RangeSet};

use crate::api::buffer::Buffer;
use crate::api::buffer::extent::resolve;
use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::base::error::{Error, Result};
use crate::base::units::bytes_of;
use crate::schedule::transfer::Transfer;

/// An array that moves only its stale ranges, from [`Engine::replica`].
///
/// Declare each use, and then do it through the engine with the buffer that the declaration gives:
/// the engine's order makes it wait for what had to be fetched. Submit that work before the next
/// declaration.
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let (a, b) = (engine.open("0")?, engine.open("0")?);
/// let mut weights = engine.replica::<u8>(4)?;
/// weights.overwrite(&a, ..)?.write(&[1, 2, 3, 4])?;
/// assert_eq!(weights.read(&b, 1..3)?.to_vec()?, [2, 3]);
/// assert_eq!(weights.read(&b, ..)?.to_vec()?, [1, 2, 3, 4]);
/// assert_eq!((weights.counters().bytes_moved, weights.counters().bytes_saved), (4, 6));
/// # Ok::<(), clferry::Error>(())
/// ```
pub struct Replica<T> {
    len: usize,
    copies: Vec<Held<T>>,
    /// The elements that are no longer the zeros which a new copy starts with.
    written: RangeSet<usize>,
    counters: ReplicaCounters,
    engine: Engine,
}

struct Held<T> {
    buffer: Buffer<T>,
    stale: RangeSet<usize>,
    /// The elements that depend on a fetch which has not been seen to end.
    fetching: RangeMap<usize, Fetch>,
    /// How many ranges were left in `fetching` when all of it was last looked through.
    swept: usize,
}

#[derive(Clone)]
struct Fetch(Transfer);

impl PartialEq for Fetch {
    fn eq(&self, other: &Self) -> bool {
        std::sync::Arc::ptr_eq(&self.0.job, &other.0.job)
    }
}

impl<T> Held<T> {
    /// Forgets the fetches in `range` that have ended, and marks stale again what the failed ones were for.
    fn settle(&mut self, range: &Range<usize>) {
        let ended = self.fetching.overlapping(range).filter(|(_, fetch)| fetch.0.job.has_ended());
        let ended: Vec<_> = ended
            .map(|(elements, fetch)| (elements.clone(), fetch.0.job.has_succeeded()))
            .collect();
        for (elements, succeeded) in ended {
            self.fetching.remove(elements.clone());
            self.stale.extend((!succeeded).then_some(elements));
        }
    }

    fn wait_for_fetches(&self, range: &Range<usize>) -> Result<()> {
        self.fetching.overlapping(range).try_for_each(|(_, fetch)| fetch.0.wait().map(drop))
    }
}

/// What a [`Replica`] has done.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct ReplicaCounters {
    /// Bytes that were sent between devices.
    pub bytes_moved: u64,
    /// Bytes that were declared and needed no fetch.
    pub bytes_saved: u64,
}

impl Engine {
    /// `len` zeroed elements. No device has memory for them until it first uses them.
    pub fn replica<T: Pod>(&self, len: usize) -> Result<Replica<T>> {
        bytes_of::<T>(len)?;
        Ok(Replica {
            len,
            copies: Vec::new(),
            written: RangeSet::new(),
            counters: ReplicaCounters::default(),
            engine: self.clone(),
        })
    }
}

fn within(set: &RangeSet<usize>, range: &Range<usize>) -> Vec<Range<usize>> {
    set.overlapping(range)
        .map(|part| part.start.max(range.start)..part.end.min(range.end))
        .collect()
}

impl<T: Pod> Replica<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The bytes moved and saved so far.
    pub fn counters(&self) -> ReplicaCounters {
        self.counters
    }

    /// Declares a read. What is stale there is fetched, from the cheapest device that has it.
    ///
    /// If a fetch fails, so does the work that uses the buffer; declaring again fetches again.
    pub fn read(&mut self, device: &Device, range: impl RangeBounds<usize>) -> Result<Buffer<T>> {
        self.declare(device, range, true, false)
    }

    /// Declares a read and a write. The range becomes stale on all other devices, so this waits
    /// until what it needs has safely arrived; [`prefetch`](Self::prefetch) hides that.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let mut weights = engine.replica::<u8>(2)?;
    /// weights.overwrite(&a, ..)?.write(&[1, 2])?;
    /// weights.prefetch(&b, ..)?;
    /// weights.modify(&b, ..)?.slice(1..)?.write(&[9])?;
    /// weights.evict(&b)?; // sends the change to `a` first
    /// assert_eq!(weights.read(&a, ..)?.to_vec()?, [1, 9]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn modify(&mut self, device: &Device, range: impl RangeBounds<usize>) -> Result<Buffer<T>> {
        self.declare(device, range, true, true)
    }

    /// Declares a write of every element of the range, so nothing is fetched.
    pub fn overwrite(
        &mut self,
        device: &Device,
        range: impl RangeBounds<usize>,
    ) -> Result<Buffer<T>> {
        self.declare(device, range, false, true)
    }

    /// Begins to fetch a range that will be read later.
    pub fn prefetch(&mut self, device: &Device, range: impl RangeBounds<usize>) -> Result<()> {
        let (range, at) = (resolve(range, self.len)?, self.copy_on(device)?);
        self.fetch(at, &range).map(drop)
    }

    /// Drops a device's copy. What only it holds is first sent to the cheapest other device that
    /// has a copy, and waited for.
    ///
    /// # Errors
    /// [`Error::Invalid`] if there is such data and no such device; the copy is then kept, as it is
    /// if sending fails.
    pub fn evict(&mut self, device: &Device) -> Result<()> {
        let Some(at) = self.copies.iter().position(|copy| copy.buffer.device() == device) else {
            return Ok(());
        };
        for copy in &mut self.copies {
            copy.fetching.iter().for_each(|(_, fetch)| drop(fetch.0.wait()));
            copy.settle(&(0..self.len));
        }
        let others = || (0..self.copies.len()).filter(move |&other| other != at);
        let mut only_here = self.written.clone();
        for held in others()
            .flat_map(|other| self.copies[other].stale.gaps(&(0..self.len)).collect::<Vec<_>>())
        {
            only_here.remove(held);
        }
        if !only_here.is_empty() {
            let bytes = only_here.iter().map(|range| range.len() * size_of::<T>()).sum();
            let successor =
                self.by_cost(others().map(|other| (other, at, other)), bytes).first().copied();
            let successor = successor.ok_or_else(|| {
                Error::Invalid(
                    "this device has the only copy; use the replica on another first".into(),
                )
            })?;
            only_here.iter().try_for_each(|range| self.fetch(successor, range).map(drop))?;
            self.copies[successor].wait_for_fetches(&(0..self.len))?;
        }
        self.copies.remove(at);
        Ok(())
    }

    /// Whether reading these elements on `device` would have to fetch any.
    pub(crate) fn is_stale(&self, device: &Device, range: &Range<usize>) -> bool {
        let copy = self.copies.iter().find(|copy| copy.buffer.device() == device);
        copy.is_none_or(|copy| copy.stale.overlaps(range) || copy.fetching.overlaps(range))
    }

    /// Waits for every fetch to `device`, for a caller that uses the copy outside the engine's order.
    pub(crate) fn wait_for(&mut self, device: &Device, range: &Range<usize>) -> Result<()> {
        let at = self.copy_on(device)?;
        let waited = self.copies[at].wait_for_fetches(range);
        self.copies[at].settle(range);
        waited
    }

    fn declare(
        &mut self,
        device: &Device,
        range: impl RangeBounds<usize>,
        reads: bool,
        writes: bool,
    ) -> Result<Buffer<T>> {
        let (range, at) = (resolve(range, self.len)?, self.copy_on(device)?);
        let fetched = if reads { self.fetch(at, &range)? } else { 0 };
        self.counters.bytes_saved += ((range.len() - fetched) * size_of::<T>()) as u64;
        if writes && !range.is_empty() {
            if reads {
                // The other copies stop counting, so a failed fetch could not be made again.
                self.copies[at].wait_for_fetches(&range)?;
            }
            self.written.insert(range.clone());
            for (index, copy) in self.copies.iter_mut().enumerate() {
                if index == at {
                    copy.stale.remove(range.clone())
                } else {
                    copy.stale.insert(range.clone())
                }
                copy.fetching.remove(range.clone());
            }
        }
        self.copies[at].buffer.slice(range)
    }

    fn copy_on(&mut self, device: &Device) -> Result<usize> {
        self.engine.0.check_owns(&device.core)?;
        if let Some(at) = self.copies.iter().position(|copy| copy.buffer.device() == device) {
            return Ok(at);
        }
        self.copies.push(Held {
            buffer: device.alloc(self.len)?,
            stale: self.written.clone(),
            fetching: RangeMap::new(),
            swept: 0,
        });
        Ok(self.copies.len() - 1)
    }

    /// Each candidate is a name and the copies at both ends. The names come back cheapest first.
    fn by_cost(
        &self,
        candidates: impl Iterator<Item = (usize, usize, usize)>,
        bytes: usize,
    ) -> Vec<usize> {
        let storage = |at: usize| &*self.copies[at].buffer.extent.region.storage;
        let mut costs: Vec<_> = candidates
            .map(|(name, from, to)| {
                (self.engine.0.seconds([storage(from), storage(to)], bytes), name)
            })
            .collect();
        costs.sort_by(|a, b| a.0.total_cmp(&b.0));
        costs.into_iter().map(|(_, name)| name).collect()
    }

    /// Returns how many elements it sent for.
    fn fetch(&mut self, to: usize, range: &Range<usize>) -> Result<usize> {
        for copy in &mut self.copies {
            copy.settle(range);
            // Looking through all of them each time would make many pending fetches quadratic.
            if copy.fetching.len() > 2 * copy.swept + 16 {
                copy.settle(&(0..self.len));
                copy.swept = copy.fetching.len();
            }
        }
        let missing = |copies: &[Held<T>]| within(&copies[to].stale, range);
        let count = missing(&self.copies).iter().map(Range::len).sum();
        if count == 0 {
            return Ok(0);
        }
        let holders =
            (0..self.copies.len()).filter(|&from| from != to).map(|from| (from, from, to));
        for from in self.by_cost(holders, count * size_of::<T>()) {
            let (src, dst) = (&self.copies[from], &self.copies[to]);
            let sent: RangeSet<_> =
                missing(&self.copies).iter().flat_map(|gap| src.stale.gaps(gap)).collect();
            let fetch = match &sent.iter().cloned().collect::<Vec<_>>()[..] {
                [] => continue,
                [only] => self
                    .engine
                    .copy(&src.buffer.slice(only.clone())?, &dst.buffer.slice(only.clone())?)?,
                several => {
                    let mut batch = self.engine.batch();
                    several.iter().try_for_each(|part| {
                        batch.copy(&src.buffer, part.clone(), &dst.buffer, part.start)
                    })?;
                    batch.prepare()?.submit()?
                }
            };
            self.counters.bytes_moved += fetch.job.spec.bytes as u64;
            for part in sent {
                self.copies[to].stale.remove(part.clone());
                self.copies[to].fetching.insert(part, Fetch(fetch.clone()));
            }
        }
        Ok(count)
    }
}

impl<T> fmt::Debug for Replica<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replica")
            .field("len", &self.len)
            .field("copies", &self.copies.len())
            .finish()
    }
}
