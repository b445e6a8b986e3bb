//! Collectives over a group of devices: what each one asks of its buffers, and the flows it makes.

mod flow;
mod reduction;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use self::flow::{Flow, Fold};
pub use self::reduction::{Number, Reduction};
use crate::backend::spares::Spares;
use crate::buffer::{Buffer, Endpoint, Extent};
use crate::device::Device;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::storage::View;
use crate::sync::unique_id;
use crate::transfer::Transfer;
use crate::units::MIB;

/// Devices that take part in collectives together, from [`Engine::group`].
///
/// Each collective is submitted as one [`Transfer`], whose report counts the bytes of all its
/// copies and names one pair's route. A list of buffers has one for each device, in the group's
/// order. A destination may be the very source that it would be filled from; any other overlap is
/// refused, as are lengths that do not fit, before anything moves.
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
pub struct Group(Arc<Shared>);

struct Shared {
    id: u64,
    members: Vec<Participant>,
    engine: Engine,
}

struct Participant {
    device: Device,
    scratch: Spares<View>,
}

impl Engine {
    /// A group of one or more devices, of any vendors. It keeps up to 128 MiB of scratch memory on
    /// each that has computed a reduction.
    pub fn group(&self, devices: &[Device]) -> Result<Group> {
        if devices.is_empty() {
            return Err(Error::Invalid("a group needs a device".into()));
        }
        devices.iter().try_for_each(|device| self.check_owns(&device.engine))?;
        Ok(Group::new(self, devices))
    }
}

impl Group {
    /// With no device it can only broadcast within host memory.
    pub(crate) fn new(engine: &Engine, devices: &[Device]) -> Self {
        let join = |device: &Device| Participant {
            device: device.clone(),
            scratch: Spares::keeping(128 * MIB),
        };
        Self(Arc::new(Shared {
            id: unique_id(),
            members: devices.iter().map(join).collect(),
            engine: engine.clone(),
        }))
    }
}

fn same_length(src: usize, dst: usize) -> Result<()> {
    if src == dst { Ok(()) } else { Err(Error::LengthMismatch { src, dst }) }
}

/// `whole`, cut into consecutive parts of these lengths, which must add up to its own.
fn split<T>(
    whole: &Extent,
    lens: impl Iterator<Item = usize> + Clone,
    is_source: bool,
) -> Result<Vec<View>> {
    let (total, mut at) = (lens.clone().sum(), 0);
    if is_source { same_length(whole.len, total) } else { same_length(total, whole.len) }?;
    let part = |len| {
        at += len;
        elements::<T>(whole, at - len..at)
    };
    Ok(lens.map(part).collect())
}

fn elements<T>(extent: &Extent, range: Range<usize>) -> View {
    extent.view.part(range.start * size_of::<T>(), range.len() * size_of::<T>())
}

fn views(extents: &[&Extent]) -> Vec<View> {
    extents.iter().map(|extent| extent.view.clone()).collect()
}

impl Group {
    /// The part of `0..len` that falls to the device at `rank` when it is shared out evenly. Where
    /// it does not divide, the first devices get one element more.
    pub fn share(&self, len: usize, rank: usize) -> Range<usize> {
        let count = self.0.members.len();
        let start = |rank: usize| rank.min(count) * (len / count) + rank.min(len % count);
        start(rank)..start(rank.saturating_add(1))
    }

