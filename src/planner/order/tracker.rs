//! The last writer of each byte of one space, and its readers since.
//!
//! Contiguous usages cut the space into *segments*. A usage with gaps, such as a face of a grid, is
//! kept whole as a *shape* and compared with each later usage. Once there are so many shapes that
//! comparing costs more, it becomes a segment for each of its ranges instead.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::Usage;
use super::graph::{Graph, JobId};
use crate::base::direction::Direction;
use crate::planner::footprint::Footprint;

/// Readers are joined past this many.
const MAX_READERS: usize = 8;

/// A read over more segments than this becomes a shape, so that repeating it visits none of them.
const MANY_SEGMENTS: usize = 64;

/// Up to this many shapes are kept whole, however few ranges they have.
const FEW_SHAPES: usize = 32;

#[derive(Default)]
pub struct Tracker {
    /// The segments are disjoint, and keyed by their end.
    segments: BTreeMap<usize, Segment>,
    shapes: Vec<Shape>,
    /// How many unfinished jobs use the space.
    pub users: usize,
    /// How many segments were left when those of finished jobs were last removed.
    swept: usize,
}

#[derive(Clone)]
struct Segment {
    start: usize,
    users: Users,
}

struct Shape {
    bytes: Footprint,
    users: Users,
    /// For a read over many segments: every job that writes any of its bytes.
    all_writers: Option<SmallVec<[JobId; 2]>>,
}

#[derive(Clone, Default)]
struct Users {
    writer: Option<JobId>,
    readers: SmallVec<[JobId; 2]>,
}

impl Users {
    fn conflict_with(&self, direction: Direction, graph: &Graph) -> bool {
        let readers = self.readers.iter().filter(|_| direction.is_write());
        self.writer.iter().chain(readers).any(|&user| graph.is_live(user))
    }

    fn any_is_live(&self, graph: &Graph) -> bool {
        self.conflict_with(Direction::Write, graph)
    }

    fn add_blockers(&mut self, direction: Direction, graph: &mut Graph, blockers: &mut Vec<JobId>) {
        if self.readers.len() >= MAX_READERS {
            self.readers = graph.join(&self.readers).into_iter().collect();
        }
        if let Some(writer) = self.writer {
            graph.note_awaited_writer(writer);
            blockers.push(writer);
        }
        if direction.is_write() {
            blockers.extend(&self.readers);
        }
    }

    fn record(&mut self, id: JobId, direction: Direction, graph: &Graph) {
        match direction {
            Direction::Read => {
                // Claims never block a job, so their readers are never joined.
                push_live(&mut self.readers, id, graph);
            }
            Direction::Write => *self = Self { writer: Some(id), readers: SmallVec::new() },
        }
    }
}

/// Adds a job to a list, and drops the finished jobs whenever the list would have to grow.
fn push_live(jobs: &mut SmallVec<[JobId; 2]>, id: JobId, graph: &Graph) {
    if jobs.len() == jobs.capacity() {
        jobs.retain(|job| graph.is_live(*job));
        jobs.reserve(jobs.len());
    }
    jobs.push(id);
}

impl Tracker {
    pub fn conflicts_with(&mut self, usage: &Usage, graph: &Graph) -> bool {
        let mut found = self.shapes.iter().any(|shape| {
            shape.users.conflict_with(usage.direction, graph) && shape.bytes.overlaps(&usage.bytes)
        });
        self.visit_segments(&usage.bytes, |users| {
            found |= users.conflict_with(usage.direction, graph);
            users.any_is_live(graph)
        });
        found
    }

    /// Adds the jobs that the usage must wait for. Some of them may have finished.
    pub fn find_blockers(&mut self, usage: &Usage, graph: &mut Graph, blockers: &mut Vec<JobId>) {
        let Usage { ref bytes, direction, .. } = *usage;
        if direction == Direction::Read
            && let Some(Shape { all_writers: Some(writers), .. }) = self.shape_of(bytes)
        {
            writers.iter().for_each(|&writer| graph.note_awaited_writer(writer));
            *writers = graph.join(writers).into_iter().collect();
            return blockers.extend(writers.iter());
        }
        let first_blocker = blockers.len();
        for shape in self.shapes.iter_mut().filter(|shape| shape.bytes.overlaps(bytes)) {
            shape.users.add_blockers(direction, graph, blockers);
        }
        let mut live_segments = 0;
        self.visit_segments(bytes, |users| {
            let is_live = users.any_is_live(graph);
            if is_live {
                users.add_blockers(direction, graph, blockers);
                live_segments += 1;
            }
            is_live
        });
        if direction == Direction::Read && live_segments > MANY_SEGMENTS.max(self.shapes.len()) {
            let writers = graph.join(&blockers.split_off(first_blocker));
            blockers.extend(writers);
            self.keep_whole(bytes).all_writers = Some(writers.into_iter().collect());
        }
    }

