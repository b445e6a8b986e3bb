//! Collectives over a group of devices, on typed buffers.

pub(crate) mod flows;
mod number;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

pub use self::number::Number;
use crate::api::buffer::extent::Extent;
use crate::api::buffer::{Buffer, Endpoint};
use crate::api::device::Device;
use crate::api::engine::Engine;
use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::core::moves::Moves;
use crate::core::reducer::{Reducer, Scratch};
use crate::planner::arithmetic::{Arithmetic, Reduction};
use crate::schedule::transfer::Transfer;

/// Devices that take part in collectives together, from [`Engine::group`].
///
/// Each collective is submitted as one [`Transfer`], whose report counts the bytes of all its
/// copies and names one pair's route. A list of buffers has one for each device, in the group's
/// order. A destination may be the very source that it would be filled from; any other overlap is
/// refused, as are lengths that do not fit, before anything moves.
///
/// If a device or a buffer came from an app's [`Queue`](crate::Queue), the collective acts like a command
/// in that queue: it starts after the queue's earlier work, and the call returns when it has ended.
///
/// ```
/// use clferry::Reduction;
/// # let engine = clferry::Engine::new()?;
/// # let devices = [engine.open("0")?, engine.open("0")?];
/// let group = engine.group(&devices)?;
/// let gradients = [devices[0].upload(&[1.0f32, 2.0])?, devices[1].upload(&[10.0f32, 20.0])?];
/// group.all_reduce(Reduction::Sum, &gradients, &gradients)?;
/// assert_eq!(gradients[1].to_vec()?, [11.0, 22.0]);
/// # Ok::<(), clferry::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    members: Arc<[Member]>,
    core: Arc<Core>,
}

struct Member {
    device: Device,
    scratch: Arc<Scratch>,
}

impl Engine {
    /// A group of one or more devices, of any vendors. It keeps up to 128 MiB of scratch memory on
    /// each that has computed a reduction.
    pub fn group(&self, devices: &[Device]) -> Result<Group> {
        if devices.is_empty() {
            return Err(Error::Invalid("a group needs a device".into()));
        }
        devices.iter().try_for_each(|device| self.0.check_owns(&device.core))?;
        let join = |device: &Device| Member {
            device: device.clone(),
            scratch: Scratch::new(&device.context).into(),
        };
        Ok(Group { members: devices.iter().map(join).collect(), core: self.0.clone() })
    }
}

impl Group {
    /// The part of `0..len` that falls to the device at `rank` when it is shared out evenly. Where
    /// it does not divide, the first devices get one element more.
    pub fn share(&self, len: usize, rank: usize) -> Range<usize> {
        crate::planner::chunks::share(len, rank, self.members.len())
    }

