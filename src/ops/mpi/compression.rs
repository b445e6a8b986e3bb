//! Compresses a long message, segment by segment.
//!
//! The sender encodes each segment into scratch memory, and sends that stream in the usual chunks after
//! a `Compressed` message. The receiver collects the chunks in its own scratch memory, and decodes them.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use super::region::{Region, TransferGroup};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::core::Core;
use crate::memory::access::Access;
use crate::memory::region::Region as MemoryRegion;
use crate::planner::codec::Element;
use crate::planner::compression::{Speeds, Stage, chunking};
use crate::planner::route::Route;
use crate::route::codec::staged::Compressor;
use crate::route::codec::{self, Stream};
use crate::route::task::Task;
use crate::schedule::{JobClass, JobSpec};

/// Submits a job of the codec for a message. The message's own reservation would refuse a job that used
/// its bytes, unless a stream is among the `accesses` too.
fn submit<F: Future<Output = Result<()>> + Send + 'static>(
    core: &Core,
    operation: &'static str,
    plain: &MemoryRegion,
    accesses: &[Access],
    work: impl FnOnce(Arc<Task>) -> F,
) -> TransferGroup {
    let (location, bytes) = (plain.storage.location(), plain.len);
    let class = JobClass::copy(location, location, bytes);
    let spec = JobSpec {
        operation,
        route: Route::Local,
        bytes,
        class,
        accesses: accesses.iter().cloned().collect(),
    };
    TransferGroup::of([core.scheduler.submit(spec, work)])
}

/// The contiguous bytes of a message's end, if the codec is to be used on them.
fn compressible(region: &Region, written: bool) -> Option<MemoryRegion> {
    let plain =
        region.as_contiguous().filter(|plain| region.core.compression.applies_to(plain.len))?;
    // The sender chooses the element size, so a receiver is ready for all.
    let known = plain.storage.element().filter(|_| !written);
    codec::can_use(&plain.storage, if written { Direction::Write } else { Direction::Read }, known)
        .then_some(plain)
}

/// What the sender cuts into chunks next.
pub struct Segment {
    /// The stream, or else the plain bytes.
    pub source: Region,
    /// For a stream, its element size and the number of plain bytes that it stands for.
    pub compressed: Option<(Element, usize)>,
}

impl Segment {
    /// A message that goes as it is, unless it is empty.
    pub fn whole(message: &Region) -> Option<Self> {
        (message.len() > 0).then(|| Self { source: message.clone(), compressed: None })
    }
}

type Encoded = Arc<OnceLock<Stream>>;

pub struct Encoder {
    core: Arc<Core>,
    plain: MemoryRegion,
    compressor: Compressor,
    begun: usize,
    encoding: VecDeque<(MemoryRegion, Encoded, TransferGroup)>,
    /// When the first segment was ready, and how many bytes have gone to the link since.
    sending: Option<(Instant, usize)>,
}

impl Encoder {
    pub fn new(region: &Region, speeds: &Arc<Mutex<Speeds>>) -> Option<Self> {
        let (plain, core) = (compressible(region, false)?, region.core.clone());
        let compressor =
            Compressor::new(core.compression, &plain.storage, plain.len, speeds.clone());
        Some(Self { core, plain, compressor, begun: 0, encoding: VecDeque::new(), sending: None })
    }

    /// The next segment, once it is ready. The one after it is encoded while it is sent.
    pub fn next(&mut self) -> Option<Result<Segment>> {
        self.encode_ahead();
        let outcome = self.encoding.front_mut()?.2.poll()?;
        let (plain, encoded, _) = self.encoding.pop_front()?;
        self.encode_ahead();
        let stream = encoded.get().cloned();
        let compressed = stream.as_ref().map(|stream| (stream.element, plain.len));
        let source = Region::contiguous(&self.core, stream.map_or(plain, |stream| stream.region));
        self.sending.get_or_insert_with(|| (Instant::now(), 0));
        Some(outcome.map(|()| Segment { source, compressed }))
    }

    fn encode_ahead(&mut self) {
        let cut = chunking(self.plain.len);
        if !self.encoding.is_empty() || self.begun == cut.count(self.plain.len) {
            return;
        }
        let range = cut.nth(self.plain.len, self.begun);
        let (plain, encoded) = (self.plain.part(range.start, range.len()), Encoded::default());
        let (own, result, compressor) = (plain.clone(), encoded.clone(), self.compressor.clone());
        // The message's reservation keeps writers away from its bytes.
        let job = submit(&self.core, "compression", &plain, &[], |task| async move {
            compressor
                .compress(&task, &own)
                .await
                .map(|stream| drop(stream.map(|stream| result.set(stream))))
        });
        self.encoding.push_back((plain, encoded, job));
        self.begun += 1;
    }

    /// Records that the receiver has taken a chunk, which tells the speed of the link.
    pub fn note_sent(&mut self, len: usize) {
        let Some((began, bytes)) = &mut self.sending else { return };
        *bytes += len;
        self.compressor.note(Stage::Link, *bytes, *began);
    }

    /// Whether no kernel is reading the message any more.
    pub fn is_idle(&mut self) -> bool {
        self.encoding.retain_mut(|(.., job)| job.poll().is_none());
        self.encoding.is_empty()
    }
}

pub struct Decoder {
    core: Arc<Core>,
    plain: MemoryRegion,
    /// They take turns. The scheduler orders each one's writes and kernels as they were submitted.
    scratch: VecDeque<MemoryRegion>,
}

impl Decoder {
    /// It takes all its scratch memory now, so that the sender can still be told to send plain.
    pub fn new(region: &Region) -> Option<Self> {
        let (plain, core) = (compressible(region, true)?, region.core.clone());
        let (cut, taken) = (chunking(plain.len), Arc::new(Mutex::new(VecDeque::new())));
        let (own, result) = (plain.clone(), taken.clone());
        let job = submit(&core, "compression", &plain, &[], |task| async move {
            for _ in 0..cut.count(own.len).min(2) {
                let region =
                    codec::scratch(&task, &own.storage, cut.chunk.min(own.len), false).await?;
                lock(&result).extend(region);
            }
            Ok(())
        });
        job.wait();
        let scratch = std::mem::take(&mut *lock(&taken));
        (!scratch.is_empty()).then_some(Self { core, plain, scratch })
    }

    /// Where the next stream, of `len` bytes, is collected.
    pub fn next_stream(&mut self, len: usize, element: Element) -> Stream {
        self.scratch.rotate_left(1);
        Stream { region: self.scratch[0].part(0, len), element }
    }

    /// Starts to decode a stream into `len` bytes at `at` of the message, after the writes that fill it.
    pub fn decode(&self, stream: Stream, at: usize, len: usize) -> TransferGroup {
        let plain = self.plain.part(at, len);
        // The kernel reads the stream, and may write its header. A failed write must fail it.
        let accesses = [
            stream.region.access(Direction::Read),
            stream.region.access(Direction::Write),
            plain.access(Direction::Write),
        ];
        submit(&self.core, "decompression", &plain.clone(), &accesses, |task| async move {
            codec::decode(&task, &stream, &plain).await
        })
    }
}
