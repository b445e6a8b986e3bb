//! The moves that a plan is prepared from.

use std::sync::Arc;

use cl3::error_codes::CL_INVALID_OPERATION;
use rustc_hash::FxHashMap;

use crate::base::direction::Direction;
use crate::base::error::{Error, Result};
use crate::core::channel::Channel;
use crate::core::device_slots::DevicePath;
use crate::core::flow::Flow;
use crate::driver::opencl;
use crate::driver::rect::Rect;
use crate::memory::access::Access;
use crate::memory::region::Region;
use crate::memory::storage::Storage;
use crate::planner::batch::Piece;
use crate::planner::footprint::Footprint;
use crate::planner::rect::simplify;
use crate::route::remote::item::{Item, Walk};
use crate::wire::Rank;
use crate::wire::endpoint::Endpoint;

/// A copy between two rectangles of the same size. A contiguous copy has a single row.
#[derive(Clone)]
pub struct Move {
    /// The source and the destination.
    pub storages: [Arc<Storage>; 2],
    pub rects: [Rect; 2],
}

impl Move {
    /// Both regions have the same length.
    pub fn linear(src: &Region, dst: &Region) -> Self {
        assert_eq!(src.len, dst.len);
        let ends = [src, dst];
        Self {
            storages: ends.map(|end| end.storage.clone()),
            rects: ends.map(|end| Rect::packed([end.len, 1, 1], end.offset)),
        }
    }

    /// The rectangles are not empty, and lie within their storages.
    pub fn rect(storages: [Arc<Storage>; 2], rects: [Rect; 2]) -> Self {
        // An image's commands need its own rows and slices.
        let has_image = storages.iter().any(|storage| storage.image().is_some());
        Self { storages, rects: if has_image { rects } else { simplify(rects) } }
    }

    pub fn len(&self) -> usize {
        self.rects[0].bytes()
    }

    pub fn is_linear(&self) -> bool {
        self.rects[0].rows() == 1 && self.pixel_size().is_none()
    }

    /// The bytes of a pixel, if either end is an image.
    pub fn pixel_size(&self) -> Option<usize> {
        self.storages.iter().find_map(|storage| storage.image()).map(|image| image.pixel_size)
    }

    /// What it does to its source, which is read, or to its destination.
    pub(super) fn access(&self, direction: Direction) -> Access {
        let (storage, rect) = (&self.storages[direction.index()], self.rects[direction.index()]);
        Access::new(&storage.allocation, Footprint::of(storage.in_space(rect)), direction)
    }
}

/// What a list of moves is for, which decides how some of them are treated.
#[derive(Clone, Copy, PartialEq)]
pub enum Operation {
    Batch,
    /// Its sources may overlap its destinations.
    Exchange(Lifespan),
    Collective(&'static str),
}

/// How often an exchange runs, which decides whether it keeps kernels and pinned memory of its own.
#[derive(Clone, Copy, PartialEq)]
#[doc(hidden)]
pub enum Lifespan {
    OneRun,
    ManyRuns,
}

impl Operation {
    pub fn is_exchange(self) -> bool {
        matches!(self, Self::Exchange(_))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Batch => "batch",
            Self::Exchange(_) => "exchange",
            Self::Collective(name) => name,
        }
    }
}

/// The most moves that a list can hold.
pub const MAX_MOVES: usize = 1 << 24;

/// A byte of a storage in a list's `buffers`.
#[derive(Clone, Copy)]
pub struct Position {
    pub buffer: u32,
    pub offset: usize,
}

/// The moves that have one other rank as an end.
#[derive(Clone)]
pub(super) struct RankMoves {
    pub channel: Arc<Channel>,
    /// What is sent, and what is received, in the order added.
    pub items: [Arc<Vec<Item>>; 2],
}

/// A move between a rectangle of this rank's and another rank. `direction` is what happens to the
/// rectangle, which is `None` if it is empty.
pub struct RankMove<'a> {
    pub storage: &'a Arc<Storage>,
    pub rect: Option<Rect>,
    pub walk: Walk,
    pub direction: Direction,
    pub rank: Rank,
    pub tag: i32,
}

