//! The messages of an exchange.
//!
//! A step first makes the local moves and packs all that is sent, as one plan. Each neighbour's
//! channel then sends one message, and unpacks the one that it receives.

use std::any::Any;
use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cl3::error_codes::CL_INVALID_OPERATION;
use rustc_hash::FxHashMap;

use super::channel::{Buffers, Channel, HEADER_LEN, Packing, Pieces, add_packing};
use super::communicator::Communicator;
use super::path::Path;
use super::progress::{self, ProgressHandle};
use super::region::Region;
use super::thread_bound::ThreadBound;
use crate::base::error::{Error, Result};
use crate::core::Core;
use crate::core::exchange::{self, Exchange, Messages};
use crate::core::moves::{MAX_MOVES, Moves};
use crate::memory::access::Access;
use crate::memory::reservation::refuse_reserved;
use crate::memory::storage::Storage;
use crate::planner::route::Route;
use crate::schedule::Report;

/// MPI counts a message's bytes in an `int`.
const MAX_BYTES: usize = i32::MAX as usize - HEADER_LEN;

/// One piece of a message.
pub struct Piece {
    pub region: Region,
    pub rank: i32,
    pub tag: i32,
    pub is_received: bool,
}

/// Adds all of the pieces to an exchange, or none.
pub fn add(exchange: &Exchange, comm: &Communicator, pieces: Vec<Piece>) -> Result<()> {
    exchange.core.check_owns(&comm.core)?;
    pieces.iter().try_for_each(|one| comm.check(&one.region, Some(one.rank), Some(one.tag)))?;
    let make = || Box::new(ThreadBound::new(Remote::new(&exchange.core))) as _;
    exchange.with_messages(make, |messages| {
        let remote = (messages as &mut dyn Any).downcast_mut::<ThreadBound<Remote>>();
        remote.expect("there is one kind of messages").get_mut()?.add(&comm.progress, pieces)
    })
}

struct Neighbour {
    progress: ProgressHandle,
    rank: i32,
    /// What is sent, and what is received.
    pieces: [Rc<Pieces>; 2],
    bytes: [usize; 2],
    buffers: Option<Rc<Buffers>>,
    /// It is opened by the first start.
    channel: Option<Rc<RefCell<Channel>>>,
}

struct Plans {
    /// The buffers of shared channels take turns, so even and odd steps each have their own.
    packing: [Rc<Exchange>; 2],
    accesses: Vec<Access>,
}

struct Remote {
    core: Arc<Core>,
    neighbours: Vec<Neighbour>,
    /// Where each communicator's rank lies in `neighbours`.
    indices: FxHashMap<(usize, i32), usize>,
    piece_count: usize,
    plans: Option<Plans>,
    steps: usize,
    running: Option<(Rc<Packing>, Instant)>,
    outcome: Result<Report>,
}

impl Remote {
    fn new(core: &Arc<Core>) -> Self {
        let (neighbours, indices, piece_count, plans, steps, running) = Default::default();
        let outcome = Ok(exchange::NOTHING_MOVED);
        Self {
            core: core.clone(),
            neighbours,
            indices,
            piece_count,
            plans,
            steps,
            running,
            outcome,
        }
    }

    fn channels(&self) -> impl Iterator<Item = &RefCell<Channel>> {
        self.neighbours.iter().filter_map(|neighbour| neighbour.channel.as_deref())
    }