    pub fn record(&mut self, usage: Usage, id: JobId, graph: &Graph) {
        let Usage { bytes, direction, .. } = usage;
        if direction.is_write() {
            for shape in &mut self.shapes {
                if let Some(writers) = &mut shape.all_writers
                    && shape.bytes.overlaps(&bytes)
                {
                    push_live(writers, id, graph);
                }
            }
        }
        let is_cheaper_whole = match &bytes {
            Footprint::Range(_) => false,
            Footprint::Rows(rect) => self.shapes.len() < FEW_SHAPES.max(rect.rows()),
            Footprint::Ranges(_) => self.shapes.len() < FEW_SHAPES,
        };
        if is_cheaper_whole || self.shape_of(&bytes).is_some() {
            self.keep_whole(&bytes).users.record(id, direction, graph);
        } else {
            bytes.ranges().for_each(|range| self.record_range(range, id, direction, graph));
        }
    }

    /// Forgets finished jobs, at a cost that is spread over the usages recorded.
    pub fn sweep(&mut self, graph: &Graph) {
        self.shapes.retain(|shape| shape.users.any_is_live(graph));
        if self.segments.len() > 2 * self.swept + MANY_SEGMENTS {
            self.segments.retain(|_, segment| segment.users.any_is_live(graph));
            self.swept = self.segments.len();
        }
    }

    fn shape_of(&mut self, bytes: &Footprint) -> Option<&mut Shape> {
        self.shapes.iter_mut().find(|shape| shape.bytes == *bytes)
    }

    fn keep_whole(&mut self, bytes: &Footprint) -> &mut Shape {
        match self.shapes.iter().position(|shape| shape.bytes == *bytes) {
            Some(index) => &mut self.shapes[index],
            None => self.shapes.push_mut(Shape {
                bytes: bytes.clone(),
                users: Users::default(),
                all_writers: None,
            }),
        }
    }

    /// Visits each segment that has any of the bytes, and removes it unless `visit` returns true. The
    /// footprint and the segments take turns to skip each other's gaps.
    fn visit_segments(&mut self, bytes: &Footprint, mut visit: impl FnMut(&mut Users) -> bool) {
        let mut position = 0;
        while let Some(range) = bytes.first_ending_after(position)
            && let Some((&end, segment)) =
                self.segments.range_mut(range.start.max(position) + 1..).next()
        {
            if segment.start >= range.end {
                position = segment.start;
                continue;
            }
            position = end;
            if !visit(&mut segment.users) {
                self.segments.remove(&end);
            }
            if position == usize::MAX {
                break;
            }
        }
    }

    fn record_range(
        &mut self,
        range: Range<usize>,
        id: JobId,
        direction: Direction,
        graph: &Graph,
    ) {
        self.cut_at(range.start);
        self.cut_at(range.end);
        let covered: SmallVec<[_; 2]> =
            self.segments.extract_if(range.start + 1..=range.end, |_, _| true).collect();
        let mut insert = |Range { start, end }, mut users: Users| {
            if start < end {
                users.record(id, direction, graph);
                self.segments.insert(end, Segment { start, users });
            }
        };
        let mut position = range.start;
        // A write replaces the segments that it covers, and a read joins their readers.
        for (end, segment) in covered.into_iter().filter(|_| direction == Direction::Read) {
            insert(position..segment.start, Users::default());
            insert(segment.start..end, segment.users);
            position = end;
        }
        insert(position..range.end, Users::default());
    }

    /// Splits the segment that has bytes on both sides of `position`, if there is one.
    fn cut_at(&mut self, position: usize) {
        if let Some((&end, segment)) = self.segments.range_mut(position..).next()
            && segment.start < position
            && position < end
        {
            let head = segment.clone();
            segment.start = position;
            self.segments.insert(position, head);
        }
    }

    #[cfg(test)]
    pub fn size(&self) -> usize {
        self.segments.len() + self.shapes.len()
    }
}
