//! The bytes that go to one rank or come from it, and where they lie on this rank.
//!
//! They travel packed, as one run of bytes. The two ranks may cut that run into different items.

use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use itertools::Itertools;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::item::{Item, Walk};
use crate::base::direction::Direction;
use crate::base::error::Result;
use crate::base::sync::lock;
use crate::base::units::{PAGE, add};
use crate::driver::rect::Rect;
use crate::driver::span::Span;
use crate::memory::pool::pinner::PinTarget;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::batch::{self, LONG_PIECE, Layout, MAX_ENTRIES, Run};
use crate::planner::choice::RouteChoice;
use crate::planner::chunks::Chunking;
use crate::planner::compression::Compression;
use crate::planner::route::Route;
use crate::route::Chunk;
use crate::route::chunk_end::ChunkEnd;
use crate::route::codec;
use crate::route::cuda;
use crate::route::pipeline::pipeline;
use crate::route::port::HostCopy;
use crate::route::slot_copy::copy_slot;
use crate::route::staged::ReadLimit;
use crate::route::task::Task;
use crate::wire::slots::SlotSet;

/// How many parts of one chunk are copied at once.
const PARTS_IN_FLIGHT: usize = 8;

pub struct Cargo {
    /// Cargo that is sent is read, and cargo that is received is written.
    pub direction: Direction,
    pub len: usize,
    pub pin_targets: SmallVec<[PinTarget; 1]>,
    /// The ranges that the codec can work on, in rising order. They lie in one context.
    pub codable: Vec<Range<usize>>,
    buffers: Arc<[Arc<Storage>]>,
    home: Option<u32>,
    items: Arc<Vec<Item>>,
    /// Where each item starts in the packed bytes.
    starts: SmallVec<[usize; 1]>,
    /// The parts of each chunk that has been asked for, which an exchange needs again at each step.
    parts: Mutex<FxHashMap<Range<usize>, Arc<[Part]>>>,
    own_slots: OnceLock<Arc<SlotSet>>,
}

/// What one command or one kernel moves, and where that lies in its chunk.
struct Part {
    shape: Shape,
    packed: Range<usize>,
}

enum Shape {
    Rows(u32, Rect),
    Pieces(Layout),
}

impl Cargo {
    /// The items are not empty, and lie within their buffers.
    pub fn new(
        direction: Direction,
        buffers: Arc<[Arc<Storage>]>,
        items: Arc<Vec<Item>>,
    ) -> Result<Self> {
        let (mut starts, mut len) = (SmallVec::with_capacity(items.len()), 0);
        for item in items.iter() {
            starts.push(len);
            len = add(len, item.len)?;
        }
        let mut pin_targets = SmallVec::<[PinTarget; 1]>::new();
        for alike in items.chunk_by(|a, b| a.buffer == b.buffer) {
            let target = buffers[alike[0].buffer as usize].pin_target();
            if let Some(target) =
                target.filter(|new| pin_targets.iter().all(|known| known.scope != new.scope))
            {
                pin_targets.push(target);
            }
        }
        let location = |item: &Item| buffers[item.buffer as usize].location();
        let home = items.first().filter(|_| items.iter().map(location).all_equal());
        Ok(Self {
            home: home.map(|item| item.buffer),
            direction,
            len,
            pin_targets,
            codable: Vec::new(),
            buffers,
            items,
            starts,
            parts: Mutex::default(),
            own_slots: OnceLock::new(),
        })
    }

    /// One rectangle, or nothing.
    pub fn of_rect(direction: Direction, storage: &Arc<Storage>, rect: Option<Rect>) -> Self {
        let items = rect.map(|rect| Item::new(0, 0, rect, Walk::Straight)).into_iter().collect();
        Self::new(direction, Arc::new([storage.clone()]), Arc::new(items))
            .expect("one length cannot overflow")
    }

    pub fn of_region(direction: Direction, region: &Region) -> Self {
        Self::of_rect(direction, &region.storage, region.as_rect())
    }

