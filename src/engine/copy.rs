//! Checks, plans and submits a copy.

use std::sync::Arc;

use super::Engine;
use crate::backend::info::DeviceInfo;
use crate::buffer::{Buffer, Endpoint, Extent};
use crate::error::{Error, Result};
use crate::peer::Link;
use crate::plan::cost::Tuning;
use crate::plan::method::{self, Method};
use crate::plan::route::{Candidate, Ends, Route, explain};
use crate::route::{self, Task};
use crate::schedule::{Class, Spec};
use crate::storage::{Storage, View};
use crate::sync::lock;
use crate::transfer::Transfer;

/// A copy that has been checked and planned, and has no place in the order yet.
#[derive(Clone)]
pub(crate) struct Planned {
    pub operation: &'static str,
    pub method: Method,
    pub src: View,
    pub dst: View,
    /// Set while the method counts on a peer route that has not been probed.
    pub proviso: Option<Box<(Link, Engine)>>,
}

impl Planned {
    /// The method, once any probe that it counts on has ended.
    async fn settle(&self, task: &Task) -> Result<Method> {
        let Some((link, engine)) = self.proviso.as_deref() else { return Ok(self.method) };
        task.until(|| Ok(link.is_settled().then_some(()))).await?;
        let method = engine.plan_copy(self.operation, self.src.clone(), self.dst.clone())?.method;
        task.takes(method.route, self.method.route);
        Ok(method)
    }

    /// As all of the task's work, or a part of it.
    pub async fn run(&self, task: &Task) -> Result<()> {
        route::copy(task, &self.src, &self.dst, self.settle(task).await?).await
    }
}

/// The ends, after waiting for a probe if they need one.
pub(super) fn settled(ends: impl Fn() -> (Ends, Option<Link>)) -> Ends {
    ends().1.inspect(Link::settle);
    ends().0
}

pub(super) fn pair_key(ends: [Option<&DeviceInfo>; 2]) -> [usize; 2] {
    ends.map(|info| info.map_or(0, |info| std::ptr::from_ref(info) as usize))
}