/// A list of moves that are to run as one job. Each has an index, by which errors name it.
#[derive(Clone)]
pub struct Moves {
    pub(super) operation: Operation,
    /// The first is the process's address space, which stands for all of the caller's own memory.
    pub(super) buffers: Vec<Arc<Storage>>,
    /// The index of each buffer, by the address of its storage.
    indices: FxHashMap<usize, u32>,
    /// The linear moves, in a compact form since there may be millions.
    pub(super) pieces: Vec<Piece>,
    pub(super) rects: Vec<(Move, u32)>,
    pub(super) flows: Vec<Flow>,
    pub(super) ranks: Vec<RankMoves>,
    /// The index in `ranks`, by the address of the communicator's endpoint and the rank.
    rank_indices: FxHashMap<(usize, Rank), usize>,
    rank_move_count: usize,
    /// The queues whose earlier work the moves must follow, each once.
    pub(super) app_queues: Vec<Arc<opencl::Queue>>,
    /// How many moves have been added, empty ones included.
    count: usize,
}

impl Moves {
    pub fn new(operation: Operation) -> Self {
        let mut moves = Self {
            operation,
            buffers: Vec::new(),
            indices: FxHashMap::default(),
            pieces: Vec::new(),
            rects: Vec::new(),
            flows: Vec::new(),
            ranks: Vec::new(),
            rank_indices: FxHashMap::default(),
            rank_move_count: 0,
            app_queues: Vec::new(),
            count: 0,
        };
        moves.position(&Storage::address_space(), 0);
        moves
    }

    /// The index that the next move will get.
    pub fn count(&self) -> usize {
        self.count
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        self.ranks.iter().map(|rank| &*rank.channel)
    }

    /// Refuses `more` moves if the list could not hold them.
    pub fn check_room(&self, more: usize) -> Result<()> {
        let count =
            more.saturating_add(self.pieces.len() + self.rects.len() + self.rank_move_count);
        if count <= MAX_MOVES {
            Ok(())
        } else {
            Err(Error::Limit { what: "pieces", count, limit: MAX_MOVES })
        }
    }

    /// Refuses `local` more moves, and `remote` more with other ranks, if the list could not take them.
    pub fn check_room_with_ranks(&self, local: usize, remote: usize) -> Result<()> {
        if remote > 0 && self.channels().next().is_some_and(Channel::is_open) {
            let problem =
                "messages cannot be added once an exchange has been started; make a new one";
            return Err(Error::bad_handle(CL_INVALID_OPERATION, problem));
        }
        self.check_room(local.saturating_add(remote))
    }

