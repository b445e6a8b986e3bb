//! One end of a chunk: where its bytes lie, and how a device would pack them.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cl3::error_codes::{
    CL_BUILD_PROGRAM_FAILURE, CL_COMPILER_NOT_AVAILABLE, CL_INVALID_BUILD_OPTIONS, CL_INVALID_VALUE,
};

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::driver::opencl::{Context, Kernel, Mem};
use crate::driver::rect::Rect;
use crate::memory::kind::opencl::OpenClMemory;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::batch::Layout;
use crate::planner::rect::{PackMethod, pack_method};
use crate::route::cuda;

pub(super) const PACK_SOURCE: &str = include_str!("../../kernels/pack.cl");

/// All its storages are in one context, or all on the host.
#[derive(Clone, Copy)]
pub enum ChunkEnd<'a> {
    /// The chunk's bytes from this offset on, which need no packing.
    Contiguous(&'a Storage, usize),
    Rows(&'a Storage, Rect),
    /// With the plan's list of buffers, which the layout refers to.
    Pieces(&'a [Arc<Storage>], &'a Layout),
}

/// Contiguous bytes of an end, and where they lie in the packed chunk.
pub struct Part<'a> {
    pub storage: &'a Storage,
    pub offset: usize,
    pub packed: Range<usize>,
}

impl<'a> ChunkEnd<'a> {
    pub fn of(region: &'a Region, at: usize) -> Self {
        Self::Contiguous(&region.storage, region.offset + at)
    }

    pub fn rows(storage: &'a Storage, rect: Rect) -> Self {
        if rect.is_contiguous() && storage.image().is_none() {
            Self::Contiguous(storage, rect.offset)
        } else {
            Self::Rows(storage, rect)
        }
    }

    pub fn pieces(buffers: &'a [Arc<Storage>], layout: &'a Layout) -> Self {
        match layout.runs[..] {
            [only] => Self::Contiguous(&buffers[only.buffer as usize], only.offset),
            _ => Self::Pieces(buffers, layout),
        }
    }

    /// Its first storage, which tells where all of them are.
    pub fn storage(self) -> &'a Storage {
        self.part(0, 0).storage
    }

    /// Every storage that it uses.
    pub(super) fn storages(self) -> impl Iterator<Item = &'a Storage> {
        let (only, buffers, runs) = match self {
            Self::Pieces(buffers, layout) => (None, buffers, &layout.runs[..]),
            _ => (Some(self.storage()), &[][..], &[][..]),
        };
        let listed = runs
            .chunk_by(|a, b| a.buffer == b.buffer)
            .map(|alike| &*buffers[alike[0].buffer as usize]);
        only.into_iter().chain(listed)
    }

    /// How many contiguous parts it has.
    pub(super) fn count(self) -> usize {
        match self {
            Self::Contiguous(..) => 1,
            Self::Rows(_, rect) => rect.rows(),
            Self::Pieces(_, layout) => layout.runs.len(),
        }
    }

    /// One of those parts, in a chunk of `len` bytes.
    pub(super) fn part(self, index: usize, len: usize) -> Part<'a> {
        let (storage, offset, packed, len) = match self {
            Self::Contiguous(storage, offset) => (storage, offset, 0, len),
            Self::Rows(storage, rect) => {
                (storage, rect.row(index).start, index * rect.size[0], rect.size[0])
            }
            Self::Pieces(buffers, layout) => {
                let run = layout.runs[index];
                (&*buffers[run.buffer as usize], run.offset, run.packed, run.len)
            }
        };
        Part { storage, offset, packed: packed..packed + len }
    }

    pub(super) fn parts(self, len: usize) -> impl Iterator<Item = Part<'a>> {
        (0..self.count()).map(move |index| self.part(index, len))
    }

    /// Its own bytes in a chunk of `len` bytes, which may have padding between pieces.
    pub(super) fn payload(self, len: usize) -> usize {
        match self {
            Self::Pieces(_, layout) => layout.runs.iter().map(|run| run.len).sum(),
            _ => len,
        }
    }

    /// Its storage and offset, if a peer copy can use it where it lies.
    pub fn reachable_by_peers(self) -> Option<(&'a Storage, usize)> {
        let Self::Contiguous(storage, offset) = self else { return None };
        storage.is_reachable_by_peers().then_some((storage, offset))
    }

    /// How its OpenCL device would pack a source, or unpack a destination.
    pub fn pack_method(self, direction: Direction) -> PackMethod {
        let Some(OpenClMemory { context, mem, .. }) = self.storage().opencl() else {
            return PackMethod::Commands;
        };
        let kernel_allowed = || {
            context.builds_kernels.load(Relaxed)
                && self.storages().all(|storage| mem_of(storage).is_open_to_kernels(direction))
        };
        match self {
            _ if mem.image.is_some() => PackMethod::Driver,
            Self::Rows(_, rect) => {
                let quirks = context.info().quirks;
                let usable = context.takes_rectangles.load(Relaxed)
                    && rect.has_whole_pitches_in(mem.len())
                    && (quirks.sub_buffer_rectangles_work || !mem.is_sub_buffer);
                pack_method(&rect, usable.then_some(quirks.pitch_multiple), kernel_allowed())
            }
            Self::Pieces(_, layout) if !layout.entries.is_empty() && kernel_allowed() => {
                PackMethod::Kernel
            }
            _ => PackMethod::Commands,
        }
    }

    /// Preparing a plan calls this, so that the slow build holds up no thread that drives other transfers.
    pub fn build_kernel(self, direction: Direction) -> Result<()> {
        if self.storage().cuda().is_some() {
            cuda::load_kernels(self);
        }
        self.kernel(direction).map(drop)
    }

    /// The OpenCL kernel that it needs, if any.
    pub(super) fn kernel(self, direction: Direction) -> Result<Option<Arc<Kernel>>> {
        let device =
            self.storage().opencl().filter(|_| self.pack_method(direction) == PackMethod::Kernel);
        let Some(OpenClMemory { context, .. }) = device else { return Ok(None) };
        let name = if matches!(self, Self::Rows(..)) { c"move_rows" } else { c"move_pieces" };
        unless_rejected(context, context.kernel(PACK_SOURCE, "", name))
    }
}

/// Gives `None` if the compiler has rejected the pack kernels, and gives them up in that context.
/// Commands can move the same bytes, only more slowly.
pub(super) fn unless_rejected<T>(context: &Context, built: Result<T>) -> Result<Option<T>> {
    match built {
        Err(Error::Driver {
            code: CL_BUILD_PROGRAM_FAILURE | CL_COMPILER_NOT_AVAILABLE | CL_INVALID_BUILD_OPTIONS,
            ..
        }) => {
            context.builds_kernels.store(false, Relaxed);
            Ok(None)
        }
        built => built.map(Some),
    }
}

/// NVIDIA's driver calls some valid rectangles invalid. Nothing has moved then, and from here on the
/// context moves its rectangles in another way.
pub(super) fn is_refused_rectangle(context: &Context, outcome: &Result<()>) -> bool {
    let refused = matches!(outcome, Err(Error::Driver { call, code: CL_INVALID_VALUE, .. }) if call.ends_with("Rect"));
    context.takes_rectangles.fetch_and(!refused, Relaxed);
    refused
}

pub(super) fn mem_of(storage: &Storage) -> &Mem {
    &storage.expect_opencl().mem
}