    fn add(&mut self, progress: &ProgressHandle, pieces: Vec<Piece>) -> Result<()> {
        if self.steps > 0 {
            let problem =
                "messages cannot be added once an exchange has been started; make a new one";
            return Err(Error::bad_handle(CL_INVALID_OPERATION, problem));
        }
        let count = self.piece_count + pieces.len();
        if count > MAX_MOVES {
            return Err(Error::Limit { what: "pieces", count, limit: MAX_MOVES });
        }
        let mut totals = FxHashMap::default();
        for &Piece { ref region, rank, is_received, .. } in &pieces {
            let known = self.indices.get(&(progress.id(), rank));
            let before = known.map_or(0, |&at| self.neighbours[at].bytes[usize::from(is_received)]);
            let total = totals.entry((rank, is_received)).or_insert(before);
            *total = region.len().saturating_add(*total);
            if *total > MAX_BYTES {
                let what = "bytes that an exchange moves one way between two ranks";
                return Err(Error::Limit { what, count: *total, limit: MAX_BYTES });
            }
        }
        (self.piece_count, self.plans) = (count, None);
        for Piece { region, rank, tag, is_received } in pieces {
            let at = *self.indices.entry((progress.id(), rank)).or_insert_with(|| {
                let (pieces, bytes, buffers, channel) = Default::default();
                self.neighbours.push(Neighbour {
                    progress: progress.clone(),
                    rank,
                    pieces,
                    bytes,
                    buffers,
                    channel,
                });
                self.neighbours.len() - 1
            });
            let (neighbour, way) = (&mut self.neighbours[at], usize::from(is_received));
            (neighbour.bytes[way], neighbour.buffers) = (neighbour.bytes[way] + region.len(), None);
            Rc::make_mut(&mut neighbour.pieces[way])
                .extend((region.len() > 0).then_some((tag, region)));
        }
        Ok(())
    }

    /// Checks the local moves and the pieces against each other, and says which bytes they use.
    fn check_overlap(&self, local: &Moves) -> Result<Vec<Access>> {
        let (mut all, elsewhere, mut at) = (local.clone(), Storage::address_space(), 0);
        for (way, pieces) in self.neighbours.iter().flat_map(|own| own.pieces.iter().enumerate()) {
            for (_, piece) in pieces.iter() {
                all.add(piece.move_with(&elsewhere, at, way == 1))?;
                at += piece.len();
            }
        }
        all.check_overlap()
    }

    fn prepare(&mut self, local: &Moves) -> Result<Plans> {
        let (accesses, mut moves) = (self.check_overlap(local)?, [local.clone(), local.clone()]);
        for Neighbour { progress, rank, pieces, buffers, .. } in &mut self.neighbours {
            if buffers.is_none() {
                pieces.iter_mut().for_each(|own| Rc::make_mut(own).sort_by_key(|piece| piece.0));
                let may_share = progress.borrow().resources.may_share_with(*rank);
                *buffers = Some(Buffers::new(&pieces[0], &pieces[1], may_share)?.into());
            }
            let outgoing = &buffers.as_ref().expect("they were made above").outgoing;
            for (turn, moves) in moves.iter_mut().enumerate() {
                add_packing(
                    moves,
                    &pieces[0],
                    &outgoing.at(turn % outgoing.count(), outgoing.len),
                    false,
                )?;
                // A step follows the queues and streams of the pieces that it receives, too.
                for (_, piece) in pieces.iter().flat_map(|own| own.iter()) {
                    piece.queue.iter().for_each(|queue| moves.add_queue(queue));
                    if !piece.storage.streams.is_empty() {
                        moves.position(&piece.storage, 0);
                    }
                }
            }
        }
        Ok(Plans { packing: moves.map(|moves| Exchange::of(&self.core, moves).into()), accesses })
    }