    /// Adds all of the moves with ranks of one communicator, or none. They cannot be taken back.
    pub fn add_rank_moves(
        &mut self,
        endpoint: &Arc<Endpoint>,
        device_path: &Arc<DevicePath>,
        moves: &[RankMove<'_>],
    ) -> Result<()> {
        self.check_room_with_ranks(0, moves.len())?;
        self.rank_move_count += moves.len();
        for &RankMove { storage, rect, walk, direction, rank, tag } in moves {
            let buffer = self.position(storage, 0).buffer;
            let key = (Arc::as_ptr(endpoint).addr(), rank);
            let index = *self.rank_indices.entry(key).or_insert(self.ranks.len());
            if index == self.ranks.len() {
                let channel = Arc::new(Channel::new(endpoint, device_path, rank));
                self.ranks.push(RankMoves { channel, items: Default::default() });
            }
            let items = Arc::make_mut(&mut self.ranks[index].items[direction.index()]);
            items.extend(rect.map(|rect| Item::new(buffer, tag, rect, walk)));
        }
        Ok(())
    }

    #[inline]
    pub fn position(&mut self, storage: &Arc<Storage>, offset: usize) -> Position {
        // Most lists name only two buffers, which are found sooner without hashing.
        let early = self.buffers.iter().take(3).position(|known| Arc::ptr_eq(known, storage));
        let buffer = early.map(|at| at as u32).unwrap_or_else(|| {
            storage.app_queue().inspect(|queue| self.add_queue(queue));
            *self.indices.entry(Arc::as_ptr(storage).addr()).or_insert_with(|| {
                self.buffers.push(storage.clone());
                self.buffers.len() as u32 - 1
            })
        });
        Position { buffer, offset }
    }

    /// The caller keeps the memory at `start` for as long as the moves may run.
    pub fn position_of<T>(start: *const T) -> Position {
        Position { buffer: 0, offset: start.expose_provenance() }
    }

    #[inline]
    pub fn add_piece(&mut self, src: Position, dst: Position, len: usize) -> Result<()> {
        let index = self.next_index()?;
        let piece = Piece {
            buffers: [src.buffer, dst.buffer],
            offsets: [src.offset, dst.offset],
            len,
            index,
        };
        self.pieces.extend((len > 0).then_some(piece));
        Ok(())
    }

    pub fn add(&mut self, mv: Move) -> Result<()> {
        if mv.is_linear() {
            let [src, dst] =
                [0, 1].map(|end| self.position(&mv.storages[end], mv.rects[end].offset));
            return self.add_piece(src, dst, mv.len());
        }
        for queue in mv.storages.iter().filter_map(|storage| storage.app_queue()) {
            self.add_queue(queue);
        }
        self.next_index().map(|index| self.rects.push((mv, index)))
    }

    pub fn add_queue(&mut self, queue: &Arc<opencl::Queue>) {
        if self.app_queues.iter().all(|known| known.raw() != queue.raw()) {
            self.app_queues.push(queue.clone());
        }
    }

    pub fn add_flow(&mut self, flow: Flow) -> Result<()> {
        match (&flow.srcs[..], &flow.dsts[..], &flow.reducer) {
            (_, [], _) => {}
            _ if flow.len() == 0 => {}
            ([src], [dst], None) => self.add(Move::linear(src, dst))?,
            (srcs, dsts, _) => {
                let queues = srcs.iter().chain(dsts).filter_map(|end| end.storage.app_queue());
                queues.for_each(|queue| self.add_queue(queue));
                self.flows.push(flow);
            }
        }
        Ok(())
    }

    /// Runs `add`, and takes back what it added if it fails.
    pub fn add_all_or_none(&mut self, add: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (count, pieces, rects) = (self.count, self.pieces.len(), self.rects.len());
        let (buffers, queues) = (self.buffers.len(), self.app_queues.len());
        add(self).inspect_err(|_| {
            self.count = count;
            self.pieces.truncate(pieces);
            self.rects.truncate(rects);
            self.app_queues.truncate(queues);
            for storage in self.buffers.drain(buffers..) {
                self.indices.remove(&Arc::as_ptr(&storage).addr());
            }
        })
    }

    #[inline]
    fn next_index(&mut self) -> Result<u32> {
        self.check_room(1)?;
        self.count += 1;
        Ok((self.count - 1) as u32)
    }

    pub(super) fn move_of(&self, piece: &Piece) -> Move {
        let storages = piece.buffers.map(|buffer| self.buffers[buffer as usize].clone());
        Move {
            storages,
            rects: piece.offsets.map(|offset| Rect::packed([piece.len, 1, 1], offset)),
        }
    }

    /// Whether there are moves, and each has both its ends in one context of a device.
    pub(super) fn are_all_within_contexts(&self) -> bool {
        let of_piece = |piece: &Piece| piece.buffers.map(|buffer| &self.buffers[buffer as usize]);
        let of_rects = self.rects.iter().map(|(mv, _)| mv.storages.each_ref());
        let mut ends = self.pieces.iter().map(of_piece).chain(of_rects).peekable();
        self.ranks.is_empty()
            && ends.peek().is_some()
            && ends.all(|[src, dst]| !src.is_host() && src.context_id() == dst.context_id())
    }

    /// Every storage that a move may use, some more than once.
    pub(super) fn storages(&self) -> impl Iterator<Item = &Arc<Storage>> {
        let of_flows = self
            .flows
            .iter()
            .flat_map(|flow| flow.srcs.iter().chain(&flow.dsts))
            .map(|region| &region.storage);
        self.buffers
            .iter()
            .chain(self.rects.iter().flat_map(|(mv, _)| &mv.storages))
            .chain(of_flows)
    }
}