    fn each<'a, T>(&self, buffers: &'a [Buffer<T>]) -> Result<Vec<&'a Extent>> {
        let (given, members) = (buffers.len(), &self.0.members);
        if given != members.len() {
            return Err(Error::Invalid(format!(
                "{given} buffers were given to a group of {}",
                members.len()
            )));
        }
        let check = |(rank, buffer): (usize, &'a Buffer<T>)| match self.one(buffer)? {
            extent if extent.view.storage.site() == members[rank].device.context.id => Ok(extent),
            _ => Err(Error::Invalid(format!("buffer {rank} is not on the group's device {rank}"))),
        };
        buffers.iter().enumerate().map(check).collect()
    }

    fn one<'a, T>(&self, end: &'a impl Endpoint<T>) -> Result<&'a Extent> {
        self.0.engine.check_owns(&end.extent().engine).map(|()| end.extent())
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
        self.broadcast_extents(self.one(src)?, &self.each(dsts)?)
    }

    pub(crate) fn broadcast_extents(&self, src: &Extent, dsts: &[&Extent]) -> Result<Transfer> {
        dsts.iter().try_for_each(|dst| same_length(src.len, dst.len))?;
        self.submit("broadcast", vec![Flow::copy(src.view.clone(), views(dsts))])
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
        let dsts = self.each(dsts)?;
        let parts = split::<T>(self.one(src)?, dsts.iter().map(|dst| dst.len), true)?;
        self.submit(
            "scatter",
            parts
                .into_iter()
                .zip(views(&dsts))
                .map(|(part, dst)| Flow::copy(part, vec![dst]))
                .collect(),
        )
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
        self.join::<T>("gather", &self.each(srcs)?, &[self.one(dst)?])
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
        self.join::<T>("all-gather", &self.each(srcs)?, &self.each(dsts)?)
    }

    fn join<T>(
        &self,
        operation: &'static str,
        srcs: &[&Extent],
        dsts: &[&Extent],
    ) -> Result<Transfer> {
        let cut = |dst: &&Extent| split::<T>(dst, srcs.iter().map(|src| src.len), false);
        let parts: Vec<_> = dsts.iter().map(cut).collect::<Result<_>>()?;
        let flow = |(rank, src): (usize, View)| {
            Flow::copy(src, parts.iter().map(|of_dst| of_dst[rank].clone()).collect())
        };
        self.submit(operation, views(srcs).into_iter().enumerate().map(flow).collect())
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
        let (srcs, mut flows) = (self.each(srcs)?, Vec::new());
        for (rank, dst) in self.each(dsts)?.into_iter().enumerate() {
            let shares = srcs.iter().map(|src| self.share(src.len, rank));
            let parts = split::<T>(dst, shares.clone().map(|share| share.len()), false)?;
            let sent = srcs.iter().zip(shares).map(|(src, share)| elements::<T>(src, share));
            flows.extend(sent.zip(parts).map(|(src, part)| Flow::copy(src, vec![part])));
        }
        self.submit("all-to-all", flows)
    }

    /// Combines `srcs`, element by element, into `dst`, which is on one of the group's devices.
    ///
    /// Each element is computed once, in a fixed order, so a rerun gives the same bits. The first
    /// use of an operation and type on a device builds a kernel, before the call returns.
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
    /// [`Error::Invalid`] for `f64` on a device without double precision.
    pub fn reduce<T: Number>(
        &self,
        reduction: Reduction,
        srcs: &[Buffer<T>],
        dst: &Buffer<T>,
    ) -> Result<Transfer> {
        let member = self.0.members.iter().position(|member| member.device == *dst.device());
        let member = member.ok_or_else(|| {
            Error::Invalid("the destination is on none of the group's devices".into())
        })?;
        let (srcs, dst) = (self.alike(srcs)?, self.one(dst)?);
        same_length(srcs[0].len, dst.len)?;
        self.submit(
            "reduce",
            vec![self.fold::<T>(reduction, &srcs, 0..dst.len, member, views(&[dst]))?],
        )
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
        let (srcs, dsts, mut at) = (self.alike(srcs)?, self.each(dsts)?, 0);
        same_length(srcs[0].len, dsts.iter().map(|dst| dst.len).sum())?;
        let flow = |(rank, dst): (usize, &Extent)| {
            at += dst.len;
            self.fold::<T>(reduction, &srcs, at - dst.len..at, rank, views(&[dst]))
        };
        self.submit(
            "reduce-scatter",
            dsts.into_iter().enumerate().map(flow).collect::<Result<_>>()?,
        )
    }

    /// As [`reduce`](Self::reduce), with the same bits in each of `dsts`. Each device computes its
    /// [`share`](Self::share) and sends that to all.
    pub fn all_reduce<T: Number>(
        &self,
        reduction: Reduction,
        srcs: &[Buffer<T>],
        dsts: &[Buffer<T>],
    ) -> Result<Transfer> {
        let (srcs, dsts) = (self.alike(srcs)?, self.each(dsts)?);
        dsts.iter().try_for_each(|dst| same_length(srcs[0].len, dst.len))?;
        let flow = |rank| {
            let share = self.share(srcs[0].len, rank);
            let parts = dsts.iter().map(|dst| elements::<T>(dst, share.clone())).collect();
            self.fold::<T>(reduction, &srcs, share, rank, parts)
        };
        self.submit("all-reduce", (0..srcs.len()).map(flow).collect::<Result<_>>()?)
    }

    fn alike<'a, T>(&self, srcs: &'a [Buffer<T>]) -> Result<Vec<&'a Extent>> {
        let srcs = self.each(srcs)?;
        srcs.iter().try_for_each(|src| same_length(src.len, srcs[0].len)).map(|()| srcs)
    }

    fn fold<T: Number>(
        &self,
        reduction: Reduction,
        srcs: &[&Extent],
        range: Range<usize>,
        member: usize,
        dsts: Vec<View>,
    ) -> Result<Flow> {
        let kernel = reduction.kernel::<T>(&self.0.members[member].device)?;
        let srcs = srcs.iter().map(|src| elements::<T>(src, range.clone())).collect();
        Ok(Flow { srcs, dsts, fold: Some(Fold { member, kernel, element: size_of::<T>() }) })
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.members.iter().map(|member| &member.device)).finish()
    }
}