    /// Finds what can be compressed, and builds the kernels that chunks of this length need. The slow
    /// builds then hold up no thread that drives other transfers.
    pub fn prepared(mut self, compression: Compression, chunk: usize) -> Result<Self> {
        let mut context = None;
        for (item, &start) in self.items.iter().zip(&self.starts) {
            let storage = &self.buffers[item.buffer as usize];
            // The sender chooses the element size, so a receiver is ready for all.
            let element = || storage.element().filter(|_| self.direction == Direction::Read);
            if compression.applies_to(item.len)
                && item.is_contiguous()
                && context.is_none_or(|context| context == storage.context_id())
                && codec::can_use(storage, self.direction, element())
            {
                context = Some(storage.context_id());
                self.codable.push(start..start + item.len);
            }
        }
        if self.contiguous(0..self.len).is_none() {
            for start in (0..self.len).step_by(chunk) {
                for part in self.parts(start..self.len.min(start + chunk)).iter() {
                    self.end_of(part).build_kernel(self.direction)?;
                }
            }
        }
        Ok(self)
    }

    /// One of its buffers, if one command can use all of them together.
    pub fn home(&self) -> Option<&Arc<Storage>> {
        self.home.map(|buffer| &self.buffers[buffer as usize])
    }

    /// Host memory for all of a short cargo: for one step, and for the tail of the step before.
    pub fn own_slots(&self) -> Result<&Arc<SlotSet>> {
        if let Some(slots) = self.own_slots.get() {
            return Ok(slots);
        }
        let slots = SlotSet::private(2, self.len.next_multiple_of(PAGE))?;
        Ok(self.own_slots.get_or_init(|| Arc::new(slots)))
    }

    /// The bytes of each tag, if the items are in the order of their tags.
    pub fn tag_lengths(&self) -> Vec<(i32, usize)> {
        let tags = self.items.chunk_by(|a, b| a.tag == b.tag);
        tags.map(|alike| (alike[0].tag, alike.iter().map(|item| item.len).sum())).collect()
    }

    /// The memory of a range of the packed bytes, if that lies in one item and has no gaps.
    pub fn contiguous(&self, range: Range<usize>) -> Option<Region> {
        let index = self.starts.partition_point(|&start| start <= range.start).checked_sub(1)?;
        let (item, skipped) = (&self.items[index], range.start - self.starts[index]);
        (item.is_contiguous() && skipped + range.len() <= item.len).then(|| Region {
            storage: self.buffers[item.buffer as usize].clone(),
            offset: item.offset + skipped,
            len: range.len(),
        })
    }