impl Engine {
    /// Submits a copy of all of `src` to `dst`, and returns at once.
    ///
    /// Either end may be any [`Endpoint`], or a slice of one. An empty copy succeeds and does nothing.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// let x = a.upload(&[1, 2, 3, 4])?;
    /// let y = b.alloc::<i32>(3)?;
    /// engine.copy(&x.slice(2..)?, &y.slice(..2)?)?;
    /// assert_eq!(y.to_vec()?, [3, 4, 0]); // waits for the copy
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::LengthMismatch`], [`Error::Overlap`], [`Error::WrongEngine`],
    /// [`Error::RouteUnavailable`], or [`Error::Limit`] with a million transfers pending.
    pub fn copy<T>(&self, src: &impl Endpoint<T>, dst: &impl Endpoint<T>) -> Result<Transfer> {
        self.copy_whole("copy", src.extent(), dst.extent())
    }

    pub(crate) fn copy_whole(
        &self,
        operation: &'static str,
        src: &Extent,
        dst: &Extent,
    ) -> Result<Transfer> {
        let (src, dst) = self.matched(src, dst)?;
        self.copy_views(operation, src.clone(), dst.clone())
    }

    /// How each route stands for a copy between two devices' buffers, and which it would take.
    ///
    /// It waits for the probe of a peer route that has not had one.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let (a, b) = (engine.open("0")?, engine.open("0")?);
    /// # let (x, y) = (a.alloc::<u8>(1 << 20)?, b.alloc::<u8>(1 << 20)?);
    /// for candidate in engine.explain(&x, &y)? {
    ///     println!("{}: {:?}, {}", candidate.route, candidate.estimate, candidate.reason);
    /// }
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn explain<T>(&self, src: &Buffer<T>, dst: &Buffer<T>) -> Result<Vec<Candidate>> {
        let (src, dst) = self.matched(&src.extent, &dst.extent)?;
        let (ends, tuning) =
            (settled(|| self.ends(src, dst)), self.tuning(&src.storage, &dst.storage));
        Ok(explain(&ends, src.len, &tuning, self.0.forced))
    }

    /// The bytes of two ends, if they are this engine's and equally long.
    pub(crate) fn matched<'a>(
        &self,
        src: &'a Extent,
        dst: &'a Extent,
    ) -> Result<(&'a View, &'a View)> {
        self.check_owns(&src.engine)?;
        self.check_owns(&dst.engine)?;
        if src.len != dst.len {
            return Err(Error::LengthMismatch { src: src.len, dst: dst.len });
        }
        Ok((&src.view, &dst.view))
    }

    pub(crate) fn tuning(&self, src: &Storage, dst: &Storage) -> Arc<Tuning> {
        lock(&self.0.tunings)
            .get(&pair_key([src.info(), dst.info()]))
            .unwrap_or(&self.0.untuned)
            .clone()
    }

    /// Also gives the link, if its peer route has yet to be probed.
    pub(super) fn ends(&self, src: &View, dst: &View) -> (Ends, Option<Link>) {
        let plain = src.storage.needs_window() || dst.storage.needs_window();
        self.ends_for(&src.storage, &dst.storage, src.len, plain)
    }

    /// As `ends`, for a copy of any length. `plain` is whether an end would need a window.
    pub(super) fn ends_for(
        &self,
        src: &Storage,
        dst: &Storage,
        bytes: usize,
        plain: bool,
    ) -> (Ends, Option<Link>) {
        let ends = src.towards(dst);
        match self.0.peers.between(src, dst, bytes, plain) {
            Some((peer, unsettled)) => (Ends { peer: Some(peer), ..ends }, unsettled),
            None => (ends, None),
        }
    }

    pub(crate) fn copy_views(
        &self,
        operation: &'static str,
        src: View,
        dst: View,
    ) -> Result<Transfer> {
        self.submit_copy(self.plan_copy(operation, src, dst)?)
    }

    pub(crate) fn plan_copy(
        &self,
        operation: &'static str,
        src: View,
        dst: View,
    ) -> Result<Planned> {
        self.plan_with(self.0.forced, operation, src, dst)
    }

    /// For a copy within one device that is only a step of something larger.
    pub(crate) fn plan_unforced(
        &self,
        operation: &'static str,
        src: View,
        dst: View,
    ) -> Result<Planned> {
        self.plan_with(None, operation, src, dst)
    }

    fn plan_with(
        &self,
        forced: Option<Route>,
        operation: &'static str,
        src: View,
        dst: View,
    ) -> Result<Planned> {
        if src.storage.root.id == dst.storage.root.id
            && src.access(false).conflicts_with(&dst.access(true))
        {
            return Err(Error::Overlap { first: src.in_root(), second: dst.in_root() });
        }
        let ((ends, unsettled), tuning) =
            (self.ends(&src, &dst), self.tuning(&src.storage, &dst.storage));
        let method = method::plan(&ends, src.len, &tuning, forced, self.pool().longest_slot())?;
        let counted_on =
            unsettled.filter(|_| matches!(method.route, Route::CudaPeer | Route::AmdPeer));
        let proviso = counted_on.map(|link| Box::new((link, self.clone())));
        Ok(Planned { operation, method, src, dst, proviso })
    }

    pub(crate) fn submit_copy(&self, copy: Planned) -> Result<Transfer> {
        let Planned { operation, method, src, dst, .. } = &copy;
        let (bytes, route) = (src.len, method.route);
        let class = Class::copy(src.storage.site(), dst.storage.site(), bytes);
        let accesses = if bytes > 0 {
            [src.access(false), dst.access(true)].into()
        } else {
            Default::default()
        };
        let earlier = route::EarlierWork::of([&src.storage, &dst.storage])?;
        self.submit(Spec { operation, route, bytes, class, accesses }, |task| async move {
            earlier.pass(&task).await?;
            if bytes == 0 {
                return Ok(());
            }
            copy.run(&task).await
        })
    }
}