    fn start(&mut self, local: &Moves, blocks: bool) -> Result<()> {
        if let Some(error) = self.channels().find_map(|channel| channel.borrow().ended.clone()) {
            return Err(error);
        }
        for Neighbour { progress, channel, .. } in &self.neighbours {
            progress.check_running()?;
            progress.borrow().channels.check_room(if channel.is_none() {
                self.neighbours.len()
            } else {
                0
            })?;
        }
        let plans = self.plans.take().map_or_else(|| self.prepare(local), Ok)?;
        let plans = self.plans.insert(plans);
        refuse_reserved(&plans.accesses)?;

        // From here on the step takes place, so that the neighbours hear of any failure.
        let (exchange, began) = (plans.packing[self.steps % 2].clone(), Instant::now());
        let ended = if blocks { Some(exchange.run()) } else { exchange.start().err().map(Err) };
        let packing = Rc::new(Packing {
            exchange,
            outcome: ended.map_or_else(OnceCell::new, OnceCell::from),
        });
        for Neighbour { progress, rank, pieces, buffers, channel, .. } in &mut self.neighbours {
            let buffers = || buffers.clone().expect("`prepare` has made them");
            let open = || progress.borrow_mut().open_channel(*rank, buffers(), pieces[1].clone());
            channel.get_or_insert_with(open).borrow_mut().start_step(packing.clone());
            progress.activate();
        }
        (self.steps, self.running) = (self.steps + 1, Some((packing, began)));
        progress::poll_all();
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> Option<Result<Report>> {
        let Some((packing, began)) = &self.running else { return Some(self.outcome.clone()) };
        let (waiting, mut polls) = (Instant::now(), 0);
        let has_ended = self.neighbours[0].progress.poll_until(true, || {
            polls += 1;
            let has_ended = self.channels().all(|channel| !channel.borrow().is_in_step());
            (has_ended || polls > 1 && waiting.elapsed() >= timeout).then_some(has_ended)
        });
        self.outcome = match has_ended {
            Ok(false) => return None,
            Ok(true) => self.report(packing, began.elapsed()),
            Err(error) => packing.exchange.wait().and(Err(error)),
        };
        self.running = None;
        // The other neighbours would wait for steps that never come.
        let ended = self.channels().find_map(|channel| channel.borrow().ended.clone());
        ended.inspect(|error| self.end(error));
        Some(self.outcome.clone())
    }

    fn report(&self, packing: &Packing, elapsed: Duration) -> Result<Report> {
        self.channels().try_for_each(|channel| channel.borrow().outcome.clone())?;
        let packed = packing.exchange.wait()?;
        let busiest = self.neighbours.iter().max_by_key(|own| own.bytes[0] + own.bytes[1]);
        let route = match busiest.and_then(|own| own.channel.as_ref()?.borrow().path()) {
            Some(Path::SharedRing) => Route::SharedRing,
            _ => Route::Network,
        };
        let received: usize = self.neighbours.iter().map(|own| own.bytes[1]).sum();
        let [bytes, link_bytes] = [packed.bytes, packed.link_bytes].map(|own| own + received);
        Ok(Report { route, bytes, link_bytes, elapsed, queued: packed.queued })
    }

    /// Ends every channel, and tells the neighbours.
    fn end(&self, error: &Error) {
        self.channels().for_each(|channel| channel.borrow_mut().end(error.clone()));
        let mut open =
            self.neighbours.iter().filter(|own| own.progress.check_running().is_ok()).peekable();
        if open.peek().is_some() {
            open.for_each(|own| own.progress.activate());
            progress::poll_all();
        }
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.end(&Error::Cancelled);
        }
        self.wait(Duration::MAX);
        self.end(&Error::Cancelled);
    }
}

impl Messages for ThreadBound<Remote> {
    fn check_idle(&self) -> Result<()> {
        self.get()?.running.as_ref().map_or(Ok(()), |_| Err(exchange::still_running_error()))
    }

    fn forget_plans(&mut self) {
        let _ = self.get_mut().map(|remote| remote.plans = None);
    }

    fn start(&mut self, local: &Moves, blocks: bool) -> Result<()> {
        self.check_idle()?;
        let remote = self.get_mut()?;
        remote.start(local, blocks).inspect_err(|error| remote.outcome = Err(error.clone()))
    }

    fn wait(&mut self, timeout: Duration) -> Option<Result<Report>> {
        self.get_mut().map_or_else(|error| Some(Err(error)), |remote| remote.wait(timeout))
    }

    fn cancel(&mut self) {
        if let Ok(remote @ Remote { running: Some((packing, _)), .. }) = self.get() {
            packing.exchange.cancel();
            remote.end(&Error::Cancelled);
        }
    }
}