    /// Reads a range of the packed bytes into host memory, or writes it from there.
    pub async fn copy(&self, task: &Task, range: Range<usize>, host: Span<'_>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        if let Some(region) = &self.contiguous(range.clone()) {
            return copy_slot(
                task,
                ChunkEnd::of(region, 0),
                host,
                self.direction,
                HostCopy::default(),
            )
            .await;
        }
        let parts = self.parts(range);
        if self.home().is_some_and(|home| home.cuda().is_some()) {
            return Box::pin(cuda::copy_slot(task, &self.ends_of(&parts), host, self.direction))
                .await;
        }
        let copies = (0..parts.len()).map(|index| {
            let part = &parts[index];
            copy_slot(
                task,
                self.end_of(part),
                host.part(part.packed.start, part.packed.len()),
                self.direction,
                HostCopy::default(),
            )
        });
        Box::pin(pipeline(task, PARTS_IN_FLIGHT, copies)).await
    }

    /// As `copy`, with a slot in device memory. `choice` is the route between that and the cargo's home.
    pub async fn copy_device(
        &self,
        task: &Task,
        range: Range<usize>,
        slot: &Region,
        choice: &RouteChoice,
    ) -> Result<()> {
        if choice.route == Route::Local {
            let parts = self.parts(range);
            return cuda::copy_device_slot(task, &self.ends_of(&parts), slot, self.direction).await;
        }
        // Rows and pieces that leave their context may have to be staged, and must then fit in the pool.
        let may_be_long = self.contiguous(range.clone()).is_some();
        let longest = if may_be_long { usize::MAX } else { task.resources.pool.max_slot_len() };
        let chunking = Chunking { chunk: choice.chunking.chunk.min(longest), ..choice.chunking };
        let reads = &ReadLimit::for_moves(PARTS_IN_FLIGHT);
        let chunks = chunking.cut(range.len()).map(|chunk| {
            let parts = self.parts(range.start + chunk.start..range.start + chunk.end);
            async move {
                let copies = (0..parts.len()).map(|index| {
                    let Part { packed, .. } = &parts[index];
                    let in_slot = ChunkEnd::of(slot, chunk.start + packed.start);
                    let [src, dst] =
                        self.direction.source_first(self.end_of(&parts[index]), in_slot);
                    Chunk { task, src, dst, len: packed.len(), choice }.run(reads)
                });
                pipeline(task, PARTS_IN_FLIGHT, copies).await
            }
        });
        pipeline(task, if may_be_long { chunking.depth } else { PARTS_IN_FLIGHT }, chunks).await
    }

    fn ends_of<'a>(&'a self, parts: &'a [Part]) -> SmallVec<[cuda::Packed<'a>; 2]> {
        parts.iter().map(|part| (self.end_of(part), part.packed.clone())).collect()
    }

    fn end_of<'a>(&'a self, part: &'a Part) -> ChunkEnd<'a> {
        match &part.shape {
            Shape::Rows(buffer, rect) => ChunkEnd::rows(&self.buffers[*buffer as usize], *rect),
            Shape::Pieces(layout) => ChunkEnd::pieces(&self.buffers, layout),
        }
    }

    fn parts(&self, range: Range<usize>) -> Arc<[Part]> {
        lock(&self.parts).entry(range.clone()).or_insert_with(|| self.cut(range).into()).clone()
    }

    /// Short items that follow each other on one device are packed together.
    fn cut(&self, chunk: Range<usize>) -> Vec<Part> {
        let (mut parts, mut short) = (Vec::new(), Vec::<Run>::new());
        let location = |buffer: u32| self.buffers[buffer as usize].location();
        let first = self.starts.partition_point(|&start| start <= chunk.start) - 1;
        for (item, &start) in self.items[first..].iter().zip(&self.starts[first..]) {
            if start >= chunk.end {
                break;
            }
            let wanted = chunk.start.saturating_sub(start)..item.len.min(chunk.end - start);
            let mut packed = start + wanted.start - chunk.start;
            let is_short = item.is_contiguous() && wanted.len() < LONG_PIECE;
            let continues = |last: &Run| {
                last.buffer == item.buffer || location(last.buffer) == location(item.buffer)
            };
            if !is_short || short.len() == MAX_ENTRIES || !short.last().is_none_or(continues) {
                parts.extend(self.pack(std::mem::take(&mut short)));
            }
            if is_short {
                let offset = item.offset + wanted.start;
                short.push(Run { buffer: item.buffer, offset, packed, len: wanted.len() });
                continue;
            }
            for rect in item.unpacked(wanted) {
                parts.push(Part {
                    shape: Shape::Rows(item.buffer, rect),
                    packed: packed..packed + rect.bytes(),
                });
                packed += rect.bytes();
            }
        }
        parts.extend(self.pack(short));
        parts
    }

    fn pack(&self, mut runs: Vec<Run>) -> Option<Part> {
        let packed = runs.first()?.packed..runs.last().map(|last| last.packed + last.len)?;
        runs.iter_mut().for_each(|run| run.packed -= packed.start);
        let allocation = |buffer| self.buffers[buffer as usize].allocation.id;
        Some(Part { shape: Shape::Pieces(batch::layout(runs, allocation, packed.len())), packed })
    }
}
