//! Asynchronous transfers of borrowed host slices.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;

use crate::api::batch::PreparedBatch;
use crate::api::buffer::Endpoint;
use crate::api::buffer::extent::Extent;
use crate::api::engine::Engine;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::core::Core;
use crate::schedule::transfer::Transfer;

/// Submits transfers that borrow host memory for `'env`; see [`Engine::scope`].
pub struct Scope<'env> {
    core: Arc<Core>,
    transfers: Mutex<Vec<Transfer>>,
    /// Invariant, so that a borrow cannot be cut short to fit.
    borrows: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl Engine {
    /// Runs `body`, and waits for every transfer that it submits through the scope, on every way
    /// out, a panic included. Forgetting a handle does not get around that.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// let (x, y) = (device.alloc::<u8>(3)?, device.upload(&[7u8; 3])?);
    /// let (input, mut output) = ([1, 2, 3], [0; 3]);
    /// engine.scope(|scope| {
    ///     scope.upload(&input, &x)?;
    ///     scope.download(&y, &mut output)?; // runs beside the upload
    ///     Ok(())
    /// })?;
    /// assert_eq!(output, [7; 3]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// A slice must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let engine = clferry::Engine::new()?;
    /// # let x = engine.open("0")?.alloc::<u8>(3)?;
    /// engine.scope(|scope| {
    ///     let input = vec![1, 2, 3];
    ///     scope.upload(&input, &x).map(drop)
    /// })?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// And it cannot be used until the scope has ended:
    ///
    /// ```compile_fail,E0506
    /// # let engine = clferry::Engine::new()?;
    /// # let x = engine.open("0")?.alloc::<u8>(3)?;
    /// let mut input = [1, 2, 3];
    /// let borrowed = &mut input;
    /// engine.scope(|scope| {
    ///     let moved = borrowed;
    ///     scope.upload(moved, &x)?;
    ///     moved[0] = 9;
    ///     Ok(())
    /// })?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    ///
    /// # Errors
    /// That of `body`, or else that of the first transfer which failed or was cancelled.
    pub fn scope<'env, R>(&self, body: impl FnOnce(&Scope<'env>) -> Result<R>) -> Result<R> {
        let scope =
            Scope { core: self.0.clone(), transfers: Mutex::default(), borrows: PhantomData };
        let (value, waited) = (body(&scope), scope.wait());
        value.and_then(|value| waited.map(|()| value))
    }
}

impl<'env> Scope<'env> {
    /// Submits an upload of `data` to `dst`, which is as long, and returns at once.
    pub fn upload<T: Pod>(&self, data: &'env [T], dst: &impl Endpoint<T>) -> Result<Transfer> {
        // SAFETY: the transfer only reads `data`, and the scope waits for it within `'env`.
        let src = unsafe { Extent::borrowed(&self.core, data) };
        self.keep(self.core.copy("upload", Extent::linear_move(&self.core, &src, dst.extent())?))
    }

    /// Submits a download of `src` into `data`, which is as long, and returns at once.
    ///
    /// It cannot be read until the scope has ended:
    ///
    /// ```compile_fail,E0503
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let mut found = [0; 64];
    /// let borrowed = &mut found;
    /// engine.scope(|scope| {
    ///     let moved = borrowed;
    ///     scope.download(&x, moved)?.wait()?;
    ///     Ok(moved[0])
    /// })?;
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn download<T: Pod>(
        &self,
        src: &impl Endpoint<T>,
        data: &'env mut [T],
    ) -> Result<Transfer> {
        // SAFETY: the borrow is exclusive, and the scope waits for the transfer within `'env`.
        let dst = unsafe { Extent::borrowed(&self.core, &raw mut *data) };
        self.keep(self.core.copy("download", Extent::linear_move(&self.core, src.extent(), &dst)?))
    }

    /// Submits a batch that borrows host slices, and returns at once.
    ///
    /// ```
    /// # let engine = clferry::Engine::new()?;
    /// # let device = engine.open("0")?;
    /// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
    /// let (mut found, mut batch) = ([0; 2], engine.batch());
    /// batch.download(&x, 62, &mut found)?;
    /// let batch = batch.prepare()?;
    /// engine.scope(|scope| scope.submit(&batch).map(drop))?;
    /// drop(batch);
    /// assert_eq!(found, [1, 1]);
    /// # Ok::<(), clferry::Error>(())
    /// ```
    pub fn submit(&self, batch: &'env PreparedBatch<'_>) -> Result<Transfer> {
        self.keep(batch.start())
    }

    fn keep(&self, submitted: Result<Transfer>) -> Result<Transfer> {
        submitted.inspect(|transfer| lock(&self.transfers).push(transfer.clone()))
    }

    fn wait(&self) -> Result<()> {
        let transfers = lock(&self.transfers).clone();
        // All are waited for, past a failure too.
        let outcomes: Vec<_> = transfers.iter().map(Transfer::wait).collect();
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("transfers", &lock(&self.transfers).len()).finish()
    }
}