    fn each<'a, T>(&self, buffers: &'a [Buffer<T>]) -> Result<Vec<&'a Extent>> {
        let (given, members) = (buffers.len(), &self.members);
        if given != members.len() {
            return Err(Error::Invalid(format!(
                "{given} buffers were given to a group of {}",
                members.len()
            )));
        }
        let check = |(rank, buffer): (usize, &'a Buffer<T>)| match self.one(buffer)? {
            extent if extent.region.storage.context_id() == members[rank].device.context.id => {
                Ok(extent)
            }
            _ => Err(Error::Invalid(format!("buffer {rank} is not on the group's device {rank}"))),
        };
        buffers.iter().enumerate().map(check).collect()
    }

    fn one<'a, T>(&self, end: &'a impl Endpoint<T>) -> Result<&'a Extent> {
        self.core.check_owns(&end.extent().core).map(|()| end.extent())
    }

    fn submit(&self, mut moves: Moves) -> Result<Transfer> {
        let queues = self.members.iter().filter_map(|member| member.device.app_queue.as_ref());
        queues.for_each(|queue| moves.add_queue(queue));
        self.core.start_plan(self.core.prepare(&moves)?)
    }

    fn reducer<T: Number>(&self, reduction: Reduction, rank: usize) -> Result<Reducer> {
        Reducer::with_scratch(
            &self.core,
            &self.members[rank].scratch,
            Arithmetic::new(reduction, T::DATA_TYPE)?,
        )
    }

    /// Copies `src`, which may be anywhere, to each of `dsts`. Staged, it is read only once.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let copies = [a.alloc::<i32>(2)?, b.alloc(2)?];
    /// group.broadcast(&a.upload(&[1, 2])?, &copies)?;
    /// assert_eq!(copies[1].to_vec()?, [1, 2]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn broadcast<T>(&self, src: &impl Endpoint<T>, dsts: &[Buffer<T>]) -> Result<Transfer> {
        self.submit(flows::broadcast(self.one(src)?, &self.each(dsts)?)?)
    }

    /// Cuts `src` into consecutive parts, as long as each of `dsts`, and copies them there.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let parts = [a.alloc::<i32>(1)?, b.alloc(2)?];
    /// group.scatter(&a.upload(&[1, 2, 3])?, &parts)?;
    /// assert_eq!(parts[1].to_vec()?, [2, 3]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn scatter<T>(&self, src: &impl Endpoint<T>, dsts: &[Buffer<T>]) -> Result<Transfer> {
        self.submit(flows::scatter(self.one(src)?, &self.each(dsts)?)?)
    }

    /// Joins `srcs`, one after the other, in `dst`.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let whole = a.alloc(3)?;
    /// group.gather(&[a.upload(&[1])?, b.upload(&[2, 3])?], &whole)?;
    /// assert_eq!(whole.to_vec()?, [1, 2, 3]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn gather<T>(&self, srcs: &[Buffer<T>], dst: &impl Endpoint<T>) -> Result<Transfer> {
        self.submit(flows::gather("gather", &self.each(srcs)?, &[self.one(dst)?])?)
    }

    /// Joins `srcs`, one after the other, in each of `dsts`.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let wholes = [a.alloc(3)?, b.alloc(3)?];
    /// group.all_gather(&[a.upload(&[1])?, b.upload(&[2, 3])?], &wholes)?;
    /// assert_eq!(wholes[1].to_vec()?, [1, 2, 3]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn all_gather<T>(&self, srcs: &[Buffer<T>], dsts: &[Buffer<T>]) -> Result<Transfer> {
        self.submit(flows::gather("all-gather", &self.each(srcs)?, &self.each(dsts)?)?)
    }

    /// Gives each device its [`share`](Self::share) of every source, joined in the sources' order.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let columns = [a.alloc(2)?, b.alloc(2)?];
    /// group.all_to_all(&[a.upload(&[1, 2])?, b.upload(&[3, 4])?], &columns)?;
    /// assert_eq!(columns[0].to_vec()?, [1, 3]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn all_to_all<T>(&self, srcs: &[Buffer<T>], dsts: &[Buffer<T>]) -> Result<Transfer> {
        self.submit(flows::all_to_all(&self.each(srcs)?, &self.each(dsts)?)?)
    }

    /// Combines `srcs`, element by element, into `dst`, which is on one of the group's devices.
    ///
    /// Each element is computed once, in a fixed order, so a rerun gives the same bits. The first
    /// use of a type on a device builds a kernel, before the call returns.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let (srcs, most) = ([a.upload(&[1, 4])?, b.upload(&[3, 2])?], b.alloc(2)?);
    /// group.reduce(clferry::Reduction::Max, &srcs, &most)?;
    /// assert_eq!(most.to_vec()?, [3, 4]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Invalid`] for `f64` on a device without double precision, or for a mean of integers.
    pub fn reduce<T: Number>(
        &self,
        reduction: Reduction,
        srcs: &[Buffer<T>],
        dst: &Buffer<T>,
    ) -> Result<Transfer> {
        let member = self.members.iter().position(|member| member.device == *dst.device());
        let member = member.ok_or_else(|| {
            Error::Invalid("the destination is on none of the group's devices".into())
        })?;
        let reducer = |_| self.reducer::<T>(reduction, member);
        self.submit(flows::reduce_scatter("reduce", &self.each(srcs)?, &[self.one(dst)?], reducer)?)
    }

    /// As [`reduce`](Self::reduce), with the result cut into consecutive parts as long as `dsts`.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let group = engine.group(&[a.clone(), b.clone()])?;
    /// let (srcs, parts) = ([a.upload(&[1, 2])?, b.upload(&[10, 20])?], [a.alloc(1)?, b.alloc(1)?]);
    /// group.reduce_scatter(clferry::Reduction::Sum, &srcs, &parts)?;
    /// assert_eq!(parts[1].to_vec()?, [22]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn reduce_scatter<T: Number>(
        &self,
        reduction: Reduction,
        srcs: &[Buffer<T>],
        dsts: &[Buffer<T>],
    ) -> Result<Transfer> {
        let reducer = |rank| self.reducer::<T>(reduction, rank);
        self.submit(flows::reduce_scatter(
            "reduce-scatter",
            &self.each(srcs)?,
            &self.each(dsts)?,
            reducer,
        )?)
    }

    /// As [`reduce`](Self::reduce), with the same bits in each of `dsts`. Each device computes its
    /// [`share`](Self::share) and sends that to all.
    pub fn all_reduce<T: Number>(
        &self,
        reduction: Reduction,
        srcs: &[Buffer<T>],
        dsts: &[Buffer<T>],
    ) -> Result<Transfer> {
        let reducer = |rank| self.reducer::<T>(reduction, rank);
        self.submit(flows::all_reduce(&self.each(srcs)?, &self.each(dsts)?, reducer)?)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.members.iter().map(|member| &member.device)).finish()
    }
}
