//! A list of pieces, over any buffers and host slices, that moves as one transfer.

mod prepared;

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use rustc_hash::FxHashMap;

pub use self::prepared::PreparedBatch;
use crate::buffer::{Endpoint, Extent, resolve};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::plan::batch::Piece;
use crate::storage::Storage;
use crate::units::add;

/// The first member stands for all host slices.
const SLICES: u32 = 0;

/// Pieces to move as one transfer, from [`Engine::batch`].
///
/// Neighbouring pieces merge, short ones are gathered and scattered by kernels, and long ones go
/// as ordinary copies. `'a` is how long it borrows host slices. A call that fails adds nothing.
///
/// ```
/// # let engine = clferry::Engine::new()?;
/// # let (a, b) = (engine.open("0")?, engine.open("0")?);
/// let (x, y) = (a.upload(&[1, 2, 3, 4, 5])?, b.alloc::<i32>(4)?);
/// let mut batch = engine.batch();
/// batch.copy(&x, 3..5, &y, 0)?;
/// batch.copy(&x, 0..1, &y, 2)?;
/// batch.upload(&[9], &y, 3)?;
/// let batch = batch.prepare()?;
/// batch.run()?; // as often as needed
/// assert_eq!(y.to_vec()?, [4, 5, 1, 9]);
/// # Ok::<(), clferry::Error>(())
/// ```
///
/// A slice stays borrowed for as long as the batch can run:
///
/// ```compile_fail,E0505
/// # let engine = clferry::Engine::new()?;
/// # let device = engine.open("0")?;
/// # let (x, y) = (device.upload(&[1u8; 64])?, device.alloc::<u8>(64)?);
/// let (mut found, mut batch) = (vec![0; 2], engine.batch());
/// batch.download(&x, 0, &mut found)?;
/// let batch = batch.prepare()?;
/// drop(found);
/// batch.run()?;
/// # Ok::<(), clferry::Error>(())
/// ```
pub struct Batch<'a> {
    engine: Engine,
    /// The members after the first, and each one's index by its address.
    storages: Vec<Arc<Storage>>,
    indices: FxHashMap<usize, u32>,
    /// The offset of a host slice is its address.
    pieces: Vec<Piece>,
    borrows: PhantomData<&'a mut [u8]>,
}

impl Engine {
    /// An empty batch.
    pub fn batch<'a>(&self) -> Batch<'a> {
        Batch {
            engine: self.clone(),
            storages: Vec::new(),
            indices: FxHashMap::default(),
            pieces: Vec::new(),
            borrows: PhantomData,
        }
    }
}

impl<'a> Batch<'a> {
    /// The most pieces that a batch can hold.
    pub const MOST_PIECES: usize = 1 << 24;

    /// Adds a copy of the elements `from` of `src`, to `dst` from element `to` on.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], [`Error::Overflow`], [`Error::WrongEngine`], or [`Error::Limit`]
    /// past [`MOST_PIECES`](Self::MOST_PIECES).
    pub fn copy<T>(
        &mut self,
        src: &impl Endpoint<T>,
        from: Range<usize>,
        dst: &impl Endpoint<T>,
        to: usize,
    ) -> Result<()> {
        let len = from.len();
        let src = self.locate::<T>(src.extent(), from)?;
        let dst = self.locate::<T>(dst.extent(), to..add(to, len)?)?;
        self.push(src, dst, len * size_of::<T>())
    }

    /// Adds an upload of `data`, to `dst` from element `to` on.
    pub fn upload<T: Pod>(
        &mut self,
        data: &'a [T],
        dst: &impl Endpoint<T>,
        to: usize,
    ) -> Result<()> {
        self.upload_raw(data.as_ptr(), data.len(), dst, to)
    }

    /// Adds a download into `data`, of `src` from element `from` on.
    pub fn download<T: Pod>(
        &mut self,
        src: &impl Endpoint<T>,
        from: usize,
        data: &'a mut [T],
    ) -> Result<()> {
        self.download_raw(src, from, data.as_mut_ptr(), data.len())
    }

    /// The elements at `data` must stay as if borrowed for `'a`.
    pub(crate) fn upload_raw<T>(
        &mut self,
        data: *const T,
        len: usize,
        dst: &impl Endpoint<T>,
        to: usize,
    ) -> Result<()> {
        let dst = self.locate::<T>(dst.extent(), to..add(to, len)?)?;
        self.push((SLICES, data.expose_provenance()), dst, len * size_of::<T>())
    }

    /// The elements at `data` must stay as if borrowed exclusively for `'a`.
    pub(crate) fn download_raw<T>(
        &mut self,
        src: &impl Endpoint<T>,
        from: usize,
        data: *mut T,
        len: usize,
    ) -> Result<()> {
        let src = self.locate::<T>(src.extent(), from..add(from, len)?)?;
        self.push(src, (SLICES, data.expose_provenance()), len * size_of::<T>())
    }

    /// The member, and the offset in it.
    #[inline]
    fn locate<T>(&mut self, extent: &Extent, range: Range<usize>) -> Result<(u32, usize)> {
        self.engine.check_owns(&extent.engine)?;
        let start = resolve(range, extent.len)?.start;
        let storage = &extent.view.storage;
        // Most batches name only two buffers.
        let early = self.storages.iter().take(2).position(|known| Arc::ptr_eq(known, storage));
        let member = early.map_or_else(|| self.enrol(storage), |at| at as u32 + 1);
        Ok((member, extent.view.offset + start * size_of::<T>()))
    }

    fn enrol(&mut self, storage: &Arc<Storage>) -> u32 {
        *self.indices.entry(Arc::as_ptr(storage) as usize).or_insert_with(|| {
            self.storages.push(storage.clone());
            self.storages.len() as u32
        })
    }

    #[inline]
    fn push(&mut self, src: (u32, usize), dst: (u32, usize), len: usize) -> Result<()> {
        if self.pieces.len() == Self::MOST_PIECES {
            return Err(Error::Limit {
                what: "pieces",
                count: Self::MOST_PIECES + 1,
                limit: Self::MOST_PIECES,
            });
        }
        self.pieces.extend((len > 0).then_some(Piece {
            members: [src.0, dst.0],
            offsets: [src.1, dst.1],
            len,
        }));
        Ok(())
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("pieces", &self.pieces.len()).finish()
    }
}
