//! Copies and kernels that follow each other in one of our streams, and end together.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::CUfunction;
use smallvec::SmallVec;

use super::{Kernel, Mark, Range, Stream, ordinal};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::units::KIB;
use crate::driver::argument::Argument;
use crate::driver::info::DeviceInfo;
use crate::driver::span::Span;
use crate::driver::{Pending, Step};

/// The threads of a block.
const BLOCK: usize = 256;

/// CUDA uploads this much pageable memory without waiting for the stream.
const MAX_INLINE_UPLOAD: usize = 64 * KIB;

/// They may use memory that lives for `'a`.
pub struct Commands<'a> {
    stream: &'a Stream,
    step: Step,
    /// Behind the last command, unless it could not be recorded.
    end: Option<Mark>,
    has_ended: bool,
    uploads: Vec<Vec<u8>>,
    host: PhantomData<Span<'a>>,
}

impl<'a> Commands<'a> {
    /// Also returns how `enqueue` has fared. Whatever it did enqueue must be waited for either way.
    pub fn enqueue(
        stream: &'a Stream,
        enqueue: impl FnOnce(&mut Self) -> Result<()>,
    ) -> (Self, Result<()>) {
        let mut commands = Self {
            stream,
            step: Step::Copy,
            end: None,
            has_ended: false,
            uploads: Vec::new(),
            host: PhantomData,
        };
        let outcome = stream.context.handle.within(|| {
            let enqueued = enqueue(&mut commands);
            let end = Mark::record(&stream.context, stream.raw());
            enqueued.and(end.map(|end| commands.end = Some(end)))
        });
        (commands, outcome)
    }

    /// Makes the later commands wait for a mark of any context.
    pub fn follow(&mut self, mark: &Mark) -> Result<()> {
        mark.hold(self.stream.raw())
    }

    /// Moves managed memory to its GPU in bulk, and not page fault by page fault.
    pub fn prefetch(&mut self, range: Range<'_>) {
        if range.managed {
            let (gpu, stream) = (ordinal(range.context.gpu), self.stream.raw());
            // It is only a hint, and some systems refuse.
            let _ = cu!(self.device(), cuMemPrefetchAsync(range.address, range.len, gpu, stream));
        }
    }

    /// `direction` is what happens to `device`.
    pub fn copy_host(
        &mut self,
        device: Range<'a>,
        host: Span<'a>,
        direction: Direction,
    ) -> Result<()> {
        assert_eq!(device.len, host.len());
        self.prefetch(device);
        self.step = if direction.is_write() { Step::Write } else { Step::Read };
        let (gpu, stream, start) = (self.device(), self.stream.raw(), host.start().cast());
        let Range { address, len, .. } = device;
        match direction {
            Direction::Write => cu!(gpu, cuMemcpyHtoDAsync_v2(address, start, len, stream)),
            Direction::Read => cu!(gpu, cuMemcpyDtoHAsync_v2(start, address, len, stream)),
        }
    }

    /// Uploads a kernel's table.
    pub fn upload(&mut self, device: Range<'a>, bytes: Vec<u8>) -> Result<()> {
        let (gpu, stream) = (self.device(), self.stream.raw());
        let parts = self.uploads.push_mut(bytes).chunks(MAX_INLINE_UPLOAD);
        parts.enumerate().try_for_each(|(number, part)| {
            let address = device.part(number * MAX_INLINE_UPLOAD, part.len()).address;
            cu!(gpu, cuMemcpyHtoDAsync_v2(address, part.as_ptr().cast(), part.len(), stream))
        })
    }

    /// Copies from memory of the stream's context to any context's.
    pub fn copy(&mut self, src: Range<'a>, dst: Range<'a>) -> Result<()> {
        assert_eq!(src.len, dst.len);
        [src, dst].into_iter().for_each(|range| self.prefetch(range));
        let (gpu, stream) = (self.device(), self.stream.raw());
        let (from, to) = (self.stream.context.handle.raw(), dst.context.handle.raw());
        // A peer copy would stage through the host unless peer access is on between the two contexts.
        // Memory that has been granted to this GPU needs none, and takes an ordinary copy.
        if from == to || dst.granted {
            cu!(gpu, cuMemcpyDtoDAsync_v2(dst.address, src.address, src.len, stream))
        } else {
            cu!(gpu, cuMemcpyPeerAsync(dst.address, to, src.address, from, src.len, stream))
        }
    }

    /// Runs at least `threads` threads of a kernel of the stream's context, which must ignore those past that.
    pub fn launch(
        &mut self,
        kernel: Kernel,
        arguments: impl IntoIterator<Item = Argument<Range<'a>>>,
        threads: usize,
    ) -> Result<()> {
        // CUDA reads as many bytes as a parameter has, and its hosts are little-endian.
        let value = |argument: Argument<Range<'_>>| match argument {
            Argument::Mem(range) => range.address,
            Argument::Null => 0,
            Argument::U32(value) => u32::try_from(value).expect("chunks are short").into(),
            Argument::U64(value) => value as u64,
        };
        let mut values: SmallVec<[u64; 24]> = arguments.into_iter().map(value).collect();
        let mut pointers: SmallVec<[*mut c_void; 24]> =
            values.iter_mut().map(|value| std::ptr::from_mut(value).cast()).collect();
        let (function, stream) = (kernel.0 as CUfunction, self.stream.raw());
        let (blocks, size) = (threads.div_ceil(BLOCK) as u32, BLOCK as u32);
        let parameters = pointers.as_mut_ptr();
        self.step = if self.step == Step::Copy { Step::Kernel } else { self.step };
        cu!(
            self.device(),
            cuLaunchKernel(function, blocks, 1, 1, size, 1, 1, 0, stream, parameters, null_mut())
        )
    }
}

impl Pending for Commands<'_> {
    fn poll(&mut self) -> Option<Result<()>> {
        // With no mark, the caller has an error already, and the drop waits.
        let Some(end) = &self.end else { return Some(Ok(())) };
        let passed = end.has_passed();
        self.has_ended = matches!(passed, Ok(true));
        passed.map(|passed| passed.then_some(())).transpose()
    }

    fn device(&self) -> &'static DeviceInfo {
        self.stream.context.gpu
    }

    fn step(&self) -> (u64, Step) {
        (self.stream.context.id, self.step)
    }
}

impl Drop for Commands<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            let (context, stream) = (&self.stream.context, self.stream.raw());
            let _ = context.handle.within(|| cu!(context.gpu, cuStreamSynchronize(stream)));
        }
    }
}
