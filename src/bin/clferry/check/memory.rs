//! The kinds of memory that `check` moves bytes between.
//!
//! Device memory is filled and read back by plain OpenCL, with no help from the code under test.

use anyhow::Result;
use clferry::{Buffer, Device, Engine, HostBuffer, Placement, Report};

use super::shape::{Piece, Shape};
use crate::raw::{Mem, Queue};
use crate::size::KIB;

/// Where a sub-buffer starts in its parent. It is a multiple of every device's base alignment.
const SUB_BUFFER_ORIGIN: usize = 64 * KIB;

/// What to allocate for one end of a check.
#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Device(&'a Device, Placement<'a>),
    /// A sub-buffer of a plain OpenCL buffer, as an app would hand it to the library.
    SubBuffer(&'a Device),
    /// Host memory that is pinned for this device.
    Pinned(&'a Device),
    Pageable,
}

pub enum Memory {
    /// `buffer` starts at byte `origin` of `allocation`.
    Device {
        buffer: Buffer<u8>,
        allocation: Mem,
        origin: usize,
        queue: Queue,
    },
    Pinned(HostBuffer<u8>),
    Pageable(Vec<u8>),
}

impl Memory {
    pub fn new(kind: Kind<'_>, len: usize) -> Result<Self> {
        Ok(match kind {
            Kind::Device(device, placement) => {
                let (buffer, queue) = (device.alloc_with(len, placement)?, Queue::on(device)?);
                Self::Device { allocation: Mem::of(&buffer)?, buffer, origin: 0, queue }
            }
            Kind::SubBuffer(device) => {
                let (origin, queue) = (SUB_BUFFER_ORIGIN, Queue::on(device)?);
                let allocation = queue.alloc(origin + len)?;
                let sub_buffer = allocation.sub_buffer(origin, len)?;
                // SAFETY: the handle is live, and `write` and `read` end before and after transfers.
                #[allow(unsafe_code)]
                let buffer = unsafe { device.adopt_buffer(sub_buffer.0) }?;
                Self::Device { buffer, allocation, origin, queue }
            }
            Kind::Pinned(device) => Self::Pinned(device.alloc_host(len)?),
            Kind::Pageable => Self::Pageable(vec![0; len]),
        })
    }

    /// How many bytes of the allocation lie before those that the library is given.
    pub fn origin(&self) -> usize {
        if let Self::Device { origin, .. } = self { *origin } else { 0 }
    }

    /// Sets the first bytes of the allocation.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Device { allocation, queue, .. } => {
                queue.write(allocation, 0, bytes).and(queue.drain())?
            }
            Self::Pinned(host) => {
                host.write_with(|all| all[..bytes.len()].copy_from_slice(bytes))?
            }
            Self::Pageable(all) => all[..bytes.len()].copy_from_slice(bytes),
        }
        Ok(())
    }

    /// Reads the first bytes of the allocation.
    pub fn read(&self, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Device { allocation, queue, .. } => queue.read(allocation, 0, bytes)?,
            Self::Pinned(host) => {
                host.read_with(|all| bytes.copy_from_slice(&all[..bytes.len()]))?
            }
            Self::Pageable(all) => bytes.copy_from_slice(&all[..bytes.len()]),
        }
        Ok(())
    }

    /// Whether the route that the engine is forced to take can copy from here to `dst`.
    pub fn has_route_to(&self, engine: &Engine, dst: &Self) -> Result<bool> {
        let (Self::Device { buffer: src, .. }, Self::Device { buffer: dst, .. }) = (self, dst)
        else {
            return Ok(true);
        };
        Ok(engine.explain(src, dst)?.iter().any(|candidate| candidate.chosen))
    }

    /// Has the library move `shape` from here to `dst`, and waits for it.
    pub fn transfer(
        &self,
        engine: &Engine,
        shape: &Shape,
        dst: &mut Self,
    ) -> clferry::Result<Report> {
        use Memory::{Device, Pageable, Pinned};
        match (self, dst) {
            (Device { buffer: src, .. }, Device { buffer: dst, .. }) => {
                shape.submit(engine, src, dst)?.wait()
            }
            (Device { buffer: src, .. }, Pinned(dst)) => shape.submit(engine, src, dst)?.wait(),
            (Pinned(src), Device { buffer: dst, .. }) => shape.submit(engine, src, dst)?.wait(),
            (Device { buffer: src, .. }, Pageable(dst)) => download(engine, shape, src, dst),
            (Pageable(src), Device { buffer: dst, .. }) => upload(engine, shape, src, dst),
            _ => unreachable!("one end of every check is a device"),
        }
    }
}

fn upload(engine: &Engine, shape: &Shape, src: &[u8], dst: &Buffer<u8>) -> clferry::Result<Report> {
    match shape {
        Shape::Linear(piece) => dst.slice(piece.destination())?.write(&src[piece.source()]),
        Shape::Rect { size, src: from, dst: to } => {
            dst.write_rect(to.grid(), src, from.grid(), *size)
        }
        Shape::Batch(pieces) => {
            let mut batch = engine.batch();
            for piece in pieces {
                batch.upload(&src[piece.source()], dst, piece.to)?;
            }
            batch.prepare()?.run()
        }
    }
}

fn download(
    engine: &Engine,
    shape: &Shape,
    src: &Buffer<u8>,
    dst: &mut [u8],
) -> clferry::Result<Report> {
    match shape {
        Shape::Linear(piece) => src.slice(piece.source())?.read(&mut dst[piece.destination()]),
        Shape::Rect { size, src: from, dst: to } => {
            src.read_rect(from.grid(), dst, to.grid(), *size)
        }
        Shape::Batch(pieces) => {
            // Each piece needs its own `&mut`, so `dst` is split from front to back.
            let (mut batch, mut rest, mut rest_start) = (engine.batch(), dst, 0);
            for &Piece { from, to, len } in pieces {
                let (target, after) = rest[to - rest_start..].split_at_mut(len);
                batch.download(src, from, target)?;
                (rest, rest_start) = (after, to + len);
            }
            batch.prepare()?.run()
        }
    }
}
